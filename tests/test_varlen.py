"""attnsel.varlen_attention against one float64 call for each sequence."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import DEVICE, LOSSY_ERROR, error, every_backend, math_attention, run_python
from torch import nn
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

import attnsel
from attnsel.masks import varlen

LENGTHS = {
    "one": ([40], [33]),
    "even": ([20, 20, 20], [31, 31, 31]),
    "trimmed-keys": ([40, 40], [40, 29]),
    "nearly-even": ([30, 24, 29], [30, 24, 29]),
    "text-then-padding": ([37, 3, 40, 0], [37, 3, 40, 0]),
    "repeats": ([5, 60, 5, 9, 60, 5], [7, 50, 7, 0, 50, 7]),
}


def offsets(lengths, dtype=torch.int32, device=DEVICE):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=dtype, device=device)


def arguments(queries, keys, dtype=torch.float32, training=True, dim=16):
    sizes = [(sum(queries), 4), (sum(keys), 2), (sum(keys), 2)]
    tensors = [torch.randn(*size, dim, device=DEVICE).to(dtype) for size in sizes]
    tensors = [x.requires_grad_(training) for x in tensors]
    return [*tensors, offsets(queries), offsets(keys), max(queries), max(keys)]


def one_by_one(query, key, value, cu_q, cu_k, *_, **options):
    queries, keys = cu_q.diff().tolist(), cu_k.diff().tolist()
    sequences = zip(query.split(queries), key.split(keys), value.split(keys), strict=True)
    heads_first = ([x.transpose(0, 1) for x in each] for each in sequences)
    outs = [math_attention(*each, enable_gqa=True, **options) for each in heads_first]
    return torch.cat(outs, 1).transpose(0, 1)


def assert_matches(output, call, limit=1e-5, **options):
    expected = one_by_one(*call, **options)
    assert output.dtype == call[0].dtype and output.is_contiguous()
    assert error(output, expected) < limit
    if call[0].requires_grad and output.numel() and len(call[1]):
        gradient = torch.randn_like(output)
        wanted = torch.autograd.grad(expected, call[:3], gradient.double())
        output.backward(gradient)
        assert max(error(x.grad, y) for x, y in zip(call, wanted, strict=False)) < limit


@pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])
@pytest.mark.parametrize("lengths", LENGTHS)
@pytest.mark.parametrize("name", [*every_backend(), "auto"])
def test_every_backend_runs_it(name, lengths, causal, request):
    if name != "int8_full" or not causal:  # the rest go through Triton's interpreter
        request.getfixturevalue("plain_int8")
    call = arguments(*LENGTHS[lengths], torch.bfloat16, name not in LOSSY_ERROR, dim=64)
    output = attnsel.varlen_attention(*call, is_causal=causal, scale=0.1, backend=name)
    assert_matches(output, call, LOSSY_ERROR.get(name, 0.012), is_causal=causal, scale=0.1)


@settings(max_examples=60)
@given(
    lengths=st.lists(st.tuples(*[st.sampled_from([0, 1, 5, 6, 7])] * 2), min_size=1, max_size=5),
    slack=st.sampled_from([0, 1, 1000]),
    causal=st.booleans(),
    dtype=st.sampled_from([torch.int32, torch.int64]),
)
def test_any_lengths(lengths, slack, causal, dtype):
    queries, keys = zip(*lengths, strict=True)
    call = arguments(queries, keys)
    call[3:] = offsets(queries, dtype), offsets(keys, dtype), call[5] + slack, call[6] + slack
    output = attnsel.varlen_attention(*call, is_causal=causal, backend="sdpa")
    assert_matches(output, call, is_causal=causal)


@pytest.mark.parametrize("lengths", ["one", "even"])
def test_the_kernel_is_launched_before_the_offsets_are_waited_for(lengths, monkeypatch):
    events, start = [], varlen.start_reading

    def start_reading(*args):
        finish = start(*args)
        return lambda: events.append("wait") or finish()

    def kernel(*args, **kwargs):
        events.append("launch")
        return torch.nn.functional.scaled_dot_product_attention(*args, **kwargs)

    monkeypatch.setattr(varlen, "start_reading", start_reading)
    attnsel.register_backend("spy", kernel)
    attnsel.varlen_attention(*arguments(*LENGTHS[lengths]), backend="spy")
    assert events == ["launch", "wait"]


def test_a_nan_stays_in_its_sequence():
    call = arguments(*LENGTHS["nearly-even"], training=False)
    for tensor in call[:3]:
        tensor[54:] = torch.nan
    assert attnsel.varlen_attention(*call)[:54].isfinite().all()


@pytest.mark.parametrize("longest", [10, 20], ids=["launched-first", "read-first"])
@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ([10, 10], "2 offsets and cu_seqlens_k has 3"),
        ([1, 10, 19], "runs from 1 to 19"),
        ([0, 10, 18], "runs from 0 to 18, and query has 19 tokens"),
        ([0, 10, 999], "runs from 0 to 999"),
        ([0, 25, 19], "falls from 25 to 19"),
        ([0, -4, 19], "falls from 0 to -4"),
        ([0.0, 10.0, 19.0], "torch.float32; pass int32"),
        ([[0, 10, 19]], r"shape \[1, 3\]"),
    ],
)
def test_malformed_offsets_are_named(wrong, message, longest):
    call = arguments([10, 9], [10, 9])
    call[3], call[5] = torch.tensor(wrong, device=DEVICE), longest
    with pytest.raises(attnsel.AttnselError, match=f"cu_seqlens_q.*{message}"):
        attnsel.varlen_attention(*call)


@pytest.mark.parametrize(
    ("index", "wrong", "message"),
    [
        (6, 10, "max_seqlen_k is 10, and cu_seqlens_k holds a sequence of 12"),
        (5, 0, "max_seqlen_q is 0"),
        (5, 1.5, "max_seqlen_q is 1.5"),
        (4, [0, 12, 20], "cu_seqlens_k is a list"),
        (0, torch.ones(1, 20, 4, 16), r"\[tokens, heads, dim\]"),
        (2, torch.ones(19, 2, 16, device=DEVICE), "the same length"),
    ],
)
def test_other_bad_arguments_are_named(index, wrong, message):
    call = arguments([10, 10], [12, 8])
    call[index] = wrong
    with pytest.raises(attnsel.AttnselError, match=message):
        attnsel.varlen_attention(*call)


class Layer(nn.Module):
    def forward(self, *call):
        return attnsel.varlen_attention(*call)


@pytest.mark.parametrize("how", ["eager", "reentrant", "non-reentrant", "compiled"])
@pytest.mark.parametrize("lengths", ["nearly-even", "repeats"])
def test_it_runs_on_its_layers_backend(lengths, how, marked_backends):
    layer, call = Layer(), arguments(*LENGTHS[lengths])
    attnsel.set_backend(layer, "x2", mask=False)
    if "reentrant" in how:
        with set_checkpoint_early_stop(False):
            output = checkpoint(layer, *call, use_reentrant=how == "reentrant")
    elif how == "compiled":
        output = torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=True)(*call)
    else:
        output = layer(*call)
    assert_matches(output, call, scale=2 * 16**-0.5)
    assert attnsel.report(layer).calls == {"x2": 1 + ("reentrant" in how)}


@pytest.mark.filterwarnings("ignore")
def test_a_trace_is_refused_since_it_would_keep_the_lengths():
    call = arguments([3, 9], [3, 9], training=False)
    with pytest.raises(attnsel.AttnselError, match="cannot under a tracer"):
        torch.jit.trace(lambda *x: attnsel.varlen_attention(*x, 9, 9), tuple(call[:5]))


def test_a_layer_is_found_before_its_function_was_ever_looked_up():
    program = """
import attnsel, torch
class Layer(torch.nn.Module):
    def forward(self, x):
        return attnsel.attention(x, x, x)
attnsel.set_backend(Layer(), "math")
"""
    result = run_python("-c", program)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("name", ["auto", "flash", "math"])
def test_a_nan_stays_in_its_own_sequence_beside_empty_ones(name):
    query, key, value, *offsets = arguments([4, 4, 0, 4], [4, 0, 4, 4])
    query, key, value = (x.detach().bfloat16().requires_grad_() for x in (query, key, value))
    with torch.no_grad():
        key[3] = key[5] = torch.nan  # the first sequence's last key, and one that no query sees
    out = attnsel.varlen_attention(query, key, value, *offsets, backend=name)
    assert not out[4:8].any() and out[8:].isfinite().all()
    assert torch.autograd.grad(out[4:].sum(), query)[0][4:].isfinite().all()
