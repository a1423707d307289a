"""The INT8 kernels compile for each GPU, within its shared memory. This needs no GPU."""

import json

import pytest
from packaging.version import Version
from support import ROOT, run_python

triton = pytest.importorskip("triton")
pytestmark = pytest.mark.targets


@pytest.mark.parametrize(
    ("gpu", "target", "kilobytes", "fastest"),
    [
        ("H100", 90, 227, "Hopper kernel"),
        ("GeForce RTX 5090", 120, 99, "portable kernel, float16 sums"),
        ("GeForce RTX 4090", 89, 99, "portable kernel, float16 sums"),
        ("GeForce RTX 3090", 86, 99, "portable kernel, float16 sums"),
        ("A100", 80, 163, "portable kernel"),
    ],
)
def test_kernels_compile(gpu, target, kilobytes, fastest):
    if target == 90 and Version(triton.__version__) < Version("3.6"):
        pytest.skip("the Hopper kernel needs Triton 3.6")
    script = ROOT / "tests" / "compile_for_target.py"
    result = run_python(script, gpu, target, TRITON_INTERPRET="0")
    assert result.returncode == 0, result.stderr[-3000:]
    kernels = json.loads(result.stdout)
    assert kernels[0]["variant"] == fastest
    assert {"bwd_kernel_dkv", "on tile lists", "check"} <= {kernel["variant"] for kernel in kernels}
    assert any(kernel["values"] == "e4m3" for kernel in kernels) == (target >= 89)
    assert [kernel for kernel in kernels if kernel["shared"] > kilobytes * 1024] == []
    assert [kernel for kernel in kernels if kernel["idle"]] == []
