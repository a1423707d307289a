"""Running a call: its checkpoints, its plan, its parts and its count. Start at run.py."""
