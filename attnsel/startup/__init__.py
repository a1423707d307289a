"""What a Python process loads as it starts, under `attnsel run` or `attnsel enable`."""
