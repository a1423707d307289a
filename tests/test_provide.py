"""attnsel.provide and `attnsel run --provide`: packages that are absent, broken or installed."""

import functools

import pytest
import torch
from support import DEVICE, error, install, math_attention, run_python
from test_run import only_posix, run, script
from torch import nn
from torch.utils.checkpoint import checkpoint

import attnsel

REAL = """
import torch
__version__ = "2.6.0"
own_name = "kept"
def flash_attn_func(q, k, v, **options):
    print("the real kernel")
    heads_first = (x.transpose(1, 2) for x in (q, k, v))
    return torch.nn.functional.scaled_dot_product_attention(*heads_first).transpose(1, 2)
"""
PACKAGE = {"flash_attn/ops/__init__.py": "", "flash_attn/ops/activations.py": "swiglu = 1"}
STATES = {
    "absent": None,
    "broken": {**PACKAGE, "flash_attn/__init__.py": "raise ImportError('DLL')"},
    "installed": {**PACKAGE, "flash_attn/__init__.py": REAL},
}
USES_THEM = """
import flash_attn, torch
from flash_attn.bert_padding import pad_input, unpad_input
from flash_attn.flash_attn_interface import _flash_attn_forward, flash_attn_varlen_func
from sageattention import sageattn
import xformers.ops as ops
from xformers.ops.fmha.attn_bias import BlockDiagonalMask
x = torch.randn(1, 9, 2, 8)
out = ops.memory_efficient_attention(x, x, x)
assert out.equal(flash_attn.flash_attn_func(x, x, x)) and out.equal(sageattn(x, x, x, "NHD"))
"""
PROVIDES = "import attnsel\nattnsel.provide('flash_attn', 'sageattention', 'xformers')\n"


def packages(folder, state):
    if STATES[state]:
        install(folder, "flash_attn", "2.6.0", STATES[state])
    elif not attnsel.check("xformers") or not attnsel.check("sage"):
        pytest.skip("the real packages are installed")
    return [folder]


@pytest.mark.parametrize("state", STATES)
def test_the_functions_call_attnsel_and_the_adapters_see_the_truth(state, tmp_path):
    program = f"""{PROVIDES * 2}{USES_THEM}
import diffusers.models.attention_dispatch, transformers.modeling_utils
from attnsel.adapters import flash, probe, real_modules
found = probe.probe_package(flash._PACKAGE)
print(found and (found.version, found.error))
print(getattr(real_modules.try_import("flash_attn"), "__version__", None))
try:
    from flash_attn.ops.activations import swiglu
    print(swiglu, getattr(flash_attn, "own_name", None))
    import flash_attn.cute
except ModuleNotFoundError as error:
    print(error.name)
"""
    result = run_python("-c", program, paths=packages(tmp_path, state))
    assert (
        result.stdout.splitlines()
        == {
            "absent": ["None", "None", "flash_attn.ops.activations"],
            "broken": ["('2.6.0', 'ImportError: DLL')", "None", "1 None", "flash_attn.cute"],
            "installed": ["('2.6.0', None)", "2.6.0", "1 kept", "flash_attn.cute"],
        }[state]
    ), result.stderr


@pytest.mark.parametrize("names", [(), ("flash3",), (None,), ("flash_attn", "sage")], ids=str)
def test_a_wrong_name_is_refused_and_nothing_is_provided(names):
    from attnsel.adapters import real_modules

    with pytest.raises(attnsel.AttnselError, match="flash_attn, sageattention, xformers"):
        attnsel.provide(*names)
    assert not real_modules.is_hidden("flash_attn")


class Layer(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x, x, x)


def functions(modules):
    flash, cu = modules["flash_attn"], torch.tensor([0, 9, 18], dtype=torch.int32, device=DEVICE)

    def varlen(*tensors):
        flat = [x.flatten(0, 1) for x in tensors]
        return flash.flash_attn_varlen_func(*flat, cu, cu, 9, 9).unflatten(0, (2, 9))

    return {
        "dense": flash.flash_attn_func,
        "causal": functools.partial(flash.flash_attn_func, causal=True),
        "varlen": varlen,
        "sage": functools.partial(modules["sageattention"].sageattn, tensor_layout="NHD"),
        "xformers": modules["xformers.ops"].memory_efficient_attention,
    }


@pytest.mark.filterwarnings("error:attnsel")
@pytest.mark.parametrize("how", ["eager", "checkpoint", "compiled"])
@pytest.mark.parametrize("name", ["dense", "causal", "varlen", "sage", "xformers"])
def test_the_layers_backend_rules_and_report_apply(name, how, provided, marked_backends):
    model = nn.Sequential(*(Layer(functions(provided)[name]) for _ in range(2)))
    attnsel.set_backend(model, "x2", rules={"1": "x3"})
    x = expected = torch.randn(2, 9, 2, 8, device=DEVICE, requires_grad=True)
    for factor in (2, 3):
        y = expected.transpose(1, 2)
        expected = math_attention(y * factor, y, y, is_causal=name == "causal").transpose(1, 2)
    if how == "checkpoint":
        out = checkpoint(model, x, use_reentrant=False)
        assert attnsel.report(model).calls == {"x2": 1, "x3": 1}
        attnsel.set_backend(model, "math")  # the recompute repeats its forward
    else:
        compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
        out = (model if how == "eager" else compiled)(x)
        assert attnsel.report(model).calls == {"x2": 1, "x3": 1}
    assert error(out, expected) < 1e-5
    assert error(*(torch.autograd.grad(y.square().sum(), x)[0] for y in (out, expected))) < 1e-4


def test_an_unedited_script_may_import_them_before_torch(tmp_path):
    first = "import sys\nassert 'torch' not in sys.modules\n"
    options = ["--provide", "flash-attn,SageAttention", "--provide=xformers", "--backend", "math"]
    result = run(*options, script(tmp_path, first + USES_THEM), paths=packages(tmp_path, "broken"))
    assert result.returncode == 0, result.stderr
    assert "providing flash_attn, sageattention and xformers" in result.stderr
    assert ["math", "3"] in [line.split()[3:5] for line in result.stderr.splitlines()]


def test_the_command_refuses_a_wrong_name_before_the_script_starts(tmp_path):
    result = run("--provide", "flash3", script(tmp_path, "print('started')"))
    assert (result.returncode, result.stdout) == (2, "")
    assert "cannot provide 'flash3'" in result.stderr


@only_posix
def test_a_restart_keeps_them(tmp_path):
    text = """
import os, sys
if "again" not in sys.argv:
    os.execv(sys.executable, [sys.executable, *sys.argv, "again"])
from sageattention import sageattn
print(sageattn.__module__)
"""
    result = run("--provide", "sageattention", script(tmp_path, text))
    assert result.stdout.strip() == "attnsel.integrations.provided.sageattention", result.stderr


SWITCHES = """
import importlib.metadata, importlib.util, torch, diffusers, transformers
assert importlib.metadata.version("flash-attn") == __import__("flash_attn").__version__

def encode(implementation):
    torch.manual_seed(0)
    config = transformers.Qwen3Config(
        vocab_size=40, hidden_size=32, intermediate_size=32, num_hidden_layers=1,
        num_attention_heads=2, num_key_value_heads=1, head_dim=16,
    )
    options = dict(attn_implementation=implementation, dtype=torch.bfloat16)
    model = transformers.AutoModel.from_config(config, **options)
    mask = (torch.arange(9) < torch.tensor([[9], [6]])).long()
    return model(torch.arange(18).view(2, 9), mask).last_hidden_state[mask.bool()].float()

torch.testing.assert_close(encode("flash_attention_2"), encode("sdpa"), atol=0.05, rtol=0.05)

from diffusers.models.attention_dispatch import attention_backend, dispatch_attention_fn
x = torch.randn(1, 9, 2, 8).bfloat16()
expected = dispatch_attention_fn(x, x, x)
for name in ("flash", "sage", "xformers"):
    with attention_backend(name):
        torch.testing.assert_close(dispatch_attention_fn(x, x, x), expected, atol=0.02, rtol=0.02)

assert importlib.util.find_spec("flash_attn.modules") is None
for line in ("from flash_attn.modules.mha import MHA", "import xformers.ops as o; o.SwiGLU"):
    try:
        exec(line)
    except (ImportError, AttributeError) as error:
        print(error)
"""


def test_libraries_switches_work_and_what_is_lacking_names_attnsel(tmp_path):
    program = PROVIDES + SWITCHES
    result = run_python("-c", program, paths=packages(tmp_path, "absent"))
    assert result.returncode == 0, result.stderr[-3000:]
    assert result.stdout.count("attnsel provides") == result.stdout.count("attnsel wheels") == 2
