"""`attnsel wheels`, its data, and the pages that are generated."""

import importlib.metadata
import json
import re
import shlex
import shutil
import sys
from urllib.parse import unquote

import pytest
import refresh_wheels
from hypothesis import given, settings
from hypothesis import strategies as st
from packaging.requirements import Requirement
from packaging.version import Version
from support import ROOT, run_python

import attnsel
from attnsel.adapters import registry
from attnsel.cli import main
from attnsel.core.advice import catalogue, installs, matching, needs, shells
from attnsel.core.advice.target import Target, this_python
from attnsel.core.spec import CallSpec

WHEELS = catalogue.shipped().wheels
WINDOWS = "--os Windows --python 3.12 --torch 2.9 --cuda 12.8"


@pytest.fixture
def ask(capsys):
    def ask(flags):
        assert main(["wheels", "--json", *flags.split()]) == 0
        return {each["package"]: each for each in json.loads(capsys.readouterr().out)["packages"]}

    return ask


def test_windows_with_python_3_12_torch_2_9_and_cuda_12_8(ask):
    answer = ask(WINDOWS)
    assert answer["flash-attn"]["command"].endswith(
        '2.8.3+cu128torch2.9-cp312-cp312-win_amd64.whl"'
    )
    assert "cu128torch2.9gite2743ab-cp39-abi3-win_amd64" in answer["flash-attn-3"]["url"]
    assert answer["sageattention"]["command"] is None
    assert "can give NaN" in answer["sageattention"]["note"]
    sage = ask("sage --os windows --python 3.12 --torch 2.9.1+cu128")["sageattention"]
    assert "post6" in sage["url"] and "third-party build by woct0rdho" in sage["note"]
    assert answer["xformers"]["command"].endswith('--no-deps "xformers==0.0.33.post1"')
    assert answer["triton"]["command"] == 'python -m pip install "triton-windows>=3.5,<3.6"'
    assert ask("--os windows --python cp312 --torch 2.9+cu128") == answer


@pytest.mark.parametrize(
    ("flags", "abi"),
    [
        ("2.7.0 --cuda 12.6", "TRUE"),
        ("2.8.0 --cuda 12.8 --cxx11abi false", "FALSE"),
    ],
)
def test_linux_gets_the_official_wheel_of_its_abi(ask, flags, abi):
    answer = ask(f"fa2 --os linux --arch amd64 --python 3.11 --torch {flags}")["flash-attn"]
    assert f"cxx11abi{abi}-cp311-cp311-linux_x86_64" in answer["url"]
    assert "the official build" in answer["note"]


@pytest.mark.parametrize("python", ["3.10", "3.14"])
@pytest.mark.parametrize("cuda", ["12.6", "13.0"])
def test_torch_2_14_has_its_wheels(ask, python, cuda):
    answer = ask(f"--os windows --python {python} --torch 2.14.1 --cuda {cuda}")
    assert all("torch2.14" in answer[name]["url"] for name in ("flash-attn", "flash-attn-3"))


def test_nothing_is_promised_for_a_torch_that_attnsel_refuses(capsys):
    assert main(["wheels", "--os", "windows", "--torch", "2.6.0+cu124"]) == 2
    printed = capsys.readouterr()
    assert (printed.out, "needs torch 2.7" in printed.err) == ("", True)


@pytest.mark.parametrize("torch", ["2.16.0", "2.13.0.dev20260401"])
def test_without_a_match_it_names_the_nearest_torch_and_what_needs_no_install(ask, torch):
    answer = ask(f"flash --os windows --python 3.12 --torch {torch} --cuda 13.0")["flash-attn"]
    assert answer["command"] is None
    assert re.search(r"nearest is for torch 2\.1[34]", answer["note"])
    assert "cudnn needs no install" in answer["note"]


@settings(max_examples=60)
@given(
    st.sampled_from(["flash-attn", "flash-attn-3", "sageattention"]),
    st.sampled_from(["windows", "linux"]),
    st.sampled_from(["3.10", "3.12", "3.13", "3.13t"]),
    st.sampled_from(["2.7.1", "2.9.0", "2.9.1", "2.10.0", "2.13.0"]),
    st.sampled_from(["12.6", "12.8", "13.0"]),
)
def test_a_match_is_listed_and_its_file_name_agrees(package, system, python, torch, cuda):
    wheel = matching.best_wheel(package, Target(system, python, Version(torch), cuda))
    if wheel is None:
        return
    name = unquote(wheel.url.rpartition("/")[2])
    assert wheel in WHEELS
    assert name.endswith("win_amd64.whl" if system == "windows" else "x86_64.whl")
    assert f"-cp{python.replace('.', '')}-" in name or ("abi3" in name and "t" not in python)
    assert f"cu{cuda[:2]}" in name
    assert wheel.torch in (torch, torch.rpartition(".")[0]) or "andhigher" in name


@pytest.mark.parametrize(
    ("shell", "expected"),
    [
        ("cmd", r'''"C:\Zoë's & co\python.exe" -m "a>=1,<2"'''),
        ("powershell", r"""& 'C:\Zoë''s & co\python.exe' -m 'a>=1,<2'"""),
    ],
)
def test_quoting(shell, expected):
    words = [r"C:\Zoë's & co\python.exe", "-m", "a>=1,<2"]
    assert shells.join(words, shell) == expected
    assert shlex.split(shells.join(words, "posix")) == words


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (f"flsh {WINDOWS}", "Did you mean 'flash-attn'"),
        (f"{WINDOWS} --python 2.7", "such as 3.12"),
        (f"{WINDOWS} --torch latest", "such as 2.9.1"),
        (f"{WINDOWS} --cuda 12", "such as 12.8"),
        (f"{WINDOWS} --gpu Radeon", "such as 'RTX 3060'"),
    ],
)
def test_bad_flags_are_named(flags, message, capsys):
    assert main(["wheels", *flags.split()]) == 2
    assert message in capsys.readouterr().err


def test_this_machine_is_read_from_a_torch_that_does_not_load(tmp_path):
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch" / "__init__.py").write_text("raise OSError")
    version = "__version__ = '2.9.1+cu128'\ncuda: Optional[str] = '12.8'\nhip = None"
    (tmp_path / "torch" / "version.py").write_text(version)
    text = run_python("-m", "attnsel", "wheels", paths=[tmp_path]).stdout
    assert f"Python {this_python()}, torch 2.9.1, CUDA 12.8" in text
    assert sys.executable in text
    assert catalogue.shipped().listed in " ".join(text.split())


def test_a_rejection_for_a_missing_package_carries_the_same_advice(ask):
    gpus = [attnsel.Gpu("RTX 4090", (8, 9))]
    platform = attnsel.Platform(
        os="windows", torch="2.9.1+cu128", runtime="12.8", accelerator="cuda", gpus=gpus
    )
    answers = ask("--os windows --torch 2.9.1 --cuda 12.8")
    for backend, package in [
        ("flash", "flash-attn"),
        ("sage", "sageattention"),
        ("int8", "triton"),
    ]:
        (rejection,) = attnsel.check(backend, platform=platform)
        assert answers[package]["command"].partition("install")[2] in rejection.fix
        assert answers[package]["note"] in rejection.fix


@pytest.mark.parametrize(
    ("gpu", "first", "left_out"),
    [
        ("RTX2060", "comfy-kitchen",
         {"flash-attn", "flash-attn-3", "sageattention", "sageattn3", "triton", "xformers"}),
        ("3060", "triton", {"sageattn3", "xformers"}),
        ("sm89", "triton", {"sageattn3", "xformers"}),
        ("rtx-5090", "triton", {"flash-attn-3", "xformers"}),
    ],
)  # fmt: skip
def test_it_starts_with_what_the_card_needs_most_and_offers_only_what_it_runs(
    gpu, first, left_out, ask, capsys
):
    flags = f"--os windows --python 3.12 --torch 2.9.1+cu130 --gpu {gpu}"
    assert {name for name, each in ask(flags).items() if not each["command"]} == left_out
    main(["wheels", *flags.split()])
    heading, command, *_ = capsys.readouterr().out.splitlines()
    assert (heading, first in command) == ("Run this first:", True)


@pytest.mark.parametrize(("torch", "gpu"), [("2.9.1+cpu", "4090"), ("2.7.1+cu126", "5070")])
def test_a_torch_that_cannot_run_the_card_comes_before_any_wheel(torch, gpu, capsys):
    main(["wheels", "--os", "windows", "--torch", torch, "--gpu", gpu])
    text = capsys.readouterr().out
    assert "pip uninstall torch" in text.splitlines()[1]
    assert "pip install" not in text


def test_the_cards_of_each_package_are_those_that_its_backend_admits():
    for backend in registry.BUILT_IN:
        for name in {each.distribution for each in backend.requirements} & installs.CARDS.keys():
            limits = backend.limits(attnsel.Platform(), CallSpec())
            oldest, newest = installs.CARDS[name]
            assert oldest <= limits.min_capability, backend.name
            assert newest is None or newest == limits.max_capability, backend.name


@pytest.mark.parametrize(
    ("torch", "triton", "clashes"),
    [("2.9.1", "3.8.0.post28", True), ("2.9.1", "3.5.1.post24", False), ("2.7.0", "3.2.0", True),
     ("2.16.0", "3.8.0", False), ("2.10.0.dev20251101", "3.6.0", False), ("2.9.1", None, False)],
)  # fmt: skip
def test_a_triton_that_would_break_torch_compile_is_noticed(torch, triton, clashes):
    found = needs.triton_mismatch(Target("windows", "3.12", Version(torch), "12.8"), triton)
    assert ("torch.compile may fail" in (found or "")) == clashes


def test_no_extra_can_replace_torch_or_its_triton():
    metadata = map(Requirement, importlib.metadata.requires("attnsel"))
    windows = {"sys_platform": "win32"}
    extras = ["", "int8", "sage", "xformers", "flash", "flash4", "kitchen", "examples", "test"]
    brought = {
        f"{each.name}{each.specifier}"
        for each in metadata
        if any(not each.marker or each.marker.evaluate(windows | {"extra": e}) for e in extras)
    }
    assert {each for each in brought if re.match("torch|triton|xformers|flash", each)} == {"torch"}


def test_the_refresh_reads_every_shipped_wheel_from_its_url():
    assert [wheel for wheel in WHEELS if refresh_wheels.parse(wheel.url) != wheel] == []


def test_a_refresh_adds_what_is_new_and_a_failed_one_changes_nothing(tmp_path):
    data = shutil.copy(
        ROOT / "attnsel" / "core" / "advice" / catalogue.DATA_FILE, tmp_path / "data"
    )
    new = "https://github.com/a/b/releases/download/v1/flash_attn-2.9.0%2Bcu132torch2.16-cp313-cp313-win_amd64.whl"
    elsewhere = new.replace("github.com", "example.org").replace("cp313", "cp312")
    (tmp_path / "list.md").write_text(f"[a]({new}) [b]({WHEELS[0].url}) [c]({elsewhere})")
    script, before = ROOT / "scripts" / "refresh_wheels.py", data.read_bytes()
    failed = run_python(script, "--data", data, tmp_path / "list.md", tmp_path / "absent.md")
    assert ("Nothing was changed" in failed.stderr, data.read_bytes()) == (True, before)
    run_python(script, "--data", data, "--listed", "May 2027", tmp_path / "list.md")
    listed, wheels = catalogue.from_bytes(data.read_bytes())
    assert (listed, [each.url for each in set(wheels) ^ set(WHEELS)]) == ("May 2027", [new])


def test_the_generated_pages_are_current():
    result = run_python(ROOT / "scripts" / "generate_docs.py", "--check")
    assert result.returncode == 0, result.stderr
