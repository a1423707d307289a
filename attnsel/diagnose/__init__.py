"""The commands that explain and measure a machine."""
