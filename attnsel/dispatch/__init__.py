"""One call's way from a Request through its Plan to a Result. Start at run.py."""
