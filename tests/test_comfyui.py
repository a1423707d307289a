"""The nodes against the contract of ComfyUI's hook, without ComfyUI, and `attnsel comfyui`."""

import contextlib
import copy
import json
import shutil
import sys
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from support import DEVICE, ROOT, error, math_attention, random_qkv, run_python, scaled_query
from torch import nn
from torch._dynamo.testing import CompileCounter

import attnsel
from attnsel.cli import main
from attnsel.comfyui.nodes import AttnselBackend, AttnselReport
from attnsel.routing import discovery

SLOT = "optimized_attention_override"


def comfyuis_own(q, *_, **__):
    return torch.zeros_like(q)


class Container:
    def __init__(self, tensor):
        self.held = [tensor]

    def take(self):
        return self.held.pop()


def optimized_attention(*args, preferred_attention=None, **kwargs):
    hook = kwargs.get("transformer_options", {}).get(SLOT)
    if hook is None or "_inside_attn_wrapper" in kwargs:
        own = getattr(preferred_attention, "function", None) or comfyuis_own
        return own(*(x.take() if isinstance(x, Container) else x for x in args), **kwargs)
    if isinstance(args[0], Container):
        return hook.container_function(*args, **kwargs, _inside_attn_wrapper=True)
    return hook(comfyuis_own, *args, **kwargs, _inside_attn_wrapper=True)


class Attention(nn.Module):
    def forward(self, *args, **kwargs):
        return optimized_attention(*args, **kwargs)


class HandedAttention(nn.Module):
    """As in Qwen-Image 2.1, with the checkpoint's entry for it. The recipe's kernel gives ones."""

    def __init__(self, method=None):
        super().__init__()
        entry = self.comfy_attention = nn.Module()
        entry.config, entry.method = method and {"attention": method}, method
        entry.function = method and (lambda q, *_, **__: torch.ones_like(q))

    def forward(self, function, *args, **kwargs):
        return function(*args, **kwargs, preferred_attention=self.comfy_attention)


class Blocks(nn.ModuleList):
    def forward(self, *args, **kwargs):
        return [each(optimized_attention, *args, **kwargs) for each in self]


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.attn, self.patched_in = Attention(), []

    def forward(self, *args, **kwargs):
        return (self.patched_in or [self.attn])[0](*args, **kwargs)


class Patcher:
    """What the nodes use of a ModelPatcher. Clones share the model."""

    def __init__(self, model=None):
        self.diffusion_model, self.model_options, self.wrappers = model or Model(), {}, {}

    def clone(self):
        clone = Patcher(self.diffusion_model)
        clone.model_options, clone.wrappers = copy.deepcopy(self.model_options), {**self.wrappers}
        return clone

    def get_model_object(self, name):
        return getattr(self, name)

    def get_wrappers(self, *key):
        return self.wrappers.get(key, [])

    def remove_wrappers_with_key(self, *key):
        self.wrappers.pop(key, None)

    def add_wrapper_with_key(self, kind, key, wrapper):
        self.wrappers[kind, key] = [*self.get_wrappers(kind, key), wrapper]

    def sample(self, *args, model=None, **kwargs):
        def run(*_):
            options = {"transformer_options": {}, **self.model_options} | kwargs
            return (self.diffusion_model if model is None else model)(*args, **options)

        (wrapper,) = self.get_wrappers("sampler_sample", "attnsel") or [lambda f, *_: f()]
        with torch.inference_mode():
            return wrapper(run, types.SimpleNamespace(inner_model=self), torch.ones(2), {}, None)


def with_backend(*args, model=None, **kwargs):
    return AttnselBackend().patch(model or Patcher(), *args, **kwargs)[0]


def rows(model):
    (text,) = AttnselReport().show(model, None)["result"]
    return [line.split()[:3] for line in text.splitlines()[3:]]


def merged(x):
    return x.transpose(1, 2).flatten(2)


@pytest.fixture(autouse=True)
def _like_comfyui(monkeypatch):
    monkeypatch.setitem(sys.modules, "comfy.ldm.test", sys.modules[__name__])
    monkeypatch.setattr(discovery, "_ATTENTION_NAMES", set(discovery._ATTENTION_NAMES))
    attnsel.register_backend("lossy", scaled_query(2), exact=False)
    torch._dynamo.reset()


@pytest.fixture
def call():
    """The arguments of a plain call, and its results on an exact backend and on `lossy`."""
    q, k, v = random_qkv(dtype=torch.float32, dim=8)
    exact, lossy = (merged(math_attention(q * factor, k, v)) for factor in (1, 2))
    return types.SimpleNamespace(args=(*map(merged, (q, k, v)), 2), exact=exact, lossy=lossy)


@pytest.mark.parametrize("mask", [None, (50, 77), (2, 1, 77), (2, 50, 77), (2, 1, 1, 77)], ids=str)
@pytest.mark.parametrize("skip_output_reshape", [False, True])
@pytest.mark.parametrize(("skip_reshape", "kv_heads"), [(False, 2), (False, 1), (True, 1)])
def test_layouts_masks_scale_and_grouped_heads(skip_reshape, kv_heads, skip_output_reshape, mask):
    tensors = random_qkv(dtype=torch.float32, dim=8, kv_heads=kv_heads)
    mask = mask and torch.randn(mask, device=DEVICE)
    options = {"scale": 0.7, "enable_gqa": kv_heads == 1}
    laid_out = tensors if skip_reshape else map(merged, tensors)
    arguments = (*laid_out, 2, mask, None, skip_reshape, skip_output_reshape)
    out = with_backend("sdpa").sample(*arguments, **options)
    mask = mask[:, None] if mask is not None and mask.dim() == 3 else mask
    expected = math_attention(*tensors, mask, **options)
    assert error(out, expected if skip_output_reshape else merged(expected)) < 1e-5


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("passed", [{}, {"transformer_options": {}}], ids=["hook", "no-options"])
@pytest.mark.parametrize(
    "forbids", [{"low_precision_attention": False}, {"attn_precision": torch.float32}], ids=str
)
@pytest.mark.parametrize(
    ("names", "exact"),
    [
        ("lossy", ["sdpa", "efficient", "xformers"]),
        ("lossy,fp32", ["fp32"]),
        ("lossy,fast,fp32", ["sdpa", "efficient", "xformers"]),
    ],
)
def test_a_call_may_forbid_lossy_backends(names, exact, forbids, passed, compiled, call):
    patcher = with_backend(names)
    model = torch.compile(patcher.diffusion_model, backend="aot_eager", fullgraph=True)
    options = {"model": model if compiled else None, **passed}
    assert error(patcher.sample(*call.args, **options, **forbids), call.exact) < 1e-5
    assert rows(patcher)[0] in [["attn", each, "1"] for each in exact]  # on a GPU, auto measures
    assert error(patcher.sample(*call.args, **options), call.lossy) < 1e-5


def test_the_choice_is_gone_outside_its_branch_and_after_an_error(call):
    plain, function = Patcher(), optimized_attention
    first, second = (with_backend(name, model=plain) for name in ("lossy", "math"))
    with pytest.raises(attnsel.AttnselError):
        first.sample(*call.args, mask=torch.ones(3, 3))
    assert error(second.sample(*call.args), call.exact) < 1e-5
    assert error(first.sample(*call.args), call.lossy) < 1e-5
    assert (rows(first), rows(second)) == ([["attn", "lossy", "1"]], [["attn", "math", "1"]])
    assert not plain.sample(*call.args).any()
    assert type(plain.diffusion_model.attn) is Attention and optimized_attention is function


def test_a_controlnet_keeps_its_attention(call):
    assert not with_backend("math").sample(*call.args, model=Model()).any()


def test_attention_that_another_node_patches_in_is_routed(call):
    patcher = with_backend("lossy")
    patcher.diffusion_model.patched_in = [Attention()]
    assert error(patcher.sample(*call.args), call.lossy) < 1e-5
    assert ["Model", "lossy", "1"] in rows(patcher)


def test_beneath_a_sparse_node(call):
    def sparse(function, q, *args, mask=None, **kwargs):
        return q if mask is None else ours(function, q, *args, mask=mask, **kwargs)

    patcher = with_backend("lossy")
    options = patcher.model_options["transformer_options"]
    ours, options[SLOT] = options[SLOT], sparse
    mask = torch.zeros(50, 77, device=DEVICE)
    assert error(patcher.sample(*call.args, mask=mask), call.lossy) < 1e-5
    with pytest.warns(UserWarning, match="expected where another node takes the call"):
        assert patcher.sample(*call.args) is call.args[0]
    assert rows(patcher) == [["attn", "not", "routed"]]


def test_a_backend_that_an_earlier_job_had_compiles_nothing(call):
    plain, counter = Patcher(), CompileCounter()
    model = torch.compile(plain.diffusion_model, backend=counter, fullgraph=True)
    for name, expected in [("lossy", call.lossy), ("math", call.exact)] * 2:
        out = with_backend(name, model=plain).sample(*call.args, model=model)
        assert error(out, expected) < 1e-5
    assert counter.frame_count == 2


def test_rules_and_the_nan_guard_with_fixes_for_the_node(call):
    attnsel.register_backend("nan", lambda q, *_, **__: q * torch.nan)
    patcher = with_backend("math", "\n attn = nan, sdpa ;\r\n*=fp32", "retry")
    assert error(patcher.sample(*call.args), call.exact) < 1e-5
    assert sorted(rows(patcher)[:2]) == [["attn", "fp32", "1"], ["attn", "nan", "1"]]
    with pytest.raises(
        attnsel.NonFiniteError, match="set on_nonfinite to retry, or the rule attn="
    ):
        with_backend("nan", on_nonfinite="raise").sample(*call.args)


@pytest.mark.parametrize(
    ("rules", "message"),
    [("sdpa", "is not a rule"), ("*=sdap", "in the node's rules"), ("x=sdpa", "matches no")],
)
def test_a_wrong_rule_stops_at_the_node(rules, message):
    with pytest.raises(attnsel.AttnselError, match=message):
        with_backend("auto", rules)


def test_the_menu_holds_what_works_and_other_choices_get_their_reason():
    names = AttnselBackend.INPUT_TYPES()["required"]["backend"][0]
    assert names[:3] == ["auto", "fast", "sdpa"]
    for each in attnsel.backends():
        verdict = AttnselBackend.VALIDATE_INPUTS(each.name)
        assert (each.name in names) == (verdict is True) == each.available
        assert each.available or each.rejections[0].reason in verdict
    assert "bypassed" in AttnselReport().show(Patcher(), None)["result"][0]
    with pytest.raises(attnsel.AttnselError, match=f"Choose from {', '.join(names)}.$"):
        with_backend("auto", "*=unheard")


INT8, SOL = "comfy_kitchen_int8", "comfy_kitchen_sol"


@pytest.mark.parametrize(
    ("choice", "methods", "kernels"),
    [
        (["auto"], [INT8, SOL, None], "recipe recipe exact"),
        (["fast"], [INT8, SOL, None], "exact recipe exact"),  # these calls are too small for 8 bits
        (["lossy"], [INT8, SOL, None], "lossy lossy exact"),
        (["math"], [INT8, SOL, None], "exact exact exact"),
        (["auto", "0=math;2=lossy"], [INT8, SOL, None], "exact recipe lossy"),
        (["lossy", "1=math"], [None, None], "lossy exact"),
    ],
)
@pytest.mark.filterwarnings("error:attnsel")
def test_a_checkpoints_recipe_is_followed_unless_a_rule_says_otherwise(
    choice, methods, kernels, call
):
    patcher = with_backend(*choice, model=Patcher(Blocks(map(HandedAttention, methods))))
    expected = {"recipe": torch.ones_like(call.exact), "exact": call.exact, "lossy": call.lossy}
    for out, kernel in zip(patcher.sample(*call.args), kernels.split(), strict=True):
        assert error(out, expected[kernel]) < 1e-5
    (text,) = AttnselReport().show(patcher, None)["result"]
    assert text.count("puts on ComfyUI's") == kernels.count("recipe")


def test_a_controlnet_keeps_its_recipe(call):
    (out,) = with_backend("math").sample(*call.args, model=Blocks([HandedAttention(INT8)]))
    assert out.eq(1).all()


def test_containers_are_emptied_and_allocations_are_not_recorded(call, monkeypatch):
    @contextlib.contextmanager
    def pause():
        events.append("paused")
        yield
        events.append("resumed")

    def kernel(*args, **kwargs):
        events.append([each.held for each in containers])
        return scaled_query(2)(*args, **kwargs)

    prefetch, events = types.SimpleNamespace(pause_malloc_graph=pause), []
    monkeypatch.setitem(sys.modules, "comfy.model_prefetch", prefetch)
    attnsel.register_backend("noting", kernel)
    containers = [Container(x) for x in call.args[:3]]
    assert error(with_backend("noting").sample(*containers, 2), call.lossy) < 1e-5
    assert events == ["paused", [[], [], []], "resumed"]


def test_each_gpus_copy_is_routed_and_reported(call):
    def sample(*_):
        def run(each):
            return each.diffusion_model(*call.args, **patcher.model_options)

        with ThreadPoolExecutor(2) as pool:
            return list(pool.map(run, (patcher, second)))

    patcher, second = with_backend("lossy"), Patcher()
    clones = {f"cuda:{n}": types.SimpleNamespace(model=x) for n, x in enumerate((patcher, second))}
    (wrapper,) = patcher.get_wrappers("sampler_sample", "attnsel")
    guider, options = types.SimpleNamespace(inner_model=patcher), {"multigpu_clones": clones}
    outputs = wrapper(sample, guider, torch.ones(2), {"model_options": options}, None)
    assert max(error(each, call.lossy) for each in outputs) < 1e-5
    assert "On cuda:1: Attention runs on lossy" in AttnselReport().show(patcher, None)["result"][0]


def test_a_dtype_is_refused_on_the_node_unless_another_node_may_change_it():
    patcher = Patcher()
    patcher.manual_cast_dtype = torch.float32
    with pytest.raises(attnsel.AttnselError, match=r"Change the rule to \*=auto"):
        with_backend("auto", "*=flash", model=patcher)
    workflow = {"3": {"class_type": "ModelComputeDtype"}}
    assert with_backend("auto", "*=flash", model=patcher, workflow=workflow).wrappers


def test_sparsity_starts_by_the_sigmas():
    pytest.importorskip("triton")

    def sample(guider, sigmas, extra_args, callback):
        for step in range(len(sigmas) - 1):
            seen.append(patcher.diffusion_model.attn._attnsel.progress())
            callback(step, None, None, 3)

    patcher, seen, steps = with_backend("sparse", max_error=0.05), [], []
    patcher.model_sampling = types.SimpleNamespace(percent_to_sigma=lambda share: 1 - share)
    (wrapper,) = patcher.get_wrappers("sampler_sample", "attnsel")
    guider, sigmas = types.SimpleNamespace(inner_model=patcher), torch.tensor([0.9, 0.8, 0.3, 0])
    wrapper(sample, guider, sigmas, {}, lambda step, *_: steps.append(step))
    assert (seen, steps) == ([0.1, 0.2, 0.7], [0, 1, 2])


@pytest.mark.parametrize("choice", [("sparse", ""), ("auto", "attn=sparse,sdpa")], ids=str)
def test_the_nodes_budget_applies_wherever_sparse_is_named(choice):
    pytest.importorskip("triton")
    patcher = with_backend(*choice, max_error=0.05)
    with patcher.get_wrappers("sampler_sample", "attnsel")[0].applied_to(patcher.diffusion_model):
        assert patcher.diffusion_model.attn._attnsel.policy.sparse.max_error == 0.05


def test_the_nodes_budget_applies_to_dense_backends_and_a_bad_one_is_refused():
    patcher = with_backend("fast", max_error=0.03)
    with patcher.get_wrappers("sampler_sample", "attnsel")[0].applied_to(patcher.diffusion_model):
        assert patcher.diffusion_model.attn._attnsel.policy.max_error == 0.03
    with pytest.raises(attnsel.AttnselError, match="max_error is 0"):
        with_backend("fast", max_error=0)


RELEASED_LOADER = '''"""Written by `attnsel comfyui`. Delete this file to remove attnsel's nodes."""

from attnsel.comfyui.nodes import NODE_CLASS_MAPPINGS
'''
AS_COMFYUI_LOADS = """
import importlib.util, os, sys
spec = importlib.util.spec_from_file_location(sys.argv[1].replace(".", "_"), sys.argv[1])
spec.loader.exec_module(pack := importlib.util.module_from_spec(spec))
print(*pack.NODE_CLASS_MAPPINGS, *os.listdir(pack.WEB_DIRECTORY))
"""
PACK = ["AttnselBackend", "AttnselReport", "report.js"]


def test_the_command_writes_a_folder_in_the_place_of_an_earlier_file(tmp_path, capsys):
    (nodes := tmp_path / "é ComfyUI/custom_nodes").mkdir(parents=True)
    (nodes / "attnsel_nodes.py").write_bytes(RELEASED_LOADER.encode())
    exec(RELEASED_LOADER, {})  # users who never run the command again keep this file
    for written in (True, False):
        assert main(["comfyui", str(tmp_path / "é ComfyUI"), "--json"]) == 0
        assert json.loads(capsys.readouterr().out)["written"] is written
    (loader,) = tmp_path.rglob("*.py")
    assert run_python("-c", AS_COMFYUI_LOADS, loader).stdout.split() == PACK
    for name in ("fast", "sparse"):
        example = json.loads((loader.parent / f"example_workflows/wan_{name}.json").read_text())
        values = {each["type"]: each.get("widgets_values") for each in example["nodes"]}
        assert values["AttnselBackend"][0] == name and "MarkdownNote" in values


def test_a_clone_is_a_node_pack_and_does_not_hide_the_package(tmp_path, monkeypatch):
    others = [each for each in sys.path if each and Path(each) != ROOT]
    program = f"import sys; sys.path = {others!r}{AS_COMFYUI_LOADS}"
    assert run_python("-I", "-S", "-c", program, ROOT / "__init__.py").stdout.split() == PACK
    (tmp_path / "attnsel").mkdir()
    shutil.copy(ROOT / "__init__.py", tmp_path / "attnsel")
    shutil.copytree(ROOT / "attnsel", tmp_path / "attnsel/attnsel")
    monkeypatch.chdir(tmp_path)
    assert run_python("-m", "attnsel", "--version").stdout.startswith("attnsel ")
    found = run_python("-c", "from attnsel import cli; print(cli.__file__)").stdout.strip()
    assert found == str(tmp_path / "attnsel/attnsel/cli.py")
    needs = (ROOT / "requirements.txt").read_text().splitlines()[1:]
    assert (
        f"dependencies = {json.dumps(['torch', *needs])}" in (ROOT / "pyproject.toml").read_text()
    )


@pytest.mark.parametrize(
    ("folder", "message"),
    [
        ("", "Did you mean"),
        ("ComfyUI/custom_nodes", "Did you mean"),
        ("no/such", "is not a folder"),
        ("ComfyUI", "holds something else"),
    ],
)
def test_a_wrong_folder_or_the_users_own_file_changes_nothing(folder, message, tmp_path, capsys):
    mine = tmp_path / "ComfyUI/custom_nodes/attnsel_nodes.py"
    mine.parent.mkdir(parents=True)
    mine.write_text("mine")
    before = set(tmp_path.rglob("*"))
    assert main(["comfyui", str(tmp_path / folder)]) == 2
    assert message in capsys.readouterr().err
    assert set(tmp_path.rglob("*")) == before and mine.read_text() == "mine"
