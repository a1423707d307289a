"""The tables of `python -m benchmarks.kernels`."""
