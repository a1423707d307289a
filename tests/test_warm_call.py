"""A warm call plans nothing, and runs few Python functions. benchmarks/host.py times it."""

import sys

import pytest
import torch
from custom_models import Layer
from support import DEVICE, random_qkv

import attnsel


def functions_called_by(call):
    def note(frame, event, _):
        if event == "call":
            names.append(frame.f_code.co_name)

    call(), call()
    names = []
    sys.setprofile(note)
    try:
        call()
    finally:
        sys.setprofile(None)
    return names


@pytest.mark.parametrize(
    ("backend", "training", "most"),
    [
        ("auto", False, 18),
        ("sdpa_flash", False, 18),
        ("int8_fp8", False, {"cpu": 56, "cuda": 70}[DEVICE]),
        ("auto", True, 30),
        ("int8_train", True, {"cpu": 77, "cuda": 92}[DEVICE]),
    ],
)
def test_python_calls_beyond_plain_sdpas(backend, training, most, monkeypatch, plain_int8):
    if attnsel.check(backend):
        pytest.skip(f"{backend} is not available")
    if DEVICE == "cpu" and "int8" in backend:  # as on a GPU, a launch is not Python
        monkeypatch.setattr("attnsel.kernels.program._runner", lambda step: ("".format, ()))
        monkeypatch.setattr("attnsel.planning.budget._why_no_kernels", lambda *_: None)
    plain, layer = Layer(), Layer()
    tensors = [x.requires_grad_(training) for x in random_qkv(queries=128, keys=128)]
    attnsel.set_backend(layer, backend)
    with torch.set_grad_enabled(training):
        theirs, ours = (functions_called_by(lambda x=x: x(*tensors)) for x in (plain, layer))
    assert len(ours) - len(theirs) <= most + 4 * (torch.__version__ < "2.8"), ours
