"""The ComfyUI nodes, and the command that installs them."""
