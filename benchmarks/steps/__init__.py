"""The tables of `python -m benchmarks.steps`."""
