"""The types of mask, and telling them from a tensor's values."""
