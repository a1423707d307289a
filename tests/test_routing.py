"""set_backend on unedited custom models."""

import copy
import pickle
import threading

import custom_models as models
import pytest
import torch
from custom_models import INPUT, Net, assert_close, step, step_with_scaled_query
from support import ScaledQuery
from torch import nn

import attnsel

pytestmark = pytest.mark.usefixtures("marked_backends")
STYLES = ["Direct", "Imported", "ThroughHelper", "ThroughObject", "ByName", "Nested"]


def scaled_output(factor):
    with ScaledQuery(factor):
        return Net()(INPUT)


def state_of(model):
    return [(type(module), sorted(vars(module))) for module in model.modules()]


@pytest.mark.parametrize("style", STYLES)
def test_every_call_is_routed_and_reset_restores_everything(style):
    model, bystander = (Net(getattr(models, style)) for _ in range(2))
    plain, expected, before = step(model), step_with_scaled_query(model), state_of(model)
    attnsel.set_backend(model, "x2")
    assert_close(step(model), expected)
    assert attnsel.report(model).calls == {"x2": 4 if style == "Nested" else 2}
    assert_close(step(bystander), plain, 0)
    attnsel.reset_backend(model)
    assert_close(step(model), plain, 0)
    assert state_of(model) == before
    assert attnsel.report(model).calls == {}


def test_a_submodule_can_have_its_own_backend():
    model = Net()
    attnsel.set_backend(model, "x2")
    attnsel.set_backend(model.blocks[1].attn, "x3")
    model(INPUT)
    assert attnsel.report(model).layers == {"blocks.0.attn": {"x2": 1}, "blocks.1.attn": {"x3": 1}}


def test_use_backend_restores_what_was_there_even_after_an_error():
    model = Net()
    before = state_of(model)
    with attnsel.use_backend(model, "x2"):
        model(INPUT)
        with pytest.raises(KeyError), attnsel.use_backend(model, "x3"):
            assert_close(model(INPUT), scaled_output(3))
            raise KeyError
        assert_close(model(INPUT), scaled_output(2))
        assert attnsel.report(model).calls == {"x2": 4}
    assert state_of(model) == before


def test_a_list_falls_through_for_each_call_and_the_report_says_why():
    model = Net()
    attnsel.set_backend(model, ["flash", "math"])
    model(INPUT)
    model.bfloat16()(INPUT.bfloat16())
    report = attnsel.report(model)
    assert report.calls == {"math": 2, "flash": 2}
    assert [(each.backend, each.subject) for each in report.skipped] == [("flash", "dtype")]
    assert ["blocks.*.attn", "(2)", "math", "2", "torch"] in map(str.split, str(report).split("\n"))
    assert "Skipped flash: query, key and value are float32" in str(report)


def test_layer_names_stay_text_in_the_report():
    model = nn.ModuleDict({"[bold]x[/bold]": models.Direct()})
    attnsel.set_backend(model, "math")
    assert "[bold]x[/bold]" in str(attnsel.report(model))


def test_torch_flags_are_untouched_while_a_layer_runs():
    def flags():
        cuda = torch.backends.cuda
        return cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.math_sdp_enabled()

    model, seen = Net(), []
    model.blocks[0].attn.out.register_forward_hook(lambda *_: seen.append(flags()))
    attnsel.set_backend(model, "math")
    model(INPUT)
    assert seen == [(True, True, True)]


def test_multihead_attention_leaves_its_fused_path():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 2).eval()
    padding = torch.arange(6).expand(2, 6) > 3
    with torch.no_grad():
        expected = encoder(INPUT, src_key_padding_mask=padding)
        attnsel.set_backend(encoder, "math")
        assert_close(encoder(INPUT, src_key_padding_mask=padding)[:, :4], expected[:, :4])
    assert attnsel.report(encoder).calls == {"math": 2}


def test_a_layer_that_bypasses_sdpa_is_never_silent():
    model = Net(models.MultiHead, need_weights=True)
    attnsel.set_backend(model, "math")
    with pytest.warns(UserWarning, match=r"blocks\.\*\.attn\.heads .*need_weights=False"):
        model(INPUT)
    assert "not routed" in str(attnsel.report(model))


def test_attnsel_attention_follows_its_layer_unless_it_names_a_backend():
    for backend, factor in [("auto", 2), ("x3", 3)]:
        model = Net(models.CallsAttnsel, backend=backend)
        attnsel.set_backend(model, "x2")
        assert_close(model(INPUT), scaled_output(factor))


def test_threads_inside_different_models_at_once():
    nets, barrier, outputs = [Net() for _ in range(3)], threading.Barrier(3, timeout=30), {}
    attnsel.set_backend(nets[1], "x2")
    attnsel.set_backend(nets[2], "x3")

    def run(index):
        nets[index].blocks[0].attn.qkv.register_forward_hook(lambda *_: (barrier.wait(), None)[1])
        outputs[index] = nets[index](INPUT)

    threads = [threading.Thread(target=run, args=[index]) for index in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert_close([outputs[index] for index in range(3)], [scaled_output(f) for f in (1, 2, 3)])


@pytest.mark.parametrize("interruption", [ValueError, KeyboardInterrupt])
def test_an_exception_in_a_layer_leaks_nothing(interruption):
    def interrupt(*_):
        raise interruption

    model, expected = Net(), models.helper(INPUT)
    attnsel.set_backend(model, "x2")
    model.blocks[0].attn.qkv.register_forward_hook(interrupt)
    with pytest.raises(interruption):
        model(INPUT)
    assert torch.equal(models.helper(INPUT), expected)


def test_a_deep_copy_keeps_the_backend_and_is_independent():
    model = Net()
    attnsel.set_backend(model, "x2")
    clone = copy.deepcopy(model)
    attnsel.reset_backend(model)
    assert_close(clone(INPUT), scaled_output(2))
    assert attnsel.report(clone).calls == {"x2": 2}


def test_what_is_saved_holds_nothing_of_attnsel():
    model = Net()
    keys, text = list(model.state_dict()), repr(model)
    attnsel.set_backend(model, "x2")
    stored = pickle.dumps(model)
    assert b"attnsel" not in stored
    assert_close(pickle.loads(stored)(INPUT), scaled_output(1))
    assert (list(model.state_dict()), repr(model)) == (keys, text)


@pytest.mark.parametrize("hook_first", [True, False])
def test_accelerate_hooks_in_either_order(hook_first):
    from accelerate import hooks

    model = Net()
    actions = [
        lambda: hooks.add_hook_to_module(model.blocks[0].attn, hooks.ModelHook()),
        lambda: attnsel.set_backend(model, "x2"),
    ]
    for action in actions if hook_first else reversed(actions):
        action()
    assert_close(model(INPUT), scaled_output(2))
    attnsel.reset_backend(model)
    assert_close(model(INPUT), scaled_output(1))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"backend": "flsh"}, "Did you mean 'flash'"),
        ({"backend": []}, "No backend is named"),
        ({"backend": None}, "a name such as 'auto'"),
        ({"backend": "flash", "mask": True}, "more than key padding"),
        ({"backend": "sdpa", "mask": "paddin"}, "'padding'"),
        ({"backend": "sdpa", "mask": torch.ones(3)}, "'padding'"),
        ({"backend": "int8", "training": True}, "no backward"),
        ({"backend": "sdpa", "training": "yes"}, "True or False"),
        ({"backend": "sdpa", "autocast": True}, "torch.bfloat16"),
        ({"backend": "flash", "autocast": False}, r"float32: blocks\.0\.attn\.qkv"),
    ],
)
def test_a_refusal_names_the_cause_and_changes_nothing(arguments, message):
    fresh, routed = Net(), Net()
    before = state_of(fresh)
    attnsel.set_backend(routed, "x2")
    for model in (fresh, routed):
        with pytest.raises(attnsel.AttnselError, match=message):
            attnsel.set_backend(model, **arguments)
    assert state_of(fresh) == before
    assert_close(routed(INPUT), scaled_output(2))


@pytest.mark.parametrize(
    ("model", "message"), [(nn.Linear(2, 2), "Linear has no attention"), ("flux", "not str")]
)
def test_something_without_attention_is_refused(model, message):
    with pytest.raises(attnsel.AttnselError, match=message):
        attnsel.set_backend(model, "sdpa")


def test_the_variable_replaces_the_argument_and_is_logged_once(monkeypatch, caplog):
    monkeypatch.setenv("ATTNSEL_BACKEND", ' "Flash-Attn, X3" ')
    model = Net()
    for _ in range(2):
        attnsel.set_backend(model, "x2")
    assert_close(model(INPUT), scaled_output(3))
    assert_close(Net(models.CallsAttnsel, backend="x2")(INPUT), scaled_output(3))
    assert [record.getMessage() for record in caplog.records] == [
        "attnsel: ATTNSEL_BACKEND=flash,x3 replaces the program's backend."
    ]


def test_a_bad_variable_is_named_and_an_empty_one_is_unset(monkeypatch):
    model = Net()
    monkeypatch.setenv("ATTNSEL_BACKEND", "cudn")
    with pytest.raises(
        attnsel.AttnselError, match=r"'cudn' in ATTNSEL_BACKEND\. Did you mean 'cudnn'"
    ):
        attnsel.set_backend(model, "x2")
    monkeypatch.setenv("ATTNSEL_BACKEND", '""')
    attnsel.set_backend(model, "x2")
    assert_close(model(INPUT), scaled_output(2))
