"""The entry point that users' `custom_nodes` folders import by name."""
