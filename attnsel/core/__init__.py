"""Plain values, pure checks, errors and advice. Only `call` and `tensors` import torch."""
