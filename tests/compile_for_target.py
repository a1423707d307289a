"""Compile kernels for one GPU without a GPU, and print what each needs as JSON.

The arguments are its name, its capability, and parts such as int8:128 or sparse:256.
"""

import functools
import json
import re
import sys

import torch

from attnsel import Sparse
from attnsel.kernels.backward.variants import variants_after
from attnsel.kernels.check import gradients, outputs
from attnsel.kernels.check.scheme import Rules
from attnsel.kernels.forward import variants
from attnsel.kernels.sparse import call
from benchmarks.shared.cross_compile import compiled_by


def compile_for(gpu, variant, head_dim, dtype, causal, masked, lse=False, backward=False):
    """The kernels of one call. Attention's are last."""
    tensor = torch.empty(1, 2, 16, head_dim, dtype=dtype, device="meta")
    shape = (1, 1, 16, 6) if masked is torch.int32 else (1, 1, 1, 16)
    kind = torch.bool if masked is True else masked
    keep = torch.empty(shape, dtype=kind, device="meta") if masked else None
    options = {"causal": causal, "scale": 1.0}

    def train(program, *inputs):
        results = variant.forward(program, *inputs, **options, lse=True)
        fastest = variants_after(
            variant, deterministic=head_dim == 40 and not variant.gpu.has_wgmma
        )[0]
        fastest.backward(program, *inputs, *results, tensor, **options)

    sample = functools.partial(variant.forward, **options, lse=lse)
    return compiled_by(gpu, train if backward else sample, tensor, tensor, tensor, keep)


def compile_check(gpu, head_dim, dtype, causal, masked):
    """The largest head dim takes a bias, which needs the most shared memory."""
    x, lse = torch.empty(1, 2, 16, head_dim, dtype=dtype, device="meta"), None
    mask = torch.empty(1, 1, 1, 16, dtype=torch.bool, device="meta") if masked else None
    if head_dim == 256:
        mask = torch.empty(1, 1, 16, 16, dtype=dtype, device="meta")
    else:
        lse = torch.empty(1, 2, 16, device="meta")
    rules, inputs = Rules(0.05, 1.0, causal, causal, masked), (x, x, x, mask, x, lse)
    compiled = compiled_by(gpu, functools.partial(outputs.mend, gpu, rules), *inputs)
    if head_dim == 128:
        compiled += compiled_by(
            gpu, functools.partial(gradients.mend, gpu, rules), *inputs, *[x] * 4
        )
    return compiled


def idle_barriers(kernel):
    """Those that no warpgroup is given, so that Triton may reuse their memory."""
    code = kernel.asm["ttgir"]
    made = re.findall(r"(%\w+) = ttg.local_alloc .*x1xi64", code)
    assert bool(made) == ("init_barrier" in code)
    given = re.findall(r"%\w+", "".join(re.findall(r"ttg.warp_specialize\((.*?)\)", code)))
    return [name for name in made if name not in given]


def note(part, variant, compiled):
    assert compiled and all(kernel.asm["cubin"] for kernel in compiled)
    shared = max(kernel.metadata.shared for kernel in compiled)
    idle = [name for kernel in compiled for name in idle_barriers(kernel)]
    results.append({"part": part, "variant": variant, "shared": shared, "idle": idle})


gpu = variants.GpuInfo(sys.argv[1], divmod(int(sys.argv[2]), 10), 128)
results = []
# Each head dim also takes one of the forms that are compiled separately: dtype, causal and masked.
FORMS = {
    40: (torch.float16, True, False),
    128: (torch.bfloat16, False, True),
    256: (torch.bfloat16, False, False),
}
for part in sys.argv[3:]:
    kind, dim = part.split(":")[0], int(part.split(":")[1])
    if kind == "check":
        note(part, "", compile_check(gpu, dim, *FORMS[dim]))
    elif kind in ("edges", "bias"):
        variant = variants.variants(gpu, dim, "float16" if gpu.has_wgmma else "int8")[0]
        mask = torch.int32 if kind == "edges" else torch.float32
        note(part, "", compile_for(gpu, variant, dim, torch.bfloat16, False, mask, backward=True))
    elif kind == "backward":
        variant = variants.variants(gpu, dim, "float16" if gpu.has_wgmma else "int8")[0]
        note(part, "", compile_for(gpu, variant, dim, *FORMS[dim], backward=True))
    elif kind == "sparse":
        tensor = torch.empty(1, 2, 1600, dim, dtype=torch.bfloat16, device="meta")
        options = dict(variant=call.choices(gpu, dim, False)[0], scale=1.0, options=Sparse())
        launcher = functools.partial(call.attend, **options)
        note(part, "", compiled_by(gpu, launcher, tensor, tensor, tensor, None))
    else:  # the fallback at one size is enough
        for variant in variants.variants(gpu, dim, kind)[: 2 if dim == 128 else 1]:
            note(part, variant.name, compile_for(gpu, variant, dim, *FORMS[dim], lse=dim == 40))
print(json.dumps(results))
