"""Plain values and pure checks. Only `masks`, `inputs` and `torch_private` import torch."""
