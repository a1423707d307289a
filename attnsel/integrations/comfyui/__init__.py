"""What the ComfyUI nodes run on, and the command that installs them."""
