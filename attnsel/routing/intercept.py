"""Intercepting SDPA in eager code, through a thread-local dispatch key that other ops never see."""

from __future__ import annotations

import functools
import threading
from typing import Any

import torch

from attnsel.adapters import sdpa
from attnsel.compat import intercept, names, ops, selftest, state
from attnsel.core.call import Call, Options
from attnsel.dispatch.context import context_of
from attnsel.dispatch.run import attend
from attnsel.routing.route import Route


class _Thread(threading.local):
    route: Route | None = None
    """The innermost routed layer that is running."""
    calls = 0
    """It rises with each attention call that is accounted for."""


this_thread = _Thread()


# These two run while Dynamo traces, and leave nothing in the graph. Run eagerly after a graph
# break, their frames must not be compiled.
@torch.compiler.assume_constant_result
def count_traced_call() -> None:
    this_thread.calls += 1


@torch.compiler.assume_constant_result
def calls_so_far() -> int:
    return this_thread.calls


intercept.never_compile(count_traced_call.__code__)
intercept.never_compile(calls_so_far.__code__)


_NO_OPTIONS = Options()


def _intercepted(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    *args: Any,
    **kwargs: Any,
) -> torch.Tensor:
    call, route = Call(query, key, value, attn_mask), this_thread.route
    options = Options(*args, **kwargs) if args or kwargs else _NO_OPTIONS
    # The compiler traces SDPA for its own ends, even inside a layer that is not compiled.
    if route is None or (type(query) is not torch.Tensor and state.is_inside_compiler()):
        with intercept.not_intercepting():
            return sdpa.run_untouched(call, options).out
    this_thread.calls += 1
    return attend(context_of(call, options, route, route.policy), call, options).out


def _register_and_try() -> bool:
    intercept.register_kernel(_intercepted)
    module, x = torch.nn.Identity(), torch.ones(1, 1, 1, 8, device="cpu")
    route, seen = Route(module, "self-test"), []
    route.observer = lambda *_: seen.append(True)
    this_thread.route = route
    intercept.function_modes(), intercept.is_compiling_frames()  # every routed call asks these
    intercept.set_key(intercept.KEY, True)
    ops.SDPA(x, x, x)
    intercept.set_key(intercept.KEY, False)
    ops.SDPA(x, x, x)
    return seen == [True]


@functools.cache
def interception_failure() -> str | None:
    """Register the kernel, and say why it does not intercept SDPA, if it does not."""
    return selftest.failure_of(_register_and_try)


def require_interception() -> None:
    if failure := interception_failure():
        names.refuse(
            f"on torch {torch.__version__}, SDPA cannot be intercepted ({failure}).",
            f"Call attnsel.attention in the model's code. {names.UPGRADE}",
        )
