"""`set_backend`, and what diffusers, transformers, ComfyUI and the provided packages need."""
