"""The wait for the first `fast` call of a process: with empty caches, and then with full ones."""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator

import torch

import attnsel


def first_call_seconds() -> float:
    """At Wan 480p's size, with torch and the GPU already started, as in a model's first step."""
    tensors = torch.randn(3, 1, 32760, 12, 128, device="cuda", dtype=torch.bfloat16)
    query, key, value = tensors.transpose(2, 3)
    torch.cuda.synchronize()
    start = time.perf_counter()
    with torch.inference_mode():
        attnsel.attention(query, key, value, backend="fast")
    torch.cuda.synchronize()
    return time.perf_counter() - start


def tables(options: argparse.Namespace) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        caches = {"ATTNSEL_CACHE_DIR": folder, "TRITON_CACHE_DIR": os.path.join(folder, "triton")}
        for title in ("Empty caches", "A later process"):
            seconds = subprocess.check_output(
                [sys.executable, "-m", __name__], env=os.environ | caches
            )
            yield f"{title}: {float(seconds):.1f} s"


if __name__ == "__main__":  # in each new process
    print(first_call_seconds())
