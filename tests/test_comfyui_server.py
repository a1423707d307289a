"""A real ComfyUI on loopback samples a tiny Wan, when ATTNSEL_TEST_COMFYUI names its checkout."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from pathlib import Path

import pytest
import torch
from support import DEVICE, ROOT, error

from attnsel.cli import main

CHECKOUT = os.environ.get("ATTNSEL_TEST_COMFYUI")
EXAMPLE = json.loads((ROOT / "tests/saved_workflow.json").read_text())
pytestmark = [
    pytest.mark.skipif(not CHECKOUT, reason="ATTNSEL_TEST_COMFYUI names no checkout"),
    pytest.mark.xdist_group("comfyui"),
]
PACKAGES = ("torchvision", "torchvision/transforms", "torchaudio")
# The sampler needs none of these. Sage's flag only needs the package to import.
STAND_INS = {
    **{f"{name}/{file}.py": "" for name in PACKAGES for file in ("__init__", "functional")},
    "torchvision/ops.py": "roi_align = deform_conv2d = None",
    "sageattention.py": "import torch\ndef sageattn(q, *_, **__): return torch.zeros_like(q)",
}


class Server:
    def __init__(self, process, port):
        self.process, self.address = process, f"http://127.0.0.1:{port}"
        self.opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def get(self, path, body=None):
        try:
            data = body and json.dumps(body).encode()
            return json.load(self.opener.open(self.address + path, data, timeout=300))
        except urllib.error.HTTPError as refusal:
            return json.load(refusal)

    def wait_for(self, path):
        deadline = time.monotonic() + 600
        while self.process.poll() is None and time.monotonic() < deadline:
            try:
                if answer := self.get(path):
                    return answer
            except urllib.error.URLError:
                pass
            time.sleep(0.1)
        pytest.fail(f"ComfyUI did not answer {path}")

    def graph(self, *patches):
        """A saved workflow, with `patches` in its backend node's place."""
        graph = json.loads(json.dumps({n: EXAMPLE[n] for n in "1678"}))
        graph["1"]["inputs"]["unet_name"], last = "tiny.safetensors", "1"
        for index, (kind, inputs) in enumerate(patches, 20):
            graph[str(index)] = {"class_type": kind, "inputs": {"model": [last, 0], **inputs}}
            last = str(index)
        for each in "45":
            graph[each] = {"class_type": "RandomText", "inputs": {"seed": int(each)}}
        graph["6"]["inputs"].update(width=64, height=64, length=5)
        graph["7"]["inputs"].update(steps=2, model=[last, 0])
        graph["8"]["inputs"].update(model=[last, 0])
        graph["9"] = {"class_type": "Values", "inputs": {"latent": ["7", 0]}}
        if "AttnselBackend" not in dict(patches):
            del graph["8"]
        return graph

    def run(self, graph):
        queued = self.get("/prompt", {"prompt": graph})
        if "error" in queued:
            raise RuntimeError(queued)
        (job,) = self.wait_for(f"/history/{queued['prompt_id']}").values()
        if failure := dict(job["status"]["messages"]).get("execution_error"):
            raise RuntimeError(f"{failure['node_type']}: {failure['exception_message']}")
        return job["outputs"]

    def sample(self, *patches, **size):
        """The latent, and the rows of the report."""
        graph = self.graph(*patches)
        graph["6"]["inputs"].update(size)
        graph["7"]["inputs"]["unused"] = time.monotonic()  # ComfyUI would reuse an earlier result
        outputs = self.run(graph)
        return torch.tensor(outputs["9"]["values"]), rows_in(outputs.get("8", {"text": [""]}))


def rows_in(output):
    lines = output["text"][0].splitlines()
    return sorted(" ".join(line.split()[:4]) for line in lines if line.startswith("blocks."))


@contextlib.contextmanager
def started(base, flag, *arguments):
    """Under ComfyUI's usual flag the nodes come from a clone, and otherwise from the command."""
    for name in ("custom_nodes", "models/diffusion_models", "user"):
        (base / name).mkdir(parents=True)
    for name, text in STAND_INS.items():
        (base / "stand_ins" / name).parent.mkdir(parents=True, exist_ok=True)
        (base / "stand_ins" / name).write_text(text)
    shutil.copy(ROOT / "tests/comfyui_test_nodes.py", base / "custom_nodes")
    if flag == "pytorch-cross":
        (base / "custom_nodes/attnsel").symlink_to(ROOT)
    else:
        assert main(["comfyui", str(base)]) == 0
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [
        *(sys.executable, Path(CHECKOUT, "main.py"), f"--use-{flag}-attention", "--fp32-unet"),
        *["--cpu"] * (DEVICE == "cpu"),
        *("--listen=127.0.0.1", f"--port={port}", "--disable-api-nodes", "--disable-auto-launch"),
        *(f"--base-directory={base}", "--database-url=sqlite:///:memory:", *arguments),
    ]
    paths = os.pathsep.join(map(str, [base / "stand_ins", ROOT]))
    variables = {"PYTHONPATH": paths, "ATTNSEL_CACHE_DIR": str(base)}
    with subprocess.Popen(command, env=os.environ | variables) as process:
        try:
            server = Server(process, port)
            server.flag, server.nodes = flag, server.wait_for("/object_info")
            yield server
        finally:
            process.kill()


@pytest.fixture(scope="module", params=["pytorch-cross", "quad-cross", "sage"])
def server(request, tmp_path_factory):
    base = tmp_path_factory.mktemp("comfyui")
    with started(base, request.param, f"--front-end-root={base / 'user'}") as running:
        yield running


def backend(name, **options):
    return "AttnselBackend", {"backend": name, **options}


def rows(self_attn, cross_attn=None):
    cross_attn = cross_attn or self_attn
    return [f"blocks.*.cross_attn (2) {cross_attn} 4", f"blocks.*.self_attn (2) {self_attn} 4"]


def test_the_choice_belongs_to_its_branch(server):
    before = server.sample()[0]
    exact, report = server.sample(backend("math"))
    assert report == rows("math")
    assert (error(exact, before) < 1e-4) == (server.flag != "sage")  # that stand-in gives zeros
    scaled, report = server.sample(backend("math"), backend("x2", rules="*.cross_attn = sdpa\n"))
    assert report == rows("x2", "sdpa")
    assert error(scaled, exact) > 0.01
    assert torch.equal(server.sample()[0], before)


def test_a_model_that_passes_no_options_is_reached(server):
    latent, report = server.sample(("WithoutOptions", {}), backend("x2"))
    assert report == rows("x2")
    assert torch.equal(latent, server.sample(backend("x2"))[0])


def test_int8_samples(server):
    latent, report = server.sample(("InBfloat16", {}), backend("int8", on_nonfinite="raise"))
    assert report == rows("int8")
    assert 0 < error(latent, server.sample(("InBfloat16", {}), backend("math"))[0]) < 0.1


def test_sparse_leaves_the_first_step_dense(server):
    sparse = backend("sparse,sdpa")  # fast would also time the test's backends
    report = server.sample(("InBfloat16", {}), sparse)[1]
    assert {"blocks.*.self_attn (2) sparse 2", "blocks.*.self_attn (2) sdpa 2"} <= set(report)


@pytest.mark.parametrize("order", [1, -1], ids=["compile-first", "compile-last"])
def test_under_the_compile_node(server, order):
    patches = [("TorchCompileModel", {"backend": "cudagraphs"}), backend("x2")][::order]
    latent, report = server.sample(*patches)
    assert report == rows("x2")
    assert error(latent, server.sample(backend("x2"))[0]) < 1e-4


def test_running_out_of_memory_changes_nothing_for_the_next_job(server):
    before = server.sample()[0]
    with pytest.raises(RuntimeError, match="KSampler: out of memory"):
        server.sample(backend("x2_once_too_large,sdpa"))
    assert torch.equal(server.sample()[0], before)
    assert server.sample(backend("x2_once_too_large,sdpa"))[1] == rows("x2_once_too_large")


def test_refusals_show_where_they_can_be_mended(server):
    with pytest.raises(RuntimeError, match=r"AttnselBackend: The rule .* matches no attention"):
        server.sample(backend("auto", rules="*.attn2=sdpa"))
    with pytest.raises(RuntimeError, match=r"backend - .*Did you mean 'cudnn'"):
        server.sample(backend("cudn"))
    with pytest.raises(RuntimeError, match=r"AttnselBackend: (?s:.*)Choose auto, or run the model"):
        server.sample(backend("int8"))
    with pytest.raises(RuntimeError, match=r"AttnselBackend: (?s:.*)rule to \*=auto") as refusal:
        server.sample(backend("auto", rules="*=flash"))
    assert "flash" not in str(refusal.value).partition("These can run it")[2]


def test_each_report_is_that_of_its_own_sampler_also_from_the_cache(server):
    graph = server.graph(backend("math"))
    graph["17"] = {**graph["7"], "inputs": {**graph["7"]["inputs"], "steps": 3}}
    graph["19"] = {"class_type": "Values", "inputs": {"latent": ["17", 0]}}
    del graph["8"]
    server.run(graph)
    for report, source in {"31": "7", "32": "17", "33": "6"}.items():
        inputs = {"model": ["20", 0], "latent": [source, 0]}
        graph[report] = {"class_type": "AttnselReport", "inputs": inputs}
    outputs = server.run(graph)
    assert [rows_in(outputs[each])[0][-6:] for each in ("31", "32")] == ["math 4", "math 6"]
    assert outputs["33"]["text"][0].startswith("No sampler of this model gave this latent")


def test_the_examples_are_templates_and_a_saved_workflow_has_its_inputs(server):
    assert [*map(sorted, server.get("/workflow_templates").values())] == [
        ["wan_fast", "wan_sparse"]
    ]
    for node in EXAMPLE.values():
        inputs = server.nodes[node["class_type"]]["input"]
        assert (
            {*inputs["required"]}
            <= {*node["inputs"]}
            <= {*inputs["required"], *inputs.get("optional", ())}
        )


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["auto", "fast", "int8_full", "sparse"])
def test_a_video_of_a_real_size(server, name):
    """Last, since fast also times the test's backends, which uses up their one failure."""

    def sample(name):
        return server.sample(("InBfloat16", {}), backend(name), width=832, height=480, length=25)

    latent, report = sample(name)
    if name in ("int8_full", "sparse"):
        assert any(f"self_attn (2) {name} " in row for row in report)
    assert error(latent, sample("efficient")[0]) < 0.08  # exact kernels differ by 0.02 here
