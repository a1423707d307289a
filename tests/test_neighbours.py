"""attnsel leaves the program around it as it found it."""

import faulthandler
import signal
import sys
import threading

import pytest
import torch
from custom_models import Layer
from support import math_attention, random_qkv, run_python, scaled_query

import attnsel


def test_autotuning_does_not_rewind_another_threads_random_numbers():
    def kernel(*tensors, **options):
        if not drawn:
            loader = threading.Thread(target=lambda: drawn.append(torch.rand(4)))
            loader.start()
            loader.join()
        return math_attention(*tensors, **options).to(tensors[0].dtype)

    drawn, tensors = [], random_qkv(device="cpu")
    attnsel.register_backend("mine", kernel)
    attnsel.attention(*tensors)
    assert not torch.equal(drawn[0], torch.rand(4))


def test_autotuning_a_call_with_dropout_draws_nothing_of_its_own():
    attnsel.register_backend("mine", scaled_query(1))
    tensors, after = random_qkv(device="cpu"), []
    for _ in ("measured", "warm"):
        torch.manual_seed(0)
        attnsel.attention(*tensors, dropout_p=0.25)
        after.append(torch.rand(4))
    assert torch.equal(*after)


@pytest.mark.skipif(not hasattr(faulthandler, "register"), reason="needs POSIX signals")
@pytest.mark.parametrize("name", ["SIGTERM", "SIGQUIT", "SIGHUP"])
def test_autotuning_keeps_the_programs_faulthandler(name):
    attnsel.register_backend("mine", scaled_query(1))
    faulthandler.register(getattr(signal, name), sys.__stderr__)
    attnsel.attention(*random_qkv())
    assert faulthandler.unregister(getattr(signal, name))


def test_one_layers_failed_launch_demotes_nothing_in_another_model():
    def flaky(*arguments, **options):
        if failures:
            raise failures.pop()
        return scaled_query(1)(*arguments, **options)

    failures, tensors, layers = [RuntimeError("busy")], random_qkv(), [Layer(), Layer()]
    attnsel.register_backend("flaky", flaky)
    for layer in layers:
        attnsel.set_backend(layer, "flaky,sdpa")
        layer(*tensors)
    assert [attnsel.report(layer).calls for layer in layers] == [{"sdpa": 1}, {"flaky": 1}]


DELETES_ITS_TENSORS = """
import weakref, torch

class Layer(torch.nn.Module):
    def forward(self):
        x = torch.ones(1, 1, 4, 8)
        alive = weakref.ref(x)
        torch.nn.functional.scaled_dot_product_attention(x, x, x)
        del x
        print("freed" if alive() is None else "kept")

class Model(torch.nn.Module):
    def forward(self, layer):
        mine = locals()
        layer()
        assert "layer" in mine

layer = Layer()
layer(), layer(), Model()(layer)
"""


def test_looking_at_the_stack_keeps_no_tensor_alive(tmp_path):
    (tmp_path / "train.py").write_text(DELETES_ITS_TENSORS)
    result = run_python("-m", "attnsel", "run", "--backend", "math", tmp_path / "train.py")
    assert result.stdout.split() == ["freed"] * 3, result.stderr
