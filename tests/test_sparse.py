"""attnsel.Sparse: its kernel, its error budget, and when it stays dense."""

import types

import pytest
import torch
import torch.nn.functional as F
from custom_models import Layer
from support import DEVICE, error, math_attention, random_qkv

pytest.importorskip("triton")

import attnsel
from attnsel import Sparse
from attnsel.dispatch import sparsity
from attnsel.integrations.progress import progress_of
from attnsel.kernels import portable, variants
from attnsel.sparse import call


def exactly_on_tiles(tensors, count, scale, kept):
    """What the kernel computes, without its rounding. The interpreter is slow on long calls."""
    query, key, value = (x.float() for x in tensors)
    shape = portable.tiling(variants.gpu_of(query.device).has_wgmma, query.shape[2], "int8")
    seen = kept.repeat_interleave(shape.rows, 1).repeat_interleave(shape.keys, 2)
    keys = torch.arange(key.shape[1], device=DEVICE)
    seen = seen[:, : query.shape[1], : len(keys)] | (keys >= count // shape.keys * shape.keys)
    logits = (query * scale @ key.mT).masked_fill_(~(seen & (keys < count)), -torch.inf)
    return logits.softmax(2).nan_to_num().matmul(value).to(tensors[0]), logits.logsumexp(2)


@pytest.fixture
def quick(monkeypatch):
    monkeypatch.setattr(sparsity, "SHORTEST", 100)
    if DEVICE == "cpu":
        monkeypatch.setattr("attnsel.sparse.tiles._BLOCKS_AT_ONCE", 5)
        monkeypatch.setattr(call, "run_tiles", exactly_on_tiles)
        monkeypatch.setattr(call, "verify", lambda key: None)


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


def run(options, *arguments, **keywords):
    layer = Layer()
    attnsel.set_backend(layer, options)
    return layer(*arguments, **keywords), attnsel.report(layer)


def density_in(report):
    lines = str(report).splitlines()
    return float(lines[next(i for i, x in enumerate(lines) if "Mean density" in x) + 2].split()[1])


@pytest.mark.parametrize("dim", [64, 128])
def test_the_kernel_runs_the_listed_tiles_and_the_last(dim):
    tensors = [x[0] for x in random_qkv(1, 2, 150, 420, dim)]
    shape = portable.tiling(variants.gpu_of(torch.device(DEVICE)).has_wgmma, dim, "int8")
    count, tiles = torch.tensor(400, device=DEVICE), torch.arange(-(-420 // shape.keys))
    kept = (torch.rand(2, -(-150 // shape.rows), len(tiles)) < 0.5) & (tiles < 400 // shape.keys)
    kept[0, 0] = False
    arguments = (tensors, count, dim**-0.5, kept.to(DEVICE))
    (output, lse), expected = call.run_tiles(*arguments), exactly_on_tiles(*arguments)
    assert error(output, expected[0]) < 0.02
    assert (lse - expected[1]).abs().max() < 0.06


def test_a_whole_call_on_the_kernel_with_padding_and_grouped_heads(monkeypatch):
    monkeypatch.setattr(sparsity, "SHORTEST", 100)
    query, key, value = (torch.cat([x, x]) for x in clustered(330))
    query = torch.cat([query, query.flip(2)], 1)
    mask = (
        torch.rand(2, 1, 1, 330, device=DEVICE)
        < torch.tensor([0.9, 0], device=DEVICE)[:, None, None, None]
    )
    poisoned = [x.masked_fill(~mask.mT, torch.nan) for x in (key, value)]
    output = attnsel.attention(query, *poisoned, mask, enable_gqa=True, backend=Sparse(0.1))
    assert error(output, math_attention(query, key, value, mask, enable_gqa=True)) < 0.12
    assert not output[1].any()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("which", range(3), ids=["query", "key", "value"])
def test_a_nan_shows_in_the_output(which, monkeypatch):
    monkeypatch.setattr(sparsity, "SHORTEST", 100)
    tensors = clustered(256)
    tensors[which][0, 0, 77, 5] = torch.nan
    output, _ = run(Sparse(density=0.05), *tensors)
    assert output[0, 0, 77].isnan().any()
    assert output[0, 0, :77].isfinite().all() == (which == 0)


@pytest.mark.parametrize("budget", [0.05, 0.1])
def test_each_head_gets_the_density_that_its_budget_allows(budget, quick):
    easy, hard = clustered(4000), random_qkv(1, 1, 4000, 4000)
    (output, report), expected = run(Sparse(budget), *easy), math_attention(*easy)
    assert 0.01 < error(output, expected) < 1.2 * budget and density_in(report) < 0.5
    assert report.errors["Layer"] == pytest.approx(error(output, expected), rel=0.25)
    both = [torch.cat(pair, 1) for pair in zip(easy, hard, strict=True)]
    together, report_of_both = run(Sparse(budget), *both)
    assert torch.equal(together[:, :1], output)
    assert error(together[:, 1:], math_attention(*hard)) < budget
    assert density_in(report_of_both) == pytest.approx((density_in(report) + 1) / 2, abs=0.01)


def test_a_fixed_density_is_kept_and_its_error_reported(quick):
    tensors = random_qkv(1, 1, 2000, 2000)
    output, report = run(Sparse(density=0.3), *tensors)
    assert density_in(report) == pytest.approx(0.3, abs=0.02)
    assert report.errors["Layer"] == pytest.approx(
        error(output, math_attention(*tensors)), rel=0.25
    )
    assert report.errors["Layer"] > 0.3


@pytest.mark.parametrize("spread", [0.1, 1.0], ids=["alike", "varied"])
def test_a_few_text_tokens_are_not_sacrificed(spread, quick, monkeypatch):
    query, key, value = tensors = clustered(4096)
    for x in tensors:
        x[:, :, -40:] = (torch.randn(64) + spread * torch.randn(40, 64)).to(x)
    expected = math_attention(query, key, value)[:, :, -40:]
    assert error(run(Sparse(0.1), *tensors)[0][:, :, -40:], expected) < 0.03
    monkeypatch.setattr(call, "_OUTLIERS", 0)
    assert error(run(Sparse(0.1), *tensors)[0][:, :, -40:], expected) > 0.06


@pytest.mark.parametrize(
    ("sizes", "options", "said"),
    [
        ({"keys": 300}, {}, "cross-attention"),
        ({"queries": 50, "keys": 50}, {}, "fewer than 100 tokens"),
        ({}, {"is_causal": True}, "Skipped sparse: the call is causal"),
        (
            {},
            {"attn_mask": torch.randn(200, 200, device=DEVICE)},
            "Skipped sparse: there is a mask",
        ),
        ({}, {"gradients": True}, "Skipped sparse: gradients are needed"),
    ],
)
def test_other_calls_run_as_under_fast_and_the_report_says_why(sizes, options, said, quick):
    class Model(torch.nn.Module):
        def forward(self, *tensors):
            return F.scaled_dot_product_attention(*tensors, **options)

    options, model = dict(options), Model()
    tensors = random_qkv(**{"queries": 200, "keys": 200} | sizes)
    tensors[0].requires_grad_(options.pop("gradients", False))
    attnsel.set_backend(model, "sparse")
    assert error(model(*tensors), math_attention(*tensors, **options)) < 0.01
    report = attnsel.report(model)
    assert said in str(report) and "sparse" not in report.calls and not report.errors


def test_it_waits_for_start_in_compiled_code_too(quick):
    done, layer, tensors = [0.0], Layer(), clustered(300)
    attnsel.set_backend(
        layer, "math", rules={"*": [Sparse(0.1, 0.5, progress=lambda: done[0]), "fp32"]}
    )
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    for done[0] in (0.0, 0.49, 0.5):
        compiled(*tensors)
    report = attnsel.report(layer)
    assert report.calls == {"fp32": 2, "sparse": 1}
    assert "had not reached `start`: 2" in str(report) and "at once" not in str(report)
    assert "Sparsity started at once" in str(run("sparse", *tensors)[1])


@pytest.mark.parametrize("name", ["UniPCMultistepScheduler", "CogVideoXDDIMScheduler"])
def test_a_pipeline_tells_its_progress(name, quick):
    import diffusers

    class Pipeline:
        scheduler, components = getattr(diffusers, name)(), {"transformer": Layer()}

    pipe, tensors, sample = Pipeline(), clustered(300), torch.ones(1, 4)
    attnsel.set_backend(pipe, Sparse(start=0.4))
    for _ in range(2):
        pipe.scheduler.set_timesteps(5)
        for timestep in pipe.scheduler.timesteps:
            pipe.current_timestep = timestep
            pipe.components["transformer"](*tensors)
            pipe.scheduler.step(sample, pipe.current_timestep, sample)
    assert attnsel.report(pipe).calls["sparse"] == 6
    assert progress_of(types.SimpleNamespace()) is None


def test_its_options_survive_a_compiled_call_of_attention(quick):
    def attend(*tensors):
        return attnsel.attention(*tensors, backend=Sparse(density=0.3))

    tensors = random_qkv(1, 1, 700, 700)
    assert torch.equal(torch.compile(attend, backend="aot_eager")(*tensors), attend(*tensors))


def test_compare_measures_it_only_when_it_is_named(quick):
    layer, tensors, options = Layer(), clustered(2000), Sparse(density=0.1)
    with attnsel.compare(layer, options) as comparison:
        layer(*tensors)
    estimate = run(options, *tensors)[1].errors["Layer"]
    assert comparison.layers["Layer"].errors["sparse"] == pytest.approx(estimate, rel=0.5)
    assert comparison.rules(1.0) == {"Layer": options}
    assert "sparse" not in [each.name for each in attnsel.backends()]


@pytest.mark.parametrize(
    "options",
    [
        *({"max_error": each} for each in (0, -0.1, 1.5, float("nan"), "0.1", True, None)),
        *({"density": each} for each in (0, 20)),
        {"start": 2},
        {"progress": 0.5},
    ],
    ids=str,
)
def test_options_out_of_range_are_named(options):
    with pytest.raises(attnsel.AttnselError, match=f"{next(iter(options))} is .*; pass"):
        Sparse(**options)


def test_a_machine_that_cannot_run_it_is_refused_at_once(monkeypatch):
    monkeypatch.setattr("attnsel.adapters.int8._OLDEST_TRITON", "99")
    with pytest.raises(attnsel.UnsupportedError, match="sparse cannot run"):
        attnsel.set_backend(Layer(), Sparse())


@pytest.mark.gpu
def test_a_call_never_waits_for_the_gpu():
    tensors, mask = clustered(9000, heads=2), torch.rand(1, 1, 1, 9000, device="cuda") < 0.9
    first = attnsel.attention(*tensors, mask, backend="sparse")
    torch.cuda.set_sync_debug_mode("error")
    try:
        second = attnsel.attention(*tensors, mask, backend="sparse")
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(first, second)
