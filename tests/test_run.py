"""`attnsel run`."""

import socket
from pathlib import Path

import pytest
from support import run_python

TESTS = Path(__file__).parent
# The launcher knows x2, and the scripts know nothing of attnsel.
WITH_X2 = """
import sys, attnsel, support
from attnsel.cli import main
attnsel.register_backend("x2", support.scaled_query(2))
sys.exit(main(sys.argv[1:]))
"""
EVERY_STYLE = """
import threading, torch, custom_models as models
from custom_models import INPUT, Net, assert_close, step

def by_hand(query, key, value):
    return (2 * query @ key.mT * query.shape[-1] ** -0.5).softmax(-1) @ value

class ByHand(models.Direct):
    def forward(self, x):
        q = self.qkv(x)[:, None]
        return self.out(by_hand(q, q, q)[:, 0])

expected = step(Net(ByHand))
for style in (models.Direct, models.Imported, models.CheckpointsFunction):
    for reentrant in (None, True, False):
        model = Net(style)
        model.reentrant = reentrant
        assert_close(step(model), expected)
for backend in ("eager", "inductor"):
    assert_close(step(torch.compile(Net(), backend=backend, fullgraph=True)), expected)

x, results = INPUT[None], []
thread = threading.Thread(target=lambda: results.append(models.helper(x)))
thread.start(), thread.join()
with torch.inference_mode():
    results.append(torch.ops.aten.scaled_dot_product_attention(x, x, x))
    results.append(torch.compile(models.helper, backend="aot_eager", fullgraph=True)(x))
    heads = Net(models.MultiHead).eval()
    assert_close(torch.compile(heads, backend="aot_eager", fullgraph=True)(INPUT), heads(INPUT))
assert_close(results, [by_hand(x, x, x)] * 3)
print("all routed")
"""
SMALL = """
import os, sys, torch
from custom_models import INPUT, Net
Net()(INPUT)
print(__name__, sys.argv[1:], os.environ.get("RANK"))
"""


def script(folder, text):
    (folder / "train.py").write_text(text)
    return folder / "train.py"


def run(*arguments, paths=(), **variables):
    return run_python("-m", "attnsel", "run", *arguments, paths=[TESTS, *paths], **variables)


def test_every_way_of_calling_sdpa_is_routed(tmp_path):
    path = script(tmp_path, EVERY_STYLE)
    result = run_python("-c", WITH_X2, "run", "--backend", "x2", path, paths=[TESTS])
    assert result.stdout.strip() == "all routed", result.stderr[-4000:]
    for layers in (
        "Net.blocks.*.attn (2)",
        "attn.heads",
        "(compiled code)",
        "(outside any module)",
    ):
        assert layers in result.stderr


def test_arguments_rules_and_the_exit_code_pass_through(tmp_path):
    path = script(tmp_path, SMALL + "import beside\nsys.exit(7)")
    (tmp_path / "beside.py").touch()
    arguments = ["--backend", "mine", "-m", "a b", "--help"]
    rules = "blocks.1.attn=fp32;*.nothing=sdpa"
    result = run("--backend", "math", path, *arguments, ATTNSEL_RULES=rules)
    assert (result.returncode, result.stdout.strip()) == (7, f"__main__ {arguments} None")
    rows = [line.split()[:3] for line in result.stderr.splitlines()]
    assert ["Net.blocks.0.attn", "math", "1"] in rows
    assert ["Net.blocks.1.attn", "fp32", "1"] in rows
    assert "'*.nothing' in ATTNSEL_RULES matches no" in result.stderr


def test_a_module_that_fails_keeps_its_traceback_and_gets_its_report(tmp_path):
    script(tmp_path, SMALL)
    result = run("--backend", "flash", "-m", "train", paths=[tmp_path])
    assert result.returncode == 1
    assert "flash cannot run Net.blocks.0.attn" in result.stderr.split("attnsel report")[0]
    assert "No call to scaled_dot_product_attention was routed" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Name a script"),
        (["absent.py"], "There is no script 'absent.py'"),
        (["-m", "absent.train"], "There is no module"),
        (["--backend", "flsh", __file__], "Did you mean 'flash'"),
    ],
)
def test_bad_input_is_named_before_the_script_starts(arguments, message):
    result = run(*arguments)
    assert (result.returncode, message in result.stderr) == (2, True)


@pytest.mark.parametrize("launcher", ["torchrun", "accelerate"])
def test_under_a_launcher(launcher, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    command = {
        "torchrun": ["torch.distributed.run", "--nproc-per-node=2", f"--master-port={port}"],
        "accelerate": ["accelerate.commands.launch", "--cpu", "--num_processes=1"],
    }[launcher]  # fmt: skip
    program = ["-m", "attnsel", "run", "--backend", "math", script(tmp_path, SMALL), "--lr", "1"]
    result = run_python("-m", *command, *program, paths=[TESTS])
    processes = 2 if launcher == "torchrun" else 1
    assert result.returncode == 0, result.stderr[-3000:]
    assert result.stdout.count("['--lr', '1']") == processes
    assert result.stderr.count("Net.blocks.*.attn (2)  math") == processes
