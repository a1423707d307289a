"""attnsel's own kernels as one op, which a tracer can record and a CUDA graph can replay."""

from __future__ import annotations

import torch

from attnsel.adapters import registry
from attnsel.compat import state
from attnsel.core.backend import Backend
from attnsel.core.cache import plans
from attnsel.core.call import Call, Measured, Options, Result, Run
from attnsel.core.errors import UsageError
from attnsel.core.spec import CallSpec, dense_strides, dim_order
from attnsel.core.tensors import with_strides
from attnsel.planning.budget import Budget
from attnsel.planning.candidates import candidates_of
from attnsel.planning.describe import Conditions, describe, key_of
from attnsel.planning.normalise import validate

_PLAIN = Conditions()


def _out_strides(query: torch.Tensor) -> tuple[int, ...]:
    return dense_strides(query.shape, dim_order(query.stride()))


def _is_kernels_bias(spec: CallSpec) -> bool:
    form = spec.mask and (spec.mask.shape, spec.mask.dtype)
    return spec.has_key_bias and form == ((spec.query_shape[0], 1, 1, spec.keys), torch.float32)


def _record(backend: str, call: Call, options: Options) -> Run:
    """A trace can be run on any tensors, and the kernels read raw memory."""
    validate(call, options)
    spec = describe(call, options, _PLAIN)._replace(autocast=None, max_error=options.max_error)
    fits = spec.key_shape == spec.value_shape and spec.key_shape[0] == spec.query_shape[0]
    fits &= len(set(spec.dtypes)) == 1 and spec.head_dim % 8 == 0
    fits &= spec.mask_kind != "dense" or _is_kernels_bias(spec)
    with state.isolated():
        found, _ = candidates_of(registry.backend_named(backend), spec)
        if not (found and fits and spec.scores):
            raise UsageError(f"This graph was traced for other tensors than {spec.shapes}.")
        forward, budget = found[0].kernel.bind(spec).forward, Budget(found[0].kernel)
        return budget.around(forward, spec)


@torch.library.custom_op("attnsel::kernel", mutates_args=())
def _kernel(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None,
    backend: str,
    is_causal: bool,
    scale: float,
    max_error: float,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The output and the check's verdicts. The other transforms are in the graph already."""
    call, options = (
        Call(query, key, value, mask),
        Options(0.0, is_causal, scale, True, max_error=max_error),
    )
    plan_key = (backend, key_of(call, options, _PLAIN))
    run: Run | None = plans.get(plan_key)
    if run is None:
        run = _record(backend, call, options)
        plans.put(plan_key, run)
    result = run(call)
    assert result.measured is not None and result.measured.verdicts is not None
    return with_strides(result.out, _out_strides(query)), result.measured.verdicts


@_kernel.register_fake
def _shapes(query: torch.Tensor, *_: object) -> tuple[torch.Tensor, torch.Tensor]:
    verdicts = query.new_empty(query.shape[0] * query.shape[1], 2, dtype=torch.float32)
    return query.new_empty_strided(query.shape, _out_strides(query)), verdicts


def bind(backend: Backend, spec: CallSpec) -> Run:
    options = (backend.name, spec.causal, spec.softmax_scale, spec.max_error)

    def run(call: Call) -> Result:
        out, verdicts = _kernel(*call.tensors, call.mask, *options)
        # Another tracer's tensors are of no use to the report.
        return Result(out, measured=Measured(verdicts) if spec.in_graph else None)

    return run
