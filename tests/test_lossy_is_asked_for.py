"""Nothing is lossy where the user did not ask for it."""

import copy

import pytest
import torch
import torch.nn.functional as F
from custom_models import Layer
from support import DEVICE, clustered, random_qkv
from test_run import run, script
from torch import nn
from torch.utils.checkpoint import checkpoint

import attnsel

FROZEN_FIRST = """
import torch, attnsel
from torch.nn.functional import scaled_dot_product_attention as sdpa

class Block(torch.nn.Linear):
    def forward(self, x):
        return sdpa(*[super().forward(x)] * 3)

model = torch.nn.Sequential(Block(8, 8).requires_grad_(False), Block(8, 8)).half()
model(torch.randn(1, 1, 4, 8).half()).sum().backward()
"""


class Block(nn.Linear):
    def forward(self, x):
        return F.scaled_dot_product_attention(*[super().forward(x)] * 3)


@pytest.fixture(autouse=True)
def _lossy():
    attnsel.register_backend("lossy", F.scaled_dot_product_attention, exact=False)


def first_layers_backends(model, function=None):
    before = attnsel.report(model).layers["0"]
    (function or model)(torch.randn(1, 1, 4, 8))
    return {
        name for name, n in attnsel.report(model).layers["0"].items() if n > before.get(name, 0)
    }


@pytest.mark.parametrize("how", ["eager", "copied", "compiled", "checkpoint", "set on the block"])
def test_a_frozen_layer_is_exact_only_while_its_model_trains(how):
    model = nn.Sequential(Block(8, 8), Block(8, 8)).requires_grad_(False)
    attnsel.set_backend(model, "lossy,sdpa")
    if how == "set on the block":
        attnsel.set_backend(model[0], "lossy,sdpa")
    model = copy.deepcopy(model) if how == "copied" else model
    function = {
        "compiled": torch.compile(model, backend="aot_eager", fullgraph=True),
        "checkpoint": lambda x: checkpoint(model, x, use_reentrant=False),
    }.get(how)
    assert first_layers_backends(model, function) == {"lossy"}
    model[1].requires_grad_()
    assert first_layers_backends(model, function) == {"sdpa"}
    with torch.no_grad():
        assert first_layers_backends(model, function) == {"lossy"}


def test_a_frozen_layer_under_the_launcher(tmp_path, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    options = ["--backend", "int8,sdpa", "--max-error", "3%"]
    result = run(*options, script(tmp_path, FROZEN_FIRST))
    rows = [line.split() for line in result.stderr.splitlines() if line.startswith("Sequential")]
    assert result.returncode == 0 and [row[2:4] for row in rows] == [["sdpa", "2"]], result.stderr


def test_the_launcher_refuses_a_bad_budget_before_the_script_starts(tmp_path):
    result = run("--max-error", "0", script(tmp_path, "print('started')"))
    assert (result.returncode, result.stdout) == (
        2,
        "",
    ) and "max_error in --max-error" in result.stderr


class Pipeline:
    def __init__(self, **parts):
        import diffusers

        self.parts, self.scheduler = parts, diffusers.FlowMatchEulerDiscreteScheduler()

    @property
    def components(self):
        return self.parts

    def __call__(self, *tensors):
        self.scheduler.set_timesteps(4)
        for timestep in self.scheduler.timesteps:
            for part in self.parts.values():
                part(*tensors)
            self.scheduler.step(torch.ones(1), timestep, torch.ones(1))


def test_an_exact_baseline_after_fast_is_exact_in_the_whole_pipeline(clock):
    pipe = Pipeline(transformer=Layer(), vae=Layer(), text_encoder=Layer())
    tensors = random_qkv(dtype=torch.float32, device="cpu")
    attnsel.set_backend(pipe, "fast")
    attnsel.set_backend(pipe.parts["text_encoder"], "lossy")  # asked for by itself, so it stays
    with attnsel.use_backend(pipe, "sdpa"):
        pipe(*tensors)
        lossy = [name for name, calls in attnsel.report(pipe).layers.items() if "lossy" in calls]
        assert lossy == ["text_encoder"]
    pipe(*tensors)
    assert attnsel.report(pipe).layers["vae"] == {"lossy": 4}


@pytest.mark.parametrize("how", ["shares its models", "deep copy", "set on its model"])
def test_sparse_starts_late_in_a_copied_pipeline(how, monkeypatch):
    pytest.importorskip("triton")
    from test_sparse import make_quick

    make_quick(monkeypatch)
    first, tensors = Pipeline(transformer=Layer()), clustered(300)
    target = first.parts["transformer"] if how == "set on its model" else first
    attnsel.set_backend(target, [attnsel.Sparse(start=0.5), "math"])
    first(*tensors)
    second = copy.deepcopy(first) if how == "deep copy" else Pipeline(**first.parts)
    second(*tensors)
    runs = 1 if how == "deep copy" else 2
    assert attnsel.report(second).calls == {"math": 2 * runs, "sparse": 2 * runs}


def test_a_lone_sparse_call_says_when_it_runs_dense():
    with pytest.warns(UserWarning, match="sparse calls ran dense.*cross-attention"):
        attnsel.attention(*random_qkv(device=DEVICE), backend="sparse")
