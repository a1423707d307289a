"""Running one call: describe it, select a backend, adapt the inputs, and record what ran."""
