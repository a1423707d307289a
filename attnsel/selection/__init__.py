"""Which kernels can run a call, and the transforms that each needs for it."""
