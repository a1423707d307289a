"""Transforms that stand between a kernel's backward and the rest of the graph."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from attnsel.adapters.transforms.layout import is_aligned, packed_copy
from attnsel.compat import state
from attnsel.core.errors import Rejection, UnsupportedError
from attnsel.core.request import Request, Result, Run
from attnsel.masks.types import Dense, Padding
from attnsel.masks.unpad import with_key_mask

Gradients = Sequence[torch.Tensor | None]
Review = Callable[[Request, torch.Tensor, Gradients], Gradients]
"""From the call, the output's gradient and the kernel's gradients, the gradients to pass on."""


def _with_inputs(request: Request, inputs: Sequence[torch.Tensor]) -> Request:
    query, key, value, *bias = inputs
    mask = Dense(bias[0], request.mask.empty_rows) if bias and request.mask else request.mask
    return replace(request, query=query, key=key, value=value, mask=mask)


def _inputs_of(request: Request) -> list[torch.Tensor]:
    """q, k, v and a mask that needs a gradient."""
    mask = request.mask
    learned = [mask.tensor] if isinstance(mask, Dense) and mask.tensor.requires_grad else []
    return [*request.tensors, *learned]


class _Reviewed(torch.autograd.Function):
    """The identity on a call's inputs, whose backward sees all their gradients together."""

    @staticmethod
    def forward(ctx: Any, review: Callable[..., Gradients], *inputs: torch.Tensor) -> Any:
        ctx.review = review
        ctx.save_for_backward(*inputs)
        ctx.set_materialize_grads(False)
        outputs = tuple(x.view_as(x) for x in inputs)
        needs = ctx.needs_input_grad[1:]
        ctx.mark_non_differentiable(
            *(x for x, need in zip(outputs, needs, strict=True) if not need)
        )
        return outputs

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> Any:
        return None, *ctx.review(lambda: ctx.saved_tensors, gradients)


def with_reviewed_gradients(
    is_needed: Callable[[torch.Tensor, Gradients], bool], review: Review, run: Run, request: Request
) -> Result:
    """In backward, hand the kernel's gradients to `review` wherever `is_needed` says so."""
    if not request.needs_gradient:
        return run(request)
    inputs = _inputs_of(request)
    # Without its tensors, which a checkpoint or an offloader must be free to drop.
    options = _with_inputs(request, [x.new_empty(0) for x in inputs])
    received: list[torch.Tensor | None] = []

    def in_backward(saved: Callable[[], Sequence[torch.Tensor]], gradients: Gradients) -> Gradients:
        gradient = received.pop() if received else None
        if gradient is None or not is_needed(gradient, gradients):
            return gradients
        return review(_with_inputs(options, saved()), gradient, gradients)

    result = run(_with_inputs(request, _Reviewed.apply(in_backward, *inputs)))  # type: ignore[no-untyped-call]
    result.out.register_hook(received.append)
    return result


def gradients_through(run: Run, request: Request, gradient: torch.Tensor) -> Gradients:
    """The gradients of the call's inputs if it runs again on `run`."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Aliases, so that a tensor that is both q and k gets each gradient once.
        inputs = [x.view_as(x) for x in _inputs_of(request)]
        out = run(_with_inputs(request, inputs)).out
    wanted = [x for x in inputs if x.requires_grad]
    found = iter(
        torch.autograd.grad(out, wanted, gradient.to(out.dtype), create_graph=create_graph)
    )
    return [next(found) if x.requires_grad else None for x in inputs]


def align_gradient(run: Run, request: Request) -> Result:
    result = run(request)
    if result.out.requires_grad and not state.is_transforming():
        result.out.register_hook(lambda x: x if x is None or is_aligned(x) else packed_copy(x))
    return result


def require_query_gradient(run: Run, request: Request) -> Result:
    """A kernel that sees no gradient wanted for q, k or v saves too little for the mask's."""
    if request.needs_gradient and not request.query.requires_grad:
        request = replace(request, query=request.query.detach().requires_grad_())
    return run(request)


def no_second_derivatives(
    backend: str, reason: str, fix: str = "Use math, in eager code."
) -> UnsupportedError:
    rejection = Rejection(backend, "training", reason, fix)
    return UnsupportedError(f"attnsel: {rejection}", [rejection])


def second_derivatives_from(math: Run, backend: str, run: Run, request: Request) -> Result:
    """Under `create_graph=True`, take the gradients from `math`, as torch would have."""

    def review(request: Request, gradient: torch.Tensor, _: Gradients) -> Gradients:
        if request.dropout_p:
            raise no_second_derivatives(
                backend, f"{backend} cannot repeat its dropout for second derivatives."
            )
        # A varlen kernel gets its padding itself, so this may be reached with any type of mask.
        run = functools.partial(with_key_mask, math) if isinstance(request.mask, Padding) else math
        return gradients_through(run, request, gradient)

    return with_reviewed_gradients(lambda *_: torch.is_grad_enabled(), review, run, request)


def refuse_second_derivatives(backend: str, run: Run, request: Request) -> Result:
    """A package's backward would leave its terms out of a second derivative, and say nothing."""

    def refuse(_: object) -> None:
        if torch.is_grad_enabled():
            raise no_second_derivatives(
                backend, f"create_graph is on; {backend} has no second derivatives."
            )

    result = run(request)
    if result.out.requires_grad:
        result.out.register_hook(refuse)
    return result
