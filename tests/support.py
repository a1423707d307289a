"""References and small helpers shared by the tests."""

import os
import subprocess
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ROOT = Path(__file__).parent.parent


def random_qkv(batch=2, heads=2, queries=50, keys=77, dim=64, dtype=torch.bfloat16, **sizes):
    """[B, H, S, D] views of [B, S, H, D] tensors."""
    kv_heads, device = sizes.get("kv_heads", heads), sizes.get("device", DEVICE)
    shapes = [
        (queries, heads, dim),
        (keys, kv_heads, dim),
        (keys, kv_heads, sizes.get("value_dim", dim)),
    ]
    return [torch.randn(batch, *shape, device=device).to(dtype).transpose(1, 2) for shape in shapes]


def math_attention(query, key, value, attn_mask=None, *, dtype=torch.float64, **options):
    """SDPA's math kernel. Like the fused kernels, this takes a mask beside is_causal."""
    if attn_mask is not None and options.pop("is_causal", False):
        attn_mask = attn_mask & attn_mask.new_ones(query.shape[-2], key.shape[-2]).tril()
    if attn_mask is not None and attn_mask.is_floating_point():
        attn_mask = attn_mask.to(dtype)
    with sdpa_kernel(SDPBackend.MATH):
        tensors = (x.to(dtype) for x in (query, key, value))
        return F.scaled_dot_product_attention(*tensors, attn_mask, **options)


def error(actual, expected):
    """Relative L2 error, or the absolute one where zeros are expected."""
    assert actual.shape == expected.shape
    actual, expected = actual.detach().double(), expected.detach().double()
    size = expected.norm()
    return ((actual - expected).norm() / (size if size > 1e-12 else 1)).item()


def scaled_query(factor):
    def attention(query, *args, **kwargs):
        return F.scaled_dot_product_attention(query * factor, *args, **kwargs)

    return attention


class ScaledQuery(TorchFunctionMode):
    """What backend x2 or x3 should do to a model, done without attnsel."""

    def __init__(self, factor):
        self.factor, self.calls = factor, 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if func is not F.scaled_dot_product_attention:
            return func(*args, **kwargs)
        self.calls += 1
        query, *rest = args or [kwargs.pop("query")]
        return func(query * self.factor, *rest, **kwargs)


def run_python(*arguments, paths=(), **variables):
    """A fresh interpreter that imports this checkout, with `paths` ahead of everything."""
    search = [*map(str, paths), str(ROOT), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, search)), **variables}
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=environment,
        capture_output=True,
        text=True,
        timeout=840,
        check=False,
    )
