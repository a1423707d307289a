"""Calls that start before their mask has been read."""

import custom_models as models
import pytest
import torch
import torch.nn.functional as F
from custom_models import Layer, Net, assert_close, gradients, loss_of, step
from support import error, math_attention, random_qkv, results
from torch.utils.checkpoint import checkpoint

import attnsel
from attnsel.core import transfers
from attnsel.dispatch import head_start


def hiding_after(*lengths, keys=77):
    return (torch.arange(keys) < torch.tensor(lengths)[:, None])[:, None, None]


@pytest.fixture
def events(clock, monkeypatch):
    """The order of the waits for a mask and the calls of the test's backends."""

    def wait(download, wait=transfers.Download.wait):
        clock.calls.append(("wait", 0))
        return wait(download)

    def of(layer, mask):
        tensors = random_qkv(dim=16, device="cpu", dtype=torch.float32)
        gradient = torch.randn_like(tensors[0])
        clock.calls.clear()
        actual = results(layer, tensors, mask, {}, gradient)
        for pair in zip(actual, results(math_attention, tensors, mask, {}, gradient), strict=True):
            assert error(*pair) < 1e-5
        return [name for name, _ in clock.calls]

    monkeypatch.setattr(transfers.Download, "wait", wait)
    return of


def layer_on(backend, **options):
    layer = Layer()
    attnsel.set_backend(layer, backend, **options)
    return layer


@pytest.mark.parametrize("steady", [77, 40], ids=["hides-nothing", "padding"])
@pytest.mark.parametrize(
    "other",
    [hiding_after(41), hiding_after(0), hiding_after(40).flip(3)],
    ids=["longer", "empty", "moved"],
)
def test_a_mask_that_keeps_coming_is_guessed_and_a_miss_runs_again(clock, events, steady, other):
    clock.add("kernel", 1, limits=attnsel.Limits(dense_mask=False))
    layer = layer_on("kernel")
    orders = [events(layer, hiding_after(steady)) for _ in range(4)]
    assert orders == [["wait", "kernel"]] * 2 + [["kernel", "wait"]] * 2
    assert events(layer, other.clone()) == ["kernel", "wait", "kernel"]
    assert events(layer, hiding_after(steady)) == ["wait", "kernel"]
    assert attnsel.report(layer).calls == {"kernel": 6}


def test_a_guess_lets_no_broken_promise_through(events):
    layer = layer_on("sdpa", mask=False)
    for _ in range(4):
        events(layer, hiding_after(77))
    with pytest.raises(attnsel.UnsupportedError, match="hides some keys"):
        events(layer, hiding_after(76))


def test_dropout_does_not_depend_on_earlier_masks(clock):
    def dropped(length):
        torch.manual_seed(1)
        return layer(*tensors, hiding_after(length), dropout_p=0.5)

    clock.add("kernel", 1, limits=attnsel.Limits(dense_mask=False))
    layer, tensors = layer_on("kernel"), random_qkv(device="cpu")
    first, *_, last = map(dropped, [30, 40, 40, 40, 40, 30])
    assert torch.equal(first, last)


class RebuildsMask(models.Direct):
    def forward(self, x):
        q = self.qkv(x)[:, None]
        return self.out(F.scaled_dot_product_attention(q, q, q, self.mask.clone())[:, 0])


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("attention", [RebuildsMask, models.Masked])
@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpoint_survives_a_miss(clock, reentrant, attention, compiled):
    torch._dynamo.reset()
    clock.add("kernel", 1, limits=attnsel.Limits(dense_mask=False))
    model, plain = Net(attention, 3), Net(attention, 3)
    model.reentrant = reentrant
    attnsel.set_backend(model, "kernel")
    if compiled:
        model.compile(backend="aot_eager", fullgraph=torch.__version__ >= "2.8")
    for lengths in [(6, 6), (6, 6), (2, 5), (2, 5), (2, 5), (4, 4), (6, 6)]:
        mask = hiding_after(*lengths, keys=6)
        for block in (*model.blocks, *plain.blocks):
            block.attn.mask = mask
        assert_close(gradients(model, loss_of(model)), step(plain))


def nan_for_empty_rows(query, key, value, attn_mask, scale, **_):
    scores = query @ key.mT * scale
    return (scores if attn_mask is None else scores + attn_mask.float().log()).softmax(-1) @ value


@pytest.fixture
def new_captions(clock, events, every_look_repaid):
    """A layer under auto whose last masks were all new, and too short-lived to earn a plan."""
    cost = {True: 2, False: 3}
    clock.add("planner", lambda m: cost[m is None], planning=500, function=nan_for_empty_rows)
    layer = layer_on("auto")
    for length in (70, 69):
        events(layer, hiding_after(length, 76))
    return layer


def test_new_masks_that_stay_masks_are_read_behind_the_kernel(new_captions, events, monkeypatch):
    monkeypatch.setattr(head_start, "_UNREAD_CALLS", 3)
    firsts = [events(new_captions, hiding_after(length, 76))[0] for length in range(60, 68)]
    assert firsts == ["planner", "planner", "planner", "wait"] * 2


def test_an_unread_sample_without_keys_gives_zeros(new_captions, events):
    assert events(new_captions, hiding_after(0, 76)) == ["planner", "wait"]


@pytest.mark.parametrize("lengths", [(69, 76), (77, 77)], ids=["a-repeat", "hides-nothing"])
def test_a_mask_worth_reading_ends_the_unread_calls(new_captions, events, lengths):
    assert events(new_captions, hiding_after(*lengths))[0] == "planner"
    assert events(new_captions, hiding_after(*lengths))[0] == "wait"


def test_deterministic_mode_ends_the_unread_calls(new_captions, events, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    assert events(new_captions, hiding_after(60, 76)) == ["wait"]


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_recompute_repeats_an_unread_call(new_captions, clock, reentrant):
    tensors = [x.requires_grad_() for x in random_qkv(dim=16, device="cpu", dtype=torch.float32)]
    clock.calls.clear()
    output = checkpoint(new_captions, *tensors, hiding_after(77, 77), use_reentrant=reentrant)
    output.sum().backward()
    assert [name for name, _ in clock.calls][:3] == ["planner", "wait", "planner"]
