"""The adapters of optional packages, without a GPU: their calls, and packages that are broken."""

import ast
import dataclasses
import functools
import os
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest
import stand_ins
import torch
from support import error, math_attention, math_lse, random_qkv, results, run_python
from torch.utils.checkpoint import checkpoint

import attnsel
from attnsel import Gpu, Package, Platform
from attnsel.adapters import registry
from attnsel.core.spec import CallSpec

# The backend, the stand-in, and the module's other members.
PACKAGES = {
    "flash2": ("flash", stand_ins.flash2, {}),
    "flash3": ("flash3", stand_ins.flash3, {}),
    "flash3-old": ("flash3", stand_ins.flash_with_tuple, {}),
    "flash4": ("flash4", stand_ins.flash_with_tuple, {}),
    "xformers": ("xformers", stand_ins.memory_efficient_attention,
                 {"LowerTriangularMask": stand_ins.LowerTriangularMask}),
    "sage1": ("sage", stand_ins.sage1, {}),
    "sage2-early": ("sage", stand_ins.early_sage2, {"sageattn_qk_int8_pv_fp16_cuda": None}),
    "sage2": ("sage", stand_ins.sage2, {"sageattn_qk_int8_pv_fp16_cuda": None}),
    "sage2-named": ("sage_fp16_cuda", stand_ins.unfilled_sage2, {}),
    "sage3": ("sage3", stand_ins.sage3, {}),
    "kitchen": ("kitchen", stand_ins.kitchen, {"int8_attention_is_available": bool}),
}  # fmt: skip
# Where each real function is defined, in the archives that .ci/run downloads.
SOURCES = {
    "flash2": ("flash_attn-*.tar.gz", "/flash_attn/flash_attn_interface.py"),
    "flash3": ("flash_attn-*.tar.gz", "/hopper/flash_attn_interface.py"),
    "flash4": ("flash_attn_4-*.whl", "flash_attn/cute/interface.py"),
    "xformers": ("xformers-*.whl", "xformers/ops/fmha/__init__.py"),
    "sage1": ("sageattention-*.whl", "sageattention/core.py"),
}
VARLEN = "flash_attn_varlen_func"
BACKWARDS = ("_flash_attn_backward", "_flash_attn_varlen_backward")
XFORMERS_PASSES = [f"memory_efficient_attention_{x}" for x in ("forward_requires_grad", "backward")]
PADDING = (torch.arange(77) % torch.tensor([[3], [5]]) > 0)[:, None, None]
CALLS = {
    "ragged": ({}, {}),
    "few-keys": ({"keys": 12}, {}),
    "scale": ({"dim": 20}, {"scale": 0.4}),
    "grouped": ({"heads": 4, "kv_heads": 2}, {"enable_gqa": True}),
    "narrow-value": ({"value_dim": 16}, {}),
    "causal-more-keys": ({}, {"is_causal": True}),
    "causal-more-queries": ({"queries": 100}, {"is_causal": True}),
    "padding": ({}, {"attn_mask": PADDING}),
    "padding-grouped": (
        {"heads": 4, "dim": 20, "kv_heads": 2},
        {"attn_mask": PADDING, "enable_gqa": True},
    ),
}


def adapter_for(package, monkeypatch, calls):
    name, function, members = PACKAGES[package]
    backend = registry.backend_named(name)
    (requirement,) = backend.requirements

    def spy(name, function):
        return lambda *args, **kwargs: (
            calls.append((name, args, kwargs)) or function(*args, **kwargs)
        )

    functions = {requirement.attribute: function, VARLEN: stand_ins.varlen(function)}
    if package == "sage2-named":
        functions = {"sageattn_qk_int8_pv_fp16_cuda": function}
        monkeypatch.setitem(sys.modules, "sageattention._qattn_sm80", stand_ins.module())
    module = stand_ins.module(**members, **{n: spy(n, each) for n, each in functions.items()})
    if package == "xformers":
        vars(module).update({n: spy(n, getattr(stand_ins, n)) for n in XFORMERS_PASSES})
    if package == "flash2":
        backwards = {f"_wrapped{n}": spy(n, stand_ins.flash2_backward) for n in BACKWARDS}
        module.flash_attn_interface = stand_ins.module(**backwards)
    if package == "flash3":
        module._flash_attn_backward = spy(BACKWARDS[0], stand_ins.flash3_backward)
        module._flash_attn_backward.register_fake = None
    monkeypatch.setitem(sys.modules, requirement.module, module)
    installed = [Package(requirement.distribution, "1.0.6" if package == "sage1" else "2.2.0")]
    platform = Platform(accelerator="cuda", gpus=[Gpu("A10", (8, 6))], packages=installed)
    limits = dataclasses.replace(backend.limits(platform, CallSpec()), devices=None)
    registry._backends[name] = dataclasses.replace(
        backend,
        limits=lambda *_: limits,
        load=lambda _, spec: backend.load(platform, spec),
        requirements=(),
        other_reasons=None,
    )
    return functools.partial(attnsel.attention, backend=name)


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("package", PACKAGES)
def test_the_adapter_neutralises_its_packages_traps(package, call, monkeypatch):
    sizes, options = CALLS[call]
    query, key, value = random_qkv(**sizes, device="cpu")
    key, value, calls = key + 1, value * 1e5, []
    original_key = key.clone()
    output = adapter_for(package, monkeypatch, calls)(query, key, value, **options)
    assert calls
    assert torch.equal(key, original_key)
    assert error(output, math_attention(query, key, value, **options)) < 0.01


def test_flash_attn_gives_its_log_sum_exp(monkeypatch):
    query, key, value = random_qkv(device="cpu")
    lse = adapter_for("flash2", monkeypatch, [])(query, key, value, PADDING, return_lse=True)[1]
    assert error(lse, math_lse(query, key, PADDING)) < 1e-5


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize(
    ("package", "passes"),
    [("flash2", 1), ("flash2", 2), ("flash3", 1), ("flash3-old", 2), ("xformers", 1)],
)
def test_a_package_with_a_backward_to_call_runs_one_forward(package, passes, call, monkeypatch):
    def checkpointed(*arguments, **options):
        return checkpoint(attend, *arguments, use_reentrant=False, **options)

    monkeypatch.setenv("ATTNSEL_KEEP_OUTPUTS", "device")
    (sizes, options), calls = CALLS[call], []
    attend, tensors = adapter_for(package, monkeypatch, calls), random_qkv(**sizes, device="cpu")
    if (package, passes) == ("flash2", 2):  # before version 2.7
        del sys.modules["flash_attn"].flash_attn_interface
    gradient = torch.randn_like(attend(*tensors, **options))
    once, calls[:] = len(calls), []
    options = dict(options)
    arguments = (tensors, options.pop("attn_mask", None), options, gradient)
    actual, expected = (results(f, *arguments) for f in (checkpointed, math_attention))
    assert max(map(error, actual, expected)) < 0.012
    assert sum("backward" not in name for name, *_ in calls) == once * passes


def test_a_sage_whose_kernel_launches_nothing_is_refused(monkeypatch):
    monkeypatch.setitem(PACKAGES, "dead", ("sage", lambda q, *_, **__: torch.zeros_like(q), {}))
    with pytest.raises(attnsel.UnsupportedError, match="a small call gave a wrong result"):
        adapter_for("dead", monkeypatch, [])(*random_qkv(device="cpu"))


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("masking", ["none", "causal", "bool", "bias"])
def test_flex_gets_each_kind_of_mask(masking):
    from attnsel.adapters.flex_kernel import attend

    tensors, causal = random_qkv(dtype=torch.float32, device="cpu"), masking == "causal"
    mask = {"bool": PADDING, "bias": torch.randn(50, 77)}.get(masking)
    output = attend(*tensors, None if mask is None else mask.expand(2, 2, 50, 77), causal, 0.2)
    assert error(output, math_attention(*tensors, mask, is_causal=causal, scale=0.2)) < 1e-5


def real_source(pattern, ending):
    (path,) = Path(os.environ["ATTNSEL_TEST_ARCHIVES"]).glob(pattern)
    if path.suffix == ".whl":
        return zipfile.ZipFile(path).read(ending)
    with tarfile.open(path) as archive:
        return archive.extractfile(next(m for m in archive if m.name.endswith(ending))).read()


@pytest.mark.skipif("ATTNSEL_TEST_ARCHIVES" not in os.environ, reason="see docs/architecture.md")
@pytest.mark.parametrize("mask", [None, PADDING], ids=["unmasked", "padded"])
@pytest.mark.parametrize("package", SOURCES)
def test_the_call_fits_the_real_signature(package, mask, monkeypatch):
    calls = []
    adapter_for(package, monkeypatch, calls)(*random_qkv(device="cpu"), mask)
    name, args, kwargs = calls[-1]
    assert (name == VARLEN) == (mask is not None and "flash" in package)
    definitions = ast.parse(real_source(*SOURCES[package])).body
    (real,) = (each.args for each in definitions if getattr(each, "name", None) == name)
    named = [each.arg for each in real.args + real.kwonlyargs]
    assert [each[0] for each in named[: len(args)]] == ["q", "k", "v"]
    assert set(kwargs) <= set(named[3:])  # by name, since **kwargs would swallow a wrong one


@pytest.mark.skipif("ATTNSEL_TEST_ARCHIVES" not in os.environ, reason="see docs/architecture.md")
@pytest.mark.parametrize("mask", [None, PADDING], ids=["unmasked", "padded"])
def test_the_backward_fits_flash_attns_real_signature(mask, monkeypatch):
    calls, tensors = [], random_qkv(device="cpu")
    results(adapter_for("flash2", monkeypatch, calls), tensors, mask, {}, tensors[0])
    (name, args, kwargs), source = calls[-1], real_source(*SOURCES["flash2"])
    assert name == BACKWARDS[mask is not None] and f"_wrapped{name} = ".encode() in source
    (real,) = (each.args for each in ast.parse(source).body if getattr(each, "name", None) == name)
    required = [each.arg for each in real.args[: -len(real.defaults)]]
    assert " ".join(required[: len(args)]) == "dout q k v out softmax_lse dq dk dv"
    assert set(kwargs) == set(required[len(args) :])


def test_no_optional_package_is_imported_until_its_backend_is_asked_for(tmp_path):
    for name in ("sageattention", "xformers", "flash_attn", "flash_attn_interface"):
        (tmp_path / f"{name}.py").write_text("print(__name__)")
    program = """
import sys, attnsel
assert "torch" not in sys.modules
import torch
attnsel.attention(*torch.ones(3, 1, 1, 2, 8), backend="sdpa")
attnsel.check("sage")
"""
    result = run_python("-c", program, paths=[tmp_path])
    assert result.stdout.split() == ["sageattention"], result.stderr
