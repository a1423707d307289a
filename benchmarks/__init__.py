"""The five benchmark commands. docs/performance.md has their figures."""
