"""`attnsel bench`."""

import json

import pytest

from attnsel.cli import main
from attnsel.diagnose.bench import parse_shape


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
