"""`attnsel bench`."""

import json

import pytest
import torch.nn.functional as F

import attnsel
from attnsel import cli
from attnsel.cli import main
from attnsel.diagnose import bench_text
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


def test_training_is_timed_and_its_gradients_are_checked(capsys):
    def halved_gradient(query, *others, **options):
        return F.scaled_dot_product_attention((query + query.detach()) / 2, *others, **options)

    attnsel.register_backend("halved", halved_gradient)
    options = ["--shape", "1x2x40x16", "--backend", "sdpa,halved,int8", "--train", "--json"]
    assert main(["bench", *options]) == 0
    answer = json.loads(capsys.readouterr().out)
    sdpa, halved, int8 = answer["results"]
    assert (sdpa["wrong"], halved["wrong"]) == (False, True)
    assert "no backward" in int8["skipped"]
    assert "Do not use halved" in answer["verdict"]


def test_the_verdict_names_the_fastest_and_the_fastest_exact():
    times = {"sdpa": 3.0, "cudnn": 2.0, "int8_full": 1.0}
    rows = [
        {"shape": "S", "backend": name, "ms": ms, "exact": name != "int8_full", "wrong": False}
        for name, ms in times.items()
    ]
    assert bench_text.verdict(rows, False).startswith(
        "At S, int8_full is fastest, 3.00 times as fast as sdpa. "
        "It is lossy; the exact cudnn is 1.50 times as fast."
    )


def test_markdown_is_one_table_in_which_text_stays_text(capsys):
    def fail(*_, **__):
        raise RuntimeError("a | b\n<img> *c*")

    attnsel.register_backend("fails", fail)
    assert main(["bench", "--shape", "1x2x40x16", "--backend", "sdpa,fails", "--markdown"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert [line.count("|") for line in lines if line.startswith("|")] == [7] * 3
    assert any(line.endswith(r"a \| b \<img\> \*c\*") for line in lines)
    assert lines[-1].startswith("Verdict: ")


def test_version(capsys, monkeypatch):
    monkeypatch.setattr(cli, "installed_version", {"attnsel": "1.2.3"}.get)
    with pytest.raises(SystemExit):
        main(["--version"])
    assert capsys.readouterr().out == "attnsel 1.2.3\n"
