"""Exact rewrites that bring a call within what a kernel takes. A plan lists those it needs."""
