"""`attnsel run` on any command, and `attnsel enable`: every Python process under them is routed."""

import json
import os
import signal
import subprocess
import sys
import venv
from pathlib import Path

import pytest
from support import ROOT, run_python
from test_run import SMALL, TESTS, only_posix, run, script

from attnsel.core.folders import cache_folder
from attnsel.routing.launch import command
from attnsel.routing.launch.settings import Settings
from attnsel.startup import wait

pytestmark = only_posix  # .ci/test_windows.py has the same under Wine
ROUTED = "Net.blocks.*.attn (2)  math"
FAMILY = """
import multiprocessing, os, subprocess, sys
from flash_attn import flash_attn_func
from custom_models import INPUT, Net

def work():
    Net()(INPUT)

if __name__ == "__main__":
    work()
    worker = multiprocessing.get_context("spawn").Process(target=work)
    worker.start(), worker.join()
    print(worker.exitcode, sys.argv[1:], sys.mine)
    sys.exit(5)
"""


def reports():
    return [path.read_text("utf-8") for path in (cache_folder() / "reports").glob("*.txt")]


def test_a_grandchild_and_its_worker_are_routed_and_only_one_fills_the_screen(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.mine = 'ran'")
    gui = tmp_path / "my gui.sh"
    gui.write_text(f'#!/bin/sh\n"{sys.executable}" "{script(tmp_path, FAMILY)}" "$@"\nexit $?\n')
    gui.chmod(0o755)
    options = ("--backend", " Math ", "--provide", "flash_attn")
    result = run(*options, "--", gui, "--backend", "a b;$HOME", paths=[tmp_path])
    assert (result.returncode, result.stdout) == (5, "0 ['--backend', 'a b;$HOME'] ran\n")
    assert result.stderr.count(ROUTED) == result.stderr.count("routing attention to math") == 1
    assert [text.count("math") > 0 for text in reports()] == [True, True]


def test_a_killed_process_has_said_what_it_gained_and_kept_its_report(tmp_path):
    text = SMALL + """
import signal, time
model = Net()
for _ in range(4):
    model(INPUT), time.sleep(0.4)
os.kill(os.getpid(), signal.SIGKILL)
"""  # fmt: skip
    result = run(sys.executable, script(tmp_path, text))
    assert result.returncode == -signal.SIGKILL
    assert result.stderr.count("attnsel: Net: Attention runs on") == 1
    (kept,) = reports()
    assert "Net.blocks.*.attn (2)" in kept


def test_a_python_that_lacks_attnsels_needs_still_runs_its_program(tmp_path):
    venv.create(tmp_path / "other")
    (tmp_path / "torch.py").write_text("print('its torch')")
    result = run(tmp_path / "other/bin/python", script(tmp_path, "import torch"))
    assert (result.returncode, result.stdout) == (0, "its torch\n")
    assert "is not routed, since it lacks filelock" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "variables", "message"),
    [
        (["--backend", "flsh", "true"], {}, "Did you mean 'flash'"),
        (["true"], {"ATTNSEL_RULES": "*=flsh"}, "in ATTNSEL_RULES"),
        (["--", "no-such-command"], {}, "no such command"),
        (["--max-error", "lots", "true"], {}, "--max-error"),
    ],
)
def test_a_typo_shows_before_the_command_starts(arguments, variables, message):
    result = run(*arguments, **variables)
    assert (result.returncode, message in result.stderr) == (2, True)


def test_arguments_of_a_bat_file_stay_text():
    line = command._for_cmd(["C:\\my gui\\gui.bat", "--listen", "a&b|c"])
    assert line.endswith('''/c ""C:\\my gui\\gui.bat" --listen "a&b|c""''')
    for word in ('a" & calc', "%PATH%", "a\nb"):
        with pytest.raises(Exception, match="cannot be given"):
            command._for_cmd(["gui.bat", word])


@pytest.fixture
def python(tmp_path):
    """That of a new environment, which sees this one's packages and a copy of attnsel."""

    def call(*arguments, **variables):
        environment = {**os.environ, "PYTHONPATH": "", **variables}
        words = [call.path, *arguments]
        options = dict(cwd=tmp_path, capture_output=True, text=True, timeout=600)
        return subprocess.run(words, env=environment, check=False, **options)

    folder, source = tmp_path / "my env é", tmp_path / "source's"
    venv.create(folder)
    source.mkdir()
    (source / "attnsel").symlink_to(ROOT / "attnsel")
    (packages,) = folder.glob("lib/*/site-packages")
    paths = [source, TESTS, *(each for each in sys.path if each and Path(each) != ROOT)]
    (packages / "others.pth").write_text("\n".join(map(str, paths)), "utf-8")
    call.path, call.packages, call.source = folder / "bin/python", packages, source
    return call


def test_enable_routes_an_environment_until_disable(python, tmp_path):
    before, path = set(python.packages.iterdir()), script(tmp_path, SMALL)
    assert python("-m", "attnsel", "enable", "--backend", "flsh").returncode == 2
    assert set(python.packages.iterdir()) == before
    assert python("-m", "attnsel", "enable", "--backend", "math").returncode == 0
    assert [each.suffix for each in set(python.packages.iterdir()) - before] == [".pth"]
    assert python("-I", "-c", SMALL).stderr.count(ROUTED) == 1
    under_run = python("-m", "attnsel", "run", "--backend", "fp32", python.path, path)
    assert under_run.stderr.count("attnsel report") == 1 and ROUTED not in under_run.stderr
    assert python(path, ATTNSEL_RUN="off").stderr == ""
    doctor = python("-m", "attnsel", "doctor", "--json")
    assert json.loads(doctor.stdout)["enabled"]["backend"] == "math"
    assert "attnsel report" not in doctor.stderr
    assert "Removed" in python("-m", "attnsel", "disable").stdout
    assert set(python.packages.iterdir()) == before
    assert "was not enabled" in python("-m", "attnsel", "disable").stdout


def test_an_enabled_program_without_torch_loads_nothing_and_outlives_attnsel(python):
    program = ("-c", "import sys; print(*sorted(sys.modules))")
    plain = set(python(*program).stdout.split())
    python("-m", "attnsel", "enable")
    machinery = {"__future__", "importlib", "importlib.machinery", "warnings"}
    loaded = set(python(*program).stdout.split()) - plain - machinery
    assert {each for each in loaded if not each.startswith("importlib._bootstrap")} == set()
    (python.source / "attnsel").unlink()
    result = python(*program)
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize("settings", ["{not json", Settings("flsh", {}, ()).to_json()])
def test_damaged_settings_stop_no_program(settings, tmp_path):
    (tmp_path / "torch.py").write_text("print('its torch')")
    folder, variables = ROOT / "attnsel/startup/path", {wait.VARIABLE: settings}
    result = run_python(script(tmp_path, "import torch"), paths=[folder], **variables)
    assert (result.returncode, result.stdout) == (0, "its torch\n")
    assert "This process is not routed" in result.stderr
