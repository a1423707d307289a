"""Compiled attention that needs the host, as two ops that torch.compile does not look into.

The plan is found when the op runs. So masks can be read, and a checkpoint's recompute runs the
plan of its forward whatever the backend is by then.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, NamedTuple, NoReturn

import torch

from attnsel.adapters.transforms.gradients import gradients_through
from attnsel.compat import intercept, state
from attnsel.core.call import Call, Options, Result
from attnsel.core.errors import UsageError, no_second_derivatives
from attnsel.core.spec import Shape, dense_strides
from attnsel.core.tensors import with_strides
from attnsel.dispatch import run
from attnsel.dispatch.caller import NO_LAYER
from attnsel.dispatch.checkpoint import Forward
from attnsel.dispatch.context import Context, context_of
from attnsel.masks.segments import Segments
from attnsel.planning.describe import result_dtype
from attnsel.planning.normalise import leading_shape
from attnsel.planning.policy import requested_policy, with_max_error
from attnsel.routing.intercept import this_thread
from attnsel.routing.route import route_of_id

_TENSORS = (
    "Tensor query, Tensor key, Tensor value, Tensor? mask, Tensor? layer_id, "
    "Tensor? cu_seqlens_q, Tensor? cu_seqlens_k"
)
_SCHEMA = (
    f"({_TENSORS}, SymInt max_seqlen_q, SymInt max_seqlen_k, bool may_end_early, *, "
    "float dropout_p, bool is_causal, float? scale, bool enable_gqa, bool exact, float? max_error, "
    "int[]? window, str ring, bool ring_is_uneven, str backend, bool[] needs_gradient, "
    "bool grad_enabled, ScalarType? autocast) -> "
    "(Tensor out, Tensor lse, Tensor number, Tensor random_state)"
)
_BACKWARD_SCHEMA = (
    f"(Tensor gradient, {_TENSORS}, Tensor out, Tensor lse, Tensor number, Tensor random_state, "
    "bool[] needs_gradient) -> Tensor[]"
)


class _Ran(NamedTuple):
    """All that a backward needs of its forward, except tensors."""

    forward: Forward
    options: Options
    lengths: tuple[int, int, bool]
    autocast: torch.dtype | None
    has_lse: bool


class _Numbered:
    """A tensor can hold its number, which survives offloading. Calls that ran alike share one."""

    numbers = itertools.count()
    all: ClassVar[weakref.WeakValueDictionary[int, _Numbered]] = weakref.WeakValueDictionary()

    def __init__(self, ran: _Ran) -> None:
        self.ran, self.number = ran, next(self.numbers)
        self.all[self.number] = self


_KINDS_KEPT = 8192
_numbered = functools.lru_cache(_KINDS_KEPT)(_Numbered)


def _out_layout(call: Call, enable_gqa: bool) -> tuple[Shape, Shape]:
    query = call.query
    shape = (*leading_shape(call, enable_gqa), query.shape[-2], call.value.shape[-1])
    is_sequence_major = len(shape) == query.dim() == 4 and query.stride(1) < query.stride(2)
    return shape, dense_strides(shape, (0, 2, 1, 3) if is_sequence_major else ())


def _fresh(tensor: torch.Tensor, strides: Shape, others: Sequence[Any]) -> torch.Tensor:
    """An op's result has the strides that it promised, and memory of its own."""
    storages = {x.untyped_storage().data_ptr() for x in others if x is not None}
    if tensor.storage_offset() or tensor.untyped_storage().data_ptr() in storages:
        tensor = tensor.clone()
    return with_strides(tensor, strides)


def _call_of(tensors: Sequence[Any], needs_gradient: Sequence[bool], *segments: Any) -> Call:
    query, key, value, mask = (
        x.detach().requires_grad_(need) if isinstance(x, torch.Tensor) else x
        for x, need in zip(tensors, needs_gradient, strict=True)
    )
    return Call(query, key, value, mask, None if segments[0] is None else Segments(*segments))


@contextlib.contextmanager
def _under_autocast(device: torch.device, dtype: torch.dtype | None) -> Iterator[None]:
    casting = torch.autocast(device.type, dtype) if dtype else contextlib.nullcontext()
    with torch.no_grad(), state.without_autocast(), casting:
        yield


def _forward(
    *arguments: Any,
    backend: str,
    needs_gradient: list[bool],
    grad_enabled: bool,
    autocast: torch.dtype | None,
    window: list[int] | None,
    **fields: Any,
) -> tuple[torch.Tensor, ...]:
    layer_id, trains = arguments[4], any(needs_gradient)
    with state.without_dispatch_modes():
        call = _call_of(arguments[:4], needs_gradient, *arguments[5:])
    options = Options(**fields, window=window and tuple(window), keeps_lse=trains)  # type: ignore[arg-type]
    this_thread.calls += 1
    route = None if layer_id is None else route_of_id(layer_id)
    policy = (
        with_max_error(route.policy, options.max_error)
        if route
        else requested_policy(backend or "auto", max_error=options.max_error)
    )
    random_state = _random_state(call, options.dropout_p > 0 and trains)
    with _under_autocast(call.query.device, autocast):
        context = context_of(call, options, route or NO_LAYER, policy, grad_enabled)
        if context.keeper is not None and context.training:  # the recompute will want the lse
            options = options._replace(keeps_lse=True)
        result = run.attend(context, call, options)
    shape, strides = _out_layout(call, options.enable_gqa)
    out, lse, number = _fresh(result.out, strides, arguments[:4]), result.lse, -1
    if trains:
        ran = _Ran(context.as_forward(), options, arguments[7:], autocast, lse is not None)
        number = _numbered(ran).number
    if lse is None or not trains:
        lse = out.new_empty(shape[:-1] if trains else 0, dtype=torch.float32)
    lse = _fresh(lse, dense_strides(lse.shape), ())
    return out, lse, torch.tensor([number], device="cpu"), random_state


def _random_state(call: Call, is_needed: bool) -> torch.Tensor:
    with state.without_dispatch_modes():
        empty = torch.empty(0, dtype=torch.uint8, device="cpu")
        return state.random_state(call.query.device) if is_needed else empty


def _forward_shapes(*arguments: Any, **fields: Any) -> tuple[torch.Tensor, ...]:
    call, trains = Call(*arguments[:3]), any(fields["needs_gradient"])
    shape, strides = _out_layout(call, fields["enable_gqa"])
    dtype = fields["autocast"] or result_dtype(*(x.dtype for x in call.tensors))
    random_bytes = len(_random_state(call, fields["dropout_p"] > 0 and trains))
    return (
        call.query.new_empty_strided(shape, strides, dtype=dtype),
        call.query.new_empty(shape[:-1] if trains else 0, dtype=torch.float32),
        torch.empty(1, dtype=torch.int64, device="cpu"),
        torch.empty(random_bytes, dtype=torch.uint8, device="cpu"),
    )


@contextlib.contextmanager
def _drawing_again(device: torch.device, random_state: torch.Tensor) -> Iterator[None]:
    now = state.random_state(device)
    state.set_random_state(device, random_state.clone())
    try:
        yield
    finally:
        state.set_random_state(device, now)


def _backward(gradient: torch.Tensor, *saved: Any) -> list[torch.Tensor]:
    """The plan runs again under autograd. A kernel with a backward of its own skips its forward."""
    *tensors, layer_id, cu_seqlens_q, cu_seqlens_k, out, lse, number, drawn, needs_gradient = saved
    if int(number) not in _Numbered.all:
        raise UsageError(
            f"attnsel: over {_KINDS_KEPT} other kinds of call came before this backward."
        )
    ran, device = _Numbered.all[int(number)].ran, gradient.device
    context = Context(training=True)
    context.repeat(ran.forward)
    context.reentrant, context.is_counted = True, False
    with contextlib.suppress(UsageError):  # the layer may have been reset since
        context.caller = NO_LAYER if layer_id is None else route_of_id(layer_id)
    with (
        intercept.not_intercepting(),
        state.autograd_inside_op(),
        _under_autocast(device, ran.autocast),
        _drawing_again(device, drawn) if len(drawn) else contextlib.nullcontext(),
    ):
        call = _call_of(tensors, needs_gradient, cu_seqlens_q, cu_seqlens_k, *ran.lengths)
        call.kept = Result(out.detach(), lse) if ran.has_lse and not len(drawn) else None
        again = functools.partial(run.run, context, options=ran.options)
        gradients = gradients_through(again, call, [gradient])
    results: list[torch.Tensor] = []
    for tensor, found in itertools.compress(zip(tensors, gradients, strict=True), needs_gradient):
        strides = torch.empty_like(tensor, device="meta").stride()
        found = torch.zeros_like(tensor) if found is None else found
        results.append(_fresh(found, strides, [gradient, *tensors, out, *results]))
    return results


def _backward_shapes(gradient: torch.Tensor, *saved: Any) -> list[torch.Tensor]:
    return [torch.empty_like(tensor) for tensor in itertools.compress(saved, saved[-1])]


def _save(ctx: Any, inputs: Any, keyword_only_inputs: dict[str, Any], output: Any) -> None:
    ctx.needs_gradient = keyword_only_inputs["needs_gradient"]
    ctx.mark_non_differentiable(*output[1:])
    ctx.save_for_backward(*inputs[:7], *output)


def _differentiate(ctx: Any, gradient: torch.Tensor, *_: object) -> tuple[torch.Tensor | None, ...]:
    op = torch.ops.attnsel.attend_backward
    found = iter(op(gradient, *ctx.saved_tensors, ctx.needs_gradient))
    return *(next(found) if needed else None for needed in ctx.needs_gradient), *[None] * 6


def _differentiate_again(*_: object) -> NoReturn:
    raise no_second_derivatives("attnsel", "compiled attention has no second derivatives.")


def _define(name: str, schema: str, function: Any, shapes: Any, *tags: torch.Tag) -> None:
    # The ops do host work on every call, which a CUDA graph would not replay.
    unsafe = [torch.Tag.cudagraph_unsafe] if hasattr(torch.Tag, "cudagraph_unsafe") else []
    torch.library.define(name, schema, tags=[*tags, *unsafe, torch.Tag.pt2_compliant_tag])
    torch.library.impl(name, "default", torch.compiler.disable(function))
    torch.library.register_fake(name, shapes)


_define("attnsel::attend", _SCHEMA, _forward, _forward_shapes)
_define(
    "attnsel::attend_randomly",
    _SCHEMA,
    _forward,
    _forward_shapes,
    torch.Tag.nondeterministic_seeded,
)
_define("attnsel::attend_backward", _BACKWARD_SCHEMA, _backward, _backward_shapes)
torch.library.register_autograd("attnsel::attend", _differentiate, setup_context=_save)
torch.library.register_autograd("attnsel::attend_randomly", _differentiate, setup_context=_save)
torch.library.register_autograd("attnsel::attend_backward", _differentiate_again)


def attend(
    tensors: Sequence[torch.Tensor | None],
    options: Options,
    layer_id: torch.Tensor | None,
    backend: str,
    segments: Segments | None = None,
    autocast: torch.dtype | None = None,
) -> torch.Tensor:
    """On q, k, v and the mask, for a layer or else on `backend`. Traceable."""
    grad_enabled, offsets = torch.is_grad_enabled(), (None, None, 0, 0, False)
    if segments is not None:
        offsets = (*segments.lengths().values(), segments.may_end_early)  # type: ignore[assignment]
    op = torch.ops.attnsel.attend_randomly if options.dropout_p else torch.ops.attnsel.attend
    out: torch.Tensor = op(
        *tensors,
        layer_id,
        *offsets,
        dropout_p=options.dropout_p,
        is_causal=options.is_causal,
        scale=options.scale,
        enable_gqa=options.enable_gqa,
        exact=options.exact,
        max_error=options.max_error,
        window=options.window,
        ring=options.ring,
        ring_is_uneven=options.ring_is_uneven,
        backend=backend,
        needs_gradient=[x is not None and x.requires_grad and grad_enabled for x in tensors],
        grad_enabled=grad_enabled,
        autocast=autocast,
    )[0]
    return out
