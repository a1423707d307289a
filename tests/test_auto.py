"""`auto` and `fast`, on backends whose speed the test sets."""

import contextlib
import gc
import json
import logging
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import custom_models as models
import pytest
import torch
import torch.nn.functional as F
from custom_models import INPUT, Layer, Net, assert_close, gradients, loss_of
from support import error, math_attention, random_qkv, run_python, scaled_query
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import attnsel
from attnsel.adapters import int8
from attnsel.core.backend import Kernel
from attnsel.core.cache import clear_caches, plans
from attnsel.core.folders import cache_folder
from attnsel.core.spec import CallSpec
from attnsel.planning.autotune import cache, ranking
from attnsel.planning.candidates import Candidate


def qkv(**sizes):
    return random_qkv(**{"dim": 16, "device": "cpu", "dtype": torch.float32} | sizes)


def run(backend="auto", tensors=None, **options):
    """The report of one call, whose output is checked."""
    layer, tensors = Layer(), tensors or qkv()
    attnsel.set_backend(layer, backend)
    assert error(layer(*tensors, **options), math_attention(*tensors, **options)) < 0.05
    return attnsel.report(layer)


def test_one_slow_timing_of_a_short_call_decides_nothing(clock):
    clock.add("unlucky", lambda _: 0.5 if "steady" in dict(clock.calls) else 4)
    clock.add("steady", 1)
    assert run().calls == {"unlucky": 1}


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
    assert run().calls == {"picky": 1}


@pytest.mark.parametrize("backend", ["auto", "hungry,sdpa"])
@pytest.mark.parametrize("mask", [None, torch.arange(77)[None] < 40], ids=["unmasked", "padded"])
def test_one_lack_of_memory_is_raised_and_demotes_nothing(clock, backend, mask):
    def hungry(*tensors, **options):
        return (runs_out_of_memory if short else F.scaled_dot_product_attention)(
            *tensors, **options
        )

    clock.add("hungry", 1, function=hungry)
    short = False
    run(backend, attn_mask=mask)
    short = True
    with pytest.raises(torch.OutOfMemoryError):
        run(backend, attn_mask=mask)
    short = False
    assert run(backend, attn_mask=mask).calls == {"hungry": 1}


def test_a_candidate_that_lacked_memory_while_measured_is_tried_again_but_not_for_ever(clock):
    def hungry(*tensors, **options):
        return (runs_out_of_memory if short else F.scaled_dot_product_attention)(
            *tensors, **options
        )

    clock.add("hungry", 1, function=hungry)
    short = True
    assert run().calls == {"sdpa": 1}
    short = False
    assert run().calls == {"hungry": 1}
    short = True
    clock.calls.clear()
    assert [run(tensors=qkv(dim=8)).calls for _ in range(6)] == [{"sdpa": 1}] * 6
    assert len(clock.calls) == 3


def test_a_candidate_that_killed_a_process_is_skipped_by_the_next():
    program = """
import os, torch, attnsel
attnsel.register_backend("fatal", lambda *tensors, **options: os._exit(9))
print(attnsel.attention(*torch.ones(3, 1, 1, 2, 8)).sum().item())
"""
    first, second = (run_python("-c", program) for _ in range(2))
    assert (first.returncode, second.stdout.strip()) == (9, "16.0")
    assert "skipping fatal: an earlier process ended" in second.stderr


@pytest.mark.skipif(os.name == "nt", reason="Windows has no such signals")
@pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP", "SIGINT"])
def test_a_process_that_was_stopped_while_measuring_bans_nothing(name):
    program = f"""
import os, signal
from attnsel.planning.autotune import cache
signal.signal(signal.{name}, signal.SIG_DFL)
with cache.attempt({{}}, "cudnn"):
    os.kill(os.getpid(), signal.{name})
"""
    assert run_python("-c", program).returncode == -getattr(signal, name)
    assert list(cache_folder().rglob("*.crashed"))
    assert cache.earlier_crash({}, "cudnn", "cudnn") is None


def test_one_crash_bans_for_a_day_and_two_for_good():
    def crash_two_days_ago():
        with contextlib.suppress(cache.DeviceLostError), cache.attempt({}, "cudnn"):
            raise cache.DeviceLostError
        gc.collect()  # frees the lock, as the end of the process would
        assert cache.earlier_crash({}, "cudnn", "cudnn")
        for marker in cache_folder().rglob("*.crashed"):
            os.utime(marker, (time.time() - 2 * 86400,) * 2)
        return cache.earlier_crash({}, "cudnn", "cudnn")

    assert crash_two_days_ago() is None
    assert "To try it again, delete" in crash_two_days_ago().fix


@pytest.mark.parametrize("typed", ['"{}"', "'{}'", ' "{}" \r', "{}\r\n"])
def test_the_cache_folder_as_users_type_it(typed, tmp_path, monkeypatch):
    monkeypatch.setenv("ATTNSEL_CACHE_DIR", typed.format(tmp_path / "my cache"))
    assert cache_folder() == tmp_path / "my cache"


def test_a_measurement_under_way_elsewhere_is_not_taken_for_a_crash():
    with cache.attempt({}, "cudnn"):
        assert list(cache_folder().rglob("*.crashed"))
        assert cache.earlier_crash({}, "cudnn", "cudnn") is None
    assert not [path for path in cache_folder().rglob("*") if path.is_file()]


@pytest.mark.parametrize(("unpadded_ms", "keys_seen"), [(4.5, 100), (2, 80)])
def test_a_kernel_that_plans_gets_unpadded_keys_only_for_a_clear_gain(
    clock, every_call_large, unpadded_ms, keys_seen
):
    def planner(query, key, *rest, **options):
        seen.append(key.shape[2])
        return F.scaled_dot_product_attention(query, key, *rest, **options)

    seen = []
    clock.add("planner", lambda m: unpadded_ms if m is None else 5, 0, True, planner)
    assert run(tensors=qkv(keys=100), attn_mask=torch.arange(100)[None] < 80).calls == {
        "planner": 1
    }
    assert seen[-1] == keys_seen


@pytest.mark.parametrize(("planner_ms", "later"), [(4.5, "steady"), (2, "planner")])
def test_a_kernel_that_plans_gets_lengths_that_keep_changing_only_for_a_clear_gain(
    clock, planner_ms, later
):
    clock.add("planner", planner_ms, like_cudnn=True)
    clock.add("steady", 5)
    lengths = [*range(50, 52 + ranking.STEADY_SHAPES), 50]
    ran = [next(iter(run(tensors=qkv(queries=length)).calls)) for length in lengths]
    assert ran == ["planner"] * ranking.STEADY_SHAPES + [later, later, "planner"]


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_recompute_repeats_a_winner_that_has_since_changed(clock, reentrant):
    clock.add("first", 2)
    layer, tensors = Layer(), [x.requires_grad_() for x in qkv()]
    attnsel.set_backend(layer, "auto")
    output = checkpoint(layer, *tensors, use_reentrant=reentrant)
    clock.add("second", 1)
    layer(*tensors)
    assert clock.calls[-1][0] == "second"
    output.sum().backward()
    assert clock.calls[-1][0] == "first"


@torch.no_grad()
def test_nothing_grows_with_the_number_of_shapes_or_dropout_rates(monkeypatch):
    monkeypatch.setattr(plans, "size", 20)
    layer = Layer()
    attnsel.set_backend(layer, "flash,auto")
    for length in range(1, 201):
        layer(*qkv(keys=length, dim=8), dropout_p=length / 1000)
    assert len(plans) == 20
    assert len(layer._attnsel.record.calls) <= 64
    assert attnsel.report(layer).calls == {"sdpa": 200}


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
        monkeypatch.setattr("attnsel.planning.autotune.ranking.time", clock)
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
        monkeypatch.setenv("ATTNSEL_MEASURE", '"0" \r')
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
    clear_caches()
    assert run().calls == {"quick": 1}
    return clock.calls.count(("quick", 50)) - 2  # the call itself, and its check


def test_a_later_process_reads_the_timings_but_repeats_the_trial(clock):
    clock.add("quick", 1)
    assert timed_calls(clock) > 0
    assert timed_calls(clock) == 0
    clock.add("quick", 1, function=scaled_query(2))
    assert run().calls == {"sdpa": 1}


def test_stored_timings_do_not_skip_the_check_on_the_models_tensors(clock):
    def clamping(query, key, value, scale, **_):
        return (query @ key.mT * scale).clamp(-30, 30).softmax(-1) @ value

    clock.add("quick", 1, function=clamping)
    assert run().calls == {"quick": 1}
    clear_caches()
    query, key, value = qkv()
    assert run(tensors=(100 * query, key, value)).calls == {"sdpa": 1}


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:40],
        lambda text: "[]",
        lambda text: "\0" * 99,
        lambda text: text.replace('"format": 1', '"format": 2'),
        lambda text: text.replace('"seconds": ', '"seconds": -'),
        lambda text: text.replace('"seconds": ', '"seconds": "0", "other": '),
        lambda text: text.replace('"torch": "', '"torch": "0'),
    ],
)
def test_a_damaged_cache_is_measured_again_and_mended(clock, damage):
    clock.add("quick", 1)
    run()
    (path,) = cache_folder().rglob("*.json")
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
            cache.save({}, {"own": writer, "turn": turn}, {"a": 1.0})
            cache.save({}, {}, {str(writer): float(turn)})
            assert cache.load({}, {})

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(write, range(6)))
    entries = [json.loads(path.read_text()) for path in cache_folder().rglob("*.*")]
    assert len(entries) == 6 * 30 + 1


def test_a_file_of_format_1_opens():
    path = cache_folder() / "measurements-1" / "4f23ece71762ba500dcf1a9a.json"
    path.parent.mkdir(parents=True)
    path.write_text(
        '{"format": 1, "machine": {"device": "A10 (sm86)"}, "kind": {"keys": 4096},'
        ' "timings": {"cudnn (torch)": {"seconds": 0.002, "planning": 0.06}}}'
    )
    assert cache.load({"device": "A10 (sm86)"}, {"keys": 4096}) == {"cudnn (torch)": 0.002}
    cache.save({"device": "A10 (sm86)"}, {"keys": 4096}, {"efficient (torch)": 0.003})
    assert json.loads(path.read_text())["timings"] == {
        "cudnn (torch)": {"seconds": 0.002},
        "efficient (torch)": {"seconds": 0.003},
    }


@torch.no_grad()
def test_the_report_counts_only_the_calls_that_were_made():
    class Cached(models.Direct):
        result = None

        def forward(self, x):
            self.result = super().forward(x) if self.result is None else self.result
            return self.result

    layer = Cached()
    attnsel.set_backend(layer, "auto")
    with pytest.warns(UserWarning, match="without calling"):
        for _ in range(31):
            layer(INPUT)
    assert attnsel.report(layer).calls == {"sdpa": 1}


@pytest.mark.parametrize("kernel", [SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION])
def test_a_pinned_kernel_that_this_device_lacks_stops_nothing(kernel):
    tensors, layer = qkv(), Layer()
    attnsel.set_backend(layer, "auto")
    with sdpa_kernel(kernel):
        output = layer(*tensors)
    assert error(output, math_attention(*tensors)) < 1e-5


@pytest.mark.parametrize(
    ("capability", "timed"),
    [((9, 0), ["int8_fp8"]), ((8, 9), ["int8_fp8", "int8_full"]), ((8, 6), ["int8_full"])],
)
def test_fast_loads_only_the_int8_kernels_that_can_win(capability, timed, monkeypatch):
    def candidates_of(backend, spec):
        runs = backend is not int8.FP8_BACKEND or capability >= (8, 9)
        return [Candidate(backend, Kernel(print, ""))] * runs, []

    machine = attnsel.Platform(accelerator="cuda", gpus=[attnsel.Gpu("GPU", capability)])
    ours = [int8.BACKEND, int8.FP8_BACKEND, int8.FULL_BACKEND]
    monkeypatch.setattr(ranking, "hardware_of", lambda device: machine)
    monkeypatch.setattr(ranking, "competitors", lambda spec, name: ours)
    monkeypatch.setattr(ranking, "candidates_of", candidates_of)
    assert [each.name for each in ranking._competing(CallSpec(), "fast")[0]] == timed
