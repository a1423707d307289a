"""What diffusers and transformers need in order to be routed."""
