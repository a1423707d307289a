"""attnsel's sparse attention, on its INT8 kernels."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import replace

from attnsel.adapters import int8
from attnsel.core.backend import Backend, Kernel
from attnsel.core.budget import UNLIMITED
from attnsel.core.call import Call, Measured, Passes, Result
from attnsel.core.limits import Reason
from attnsel.core.platform import Platform
from attnsel.core.sparse import Sparse
from attnsel.core.spec import CallSpec

SHORTEST = 8192  # with fewer tokens, sorting them cannot repay its time


def why_unsuited(spec: CallSpec) -> str:
    """The reasons to stay dense that are not among the backend's limits."""
    if spec.queries != spec.keys:
        return "they were cross-attention"
    return f"they had fewer than {SHORTEST} tokens" if spec.keys < SHORTEST else ""


def _other_reasons(platform: Platform, spec: CallSpec) -> Iterator[Reason]:
    yield from int8.triton_reasons(platform, spec)
    if spec.causal and not spec.blocks:
        yield "mask", "the call is causal; sparse reorders the tokens.", "Use fast."


def _for_block(platform: Platform, spec: CallSpec) -> Backend | None:
    """Tokens are sorted within each block, so a small or causal one runs dense."""
    if not spec.causal and spec.keys >= SHORTEST and spec.queries >= SHORTEST // 8:
        return None
    fit = (x for x in int8.fastest_first(platform) if x.usual_error(platform) <= _budget(spec))
    return next(fit, int8.BACKEND)


def _budget(spec: CallSpec) -> float:
    options = spec.sparse or Sparse()
    return options.max_error if options.density is None else spec.max_error or UNLIMITED


def _load(platform: Platform, spec: CallSpec) -> Kernel:
    from attnsel.kernels import verify
    from attnsel.kernels.program import Program
    from attnsel.kernels.sparse.call import attend, is_precise

    options, kernel_key = spec.sparse or Sparse(), int8.kernel_key(spec, "int8")
    variant, source = int8.sound(verify.sparse_variant(kernel_key, is_precise(options)))

    def bind(spec: CallSpec) -> Passes:
        launcher = functools.partial(
            attend, variant=variant, scale=spec.softmax_scale, options=options
        )
        program = Program(launcher, spec.device, *int8.stand_ins(spec))

        def forward(call: Call) -> Result:
            out, densities = program(*call.tensors, call.mask)
            return Result(out, measured=Measured(densities=densities))

        return Passes(forward)

    return replace(int8.kernel(bind, source), grouped_kv=False, skips_tiles=True)


BACKEND = replace(
    int8.FULL_BACKEND,
    name="sparse",
    label="attnsel sparse INT8",
    load=_load,
    max_error=_budget,
    other_reasons=_other_reasons,
    key_bias=False,
    takes_edges=False,
    for_block=_for_block,
    returns_lse=False,
    traceable=False,
    competes="never",
)
