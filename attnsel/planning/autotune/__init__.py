"""Choosing among the candidates of `auto` and `fast` by checking and timing them."""
