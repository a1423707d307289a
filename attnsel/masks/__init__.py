"""Finding the structure in a mask, and lowering it to calls that a kernel takes."""
