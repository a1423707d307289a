"""`keep_outputs`: a recompute reuses its first pass's output, and gives the very same gradients."""

import functools
import gc
import time
import weakref
from importlib.util import find_spec

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, random_qkv
from test_run import run, script
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import attnsel
from attnsel.core.call import Call, Result
from attnsel.dispatch.keeping import fingerprint, host, worth

ON_GPU = DEVICE == "cuda"
BACKEND = "efficient" if ON_GPU else "flash"  # their backwards are deterministic at these sizes
both_kinds = pytest.mark.parametrize("reentrant", [True, False], ids=["reentrant", "non-reentrant"])
both_places = pytest.mark.parametrize("where", ["device", "host"])


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    monkeypatch.setattr(host, "CHUNK_BYTES", 2**11)
    monkeypatch.setattr(host, "pool_of", functools.cache(host.Pool))
    monkeypatch.setattr(worth, "pool_of", host.pool_of)


class Block(nn.Module):
    mask, dropout, gain = None, 0.0, 1

    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(32, 96, device=DEVICE, dtype=torch.bfloat16)

    def attend(self, x):
        tensors = (self.qkv(x) * self.gain).unflatten(2, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        return F.scaled_dot_product_attention(*tensors, self.mask, self.dropout)

    def forward(self, x):
        return x + F.dropout(self.attend(x).transpose(1, 2).flatten(2), self.dropout).sin()


def blocks(where, kind=Block, backend=BACKEND, **settings):
    torch.manual_seed(0)
    model = nn.ModuleList(kind() for _ in range(2))
    for block in model:
        vars(block).update(settings)
    attnsel.set_backend(model, backend, keep_outputs=where)
    return model


def loss_of(layers, reentrant=False, seed=1, **options):
    torch.manual_seed(seed)
    x = torch.randn(2, 21, 32, device=DEVICE, dtype=torch.bfloat16, requires_grad=True)
    for layer in layers:
        x = checkpoint(layer, x, use_reentrant=reentrant, **options)
    return x.float().square().sum()


def reused(train, where, **options):
    """How many recomputes ran no kernel, once the gradients prove to be those without keeping."""
    plain, keeping = blocks(False, **options), blocks(where, **options)
    train(plain), train(keeping)
    for theirs, ours in zip(plain.parameters(), keeping.parameters(), strict=True):
        assert torch.equal(theirs.grad, ours.grad)
    assert not attnsel.report(plain).reused
    return sum(attnsel.report(keeping).reused.values())


class Kernels(TorchDispatchMode):
    forwards = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.forwards += "attention" in str(function) and "backward" not in str(function)
        return function(*args, **kwargs or {})


@both_kinds
@both_places
def test_the_recompute_runs_no_kernel(reentrant, where):
    for setting, forwards in ((False, 2), (where, 0)):
        model = blocks(setting)
        loss = loss_of(model, reentrant)
        with Kernels() as kernels:
            loss.backward()
        assert kernels.forwards == forwards
    assert attnsel.report(model).reused == {"0": 1, "1": 1}
    assert "Recomputes that reused their output: 2" in str(attnsel.report(model))


def twice(model, reentrant):
    loss_of([model[0], model[1], model[0]], reentrant).backward()


def interleaved(model, reentrant):
    first, _abandoned, last = (loss_of(model, reentrant, seed) for seed in range(3))
    first.backward(), last.backward()


def retained(model, reentrant):
    loss = loss_of(model, reentrant)
    loss.backward(retain_graph=True), loss.backward()


def accumulated(model, reentrant):
    for seed in range(2):
        loss_of(model, reentrant, seed).backward()


def nested(model, reentrant):
    def both(x):
        return checkpoint(
            model[1], checkpoint(model[0], x, use_reentrant=reentrant), use_reentrant=False
        )

    loss_of([both], reentrant).backward()


def offloaded(model, reentrant):
    with torch.autograd.graph.save_on_cpu():
        loss = loss_of(model, reentrant)
    loss.backward()


def compiled_blocks(model, reentrant):
    torch._dynamo.reset()
    layers = [torch.compile(each, backend="aot_eager", fullgraph=True) for each in model]
    loss_of(layers, reentrant).backward()


@both_kinds
@both_places
@pytest.mark.parametrize(
    ("train", "least"),
    [
        *((each, 4) for each in (interleaved, retained, accumulated)),
        *((twice, 3), (nested, 3), (offloaded, 2), (compiled_blocks, 2)),
    ],
)
def test_gradients_keep_their_bits(train, least, where, reentrant):
    assert reused(functools.partial(train, reentrant=reentrant), where) >= least


@pytest.mark.skipif(torch.__version__ < "2.8", reason="torch 2.7 breaks the graph at a checkpoint")
def test_a_checkpoint_inside_a_compiled_graph_reuses_from_its_second_step():
    def train(model):
        def both(x):
            return checkpoint(
                model[1], checkpoint(model[0], x, use_reentrant=False), use_reentrant=False
            )

        torch._dynamo.reset()
        compiled = torch.compile(both, backend="aot_eager", fullgraph=True)
        for _ in range(2):
            compiled(
                torch.ones(2, 21, 32, device=DEVICE).cumsum(1).sin().bfloat16()
            ).sum().backward()

    assert reused(train, "host") == 2


@both_kinds
@pytest.mark.parametrize(
    "backend", [BACKEND, "sdpa", "int8_train", *["cudnn", "flash", "flash3", "xformers"] * ON_GPU]
)
@pytest.mark.parametrize("form", ["padding", "blocks", *["dropout"] * ON_GPU])
def test_with_masks_and_dropout(form, backend, reentrant, plain_int8, every_call_large):
    if attnsel.check(backend) or (form == "dropout" and backend in ("int8_train", "flash3")):
        pytest.skip(f"{backend} does not run this")
    is_package = backend == "xformers" or (backend == "flash" and find_spec("flash_attn"))
    mask = torch.arange(21, device=DEVICE) < torch.tensor([9, 20], device=DEVICE).view(2, 1, 1, 1)
    if form == "blocks":
        chunks = torch.arange(21, device=DEVICE) // 7
        mask = chunks <= chunks[:, None]
    settings = {"dropout": 0.25} if form == "dropout" else {"mask": mask}
    train = functools.partial(accumulated, reentrant=reentrant)
    count = 0 if is_package and form == "dropout" else 4  # they do not give out their seed
    assert reused(train, "host", backend=backend, **settings) == count


@pytest.mark.parametrize("saves_attention", [False, True])
def test_a_selective_checkpoint_that_keeps_only_some_outputs(saves_attention, monkeypatch):
    def policy(_, op, *args, **kwargs):
        return ("attention" in str(op)) == saves_attention and "addmm" not in str(op)

    def train(model):
        contexts = functools.partial(create_selective_checkpoint_contexts, policy)
        loss_of([lambda x: model[1](model[0](x))], context_fn=contexts).backward()

    monkeypatch.setattr(host, "MOST_BYTES", 2 * host.CHUNK_BYTES)  # enough for one
    assert reused(train, "host") == 1


@both_kinds
@both_places
@pytest.mark.parametrize("change", ["values", "mask", "order", "skipped call"])
def test_a_recompute_that_takes_another_branch(change, where, reentrant):
    def train(model):
        def both(x):
            if change == "skipped call" and not later:
                model[0].attend(x.detach().flip(1))
            return model[1](model[0](x.flip(1) if change == "order" and later else x))

        later, model[0].mask = False, torch.arange(21, device=DEVICE)[None] > 0
        loss = loss_of([both], reentrant or change == "skipped call")
        later = True
        if change == "mask":
            model[0].mask = model[0].mask.flip(1)
        model[0].gain = 2 if change == "values" else 1
        loss.backward()

    assert reused(train, where, backend="sdpa") == (change == "skipped call")


@both_places
def test_an_output_that_is_changed_in_place_is_not_reused(where):
    class InPlace(Block):
        def forward(self, x):
            return self.attend(x).add_(1).transpose(1, 2).flatten(2)

    assert reused(lambda model: loss_of(model).backward(), where, kind=InPlace) <= 2 * (
        where == "host"
    )


@both_kinds
@pytest.mark.parametrize("ending", ["backward", "abandoned"])
def test_nothing_outlives_its_graph(ending, reentrant):
    class Watched(Block):
        def attend(self, x):
            out = super().attend(x)
            storages.append(weakref.ref(out.untyped_storage()))
            return out

    gc.disable()
    try:
        for where in ("device", "host"):
            storages = []
            loss = loss_of(blocks(where, Watched), reentrant)
            pool = host.pool_of(loss.device)
            assert [each() is None for each in storages] == [where == "host", False]
            assert not pool.free
            loss = loss.backward() or loss if ending == "backward" else None
            assert all(each() is None for each in storages)
            assert len(pool.free) == 4 * (where == "host")
    finally:
        gc.enable()


def test_a_recompute_that_stops_in_attention_frees_its_tensors():
    def attend(x):
        storages.append(weakref.ref((query := x.sin()).untyped_storage()))
        return attnsel.attention(query, x, x)

    storages, x = [], random_qkv()[0].requires_grad_()
    gc.disable()
    try:
        for _ in range(2):  # the first call plans
            storages.clear()
            checkpoint(attend, x, use_reentrant=False).sum().backward()
        assert [each() for each in storages] == [None, None]
    finally:
        gc.enable()


@pytest.mark.parametrize("cause", ["cap", "pinning", "full GPU", "no pair"])
def test_what_cannot_be_kept_is_recomputed_and_the_report_says_why(cause, monkeypatch):
    def fail(_):
        raise RuntimeError("CUDA error: out of memory")

    def train(model):
        accumulated(model, False)
        reports.append(str(attnsel.report(model)))

    reports, patches = [], {
        "cap": (host, "MOST_BYTES", 3 * host.CHUNK_BYTES),
        "pinning": (host.Pool, "_new_chunk", fail),
        "full GPU": (worth, "is_nearly_full", lambda *_: True),
    }  # fmt: skip
    if cause in patches:
        monkeypatch.setattr(*patches[cause])
    count = reused(train, "host", backend="math" if cause == "no pair" else BACKEND)
    said = {"full GPU": "the GPU is nearly full", "no pair": "math has no backward to call"}
    assert count == 2 * (cause == "cap")
    assert f"Recomputed, since {said.get(cause, 'no pinned memory was left')}" in reports[1]


@pytest.mark.gpu
@pytest.mark.parametrize("dropout", [0.0, 0.25])
@pytest.mark.parametrize(("seconds", "count"), [(0.0, 2), (9.0, 0)])
def test_auto_keeps_from_the_second_step_where_that_pays(seconds, count, dropout, monkeypatch):
    monkeypatch.setattr(worth, "SECONDS_OF_WORK", 0.0)
    monkeypatch.setattr(host.Pool, "seconds_to_copy", lambda *_: seconds)
    assert reused(functools.partial(accumulated, reentrant=False), "auto", dropout=dropout) == count


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kernel", "copy", "pays"), [(5e-3, 4e-3, True), (5e-3, 6e-3, False), (1e-3, 1e-4, False)]
)
def test_keeping_pays_once_the_kernel_outlasts_the_copy(kernel, copy, pays, monkeypatch):
    monkeypatch.setattr(worth.timing, "gpu_seconds_per_call", lambda *_: kernel)
    monkeypatch.setattr(host.Pool, "seconds_to_copy", lambda *_: copy)
    monkeypatch.setattr(worth, "is_nearly_full", lambda *_: False)
    call = Call(*random_qkv())
    worth.measure("kernel", pytest.fail, call, has_dropout=False)
    assert (not worth.why_not_keep("auto", "kernel", call)) == pays


@pytest.mark.gpu
def test_a_kernel_that_is_only_slow_to_start_is_not_worth_keeping(monkeypatch):
    def forward(call):
        time.sleep(next(delays, 0))
        return Result(call.query + 1)

    monkeypatch.setattr(worth, "SECONDS_OF_WORK", 2.0)
    call, delays = Call(*random_qkv()), iter([2.5])
    worth.measure("kernel", forward, call, has_dropout=False)
    assert worth.why_not_keep("auto", "kernel", call).startswith("the copy would take longer")


@pytest.mark.gpu
def test_a_gpu_near_its_limit_counts_as_full(monkeypatch):
    monkeypatch.setattr(worth, "_peaks", {})
    device = torch.empty(2**28, device="cuda").device
    assert not worth.is_nearly_full(device, 2**20)
    share = 1.02 * torch.cuda.max_memory_allocated() / torch.cuda.mem_get_info()[1]
    monkeypatch.setattr(torch.cuda, "get_per_process_memory_fraction", lambda _: share)
    assert worth.is_nearly_full(device, 2**20)


def test_auto_keeps_nothing_on_a_cpu_and_a_copy_can_be_timed():
    assert ON_GPU or reused(functools.partial(accumulated, reentrant=False), "auto") == 0
    pool = host.Pool(torch.empty(0, device=DEVICE).device)
    assert 0 < pool.seconds_to_copy(1) < torch.inf and len(pool.free) == 1


@pytest.mark.parametrize("change", ["one bit", "two rows", "two channels", "two tensors", "sign"])
def test_the_fingerprint_sees(change):
    tensors = random_qkv(keys=50)
    other = [x.clone() for x in tensors]
    assert torch.equal(fingerprint.fingerprint(tensors), fingerprint.fingerprint(other))
    if change == "one bit":
        other[1].view(torch.int16)[1, 1, 30, 7] ^= 1
    other[0] = {
        "two rows": other[0][:, :, [*range(48), 49, 48]],
        "two channels": other[0][..., [1, 0, *range(2, 64)]],
        "sign": -other[0],
    }.get(change, other[0])
    other = other[::-1] if change == "two tensors" else other
    assert not torch.equal(fingerprint.fingerprint(tensors), fingerprint.fingerprint(other))


@pytest.mark.parametrize(("text", "count"), [(' "Device" ', 2), ("HOST\r", 2), ("off", 0), ("", 2)])
def test_the_variable_as_users_type_it(text, count, monkeypatch):
    monkeypatch.setenv("ATTNSEL_KEEP_OUTPUTS", text)
    model = blocks("device")
    loss_of(model).backward()
    assert sum(attnsel.report(model).reused.values()) == count


@pytest.mark.parametrize("value", [True, "gpu", 2])
def test_another_value_is_refused(value):
    with pytest.raises(attnsel.AttnselError, match=r"keep_outputs is .*; pass auto, device, host"):
        blocks(value)


def test_an_unedited_script(tmp_path):
    text = """
import torch
from torch.utils.checkpoint import checkpoint

x = torch.randn(1, 2, 9, 8, requires_grad=True)
for reentrant in (False, True):
    attend = lambda x: torch.nn.functional.scaled_dot_product_attention(x, x, x).sin()
    checkpoint(attend, x, use_reentrant=reentrant).sum().backward()
"""
    result = run("--keep-outputs", "Host", script(tmp_path, text))
    assert "Recomputes that reused their output: 2" in result.stderr, result.stderr
