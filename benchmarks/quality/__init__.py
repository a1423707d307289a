"""The tables of `python -m benchmarks.quality`."""
