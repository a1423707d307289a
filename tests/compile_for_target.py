"""Compile every INT8 kernel for one GPU without a GPU, and print what each needs as JSON."""

import functools
import json
import sys

import torch
from cross_compile import compile_for, compiled_by

from attnsel import Sparse
from attnsel.kernels import variants
from attnsel.sparse import call, order

gpu = variants.GpuInfo(sys.argv[1], divmod(int(sys.argv[2]), 10), 128)
results = []
# Each head dim also takes one of the forms that are compiled separately.
for dim, dtype, causal, masked in [
    (40, torch.float16, True, False),
    (128, torch.bfloat16, False, True),
    (256, torch.bfloat16, False, False),
]:
    for values in ["float16", "int8", "e4m3"][: 2 + (gpu.capability >= (8, 9))]:
        choices = variants.variants(gpu, dim, values)
        for variant in choices[: 2 if dim == 128 else 1]:  # the fallback at one size is enough
            compiled = compile_for(gpu, variant, dim, dtype, causal, masked, lse=causal)
            shared = max(kernel.metadata.shared for kernel in compiled)
            assert all(kernel.asm["cubin"] for kernel in compiled)
            results.append({"variant": variant.name, "values": values, "shared": shared})
    if dim == 128 or (dim < 128 and gpu.capability == (8, 9)):
        variant = variants.variants(gpu, dim, "float16")[0]
        compiled = compile_for(gpu, variant, dim, dtype, causal, masked, backward=True)
        shared = max(kernel.metadata.shared for kernel in compiled)
        results.append({"variant": compiled[-1].name, "values": "float16", "shared": shared})
order.gpu_of = lambda device: gpu
for dim in (128, 256)[: 1 + (gpu.capability == (8, 6))]:
    variant, tensor = call.choices(gpu, dim, False)[0], torch.zeros(1, 2, 1600, dim).bfloat16()
    arguments = (variant, tensor, tensor, tensor, None, 1.0, Sparse())
    compiled = compiled_by(gpu, functools.partial(call.attend, *arguments))
    shared = max(kernel.metadata.shared for kernel in compiled)
    results.append({"variant": "on tile lists", "values": "int8", "shared": shared})
print(json.dumps(results))
