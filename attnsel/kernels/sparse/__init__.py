"""Sparse attention: sorting the tokens, choosing tiles, and measuring the error."""
