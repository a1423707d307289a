"""`auto` and `fast`, on backends whose speed the test sets."""

import json
import logging
import types
from concurrent.futures import ThreadPoolExecutor

import custom_models as models
import pytest
import torch
import torch.nn.functional as F
from custom_models import INPUT, Layer, Net, assert_close, gradients, loss_of, step
from support import error, math_attention, random_qkv, run_python, scaled_query
from torch import nn
from torch.utils.checkpoint import checkpoint

import attnsel
from attnsel.adapters import registry, sdpa
from attnsel.dispatch.measured import store
from attnsel.routing import lull


def qkv(**sizes):
    return random_qkv(**{"dim": 16, "device": "cpu", "dtype": torch.float32} | sizes)


def run(backend="auto", tensors=None, **options):
    """The report of one call, whose output is checked."""
    layer, tensors = Layer(), tensors or qkv()
    attnsel.set_backend(layer, backend)
    assert error(layer(*tensors, **options), math_attention(*tensors, **options)) < 0.05
    return attnsel.report(layer)


def restart():
    """Forget what a new process would not know."""
    registry.revision += 1


def test_auto_takes_the_fastest_exact_backend_and_fast_the_fastest_of_all(clock):
    clock.add("slow", 20)
    clock.add("quick", 5)
    clock.add("lossy", 1, function=scaled_query(1.01), exact=False)
    assert run("auto").calls == {"quick": 1}
    assert run("fast").calls == {"lossy": 1}
    assert run("fast", [x.requires_grad_() for x in qkv()]).calls == {"quick": 1}
    assert run("slow,auto").calls == {"slow": 1}
    assert run("flash,auto").calls == {"quick": 1}
    assert "2x2x50x16:77 float32: quick 5, sdpa 10, slow 20 ms" in str(run("auto"))


def test_training_counts_the_backward(clock):
    clock.add("sampler", 1, backward=30)
    clock.add("trainer", 4, backward=4)
    assert run().calls == {"sampler": 1}
    assert run(tensors=[x.requires_grad_() for x in qkv()]).calls == {"trainer": 1}


def raises(*tensors, **options):
    raise RuntimeError("no kernel image")


def runs_out_of_memory(*tensors, **options):
    raise torch.OutOfMemoryError("tried to allocate 90 GiB")


def ignores_the_mask(*tensors, attn_mask, **options):
    return F.scaled_dot_product_attention(*tensors, **options)


def detaches_the_key(query, key, value, **options):
    return F.scaled_dot_product_attention(query, key.detach() + 0 * key, value, **options)


def overwrites_the_key(query, key, value, **options):
    key.data.sub_(key.mean(2, keepdim=True))
    return F.scaled_dot_product_attention(query, key, value, **options)


def is_wrong_at_77_keys(query, key, value, **options):
    return F.scaled_dot_product_attention(query, key, value, **options) * (1 + (key.shape[2] == 77))


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (raises, "it raised RuntimeError: no kernel image"),
        (runs_out_of_memory, "it ran out of memory"),
        (scaled_query(2), "its output had a relative error"),
        (lambda *x, **options: math_attention(*x, **options).float() * torch.nan, "error of nan"),
        (ignores_the_mask, "its output had a relative error"),
        (detaches_the_key, "its key gradient had a relative error of 1"),
        (overwrites_the_key, "it changed its inputs"),
        (is_wrong_at_77_keys, "on the model's own tensors"),
        (attnsel.attention, "it calls auto or fast"),
    ],
)
def test_a_candidate_that_fails_is_dropped_and_the_report_says_so(clock, function, reason):
    clock.add("bad", 1, function=function)
    clock.add("good", 5)
    report = run(tensors=[x.requires_grad_() for x in qkv()], attn_mask=torch.randn(50, 77))
    assert report.calls == {"good": 1}
    assert [each.backend for each in report.skipped] == ["bad"]
    assert reason in str(report)


def test_a_winner_that_fails_at_another_length_gives_way(clock):
    def picky(query, *rest, **options):
        assert query.shape[2] != 51, "no plan for this length"
        return F.scaled_dot_product_attention(query, *rest, **options)

    clock.add("picky", 1, function=picky)
    assert run().calls == {"picky": 1}
    report = run(tensors=qkv(queries=51))
    assert report.calls == {"sdpa": 1}
    assert "no plan for this length" in str(report)


def test_a_candidate_that_killed_a_process_is_skipped_by_the_next():
    program = """
import os, torch, attnsel
attnsel.register_backend("fatal", lambda *tensors, **options: os._exit(9))
print(attnsel.attention(*torch.ones(3, 1, 1, 2, 8)).sum().item())
"""
    first, second = (run_python("-c", program) for _ in range(2))
    assert (first.returncode, second.stdout.strip()) == (9, "16.0")
    assert "skipping fatal: an earlier process ended" in second.stderr


def test_a_measurement_under_way_elsewhere_is_not_taken_for_a_crash():
    with store.attempt({}, "cudnn"):
        assert list(store.folder().rglob("*.crashed"))
        assert store.earlier_crash({}, "cudnn", "cudnn") is None
    assert not [path for path in store.folder().rglob("*") if path.is_file()]


def run_captions(lengths, layers):
    model, tensors = nn.ModuleList(Layer() for _ in range(layers)), qkv(keys=100)
    attnsel.set_backend(model, "auto")
    for length in lengths:
        mask = (torch.arange(100) < length)[None, None, None]
        for layer in model:
            assert error(layer(*tensors, mask), math_attention(*tensors, mask)) < 1e-5


@pytest.mark.parametrize(
    ("lengths", "layers", "most_ms"),
    [(range(75, 99), 2, 5.0), (range(90, 99), 40, 3.4), ([80] * 200, 1, 2.6)],
    ids=["few-calls-a-length", "many-calls-a-length", "one-length"],
)
def test_planning_is_paid_only_where_it_is_earned_back(
    clock, every_look_repaid, lengths, layers, most_ms
):
    clock.add("planner", lambda mask: 2 if mask is None else 5, planning=50)
    run_captions([99], layers)
    start = clock.now
    run_captions(lengths, layers)
    assert 1e3 * (clock.now - start) / len(lengths) / layers <= most_ms + 1e-6


@pytest.mark.parametrize("layers", [4, 10, 16])
@pytest.mark.parametrize("checkpointed", [False, True])
def test_captions_that_never_return_buy_no_plan_that_a_step_cannot_repay(
    clock, every_look_repaid, layers, checkpointed
):
    """The longest caption of each batch fills it, as a collator that pads to the longest has it."""
    clock.add("planner", lambda mask: 1 if mask is None else 5, planning=40)
    model = nn.ModuleList(Layer() for _ in range(layers))
    attnsel.set_backend(model, "auto")
    query, key, value = qkv(keys=100)
    for length in range(99, 89, -1):
        clock.calls.clear()
        mask = (torch.arange(100) < torch.tensor([[100], [length]]))[:, None, None]
        x, start = query.detach().requires_grad_(), clock.now
        for layer in model:
            arguments = (x, key, value, mask)
            x = (
                checkpoint(layer, *arguments, use_reentrant=False)
                if checkpointed
                else layer(*arguments)
            )
        if length < 98:
            assert 1e3 * (clock.now - start) <= min(5 * layers, 40 + 2 * layers) + 1e-6
        x.sum().backward()


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_recompute_repeats_a_choice_that_has_since_changed(clock, reentrant):
    clock.add("planner", 1, planning=40)
    clock.add("steady", 5)
    layer = Layer()
    attnsel.set_backend(layer, "auto")
    layer(*[x.requires_grad_() for x in qkv()])
    tensors = [x.requires_grad_() for x in qkv(queries=51)]
    output = checkpoint(layer, *tensors, use_reentrant=reentrant)
    for _ in range(20):
        layer(*tensors)
    output.sum().backward()
    ran = [name for name, queries in clock.calls if queries == 51]
    assert (ran[0], ran[-2], ran[-1]) == ("steady", "planner", "steady")


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("reentrant", [None, True, False])
def test_measuring_disturbs_neither_random_state_nor_gradients(clock, reentrant, compiled):
    def trained(backend):
        model = Net(models.Masked, dropout=0.25)
        model.reentrant = reentrant
        attnsel.set_backend(model, backend)
        for block in model.blocks if compiled else ():
            block.compile(backend="aot_eager", fullgraph=True)
        torch.manual_seed(5)
        return [*gradients(model, loss_of(model)), torch.rand(4)], attnsel.report(model).calls

    torch._dynamo.reset()
    clock.add("quick", 1)
    assert_close(trained("auto"), trained("quick"), 0)


def test_a_long_measurement_logs_one_line(clock, caplog, monkeypatch):
    clock.add("quick", 1)
    with caplog.at_level(logging.WARNING, "attnsel"):
        monkeypatch.setattr("attnsel.dispatch.measured.automatic.time", clock)
        run()
        assert not caplog.messages
        clock.add("sluggish", 900)
        run()
        run()
    (line,) = caplog.messages
    assert "to measure 2x2x50x16:77 float32; quick is fastest" in line


@pytest.mark.parametrize("switch", ["variable", "deterministic", "cudnn.deterministic"])
def test_measuring_can_be_turned_off(clock, monkeypatch, request, switch):
    clock.add("quick", 1)
    assert run().calls == {"quick": 1}
    clock.calls.clear()
    if switch == "variable":
        monkeypatch.setenv("ATTNSEL_MEASURE", '"0" ')
    elif switch == "deterministic":
        torch.use_deterministic_algorithms(True)
        request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    else:
        monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    assert (run().calls, run(tensors=qkv(keys=300)).calls) == ({"sdpa": 1}, {"sdpa": 1})
    assert clock.calls == []


def test_a_bad_switch_is_named(monkeypatch):
    monkeypatch.setenv("ATTNSEL_MEASURE", "never")
    with pytest.raises(attnsel.AttnselError, match="ATTNSEL_MEASURE is 'never'; set it to 0 or 1"):
        run()


def timed_calls(clock):
    clock.calls.clear()
    restart()
    assert run().calls == {"quick": 1}
    return clock.calls.count(("quick", 50)) - 1


def test_a_later_process_reads_the_timings_but_repeats_the_trial(clock):
    clock.add("quick", 1)
    assert timed_calls(clock) > 0
    assert timed_calls(clock) == 0
    clock.add("quick", 1, function=scaled_query(2))
    assert run().calls == {"sdpa": 1}


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:40],
        lambda text: "[]",
        lambda text: "\0" * 99,
        lambda text: text.replace('"format": 1', '"format": 2'),
        lambda text: text.replace('"seconds": ', '"seconds": -'),
        lambda text: text.replace('"planning": 0.0', '"planning": "0"'),
        lambda text: text.replace('"torch": "', '"torch": "0'),
    ],
)
def test_a_damaged_cache_is_measured_again_and_mended(clock, damage):
    clock.add("quick", 1)
    run()
    (path,) = store.folder().rglob("*.json")
    path.write_text(damage(path.read_text()))
    assert timed_calls(clock) > 0
    assert timed_calls(clock) == 0


def test_a_cache_that_cannot_be_written_costs_only_time(clock, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("ATTNSEL_CACHE_DIR", str(tmp_path / "file" / "folder"))
    clock.add("quick", 1)
    assert timed_calls(clock) > 0
    assert timed_calls(clock) > 0


def test_concurrent_writers_leave_whole_files():
    def write(writer):
        for turn in range(30):
            store.save({}, {"own": writer, "turn": turn}, {"a": store.Timing(1.0, 0.0)})
            store.save({}, {}, {str(writer): store.Timing(float(turn), 0.0)})
            assert store.load({}, {})

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(write, range(6)))
    entries = [json.loads(path.read_text()) for path in store.folder().rglob("*.*")]
    assert len(entries) == 6 * 30 + 1


def test_a_file_of_format_1_opens():
    path = store.folder() / "measurements-1" / "4f23ece71762ba500dcf1a9a.json"
    path.parent.mkdir(parents=True)
    path.write_text(
        '{"format": 1, "machine": {"device": "A10 (sm86)"}, "kind": {"keys": 4096},'
        ' "timings": {"cudnn (torch)": {"seconds": 0.002, "planning": 0.06}}}'
    )
    assert store.load({"device": "A10 (sm86)"}, {"keys": 4096}) == {"cudnn (torch)": (0.002, 0.06)}


@torch.no_grad()
def test_a_layer_left_to_torch_is_still_counted_and_is_caught_again(monkeypatch):
    caught, call = [], sdpa._call
    monkeypatch.setattr(sdpa, "_call", lambda inputs: caught.append(1) or call(inputs))
    model, passes = Net(depth=1), lull.PASSES + 2
    expected = model(INPUT)
    attnsel.set_backend(model, "auto")
    assert all(torch.equal(model(INPUT), expected) for _ in range(passes))
    assert (attnsel.report(model).calls, len(caught)) == ({"sdpa": passes}, 2)
    model(INPUT[:1])
    assert len(caught) == 3


@torch.no_grad()
def test_a_layer_left_to_torch_may_take_any_argument():
    class TakesGrid(models.Direct):
        def forward(self, x, grid):
            return super().forward(x)

    layer, grid = TakesGrid(), types.SimpleNamespace(shape=[2, 3])
    expected = layer(INPUT, grid)
    attnsel.set_backend(layer, "auto")
    assert all(torch.equal(layer(INPUT, grid), expected) for _ in range(3))
    assert attnsel.report(layer).calls == {"sdpa": 3}


@pytest.mark.usefixtures("marked_backends")
def test_a_switch_or_training_ends_a_lull():
    model = Net()
    model.reentrant = False
    attnsel.set_backend(model, "auto")
    with torch.no_grad():
        plain = model(INPUT)
        with attnsel.use_backend(model, "x2"):
            assert error(model(INPUT), plain) > 1e-3
        model(INPUT)
    loss = loss_of(model)
    attnsel.set_backend(model, "x3")
    assert_close(gradients(model, loss), step(Net()))
