"""Transforms of dtypes, heads, head dims and memory."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F

from attnsel.compat import intercept, state
from attnsel.core.call import Bind, Call, Result, Run, on_each_call
from attnsel.core.spec import CallSpec, dense_strides, dim_order
from attnsel.core.tensors import aligned


@on_each_call
def without_interception(run: Run, call: Call) -> Result:
    with intercept.not_intercepting():
        return run(call)


def cast(compute: torch.dtype, result: torch.dtype, bind: Bind, spec: CallSpec) -> Run:
    """Cast as autocast would, and keep autocast from casting again."""
    strides = [
        each if dtype == compute else dense_strides(shape, dim_order(each))
        for shape, each, dtype in zip(spec.shapes, spec.strides, spec.dtypes, strict=True)
    ]
    names = [f"{x}_{y}" for y in ("strides", "dtype") for x in ("query", "key", "value")]
    fields: dict[str, Any] = dict(zip(names, [*strides, *[compute] * 3], strict=True))
    run = bind(spec._replace(autocast=None, **fields))
    are_cast = set(spec.dtypes) == {compute}

    def transformed(call: Call) -> Result:
        with state.without_autocast():
            if not are_cast:
                kept = call.kept if compute == result else None  # a rounded output will not do
                call = call.with_tensors(*(x.to(compute) for x in call.tensors), kept=kept)
            found = run(call)
        return found if compute == result else found.with_out(found.out.to(result))

    return transformed


def order_output(order: tuple[int, ...], bind: Bind, spec: CallSpec) -> Run:
    """Lay the output's dims out in this order, so that a `view` works as it does after SDPA."""
    run, back = bind(spec), [order.index(dim) for dim in range(4)]

    def transformed(call: Call) -> Result:
        result = run(call)
        ordered = result.out.permute(order)
        if ordered.is_contiguous():
            return result
        return result.with_out(ordered.contiguous().permute(back))

    return transformed


def repeat_kv_heads(bind: Bind, spec: CallSpec) -> Run:
    groups = spec.query_shape[1] // spec.key_shape[1]
    shapes = [(batch, heads * groups, *rest) for batch, heads, *rest in spec.shapes[1:]]
    run = bind(spec.remade([None, *shapes]))

    def transformed(call: Call) -> Result:
        key, value = (x.repeat_interleave(groups, 1) for x in (call.key, call.value))
        return run(call.with_tensors(call.query, key, value, kept=call.kept))

    return transformed


def pad_head_dim(head_dim: int, bind: Bind, spec: CallSpec) -> Run:
    shapes = [None if each[3] == head_dim else (*each[:3], head_dim) for each in spec.shapes]
    run = bind(spec.remade(shapes)._replace(scale=spec.softmax_scale))

    def padded(x: torch.Tensor) -> torch.Tensor:
        return x if x.shape[3] == head_dim else F.pad(x, (0, head_dim - x.shape[3]))

    def transformed(call: Call) -> Result:
        kept = call.kept and call.kept.with_out(padded(call.kept.out))
        result = run(call.with_tensors(*map(padded, call.tensors), kept=kept))
        return result.with_out(result.out[..., : call.value.shape[3]])

    return transformed


@on_each_call
def align(run: Run, call: Call) -> Result:
    return run(call.with_tensors(*map(aligned, call.tensors), kept=call.kept))
