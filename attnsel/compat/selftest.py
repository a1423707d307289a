"""Proving, once in each process, that this torch behaves as attnsel assumes."""

from __future__ import annotations

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.utils.checkpoint

from attnsel.compat import checkpoint
from attnsel.core.advice.messages import one_line


def failure_of(proof: Callable[[], bool]) -> str | None:
    """Why `proof` does not hold. It runs in a new thread, which none of torch's modes reaches."""
    with ThreadPoolExecutor(1) as thread:
        try:
            return None if thread.submit(proof).result() else "a test call went unnoticed"
        except Exception as error:
            return one_line(error).rstrip(".")


def _finds_recompute(reentrant: bool) -> bool:
    seen = []

    def body(x: torch.Tensor) -> torch.Tensor:
        with torch.no_grad():
            seen.append(checkpoint.enclosing() if checkpoint.may_be_in_checkpoint() else [])
        return x.sin()

    x = torch.ones(1, device="cpu", requires_grad=True)
    torch.utils.checkpoint.checkpoint(
        body, x, use_reentrant=reentrant, preserve_rng_state=False
    ).backward()
    identity = seen[0][0].identity if seen[0] else None
    forward = checkpoint.Checkpoint("reentrant" if reentrant else "non-reentrant", identity)
    return identity is not None and seen == [[forward], [forward._replace(recomputing=True)]]


@functools.cache
def recompute_failure() -> str | None:
    return failure_of(lambda: _finds_recompute(True) and _finds_recompute(False))
