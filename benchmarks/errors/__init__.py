"""The tables of `python -m benchmarks.errors`."""
