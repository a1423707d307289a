"""Plain values, pure checks, errors and advice. Only `call` imports torch."""
