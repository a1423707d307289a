"""Compile every INT8 kernel for one GPU without a GPU, and print what each needs as JSON."""

import json
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget

from attnsel.kernels import variants

name, capability = sys.argv[1], divmod(int(sys.argv[2]), 10)
compiled = []


class AbsentDriver:
    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", int(sys.argv[2]), 32)


def compile_only(self, *args, grid, warmup, run=triton.JITFunction.run, **options):
    compiled.append(run(self, *args, grid=grid, warmup=True, **options))


triton.runtime.driver.set_active(AbsentDriver())
triton.JITFunction.run = compile_only
results = []
# Each head dim also takes one of the forms that are compiled separately.
for dim, dtype, causal, masked in [
    (40, torch.float16, True, False),
    (128, torch.bfloat16, False, True),
    (256, torch.bfloat16, False, False),
]:
    tensor = torch.zeros(1, 2, 16, dim, dtype=dtype)
    keep = torch.ones(1, 16, dtype=torch.bool) if masked else None
    for fp8 in [False, True][: 1 + (capability >= (8, 9))]:
        choices = variants.variants(variants.GpuInfo(name, capability, 128), dim, fp8)
        for variant in choices[: 2 if dim == 128 else 1]:  # the fallback at one size is enough
            compiled.clear()
            variant(tensor, tensor, tensor, keep, causal, 1.0)
            shared = max(kernel.metadata.shared for kernel in compiled)
            assert all(kernel.asm["cubin"] for kernel in compiled)
            results.append({"variant": variant.name, "dim": dim, "fp8": fp8, "shared": shared})
print(json.dumps(results))
