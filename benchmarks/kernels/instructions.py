"""The instructions in the portable kernel's inner loop, compiled for GeForce cards without one."""

from __future__ import annotations

import argparse
import functools
import re
import subprocess
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import triton

from attnsel.core.text import table
from attnsel.kernels.forward import portable, variants
from attnsel.kernels.scheme import ValueFormat
from benchmarks.shared.cross_compile import compiled_by

CARDS = {"GeForce RTX 3090": (8, 6), "GeForce RTX 4090": (8, 9), "GeForce RTX 5090": (12, 0)}
FORMATS: dict[str, ValueFormat] = {"int8_full": "int8", "int8_fp8": "e4m3", "int8": "float16"}
_CUOBJDUMP = Path(triton.__file__).parent / "backends" / "nvidia" / "bin" / "cuobjdump"


def disassemble(kernel: Any) -> str:
    with tempfile.NamedTemporaryFile() as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [str(_CUOBJDUMP), "-sass", "-res-usage", file.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def inner_loop(listing: str) -> Counter[str]:
    """The opcodes of the first loop that multiplies matrices, which is over unmasked tiles."""
    lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(?:@\S+ )?(\w+)([^;]*);", listing)
    for end, opcode, operands in lines:
        if opcode == "BRA":
            first, last = int(re.findall(r"0x\w+", operands)[-1], 16), int(end, 16)
            body = Counter(each for at, each, _ in lines if first <= int(at, 16) <= last)
            if body["IMMA"]:
                return body
    raise ValueError("the kernel has no loop of matrix instructions")


def _row(card: str, backend: str, head_dim: int) -> list[str]:
    gpu = variants.GpuInfo(card, CARDS[card], 128)
    variant = variants.variants(gpu, head_dim, FORMATS[backend])[0]
    x = torch.empty(1, 2, 16, head_dim, dtype=torch.bfloat16, device="meta")
    launcher = functools.partial(variant.forward, causal=False, scale=1.0)
    kernel = compiled_by(gpu, launcher, x, x, x, None)[-1]
    listing = disassemble(kernel)
    loop, shape = inner_loop(listing), portable.tiling(False, head_dim, FORMATS[backend])
    units = shape.rows // shape.warps / 16 * shape.keys / 64
    registers, stack = re.findall(r"REG:(\d+) STACK:(\d+)", listing)[0]
    counts = (f"{loop.total() / units:.0f}", str(loop["LDL"] + loop["STL"]))
    return [card, backend, *counts, registers, stack, f"{kernel.metadata.shared / 1024:.0f}"]


def tables(options: argparse.Namespace) -> Iterator[str]:
    rows = [
        _row(card, backend, head_dim=128)
        for card, capability in CARDS.items()
        for backend in FORMATS
        if backend != "int8_fp8" or capability >= (8, 9)
    ]
    headings = ["Card", "Backend", "For 16 x 64 scores", "Spills in the loop", "Registers"]
    yield table([*headings, "Stack", "Shared KB"], rows)
