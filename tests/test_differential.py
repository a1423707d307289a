"""A routed model against the same model unrouted, over seeded combinations of torch's features.

The two are equal, or the routed one raises an AttnselError.
"""

import contextlib
import copy
import dataclasses
import os
import random

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, LOSSY_ERROR, error, every_backend
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils import checkpoint

import attnsel
from attnsel.integrations.provided.flash_attn import flash_attn_func

pytestmark = pytest.mark.filterwarnings("ignore")
ROUNDS = int(os.environ.get("ATTNSEL_TEST_ROUNDS", 10))
BATCH, LENGTH, WIDTH = 2, 12, 32
TRACERS = ("jit.trace", "make_fx", "export", "fx")
TRANSFORMS = ("vmap", "grad", "jvp", "forward AD", "second derivative")


@dataclasses.dataclass
class Case:
    mask: str
    causal: bool
    dropout: float
    form: str
    checkpoint: str
    compiled: str
    graph_break: bool
    way: str
    math_only: bool
    reset_before_backward: bool
    function: str = "sdpa"


def draw_case(seed):
    choose = random.Random(seed).choice
    way = choose(["training"] * 8 + ["inference", "offloaded", *TRANSFORMS, *TRACERS])
    mask = choose(["none", "none", "padding", "float padding", "refiner", "dense", "learned"])
    trains = way in ("training", "offloaded")
    checkpoints = ["none", "reentrant", "non-reentrant", "method", "nested", "selective"]
    return Case(
        mask=mask,
        causal=mask == "none" and choose([False, True]),
        dropout=choose([0.0, 0.0, 0.25]) if trains else 0.0,
        form=choose(["4-D", "4-D", "3-D", "grouped"]),
        checkpoint=choose(checkpoints) if trains or way == "second derivative" else "none",
        compiled="no" if way in TRACERS else choose(["no", "no", "no", "blocks", "whole"]),
        graph_break=choose([False, True]) and way not in TRACERS,
        way=way,
        math_only=way in ("jvp", "forward AD", "second derivative") or choose([False] * 5 + [True]),
        reset_before_backward=choose([False, False, True]),
        function=choose(["sdpa", "flash_attn"]) if trains and mask == "none" else "sdpa",
    )


def mask_for(case, lengths):
    real = torch.arange(LENGTH, device=DEVICE) < torch.tensor(lengths, device=DEVICE)[:, None]
    keys = real[:, None, None]
    return {
        "none": real,
        "refiner": keys & keys.mT | (torch.arange(LENGTH, device=DEVICE) == 0),
        "dense": keys & keys.new_ones(LENGTH, LENGTH).triu(-3) | real.new_ones(LENGTH).diag(),
    }.get(case.mask, keys)


class Attention(nn.Module):
    is_reference = False

    def __init__(self, case):
        super().__init__()
        self.case, self.qkv = case, nn.Linear(WIDTH, 3 * WIDTH)
        self.gain = nn.Parameter(torch.ones(()))
        self.bias = nn.Parameter(torch.zeros(LENGTH, LENGTH), requires_grad=case.mask == "learned")

    def attend(self, x, mask):
        case = self.case
        heads = self.qkv(x).unflatten(2, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        query, key, value = heads[0], heads[1], heads[2]
        if case.graph_break:
            torch._dynamo.graph_break()
        if case.mask in ("float padding", "learned"):
            mask = (mask.to(query.dtype) - 1) * 1e4 + self.bias[:1].to(query.dtype)
        tensors = [query, key, value * self.gain, None if case.mask == "none" else mask]
        if case.function == "flash_attn":
            return self.with_fewer_queries(*tensors[:3])
        if case.form == "3-D":
            tensors = [x if x is None else x.expand(-1, 2, -1, -1).flatten(0, 1) for x in tensors]
        elif case.form == "grouped":
            tensors[1:3] = (x[:, :1] for x in tensors[1:3])
        out = F.scaled_dot_product_attention(
            *tensors, case.dropout, case.causal, enable_gqa=case.form == "grouped"
        )
        return out.reshape(BATCH, 2, LENGTH, -1).transpose(1, 2).flatten(2)

    def with_fewer_queries(self, query, key, value):
        """Causal is then aligned bottom-right, which runs in parts."""
        query, causal = query[:, :, 4:], self.case.causal
        if self.is_reference:
            mask = key.new_ones(LENGTH - 4, LENGTH).tril(4).bool() if causal else None
            out = F.scaled_dot_product_attention(query, key, value, mask).transpose(1, 2)
        else:
            out = flash_attn_func(*(x.transpose(1, 2) for x in (query, key, value)), causal=causal)
        return F.pad(out.flatten(2), (0, 0, 4, 0))

    def forward(self, x, mask):
        if self.case.checkpoint in ("method", "nested"):
            return checkpoint.checkpoint(self.attend, x, mask, use_reentrant=False)
        return self.attend(x, mask)


class Model(nn.Module):
    """Its output is linear in the last layer's gain."""

    def __init__(self, case):
        super().__init__()
        self.case, self.layers = case, nn.ModuleList(Attention(case) for _ in range(2))

    def run(self, layer, x, mask):
        kind, saved = self.case.checkpoint, [torch.ops.aten.addmm.default]
        if kind in ("none", "method"):
            return layer(x, mask)
        options = {"use_reentrant": kind == "reentrant"}
        if kind == "selective":
            options["context_fn"] = lambda: checkpoint.create_selective_checkpoint_contexts(saved)
        return checkpoint.checkpoint(layer, x, mask, **options)

    def forward(self, x, mask):
        return self.run(self.layers[1], x + self.run(self.layers[0], x, mask), mask)


def trained(model, function, x, mask, case):
    hooks = torch.autograd.graph.save_on_cpu(pin_memory=True)
    with hooks if case.way == "offloaded" else contextlib.nullcontext():
        output = function(x.requires_grad_(), mask)
    if case.reset_before_backward:
        attnsel.reset_backend(model)
    (output.float() * output.detach()).sum().backward()
    ratio = model.layers[1].gain.grad / output.detach().float().square().sum()
    return [ratio, output, x.grad, *(p.grad for p in model.parameters() if p.grad is not None)]


def outcome(model, case):
    torch._dynamo.reset()
    torch.manual_seed(1)
    dtype = model.layers[0].gain.dtype
    x, other = torch.randn(2, BATCH, LENGTH, WIDTH).to(DEVICE, dtype)
    mask, example = mask_for(case, [LENGTH, 5]), mask_for(case, [LENGTH, LENGTH])
    for layer in model.layers if case.compiled == "blocks" else ():
        layer.compile(backend="aot_eager")
    whole = (
        (lambda f: torch.compile(f, backend="aot_eager"))
        if case.compiled == "whole"
        else lambda f: f
    )
    match case.way:
        case "training" | "offloaded":
            return trained(model, whole(model), x, mask, case)
        case "inference":
            with torch.inference_mode():
                return [whole(model)(x, mask)]
        case "vmap":
            output = whole(torch.vmap(model))(torch.stack([x, other]), torch.stack([mask, example]))
            return [
                output,
                *torch.autograd.grad(output.float().square().sum(), model.layers[0].qkv.weight),
            ]
        case "grad":
            return [whole(torch.func.grad(lambda x: model(x, mask).float().square().sum()))(x)]
        case "jvp":
            return torch.func.jvp(whole(lambda x: model(x, mask)), (x,), (other,))
        case "forward AD":
            with torch.autograd.forward_ad.dual_level():
                dual = whole(model)(torch.autograd.forward_ad.make_dual(x, other), mask)
                return torch.autograd.forward_ad.unpack_dual(dual)
        case "second derivative":
            loss = whole(model)(x.requires_grad_(), mask).float().square().sum()
            (first,) = torch.autograd.grad(loss, x, create_graph=True)
            return torch.autograd.grad(first.float().square().sum(), model.layers[0].qkv.weight)
    traced = {
        "jit.trace": lambda: torch.jit.trace(model, (x, example), check_trace=False),
        "make_fx": lambda: make_fx(model)(x, example),
        "export": lambda: torch.export.export(model, (x, example)).module(),
        "fx": lambda: torch.fx.symbolic_trace(model),
    }[case.way]()
    return [traced(other, mask)]


def compare(backend, case):
    """True if the two are equal, False for a refusal, and None where torch itself fails."""
    torch.manual_seed(0)
    takes_float32 = not attnsel.check(backend.split(",")[0], dtype=torch.float32)
    plain = Model(case).to(DEVICE, torch.float32 if takes_float32 else torch.bfloat16)
    routed = copy.deepcopy(plain)
    for layer in plain.layers:
        layer.is_reference = True
    attnsel.set_backend(routed, backend, keep_outputs=not case.causal and "host")
    with sdpa_kernel(SDPBackend.MATH) if case.math_only else contextlib.nullcontext():
        try:
            expected = outcome(plain, case)
        except Exception:
            return None
        if DEVICE == "cuda" and case.way in ("vmap", "grad"):  # cuDNN's gradients are wrong there
            with sdpa_kernel(SDPBackend.MATH):
                expected = outcome(plain, case)
        try:
            actual = outcome(routed, case)
        except attnsel.AttnselError:
            return False
    if case.dropout and not (DEVICE == "cpu" and backend in ("sdpa", "auto", "math", "fp32")):
        # Another kernel drops other weights, but its backward must match its own forward.
        actual, expected = actual[:1], [torch.ones((), device=DEVICE)]
    limit = 2 * LOSSY_ERROR.get(backend, 1e-3 if takes_float32 else 0.03)
    assert len(actual) == len(expected), case
    assert max(map(error, actual, expected)) < limit, case
    return True


@pytest.mark.parametrize("backend", ["auto", "flash,sdpa", "sparse", *every_backend()])
def test_routed_equals_unrouted_or_is_refused(backend, plain_int8, monkeypatch):
    is_lossy, follows_torch = backend in LOSSY_ERROR, backend in ("auto", "sdpa", "flash,sdpa")
    if backend == "sparse":
        pytest.importorskip("test_sparse").make_quick(monkeypatch)
        monkeypatch.setattr("attnsel.adapters.sparse.SHORTEST", LENGTH)
    cases = [draw_case(f"{backend} {turn}") for turn in range(ROUNDS * (3 if follows_torch else 1))]
    cases[-1] = dataclasses.replace(
        cases[-1], mask="none", causal=True, dropout=0.0, way="training", function="flash_attn",
        checkpoint="reentrant", reset_before_backward=True,
    )  # fmt: skip
    if is_lossy:  # everything else is refused at once
        cases[0] = dataclasses.replace(
            draw_case(0),
            function="sdpa",
            mask="none" if backend == "sparse" else "padding",
            causal=False,
            dropout=0.0,
            way="inference",
        )
    verdicts = [compare(backend, case) for case in cases]
    refused = [case for case, verdict in zip(cases, verdicts, strict=True) if verdict is False]
    assert verdicts.count(True) >= (1 if is_lossy else len(cases) // 4), refused
    if follows_torch:
        assert [
            c for c in refused if (c.way, c.compiled == "no") != ("second derivative", False)
        ] == []
