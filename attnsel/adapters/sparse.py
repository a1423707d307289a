"""attnsel's sparse attention, on its INT8 kernels."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from attnsel.adapters import int8
from attnsel.core.backend import Kernel, multiples_of_8
from attnsel.core.limits import Reason
from attnsel.core.platform import Platform
from attnsel.core.progress import announce_wait
from attnsel.core.request import Request, Result
from attnsel.core.sparse import Sparse
from attnsel.core.spec import CallSpec

if TYPE_CHECKING:
    from attnsel.kernels.forward.variants import Variant


def _other_reasons(platform: Platform, spec: CallSpec) -> Iterator[Reason]:
    yield from int8.triton_reasons(platform, spec)
    if spec.causal:
        yield "mask", "the call is causal; sparse reorders the tokens.", "Use fast."


def _load(platform: Platform, spec: CallSpec) -> Kernel:
    announce_wait(spec.device.type)
    from attnsel.kernels.sparse import call

    kernel_key = int8.kernel_key(spec, "int8")

    def variant_for(options: Sparse) -> tuple[Variant, str]:
        variant, failures = call.verified_variant(kernel_key, call.is_precise(options))
        if variant is None:
            raise RuntimeError("; ".join(failures))
        return variant, ", since ".join([variant.name, *failures])

    def run(request: Request) -> Result:
        options = request.sparse or Sparse()
        arguments = (*request.tensors, int8.kept_keys(request), request.softmax_scale, options)
        out, *measured = call.attend(variant_for(options)[0], *arguments)
        if request.note_sparsity is not None:
            request.note_sparsity(*measured)
        return Result(out)

    source = variant_for(Sparse())[1]
    return Kernel(run, source, multiples_of_8(256), grouped_kv=False, zeroes_empty_rows=True)


BACKEND = replace(
    int8.FULL_BACKEND,
    name="sparse",
    label="attnsel sparse INT8",
    load=_load,
    other_reasons=_other_reasons,
    returns_lse=False,
    traceable=False,
    competes="never",
)
