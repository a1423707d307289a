"""Attention that goes past attnsel gives one warning with the fix, and a row in the report."""

import importlib
import sys
import warnings

import custom_models as models
import pytest
import torch
import torch._dynamo.testing
from custom_models import INPUT, Direct, assert_close
from support import ScaledQuery, install, run_python
from torch import nn

import attnsel

pytestmark = pytest.mark.usefixtures("marked_backends")
ATTEND = "(q, k, v):\n    return (q @ k.mT).softmax(-1) @ v\n"
PACKAGES = {
    "sageattention": "sageattn",
    "flash_attn.flash_attn_interface": "flash_attn_varlen_func",
    "xformers.ops": "memory_efficient_attention",
}


def write_package(folder, name):
    top, _, inner = name.partition(".")
    files = {
        f"{top}/__init__.py": "",
        f"{top}/{inner or '__init__'}.py": f"def {PACKAGES[name]}{ATTEND}",
    }
    install(folder, top, "9.0", files)


@pytest.fixture(params=PACKAGES)
def package(request, tmp_path, monkeypatch):
    write_package(tmp_path, request.param)
    monkeypatch.syspath_prepend(tmp_path)
    top = request.param.partition(".")[0]
    real = {
        name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == top
    }
    function = getattr(importlib.import_module(request.param), PACKAGES[request.param])
    for name in {top, request.param}:
        del sys.modules[name]
    sys.modules.update(real)
    return function


def said_by(model, passes=2):
    """The warnings and the "not routed" rows."""
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        attnsel.set_backend(model, "x2")
        for _ in range(passes):
            model(INPUT)
    rows = [line for line in str(attnsel.report(model)).splitlines() if "not routed" in line]
    return [str(each.message) for each in said], rows


@pytest.mark.parametrize("style", ["instead", "beside SDPA", "with idle children"])
def test_a_direct_call_of_a_package(package, style):
    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.idle = Direct() if style == "with idle children" else None

        def forward(self, x):
            return package(x, x, models.helper(x) if style == "beside SDPA" else x)

    (warning,), rows = said_by(nn.Sequential(Layer(), Layer(), Direct()))
    assert f"calls {package.__name__} directly" in warning and "SDPA branch" in warning
    assert rows[0].startswith("* (2)")


def test_a_package_that_a_layer_could_call_and_does_not_is_no_news(package):
    class Layer(nn.Module):
        mode = "torch"

        def forward(self, x):
            return package(x, x, x) if self.mode == "package" else models.helper(x)

    model = nn.Sequential(Layer())
    assert said_by(model) == ([], [])
    model[0].mode = "package"
    with pytest.warns(UserWarning, match="without calling"):
        model(INPUT)


def test_a_package_that_is_the_backend_is_no_news(package):
    attnsel.register_backend("x2", lambda q, k, v, **_: package(q, k, v))
    assert said_by(nn.Sequential(Direct())) == ([], [])


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_a_block_that_attends_by_hand_beside_its_idle_attention(compiled):
    class Block(nn.Module):
        by_hand = True

        def __init__(self):
            super().__init__()
            self.idle = Direct()

        def forward(self, x):
            return (x @ x.mT).softmax(-1) @ x if self.by_hand else models.helper(x)

    model = nn.Sequential(Block(), Block())
    for block in model if compiled else ():
        block.compile(backend="aot_eager", fullgraph=True)
    said, rows = said_by(model)
    assert len([each for each in said if "without calling" in each]) == len(rows) == 1


@pytest.mark.parametrize("place", ["first", "last"])
def test_a_layer_that_discovery_misses_is_named_and_routed_the_next_time(place):
    class Hidden(nn.Module):
        def forward(self, x):
            return vars(torch.nn.functional)["_".join(["scaled", "dot_product_attention"])](x, x, x)

    layers = [Hidden(), Direct()]
    model = nn.Sequential(*layers[:: 1 if place == "first" else -1])
    with ScaledQuery(2):
        expected = model(INPUT)
    (warning,), (row,) = said_by(model, passes=1)
    assert "Call set_backend again" in warning and row.startswith("0" if place == "first" else "1")
    assert said_by(model) == ([], [])
    assert_close(model(INPUT), expected)


def test_a_helper_that_is_imported_inside_forward_is_found():
    class Importing(nn.Module):
        def forward(self, x):
            from custom_models import helper

            return helper(x)

    model = nn.Sequential(Importing())
    assert said_by(model, passes=1) == ([], [])
    assert attnsel.report(model).calls == {"x2": 1}


def test_a_layer_that_was_reset_on_purpose_is_no_news():
    model = nn.Sequential(Direct(), Direct())
    attnsel.set_backend(model, "x2")
    attnsel.reset_backend(model[1])
    model(INPUT)
    assert attnsel.report(model).layers == {"0": {"x2": 1}}


def test_the_watch_ends_with_the_pass_even_after_an_interrupt():
    def interrupt(*_):
        assert sys.getprofile() is not None
        raise KeyboardInterrupt

    model = nn.Sequential(Direct())
    attnsel.set_backend(model, "x2")
    model[0].register_forward_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        model(INPUT)
    assert sys.getprofile() is None and not model._forward_pre_hooks


def test_use_backend_inside_a_compiled_wrapper_compiles_once():
    model, counter = models.Net(), torch._dynamo.testing.CompileCounter()
    wrapper = torch.compile(lambda x: model(x).sin(), backend=counter, fullgraph=True)
    for backend in ("x2", "x3", "x2"):
        with attnsel.use_backend(model, backend):
            wrapper(INPUT)
    assert counter.frame_count == 1


def test_under_attnsel_run(tmp_path):
    write_package(tmp_path, "sageattention")
    (tmp_path / "train.py").write_text("""
import torch
import torch._dynamo.testing
from sageattention import sageattn
class Layer(torch.nn.Module):
    def forward(self, x):
        return sageattn(x, x, x)
for _ in range(2):
    Layer()(torch.ones(1, 1, 2, 8))
""")
    result = run_python("-m", "attnsel", "run", tmp_path / "train.py")
    before, report = result.stderr.split("attnsel report")
    assert before.count("Layer calls sageattn directly") == 1
    assert "not routed" in report
