"""The INT8 kernels compile for each GPU, within its shared memory. This needs no GPU."""

import json

import pytest
from packaging.version import Version
from support import ROOT, run_python

triton = pytest.importorskip("triton")
pytestmark = pytest.mark.targets


def parts(kinds, dims=(40, 128, 256)):
    return [f"{kind}:{dim}" for kind in kinds.split() for dim in dims]


AT_128 = parts("backward sparse check", [128])
FLOAT16_SUMS = "portable kernel, float16 sums"
# sm80, sm86 and sm89 share their instructions, but for FP8. So the RTX 3090, which has the least
# shared memory, compiles everything, and the other two compile what is their own.
TARGETS = {
    "H100": (90, 227, "Hopper kernel", [*parts("float16 e4m3"), "int8:128", "edges:128", *AT_128]),
    "GeForce RTX 3090": (
        86, 99, FLOAT16_SUMS, [*parts("float16 int8 check"), *AT_128[:2], "sparse:256", "edges:128"]
    ),
    "GeForce RTX 5090": (120, 99, FLOAT16_SUMS, parts("float16 int8 e4m3", [128, 256]) + AT_128),
    "GeForce RTX 4090": (89, 99, FLOAT16_SUMS, ["float16:128", *parts("e4m3"), "bias:40"]),
    "A100": (80, 163, "portable kernel", ["float16:128"]),
}  # fmt: skip


@pytest.mark.parametrize("gpu", TARGETS)
def test_kernels_compile(gpu):
    target, kilobytes, fastest, wanted = TARGETS[gpu]
    if target == 90 and Version(triton.__version__) < Version("3.6"):
        pytest.skip("the Hopper kernel needs Triton 3.6")
    script = ROOT / "tests" / "compile_for_target.py"
    result = run_python(script, gpu, target, *wanted, TRITON_INTERPRET="0")
    assert result.returncode == 0, result.stderr[-3000:]
    kernels = json.loads(result.stdout)
    assert kernels[0]["variant"] == fastest
    assert {kernel["part"] for kernel in kernels} == set(wanted)
    assert [kernel for kernel in kernels if kernel["shared"] > kilobytes * 1024] == []
    assert [kernel for kernel in kernels if kernel["idle"]] == []
