"""References and small helpers shared by the tests."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

import attnsel
from attnsel.adapters import registry, sage

LOSSY_ERROR = {"int8": 0.016, "int8_fp8": 0.05, "int8_full": 0.022, "kitchen": 0.025, "sage3": 0.3}
LOSSY_ERROR |= {"int8_train": 0.03, "sparse": 0.05}
LOSSY_ERROR |= {each.name: 0.05 for each in (sage.BACKEND, *sage.NAMED_KERNELS)}
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ROOT = Path(__file__).parent.parent


def every_backend(exact_only=False):
    """As parameters, so that a backend that cannot run here shows as skipped."""
    names = [each.name for each in registry.BUILT_IN if each.exact or not exact_only]
    names = [name for name in names if name != "sparse"]  # it leaves such short calls to fast
    reasons = {name: " ".join(each.reason for each in attnsel.check(name)) for name in names}
    return [
        pytest.param(name, marks=pytest.mark.skipif(bool(reason), reason=reason))
        for name, reason in reasons.items()
    ]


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


def math_lse(query, key, mask=None, *, is_causal=False, scale=None, enable_gqa=False):
    key = key.repeat_interleave(query.shape[-3] // key.shape[-3], -3)
    logits = (
        query.double() @ key.double().mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    )
    if mask is not None:
        logits = logits + (mask.double().log() if mask.dtype == torch.bool else mask)
    if is_causal:
        logits = logits + torch.ones_like(logits).tril().log()
    empty = (logits == -torch.inf).all(-1, keepdim=True)
    return logits.masked_fill(empty, 0).logsumexp(-1).masked_fill(empty[..., 0], -torch.inf)


def error(actual, expected):
    """Relative L2 error, or the absolute one where zeros are expected."""
    assert actual.shape == expected.shape
    actual, expected = actual.detach().double(), expected.detach().double()
    size = expected.norm()
    return ((actual - expected).norm() / (size if size > 1e-12 else 1)).item()


def results(function, tensors, mask, options, gradient):
    """The output, then the gradients if `gradient` is given."""
    leaves = [x.detach().requires_grad_(gradient is not None) for x in tensors]
    output = function(*leaves, mask, **options)
    if gradient is None:
        return [output]
    return [output, *torch.autograd.grad(output, leaves, gradient.to(output.dtype))]


def assert_matches_float64(name, tensors, mask, options, training):
    dtype, before = tensors[0].dtype, [x.clone() for x in (*tensors, *[mask] * (mask is not None))]
    shape = math_attention(*tensors, mask, **options).shape
    gradient = torch.randn(shape, device=DEVICE).to(dtype) if training else None
    routed = {**options, "backend": name}
    actual = results(attnsel.attention, tensors, mask, routed, gradient)
    repeated = results(attnsel.attention, tensors, mask, routed, gradient)
    expected = results(math_attention, [x.double() for x in tensors], mask, options, gradient)

    assert actual[0].dtype == dtype
    assert all(torch.equal(a, b) for a, b in zip(before, (*tensors, mask), strict=False))
    limit = LOSSY_ERROR.get(name) or torch.finfo(dtype).eps * (1.5 if dtype.itemsize == 2 else 100)
    for part, got, wanted in zip(("output", "dq", "dk", "dv"), actual, expected, strict=False):
        assert error(got, wanted) < limit, part
    assert error(repeated[0], expected[0]) < limit, "a repeated call, on its cached plan"
    assert not actual[0][(expected[0] == 0).all(-1)].any(), "a row with no key must be zeros"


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


def install(folder, distribution, version, files):
    metadata = f"Metadata-Version: 2.1\nName: {distribution}\nVersion: {version}\n"
    files = {**files, f"{distribution.replace('-', '_')}-{version}.dist-info/METADATA": metadata}
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def clustered(length, heads=1, dim=64, noise=0.25):
    """Tokens of 40 kinds in a subspace, shuffled. A query attends to the keys of its own kind."""
    kinds = torch.randint(40, (length,))
    centres, values = torch.randn(2, heads, 40, dim)
    tensors = [
        x[:, kinds] + noise * torch.randn(heads, length, dim) for x in (centres, centres, values)
    ]
    for x in tensors[:2]:
        x[..., 40:] *= 0.1
    return [x[None].to(DEVICE, torch.bfloat16) for x in tensors]
