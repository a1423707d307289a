"""The installed wheel on Windows. `.ci/windows` runs this under Wine."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

ATTNSEL = Path(sysconfig.get_path("scripts")) / "attnsel.exe"
# It knows nothing of attnsel. wave is a standard module that nothing else has imported.
SCRIPT = """
import sys, wave, torch, beside
layer = torch.nn.MultiheadAttention(16, 2)
x = torch.randn(8, 1, 16)
layer(x, x, x, need_weights=False)[0].sum().backward()
print("arguments", ascii(sys.argv[1:]))
"""
TRAINING = """
import copy, torch, attnsel
from torch.utils.checkpoint import checkpoint

class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = torch.nn.Linear(128, 384)

    def forward(self, x, keep):
        q, k, v = self.qkv(x).unflatten(2, (3, 2, 64)).permute(2, 0, 3, 1, 4)
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, keep)

torch.manual_seed(0)
x = torch.randn(2, 512, 128)
keep = (torch.arange(512) < torch.tensor([[512], [300]]))[:, None, None]
plain = Block()
routed = copy.deepcopy(plain)
attnsel.set_backend(routed, "auto", training=True)
for model in (plain, routed):
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    checkpoint(model, x, keep, use_reentrant=False).square().mean().backward()
    optimizer.step()
assert plain.qkv.weight.grad.norm() > 0
torch.testing.assert_close(routed.qkv.weight.grad, plain.qkv.weight.grad, rtol=1e-4, atol=1e-7)
torch.testing.assert_close(routed.state_dict(), plain.state_dict())
print(attnsel.report(routed))
"""


def run(*command, **variables):
    result = subprocess.run(
        command if command[1:] else command[0],
        shell=not command[1:],
        env={**os.environ, **variables},
        capture_output=True,
        text=True,
        errors="replace",
        timeout=240,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result


@pytest.fixture(scope="module")
def embedded(tmp_path_factory):
    """A Python with a ._pth file, as in ComfyUI's portable build, in a folder with a space."""
    folder, home = tmp_path_factory.mktemp("portable") / "My Apps", Path(sys.base_prefix)
    folder.mkdir()
    for file in (home / "python.exe", *home.glob("*.dll"), *home.glob("Library/bin/*.dll")):
        shutil.copy(file, folder)
    paths = [home / "Lib", home / "DLLs", sysconfig.get_path("purelib"), "import site"]
    name = "python{}{}._pth".format(*sys.version_info)
    (folder / name).write_text("\n".join(map(str, paths)))
    assert run(folder / "python.exe", "-c", "import sys; print(sys.flags.isolated)").stdout == "1\n"
    return folder / "python.exe"


@pytest.fixture(params=["installed", "embedded"])
def attnsel(request):
    if request.param == "installed":
        return [ATTNSEL]
    return [request.getfixturevalue("embedded"), "-m", "attnsel"]


def test_doctor(attnsel):
    found = json.loads(run(*attnsel, "doctor", "--json", "--timeout=120", "--require=sdpa").stdout)
    packages = {each["name"]: each["error"] for each in found["platform"]["packages"]}
    assert (found["platform"]["os"], found["problems"]) == ("windows", [])
    assert packages == {"triton": None}
    assert [each for each in found["backends"] if each["state"] == "broken"] == []
    assert found["verdict"].startswith("Exact attention works")


def test_wheels_knows_windows(attnsel):
    text = run(*attnsel, "wheels", "--cuda", "12.8", "--gpu", "RTX 3060").stdout
    assert "For Windows x86_64" in text
    assert text.splitlines()[1].endswith(("win_amd64.whl'", 'win_amd64.whl"'))  # Triton is there
    assert "sageattn3 does not run" in text


def test_cmd_runs_the_command_that_wheels_prints(embedded):
    flags = ["wheels", "triton", "--cuda", "12.8", "--json"]
    (triton,) = json.loads(run(embedded, "-m", "attnsel", *flags, PROMPT="$P$G").stdout)["packages"]
    assert triton["other_shells"][0].startswith(f"In PowerShell: & '{embedded}'")
    assert "already satisfied: triton-windows" in run(f"{triton['command']} --no-index").stdout


def test_run(attnsel, tmp_path):
    folder = tmp_path / "Zoë's scripts"
    folder.mkdir()
    (folder / "train.py").write_text(SCRIPT)
    (folder / "beside.py").touch()
    result = run(*attnsel, "run", "--backend", "math", folder / "train.py", "a b", "\u6a21")
    assert f"arguments {['a b', chr(0x6A21)]!a}" in result.stdout
    assert " math " in result.stderr.partition("attnsel report")[2]


# As a DataLoader starts its workers. Its own do not run under Wine.
WITH_A_WORKER = """
import multiprocessing, sys, torch
from flash_attn import flash_attn_func
def work():
    flash_attn_func(*torch.randn(3, 1, 8, 2, 16))
if __name__ == "__main__":
    worker = multiprocessing.Process(target=work)
    worker.start(), worker.join(), work()
    print("arguments", sys.argv[1:], worker.exitcode)
"""


def test_a_bat_file_with_a_spawned_worker(tmp_path):
    (tmp_path / "train.py").write_text(WITH_A_WORKER)
    gui = tmp_path / "my gui.bat"
    gui.write_text(f'@"{sys.executable}" "%~dp0train.py" %*\n')
    result = run(ATTNSEL, "run", "--backend", "math", "--provide", "flash_attn", "--", gui, "a&b")
    assert "arguments ['a&b'] 0" in result.stdout
    assert result.stderr.count("attnsel report") == 2 and " math " in result.stderr


def test_enable_reaches_an_embedded_python_too(embedded):
    run(ATTNSEL, "enable", "--backend", "math")
    try:
        site = f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})"
        result = run(embedded, "-c", site + SCRIPT.replace(", beside", ""))
    finally:
        run(ATTNSEL, "disable")
    assert " math " in result.stderr.partition("attnsel report")[2]


def test_a_training_step_is_right_and_a_second_process_reads_its_timings(embedded, tmp_path):
    (tmp_path / "train.py").write_text(TRAINING)
    local = tmp_path / "Zoë's cache"
    variables = {"ATTNSEL_CACHE_DIR": f'"{local}"'}  # cmd's `set` keeps the quotes

    def stored():
        return {path: path.read_bytes() for path in local.rglob("*") if path.is_file()}

    first = run(sys.executable, tmp_path / "train.py", **variables)
    saved = stored()
    assert {path.suffix for path in saved} == {".json"}, first.stdout
    run(embedded, tmp_path / "train.py", **variables)
    assert stored() == saved, "it measured again"


def test_the_cache_is_in_the_users_local_folder_by_default():
    code = "from attnsel.core.folders import cache_folder; print(cache_folder())"
    folder = Path(run(sys.executable, "-c", code).stdout.strip())
    assert folder == Path(os.environ["LOCALAPPDATA"], "attnsel", "Cache")
