"""A torch that lacks a private name, or uses one otherwise, loses only what needs it."""

import json

import pytest
import torch
from custom_models import Layer
from support import ROOT, error, math_attention, random_qkv, run_python
from torch.nn.attention.flex_attention import flex_attention

import attnsel
from attnsel.compat import state

PROGRAM = """
import contextlib, json, types, torch, torch._dynamo, torch.utils.checkpoint as checkpoint
{damage}
import attnsel, custom_models as models, support
from attnsel.diagnose import worker
attnsel.register_backend("x2", support.scaled_query(2))
attnsel.register_backend("x3", support.scaled_query(3))
x = torch.ones(1, 1, 4, 8, dtype=torch.bfloat16)

def train(reentrant):
    model = models.Net()
    model.reentrant = reentrant
    attnsel.set_backend(model, "x2")
    loss = models.loss_of(model)
    attnsel.set_backend(model, "x3")
    models.assert_close(models.gradients(model, loss), models.step_with_scaled_query(models.Net()))

uses = {{
    "sdpa": lambda: attnsel.attention(x, x, x, backend="sdpa"),
    "flash": lambda: attnsel.attention(x, x, x, backend="flash"),
    "training": lambda: train(None),
    "checkpoints": lambda: [train(True), train(False)],
}}
refused = {{}}
for name, use in uses.items():
    try:
        use()
    except attnsel.AttnselError as error:
        refused[name] = str(error)
print(json.dumps([refused, worker._self_test()]))
"""
RENAME_HOOK = """
code = checkpoint._checkpoint_hook.__init__.__code__
renamed = [
    c.replace(co_name="read") if getattr(c, "co_name", "") == "unpack_hook" else c
    for c in code.co_consts
]
checkpoint._checkpoint_hook.__init__.__code__ = code.replace(co_consts=tuple(renamed))
"""
ROUTING = ["training", "checkpoints"]
DAMAGE = {
    "a renamed hook, and helpers that have fallbacks": (
        RENAME_HOOK + "del torch._scaled_dot_product_cudnn_attention, torch._fused_sdp_choice, "
        "torch._C._get_sdp_priority_order, torch._C._is_any_autocast_enabled",
        [],
        "",
        None,
    ),
    "no kernel": (
        "del torch._scaled_dot_product_flash_attention_for_cpu",
        ["flash"],
        "has no torch._scaled",
        None,
    ),
    "a node that is never current": (
        "torch._C._current_autograd_node = lambda: None",
        ["checkpoints"],
        "recompute",
        "recompute",
    ),
    "no key": (
        "del torch._C._dispatch_tls_set_dispatch_key_included",
        ROUTING,
        "cannot be intercepted",
        "interception",
    ),
    "a key that does nothing": (
        "torch._C._dispatch_tls_set_dispatch_key_included = lambda *_: None",
        ROUTING,
        "cannot be intercepted",
        "interception",
    ),
}


@pytest.mark.parametrize("name", DAMAGE)
def test_the_rest_works_and_the_refusal_says_why(name):
    damage, expected, words, proof = DAMAGE[name]
    result = run_python("-c", PROGRAM.format(damage=damage), paths=[ROOT / "tests"])
    assert result.returncode == 0, result.stderr[-3000:]
    refused, self_test = json.loads(result.stdout)
    assert list(refused) == expected
    assert all(words in message for message in refused.values())
    assert [each for each in ("interception", "recompute") if self_test[each]] == [proof] * bool(
        proof
    )


def test_doctor_shows_a_self_test_that_fails(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import torch\ndel torch._C._current_autograd_node")
    text = " ".join(run_python("-m", "attnsel", "doctor", paths=[tmp_path]).stdout.split())
    assert "Self-test interception works, recompute FAILS" in text
    assert "This torch has no torch._C._current_autograd_node" in text


def test_code_compiled_inside_an_op_can_retain_its_graph_after_a_plain_backward():
    function = torch.compile(lambda x: x.sin().exp().cos(), backend="aot_eager")
    x = torch.randn(4, requires_grad=True)
    for retain in (False, True):
        with state.compiler_inside_op():
            output = function(x)
        state.allow_retaining(output)
        (gradient,) = torch.autograd.grad(output.sum(), x, retain_graph=retain)
        torch.testing.assert_close(gradient, -x.sin().exp().sin() * x.sin().exp() * x.cos())


@torch.no_grad()
def test_flex_attention_compiles_inside_a_routed_layer():
    def flex(query, key, value, *_, **__):
        with state.compiler_inside_op():
            return compiled(query, key, value)

    compiled = torch.compile(flex_attention, backend="eager", fullgraph=True)
    attnsel.register_backend("compiled", flex)
    layer, tensors = Layer(), random_qkv(dtype=torch.float32)
    attnsel.set_backend(layer, "compiled")
    assert error(layer(*tensors), math_attention(*tensors)) < 1e-3
