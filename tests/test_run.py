"""`attnsel run`."""

import py_compile
import signal
import socket
import sys
import zipfile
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

WHAT_PYTHON_SETS = """
import atexit, pickle, sys
class State: pass
def show():
    main = vars(sys.modules["__main__"])
    print(main is globals(), main.get("__file__"), __package__, type(__loader__).__name__)
    print(sorted(main), sys.argv, sys.path[0], bool(pickle.dumps(State())), "torch" in sys.modules)
show()
atexit.register(show)
if "fail" in sys.argv:
    raise KeyError("the script's own")
"""
RESTARTS = """
import os, sys
if "again" not in sys.argv:
    os.{restart}
"""
only_posix = pytest.mark.skipif(sys.platform == "win32", reason="Windows has no exec or SIGTERM")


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


def test_a_module_that_fails_ends_with_its_own_error(tmp_path):
    script(tmp_path, SMALL)
    result = run("--backend", "flash", "-m", "train", paths=[tmp_path])
    assert result.returncode == 1
    assert "flash cannot run Net.blocks.0.attn" in result.stderr
    assert "attnsel report" not in result.stderr


def test_attention_that_is_written_by_hand_is_named(tmp_path):
    text = """
import torch
class CrossAttention(torch.nn.Module):
    def forward(self, x):
        return (x @ x.mT).softmax(-1) @ x
torch.nn.Sequential(CrossAttention(), torch.nn.Softmax(-1))(torch.ones(1, 4, 8))
"""
    errors = run(script(tmp_path, text)).stderr
    assert errors.count("computes attention by hand, so the backend did not apply") == 1
    rows = [line.split()[:3] for line in errors.splitlines() if line.startswith("Sequential")]
    assert rows == [["Sequential.0", "not", "routed"]]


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


@pytest.mark.parametrize(
    "program",
    [["train.py"], ["train.py", "fail"], ["-m", "train"], ["app"], ["app.zip"], ["train.pyc"]],
    ids=" ".join,
)
def test_a_program_sees_what_python_shows_it(program, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    py_compile.compile(script(tmp_path, WHAT_PYTHON_SETS), "train.pyc")
    Path("app").mkdir()
    Path("app/__main__.py").write_text(WHAT_PYTHON_SETS)
    with zipfile.ZipFile("app.zip", "w") as archive:
        archive.writestr("__main__.py", WHAT_PYTHON_SETS)
    actual, expected = run(*program), run_python(*program)
    assert expected.stdout.count("True False") == 2
    assert (actual.returncode, actual.stdout) == (expected.returncode, expected.stdout)
    assert actual.stderr.partition("\nattnsel report")[0] == expected.stderr


def test_routing_starts_when_the_script_imports_torch(tmp_path):
    text = "import os, sys\nos.environ['ATTNSEL_BACKEND'] = 'fp32'\nprint('first', file=sys.stderr)"
    result = run(script(tmp_path, f"{text}\nfrom attnsel import report{SMALL}"))
    assert result.stderr.startswith("first")
    assert result.stderr.count("attnsel: routing attention to fp32.") == 1
    assert "Net.blocks.*.attn (2)  fp32" in result.stderr


def test_a_torch_that_does_not_load_is_named(tmp_path):
    (tmp_path / "torch.py").write_text("raise OSError('no DLL')")
    result = run(script(tmp_path, "import torch"))
    assert result.returncode == 2
    assert "torch does not load: OSError: no DLL. Run `attnsel doctor`." in result.stderr


@only_posix
@pytest.mark.parametrize(
    ("flags", "restart", "is_routed"),
    [
        ([], "execvp('env', ['env', sys.executable, *sys.argv, 'again'])", True),
        # An embedded Python, like -E, ignores PYTHONPATH.
        (["-E"], "execl(sys.executable, 'python', '-E', '-X', 'utf8', *sys.argv, 'again')", True),
        (["-E"], "execle(sys.executable, 'python', '-Em', 'train', 'again', os.environ)", False),
        (["-E"], "execv(sys.executable, [*sys.orig_argv, 'again'])", True),
    ],
)  # fmt: skip
def test_a_restart_keeps_routing_or_says_that_it_does_not(
    flags, restart, is_routed, tmp_path, monkeypatch
):
    (tmp_path / "attnsel").symlink_to(TESTS.parent / "attnsel")
    for name in ("custom_models.py", "support.py"):
        (tmp_path / name).symlink_to(TESTS / name)
    monkeypatch.chdir(tmp_path)
    path = script(tmp_path, RESTARTS.format(restart=restart) + SMALL)
    result = run_python(*flags, "-m", "attnsel", "run", "--backend", "math", path)
    assert "['again']" in result.stdout, result.stderr
    assert result.stderr.count("Net.blocks.*.attn (2)  math") == is_routed
    assert result.stderr.count("which is not routed") == (not is_routed)


@only_posix
def test_sigterm_gets_the_report_and_still_ends_the_process(tmp_path):
    text = SMALL + "import signal\nos.kill(os.getpid(), signal.SIGTERM)\nprint('alive')"
    result = run("--backend", "math", script(tmp_path, text))
    assert (result.returncode, "alive" in result.stdout) == (-signal.SIGTERM, False)
    assert result.stderr.count("Net.blocks.*.attn (2)  math") == 1


@only_posix
def test_sigterm_is_left_to_a_script_that_handles_it_and_to_its_children(tmp_path):
    text = """
import os, signal
if not os.fork():
    os._exit(signal.getsignal(signal.SIGTERM) != signal.SIG_DFL)
earlier = signal.signal(signal.SIGTERM, lambda *args: (earlier(*args), print("saved")))
signal.raise_signal(signal.SIGTERM)
print(os.wait()[1])
"""
    result = run(script(tmp_path, text))
    assert (result.returncode, result.stdout.split()) == (0, ["saved", "0"])


def test_fixes_are_spelled_for_the_command_line(tmp_path):
    text = """
import os, torch, torch.nn.functional as F
x, big = torch.ones(1, 1, 4, 8), torch.full((1, 1, 4, 8), 1e30)
def show(*arguments):
    try:
        F.scaled_dot_product_attention(*arguments)
    except Exception as error:
        print(error)
show(x, x, x, torch.rand(4, 4))
show(big, big, big)
os.environ["ATTNSEL_BACKEND"] = "plain"
show(x, x, x, torch.rand(4, 4))
"""
    launcher = WITH_X2.replace("(2))", "(2), limits=attnsel.Limits(dense_mask=False))")
    arguments = ("-c", launcher, "run", "--backend", "x2", script(tmp_path, text))
    errors = run_python(*arguments, paths=[TESTS], ATTNSEL_ON_NONFINITE="raise").stdout
    assert "Give masked calls a fallback, --backend x2,sdpa.\n" in errors
    assert 'Set ATTNSEL_ON_NONFINITE=retry, or ATTNSEL_RULES="(outside any module)=fp32".' in errors
    assert "Give masked calls a fallback, ATTNSEL_BACKEND=x2,sdpa.\n" in errors
