"""The unedited blocks of four video models that call flash-attn or SageAttention directly.

They run when ATTNSEL_TEST_RESEARCH names a folder that holds their checkouts.
"""

import json
import os
from pathlib import Path

import pytest
from support import DEVICE
from test_run import TESTS, run

FOLDER = os.environ.get("ATTNSEL_TEST_RESEARCH")


@pytest.mark.skipif(not FOLDER, reason="ATTNSEL_TEST_RESEARCH names no folder")
@pytest.mark.parametrize(
    ("project", "packages", "limit"),
    [
        ("Wan2.2", "flash_attn", 0.01),  # it and SeedVR cast to bfloat16
        ("HunyuanVideo", "flash_attn", 1e-4),
        ("FramePack", "flash_attn", 1e-4),
        ("FramePack", "flash_attn,sageattention,xformers", 1e-4),
        ("SeedVR", "flash_attn", 0.01),
    ],
)
def test_the_block_and_its_gradient_match_float64(project, packages, limit):
    # Wan asserts that its tensors are on a GPU.
    optimize = "1" if (project, DEVICE) == ("Wan2.2", "cpu") else ""
    program = [TESTS / "research_blocks.py", Path(FOLDER, project)]
    result = run("--provide", packages, *program, PYTHONOPTIMIZE=optimize)
    assert result.returncode == 0, result.stderr[-4000:]
    right, wrong = json.loads(result.stdout.splitlines()[-1])
    assert right < limit < wrong / 3
    assert "not routed" not in result.stderr
