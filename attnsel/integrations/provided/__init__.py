"""The functions of flash-attn 2, SageAttention and xformers, as calls into attnsel."""
