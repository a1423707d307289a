"""`attnsel doctor`. Stand-ins fail as the real packages do."""

import importlib.util
import json
import os
import sys
from pathlib import Path

import pytest
from custom_models import Layer
from support import DEVICE, install, run_python

from attnsel.cli import main
from attnsel.core.advice import causes
from attnsel.diagnose import machine, verdict


@pytest.fixture(autouse=True)
def _without_the_interpreter(monkeypatch, request):
    """Trying the INT8 kernels on it takes seconds, which one test spends."""
    if "names_every_backend" not in request.node.name:
        monkeypatch.setenv("TRITON_INTERPRET", "0")


def test_doctor_fits_80_columns_and_names_every_backend(capsys, monkeypatch):
    import attnsel

    monkeypatch.setenv("COLUMNS", "80")
    assert main(["doctor"]) == 0
    text = capsys.readouterr().out
    assert max(map(len, text.splitlines())) < 80
    table = text.split("\n\n")[1].splitlines()
    rows = [line.split()[:2] for line in table[2:] if not line.startswith(" ")]
    assert [(name, state == "works") for name, state in rows] == [
        (backend.name, backend.available) for backend in attnsel.backends()
    ]


def test_doctor_catches_a_kernel_that_is_wrong(capsys):
    import attnsel

    attnsel.register_backend("wrong", lambda query, *_, **__: query)
    main(["doctor", "--json"])
    wrong = json.loads(capsys.readouterr().out)["backends"][-1]
    assert (wrong["name"], wrong["state"]) == ("wrong", "broken")


def test_doctor_points_out_a_bad_variable(capsys, monkeypatch):
    monkeypatch.setenv("ATTNSEL_BACKEND", "sag")
    main(["doctor"])
    assert "'sag' in ATTNSEL_BACKEND. Did you mean 'sage'?" in capsys.readouterr().out


def test_the_commands_explain_a_torch_that_does_not_load(tmp_path):
    (tmp_path / "torch.py").write_text("raise OSError('Error loading fbgemm.dll \\u6a21')")
    doctor = run_python("-m", "attnsel", "doctor", paths=[tmp_path], PYTHONIOENCODING="cp1252")
    assert doctor.returncode == 0
    assert "torch does not load: OSError: Error loading fbgemm.dll" in doctor.stdout
    bench = run_python("-m", "attnsel", "bench", paths=[tmp_path])
    assert (bench.returncode, "fbgemm.dll" in bench.stderr) == (2, True)


def test_a_broken_package_breaks_only_its_own_backend(tmp_path):
    failure = "print('noise')\nraise ImportError('DLL load failed while importing _fused')"
    install(tmp_path, "sageattention", "2.2.0", {"sageattention/__init__.py": failure})
    install(tmp_path, "xformers", "0.0.36", {"xformers/__init__.py": "", "xformers/ops.py": ""})
    result = run_python("-m", "attnsel", "doctor", "--json", paths=[tmp_path])
    backends = {each["name"]: each for each in json.loads(result.stdout)["backends"]}
    states = [backends[name]["state"] for name in ("sage", "xformers", "sdpa", "flash")]
    assert states == ["broken", "broken", "works", "works"]
    assert "DLL load failed while importing _fused" in " ".join(backends["sage"]["details"])
    assert "has no memory_efficient_attention" in " ".join(backends["xformers"]["details"])


def test_flash_attn_4_alone_is_not_mistaken_for_flash_attn(tmp_path):
    if any(Path(folder, "flash_attn", "__init__.py").exists() for folder in sys.path):
        pytest.skip("the real flash-attn is installed")
    install(
        tmp_path, "flash-attn-4", "4.0.0", {"flash_attn/cute/__init__.py": "flash_attn_func = 0"}
    )
    result = run_python("-m", "attnsel", "doctor", "--json", paths=[tmp_path])
    packages = json.loads(result.stdout)["platform"]["packages"]
    if importlib.util.find_spec("flash_attn_interface"):  # the machine's own FlashAttention 3
        packages = [p for p in packages if p["name"] != "flash-attn-3"]
    assert [(p["name"], p["error"]) for p in packages if "flash" in p["name"]] == [
        ("flash-attn-4", None)
    ]


def test_doctor_carries_on_after_a_crash_and_a_hang(tmp_path):
    crash = "import os\nprint('Segmentation fault in _C', flush=True)\nos._exit(139)"
    install(tmp_path, "xformers", "0.0.35", {"xformers/__init__.py": crash})
    install(
        tmp_path,
        "sageattention",
        "2.2.0",
        {"sageattention/__init__.py": "import time\ntime.sleep(999)"},
    )
    timeout = 60 if DEVICE == "cuda" else 8
    options = ["--json", "--timeout", timeout, "--require", "SDP", "--require", "sageattn"]
    result = run_python("-m", "attnsel", "doctor", *options, paths=[tmp_path])
    answer = json.loads(result.stdout)
    backends = {each["name"]: each for each in answer["backends"]}
    assert (
        "exit code 139). Its last output: Segmentation fault" in backends["xformers"]["details"][0]
    )
    assert f"hung: it gave no answer in {timeout} s" in backends["sage"]["details"][0]
    assert [backends[name]["state"] for name in ("xformers", "sage")] == ["broken"] * 2
    assert backends["int8"]["state"] != "broken"
    assert (result.returncode, answer["unmet"]) == (1, ["sage"])
    assert "auto" not in answer["recommended"]["training"], "it would load those packages"
    assert result.stderr.split()[:3] == ["Checking", "torch", "sdpa"]


def test_a_warning_while_a_package_loads_is_explained(tmp_path):
    warns = 'import logging\nlogging.warning("xFormers can\'t load C++/CUDA extensions.")'
    files = {"xformers/__init__.py": warns, "xformers/ops.py": "memory_efficient_attention = 0"}
    install(tmp_path, "xformers", "0.0.35", files)
    result = run_python("-m", "attnsel", "doctor", "--json", paths=[tmp_path])
    backends = json.loads(result.stdout)["backends"]
    assert [each["name"] for each in backends if "CUDA 12" in each["details"][-1]] == ["xformers"]


def test_require_passes_for_what_works_and_the_last_lines_are_code(capsys):
    import attnsel

    assert main(["doctor", "--require", "flash,auto"]) == 0
    for line in capsys.readouterr().out.splitlines()[-2:]:
        layer = Layer()
        eval(line.partition(":")[2], {"attnsel": attnsel, "model": layer, "pipe": layer})
        assert attnsel.report(layer).layers


def test_an_unknown_requirement_is_a_usage_error(capsys):
    assert main(["doctor", "--require", "flsh"]) == 2
    assert "'flsh' in --require. Did you mean 'flash'?" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("raise ModuleNotFoundError(\"No module named 'torch'\")", "Install torch"),
        ("import os; os._exit(3)", "crashed the process (exit code 3)"),
    ],
)
def test_doctor_works_without_torch(source, message, tmp_path):
    (tmp_path / "torch.py").write_text(source)
    result = run_python(
        "-m", "attnsel", "doctor", "--require", "sdpa", paths=[tmp_path], COLUMNS="200"
    )
    assert (result.returncode, message in result.stdout) == (1, True)


@pytest.mark.skipif(os.name == "nt", reason="the stand-in is a shell script")
def test_a_gpu_that_torch_cannot_use_is_explained(tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'GeForce RTX 4090, 24564 MiB, 560.94'")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    gpus, torch = machine.nvidia_gpus(), {"gpus": [], "torch": "2.9.1"}
    assert gpus == [{"name": "GeForce RTX 4090", "memory": "24564 MiB", "driver": "560.94"}]
    assert "CPU-only build" in machine.unused_gpu_problem(gpus, torch | {"runtime": None})
    assert "needs driver 580" in machine.unused_gpu_problem(gpus, torch | {"runtime": "13.0"})
    assert machine.unused_gpu_problem(gpus, {"gpus": gpus}) is None


@pytest.mark.parametrize(
    ("value", "known"), [("native", True), ("_flash_3", True), ("sdpa", False)]
)
def test_diffusers_variable_is_checked(value, known, monkeypatch):
    monkeypatch.setenv("DIFFUSERS_ATTN_BACKEND", value)
    assert (machine.diffusers_variable_problem() is None) == known
    assert machine.variables()["DIFFUSERS_ATTN_BACKEND"] == value


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        ("flash.so: undefined symbol: _ZN3c105ErrorC2ENS_14SourceLocationESs", "C++ ABI"),
        ("flash.so: undefined symbol: _ZN3c104cuda9SetDeviceEi", "another torch"),
        ("libcudart.so.12: cannot open shared object file", "major version of CUDA"),
        ("DLL load failed while importing flash_attn_2_cuda: Das Modul fehlt.", "torch or CUDA"),
        ("No module named 'flash_attn.flash_attn_interface'", "flash-attn-4 is installed without"),
        ("because mslk could not be imported", "xformers 0.0.36"),
        ("NO KERNEL IMAGE IS AVAILABLE for execution", "RTX 50"),
    ],
)
def test_known_causes(message, cause):
    assert cause in causes.explain(message)


def test_no_cause_is_hidden_behind_a_more_general_one():
    for each in causes.known_causes():
        for fragments in each.fragments:
            assert causes.explain(" ".join(fragments)).startswith(each.cause)
    assert causes.explain("something new") is None


def test_an_unknown_error_keeps_its_telling_line_and_gets_no_guessed_cause(tmp_path):
    log = "building\\n" + "".join(f"note {n}: {'x' * 60}\\n" for n in range(40))
    failure = f"raise RuntimeError('{log}fatal error: the flux capacitor\\n{log}done')"
    install(tmp_path, "sageattention", "2.2.0", {"sageattention/__init__.py": failure})
    options = ["--json", "--require", "sage_fp16_cuda"]
    answer = json.loads(run_python("-m", "attnsel", "doctor", *options, paths=[tmp_path]).stdout)
    sage = answer["backends"][-1]
    assert (sage["name"], sage["state"]) == ("sage_fp16_cuda", "broken")
    assert "fatal error: the flux capacitor" in sage["details"][0]
    assert sage["details"][0].endswith(causes.UNKNOWN)
    assert answer["verdict"].startswith("Exact attention works")
    assert "broken; see the table" in answer["verdict"]


def test_doctor_warns_of_a_triton_for_another_torch(monkeypatch):
    platform = {"os": "windows", "torch": "2.9.1+cu128", "accelerator": "cuda", "runtime": "12.8"}
    platform["gpus"] = [{"name": "GeForce RTX 4070", "capability": [8, 9]}]
    monkeypatch.setattr(verdict, "installed_version", {"triton": "3.8.0.post28"}.get)
    (problem,) = verdict.install_problems(platform)
    assert problem.endswith('may fail on a GPU. Install "triton-windows>=3.5,<3.6" instead.')


BLOCKED = "An Application Control policy has blocked this file."


@pytest.mark.parametrize(
    ("error", "build", "cause"),
    [
        (f"DLL load failed while importing _fused: {BLOCKED}", "cu128torch2.8", "Windows blocked"),
        ("OSError: [WinError 4551] Eine Richtlinie", "", "Windows blocked"),
        (
            "DLL load failed: \u627e\u4e0d\u5230",
            "cu128torch2.8.0cxx11abiTRUE",
            "for torch 2.8, and",
        ),
        ("anything", "cu130torch2.9", "for CUDA 13, and this torch for CUDA 12.8"),
        ("anything", "cu128torch2.10.0andhigher.post6", "for torch 2.10, and"),
        ("anything", "cu126torch2.8.0andhigher", causes.UNKNOWN),
        ("DLL load failed: Zugriff verweigert", "cu128torch2.9", "does not know the reason"),
        ("KeyError: 1 (in Triton)", "cu128torch2.8", "inside Triton"),
    ],
)
def test_the_kind_of_cause_comes_from_the_evidence(error, build, cause):
    assert cause in causes.explain_package(error, f"2.2.0+{build}", "2.9.1+cu128", "12.8")


def test_a_blocked_torch_is_not_told_to_reinstall():
    assert "Windows blocked" in causes.explain_torch('[WinError 4551] Error loading "shm.dll"')
    assert causes.explain_torch("DLL load failed while importing _C") is None


def test_a_placeholder_and_a_failure_inside_triton_are_told_apart(tmp_path):
    (tmp_path / "flash_attn.py").write_text("flash_attn_func = flash_attn_varlen_func = None")
    pytest.importorskip("triton")
    imports = {"sageattention/__init__.py": "import triton; triton.next_power_of_2('unforeseen')"}
    install(tmp_path, "sageattention", "2.2.0", imports)
    answer = json.loads(run_python("-m", "attnsel", "doctor", "--json", paths=[tmp_path]).stdout)
    errors = {each["name"]: each["error"] for each in answer["platform"]["packages"]}
    assert errors["flash-attn"] == f"{tmp_path / 'flash_attn.py'} is an empty placeholder."
    (sage,) = (" ".join(x["details"]) for x in answer["backends"] if x["name"] == "sage")
    assert "TypeError" in sage and "inside Triton" in sage
