"""Compile every INT8 kernel for one GPU without a GPU, and print what each needs as JSON."""

import functools
import json
import sys

import torch
from cross_compile import compile_for

from attnsel.kernels import variants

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
(variant,) = variants.variants(gpu, 128, "int8")
lists = torch.zeros(2, 2, 1, dtype=torch.int32).unbind()
variant = variant._replace(attend=functools.partial(variant.attend, tile_lists=lists))
kernel = compile_for(gpu, variant, 128, torch.bfloat16, False, True, lse=True)[-1]
results.append({"variant": "on tile lists", "values": "int8", "shared": kernel.metadata.shared})
print(json.dumps(results))
