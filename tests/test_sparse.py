"""attnsel.Sparse: its error budget, and when it stays dense."""

import functools
import gc
import types
import weakref

import pytest
import torch
import torch.nn.functional as F
from custom_models import Layer
from support import DEVICE, clustered, error, math_attention, random_qkv

pytest.importorskip("triton")

import attnsel
from attnsel import Sparse
from attnsel.adapters import sparse
from attnsel.core.cache import clear_caches
from attnsel.dispatch.progress import progress_of
from attnsel.kernels import verify
from attnsel.kernels.sparse import call, reference
from attnsel.planning import candidates


def fill_in_plain_torch(output, densities, query, key, value, variant, scale, options):
    """The arithmetic that test_sparse_kernels.py holds the kernels to."""
    shape = call.shape_for(variant, query.shape[2], key.shape[2])
    for index in range(query.shape[1]):
        tensors = [x[0, index].float() for x in (query, key, value)]
        orders = reference.orders(*tensors[:2], shape.outliers)
        head = reference.Head(tensors, orders, scale, shape)
        runs = head.runs(options.density or head.density_for(call.allowed_error(variant, options)))
        output[0, index, orders[0]] = head.attend(torch.arange(query.shape[2]), runs).to(output)
        densities[index] = 1 - (~runs).float().mean(0).sum() * shape.tile_keys / key.shape[2]


def in_plain_torch(program, query, key, value, keep, **options):
    outputs = [program.empty_like(query), program.empty(torch.float32, query.shape[1])]
    program.call(functools.partial(fill_in_plain_torch, **options), *outputs, query, key, value)
    return outputs


def make_short(monkeypatch):
    monkeypatch.setattr(sparse, "SHORTEST", 100)
    if DEVICE == "cpu":  # test_sparse_kernels.py runs the first-use check
        fastest = call.choices(call.variants.gpu_of(torch.device("cpu")), 64, False)[0]
        monkeypatch.setattr(verify, "sparse_variant", lambda *_: (fastest, ()))


def make_quick(monkeypatch):
    """The interpreter is slow on long calls."""
    make_short(monkeypatch)
    if DEVICE == "cpu":
        monkeypatch.setattr(call, "attend", in_plain_torch)


short, quick = pytest.fixture(make_short, name="short"), pytest.fixture(make_quick, name="quick")


def run(options, *arguments, **keywords):
    layer = Layer()
    attnsel.set_backend(layer, options)
    return layer(*arguments, **keywords), attnsel.report(layer)


def density_in(report):
    lines = str(report).splitlines()
    return float(lines[next(i for i, x in enumerate(lines) if "Mean density" in x) + 2].split()[1])


def test_a_whole_call_on_the_kernel_with_padding_and_grouped_heads(short):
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
def test_a_nan_shows_in_the_output(which, short):
    tensors = clustered(256)
    tensors[which][0, 0, 77, 5] = torch.nan
    output, _ = run(Sparse(density=0.05), *tensors)
    assert output[0, 0, 77].isnan().any()
    assert output[0, 0, :77].isfinite().all() == (which == 0)


@pytest.mark.parametrize("budget", [0.03, 0.05, 0.1])
def test_each_head_gets_the_density_that_its_budget_allows(budget, quick):
    length = 12000 if DEVICE == "cuda" else 4000  # in step with the size of a tile
    easy, hard = clustered(length), random_qkv(1, 1, length, length)
    (output, report), expected = run(Sparse(budget), *easy), math_attention(*easy)
    assert 0.01 < error(output, expected) < 1.2 * budget and density_in(report) < 0.5
    assert report.errors["Layer"] == pytest.approx(error(output, expected), rel=0.25)
    both = [torch.cat(pair, 1) for pair in zip(easy, hard, strict=True)]
    together, report_of_both = run(Sparse(budget), *both)
    # The check's sums are split by the number of heads, which may tip a run of rows over its bar.
    assert (together[:, :1] == output).all(3).float().mean() > 0.9
    assert error(together[:, 1:], math_attention(*hard)) < budget
    assert density_in(report_of_both) == pytest.approx((density_in(report) + 1) / 2, abs=0.01)


def test_it_chooses_among_a_masks_visible_keys(quick):
    length = 12000 if DEVICE == "cuda" else 3000
    tensors, is_first = clustered(length + 60), torch.arange(length + 60, device=DEVICE) < length
    mask = is_first[:, None] == is_first  # the second sample is too short to be sparse
    (output, report), expected = run(Sparse(0.1), *tensors, mask), math_attention(*tensors, mask)
    assert error(output, expected) < 0.12
    assert error(output[:, :, length:], expected[:, :, length:]) < 0.06
    assert report.calls == {"sparse": 1} and density_in(report) < 0.8


def test_a_fixed_density_is_kept_and_its_error_reported(quick):
    tensors = random_qkv(1, 1, 2048, 2048)
    output, report = run(Sparse(density=0.3), *tensors)
    assert density_in(report) == pytest.approx(0.3, abs=0.02)
    assert report.errors["Layer"] == pytest.approx(
        error(output, math_attention(*tensors)), rel=0.25
    )
    assert report.errors["Layer"] > 0.3


@pytest.mark.parametrize("spread", [0.1, 1.0], ids=["alike", "varied"])
def test_a_few_text_tokens_are_not_sacrificed(spread, quick, monkeypatch):
    monkeypatch.setattr(candidates, "budget_of", lambda *_: None)  # the check would mend them
    query, key, value = tensors = clustered(4096)
    for x in tensors:
        x[:, :, -40:] = (torch.randn(64) + spread * torch.randn(40, 64)).to(x)
    expected = math_attention(query, key, value)[:, :, -40:]
    assert error(run(Sparse(0.1), *tensors)[0][:, :, -40:], expected) < 0.03
    monkeypatch.setattr(call, "_OUTLIERS", 0)
    clear_caches()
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


@pytest.mark.parametrize("done", [0.0, 1.0], ids=["early", "late"])
@pytest.mark.parametrize("routed", [False, True], ids=["called", "routed"])
def test_a_progress_function_does_not_outlive_its_use(routed, done, quick):
    owner, tensors = Layer(), clustered(300)  # a user's function holds their whole pipeline
    options, alive = Sparse(progress=lambda owner=owner: done), weakref.ref(owner)
    if routed:
        attnsel.set_backend(owner, options)
        owner(*tensors)
        assert ("sparse" in attnsel.report(owner).calls) == bool(done)
    else:
        attnsel.attention(*tensors, backend=options)
    del owner, options
    gc.collect()
    assert alive() is None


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
    assert comparison.rules(1.0) == {"Layer": [options, "auto"]}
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
