"""attnsel's sparse attention, on the kernel of `int8_full`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from attnsel.adapters import int8
from attnsel.core.backend import Kernel, multiples_of_8
from attnsel.core.limits import Reason
from attnsel.core.platform import Platform
from attnsel.core.progress import announce_wait
from attnsel.core.request import Request, Result
from attnsel.core.sparse import Sparse
from attnsel.core.spec import CallSpec


def _other_reasons(platform: Platform, spec: CallSpec) -> Iterator[Reason]:
    yield from int8.triton_reasons(platform, spec)
    if spec.causal:
        yield "mask", "the call is causal; sparse reorders the tokens.", "Use fast."


def _load(platform: Platform, spec: CallSpec) -> Kernel:
    announce_wait(spec.device.type)
    from attnsel.sparse import call

    call.verify(int8.kernel_key(spec, "int8")._replace(masked=True))

    def run(request: Request) -> Result:
        keep = int8.kept_keys(request)
        options = request.sparse or Sparse()
        out, *measured = call.attend(*request.tensors, keep, request.softmax_scale, options)
        if request.note_sparsity is not None:
            request.note_sparsity(*measured)
        return Result(out)

    return Kernel(
        run, "portable kernel", multiples_of_8(256), grouped_kv=False, zeroes_empty_rows=True
    )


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
