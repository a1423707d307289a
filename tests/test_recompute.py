"""A recompute runs the plans of its own forward, whatever has happened since."""

import pytest
import torch
from custom_models import Layer, assert_close
from support import DEVICE, clustered, error, math_attention, random_qkv, results
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import attnsel

pytestmark = pytest.mark.usefixtures("marked_backends")
both_kinds = pytest.mark.parametrize("reentrant", [True, False], ids=["reentrant", "non-reentrant"])


def leaves(**sizes):
    return [x.requires_grad_() for x in random_qkv(dim=16, dtype=torch.float32, **sizes)]


@pytest.mark.skipif(torch.__version__ < "2.8", reason="torch 2.7 breaks the graph at a checkpoint")
@pytest.mark.parametrize(
    "options", [({"backend": "x2"}, {"backend": "x3"}), ({"dropout_p": 0.3}, {})], ids=str
)
def test_two_compiled_checkpoints_of_one_shape_do_not_swap_their_plans(options):
    def first(*tensors):
        return attnsel.attention(*tensors, **options[0]).sin()

    def second(*tensors):
        return attnsel.attention(*tensors, **options[1]).sin()

    def model(query, key, value):
        query = checkpoint(first, query, key, value, use_reentrant=False)
        return checkpoint(second, query, key, value, use_reentrant=False)

    def gradients(function):
        torch.manual_seed(1)
        return torch.autograd.grad(function(*tensors).sum(), tensors)

    tensors = leaves(device="cpu")  # on a GPU, a compiled checkpoint has generators of its own
    expected = gradients(model)
    assert_close(gradients(torch.compile(model, backend="aot_eager", fullgraph=True)), expected)


@pytest.mark.skipif(torch.__version__ < "2.8", reason="torch 2.7 breaks the graph at a checkpoint")
@pytest.mark.parametrize(
    "name", ["auto", "math", *["flash", "cudnn", "efficient"] * (DEVICE == "cuda")]
)
def test_a_compiled_checkpoints_backward_drops_the_weights_that_its_forward_dropped(name):
    def block(*tensors):
        return attnsel.attention(*tensors, dropout_p=0.25, backend=name).float()

    def model(*tensors):
        return checkpoint(block, *tensors, use_reentrant=False)

    tensors = [x.requires_grad_() for x in random_qkv()]
    out = torch.compile(model, backend="aot_eager", fullgraph=True)(*tensors)
    out.backward(out.detach())
    ratio = (tensors[2].grad.float() * tensors[2]).sum() / out.square().sum()  # it is linear in v
    assert ratio.item() == pytest.approx(1, abs=0.02)


def test_a_recompute_that_skips_a_call_whose_result_was_kept():
    def block(*tensors):
        if not kept:
            kept.append(attnsel.attention(*tensors, backend="x3").detach())
        return attnsel.attention(*tensors, backend="sdpa") + kept[0]

    tensors, kept = leaves(), []
    checkpoint(block, *tensors, use_reentrant=True).sum().backward()
    expected = torch.autograd.grad(math_attention(*tensors).sum(), tensors)
    assert_close([x.grad for x in tensors], list(expected))


@both_kinds
@pytest.mark.parametrize("window", [(-1, -1), (5, 0)], ids=["causal", "window"])
def test_a_provided_call_in_parts_after_its_backend_has_gone(reentrant, window, provided):
    class Flash(nn.Module):
        def forward(self, *tensors):
            function = provided["flash_attn"].flash_attn_func
            return function(*(x.transpose(1, 2) for x in tensors), causal=True, window_size=window)

    layer, tensors = Flash(), leaves(queries=8, keys=40)
    with attnsel.use_backend(layer, "x2"):
        expected = torch.autograd.grad(layer(*tensors).square().sum(), tensors)
        out = checkpoint(layer, *tensors, use_reentrant=reentrant)
    out.square().sum().backward()
    assert_close([x.grad for x in tensors], list(expected))


@both_kinds
def test_frozen_attention_is_recomputed_with_its_sparse_options(reentrant, monkeypatch):
    pytest.importorskip("triton")
    from test_sparse import make_quick

    class Frozen(Layer):
        def forward(self, gain):
            with torch.no_grad():
                out = super().forward(*tensors)
            return gain * out

    make_quick(monkeypatch)
    layer, tensors = Frozen(), clustered(600, noise=1)
    gain = torch.ones(1, 1, 600, 64, device=DEVICE, requires_grad=True)
    with attnsel.use_backend(layer, attnsel.Sparse(density=0.1)):
        out = checkpoint(layer, gain, use_reentrant=reentrant)
        ran = attnsel.report(layer).calls
    out.sum().backward()
    assert torch.equal(gain.grad, out.detach())
    # A reentrant checkpoint's first pass cannot tell that the attention is frozen.
    assert ("sparse" in ran) != reentrant


def test_a_selective_checkpoint_forgets_what_a_failed_kernel_saved():
    def fails_late(query, key, value, **_):
        query @ key.mT
        raise RuntimeError("no kernel for this shape")

    def checkpointed(*tensors):
        contexts = create_selective_checkpoint_contexts([torch.ops.aten.bmm.default])
        return checkpoint(layer, *tensors, use_reentrant=False, context_fn=lambda: contexts)

    attnsel.register_backend("fails_late", fails_late)
    layer, tensors = Layer(), leaves(queries=16, keys=16)
    attnsel.set_backend(layer, "fails_late,math")
    actual, expected = (
        results(each, tensors, None, {}, tensors[0].detach())
        for each in (checkpointed, math_attention)
    )
    assert max(map(error, actual, expected)) < 1e-5
