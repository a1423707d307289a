"""Transforms that stand between a kernel's backward and the rest of the graph."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from attnsel.compat import state
from attnsel.core.call import Bind, Call, Gradients, Result, Run, on_each_call
from attnsel.core.errors import no_second_derivatives
from attnsel.core.spec import CallSpec
from attnsel.core.tensors import aligned
from attnsel.masks import convert

Upstream = list[torch.Tensor | None]
"""The gradients of the output and of the log-sum-exp."""
Review = Callable[[Callable[[], Call], Upstream, Gradients], Gradients]
"""From a way to get the call, `Upstream` and the kernel's gradients: the gradients to pass on."""


class _Reviewed(torch.autograd.Function):
    """The identity on q, k, v and the mask, whose backward sees all their gradients together."""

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
        return None, *ctx.review(lambda: ctx.saved_tensors, gradients)[: len(gradients)]


def with_reviewed_gradients(review: Review, run: Run, call: Call) -> Result:
    if not call.needs_gradient:
        return run(call)
    structure = call.structure
    upstream: Upstream = [None, None]

    def in_backward(saved: Callable[[], Sequence[Any]], gradients: Gradients) -> Gradients:
        received, upstream[:] = list(upstream), (None, None)
        if received[0] is None and received[1] is None:
            return gradients
        return review(lambda: Call(*saved(), structure=structure), received, gradients)  # type: ignore[misc]

    inputs = [x for x in (*call.tensors, convert.snapshot(call.mask)) if x is not None]
    inputs = _Reviewed.apply(in_backward, *inputs)  # type: ignore[no-untyped-call]
    result = run(Call(*inputs, structure=structure, kept=call.kept))  # type: ignore[misc]
    for index, tensor in enumerate((result.out, result.lse)):
        if tensor is not None and tensor.requires_grad:
            tensor.register_hook(functools.partial(upstream.__setitem__, index))
    return result


def gradients_through(run: Run, call: Call, upstream: Gradients) -> Gradients:
    """The gradients of q, k, v and the mask if the call runs again on `run`."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Aliases, so that a tensor that is both q and k gets each gradient once.
        inputs: list[Any] = [x if x is None else x.view_as(x) for x in (*call.tensors, call.mask)]
        result = run(Call(*inputs, structure=call.structure, kept=call.kept))  # type: ignore[misc]
    pairs = zip((result.out, result.lse), upstream, strict=False)
    outputs, gradients = zip(*((x, y) for x, y in pairs if y is not None), strict=True)
    needs = [x is not None and x.requires_grad for x in inputs]
    wanted = list(itertools.compress(inputs, needs))
    found = iter(
        torch.autograd.grad(
            outputs, wanted, gradients, create_graph=create_graph, allow_unused=True
        )
    )
    return [next(found) if need else None for need in needs]


@on_each_call
def align_gradient(run: Run, call: Call) -> Result:
    result = run(call)
    if result.out.requires_grad and not state.is_transforming():
        result.out.register_hook(lambda x: x if x is None else aligned(x))
    return result


@on_each_call
def require_query_gradient(run: Run, call: Call) -> Result:
    """A kernel that sees no gradient wanted for q, k or v saves too little for the mask's."""
    if call.needs_gradient and not call.query.requires_grad:
        call = call.with_tensors(call.query.detach().requires_grad_(), call.key, call.value)
    return run(call)


def second_derivatives_from(math: Bind, backend: str, bind: Bind, spec: CallSpec) -> Run:
    """Under `create_graph=True`, take the gradients from `math`, as torch would have."""
    twice_differentiable = math(spec)

    def review(call: Callable[[], Call], upstream: Upstream, gradients: Gradients) -> Gradients:
        if not torch.is_grad_enabled():
            return gradients
        if spec.dropout:
            reason = f"{backend} cannot repeat its dropout for second derivatives."
            raise no_second_derivatives(backend, reason)
        return gradients_through(twice_differentiable, call(), upstream)

    return functools.partial(with_reviewed_gradients, review, bind(spec))


def refuse_second_derivatives(backend: str, bind: Bind, spec: CallSpec) -> Run:
    """A package's backward would leave its terms out of a second derivative, and say nothing."""
    run = bind(spec)

    def refuse(_: object) -> None:
        if torch.is_grad_enabled():
            reason = f"create_graph is on; {backend} has no second derivatives."
            raise no_second_derivatives(backend, reason)

    def transformed(call: Call) -> Result:
        result = run(call)
        if result.out.requires_grad:
            result.out.register_hook(refuse)
        return result

    return transformed
