"""The INT8 forward: quantising K and V, and the portable and Hopper kernels."""
