"""The INT8 backward, portable and for Hopper."""
