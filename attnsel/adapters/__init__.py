"""One file for each backend, the registry, and the probe of what is installed."""
