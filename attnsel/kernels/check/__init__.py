"""Holding a lossy call to its error budget: estimate each head's error, and redo what is over."""
