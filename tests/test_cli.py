import json

import pytest
from support import run_python

from attnsel.cli import main
from attnsel.diagnose.bench import parse_shape


def test_doctor_fits_80_columns_and_names_every_backend(capsys, monkeypatch):
    import attnsel

    monkeypatch.setenv("COLUMNS", "80")
    assert main(["doctor"]) == 0
    table = capsys.readouterr().out.split("\n\n")[1].splitlines()
    assert max(map(len, table)) <= 80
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


def test_bench_measures_what_it_is_asked_whatever_the_variable_says(capsys, monkeypatch):
    monkeypatch.setenv("ATTNSEL_BACKEND", "fp32")
    options = ["--shape", "1x2x40x16:9", "--backend", "sdpa,math,flash", "--dtype", "float32"]
    assert main(["bench", *options, "--json"]) == 0
    sdpa, math, flash = json.loads(capsys.readouterr().out)["results"]
    assert math["speedup"] == pytest.approx(sdpa["ms"] / math["ms"])
    assert 0 < math["error"] < 1e-5
    assert "float32" in flash["skipped"]


@pytest.mark.parametrize(
    ("option", "message"),
    [(["--shape", "flx"], "Did you mean 'flux'"), (["--shape", "1x0x8x8"], "positive sizes"),
     (["--backend", "int9"], "Did you mean 'int8'")],
)  # fmt: skip
def test_bench_names_bad_input(option, message, capsys):
    assert main(["bench", *option]) == 2
    assert message in capsys.readouterr().err


def test_shapes_may_be_written_as_people_write_them():
    assert parse_shape("1 \N{MULTIPLICATION SIGN} 12X32760x128") == parse_shape("Wan_480p")
