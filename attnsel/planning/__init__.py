"""Deciding how a kind of call runs: the policy, the candidates, autotuning and the Plan."""
