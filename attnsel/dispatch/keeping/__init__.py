"""Keeping a checkpointed call's output, so that its recompute runs no kernel."""
