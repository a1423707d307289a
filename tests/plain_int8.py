"""The INT8 backends with plain torch in the place of their Triton kernels, for a CPU.

The interpreter takes a second for a small call. Tests of what surrounds the kernels use this, and
test_int8.py and test_int8_train.py hold the kernels to the same references. A GPU runs the kernels.
"""

import functools
import itertools
import types

import torch
from support import math_attention, math_lse

from attnsel.compat import state
from attnsel.core.tensors import are_aligned
from attnsel.masks.convert import from_edges
from attnsel.planning.autotune import timing


def _checked(query, key, value, keep):
    """What the kernels rely on."""
    assert key.shape == value.shape and query.shape[::3] == key.shape[::3]
    assert query.dtype == key.dtype == value.dtype and query.element_size() == 2
    assert query.shape[1] % key.shape[1] == query.shape[3] % 8 == 0 and key.shape[2] > 0
    assert all(are_aligned(x.stride()) for x in (query, key, value))
    if keep is not None:
        is_edges = keep.dtype == torch.int32
        assert keep.shape[1:] == ((1, query.shape[2], 6) if is_edges else (1, 1, key.shape[2]))
        assert keep.dtype == torch.bool or (len(keep), keep.element_size()) == (len(query), 4)


def _dense(mask, key):
    return None if mask is None else from_edges(mask, key.shape[2])


def _forward(formats, program, query, key, value, keep, *, causal, scale, lse=False, **_):
    from attnsel.kernels.forward import reference

    def compute(query, key, value, keep):
        options, keep = dict(is_causal=causal, scale=scale, enable_gqa=True), _dense(keep, key)
        if keep is None and not causal and query.shape[1] == key.shape[1]:
            yield reference.attention(query, key, value, scale, formats)
        else:
            yield math_attention(query, key, value, keep, **options)
        yield math_lse(query, key, keep, **options)

    _checked(query, key, value, keep)
    sums = [program.empty(torch.float32, *query.shape[:3])] if lse else []
    outputs = [program.empty_like(query), *sums]
    program.call(functools.partial(_fill, compute, 4), query, key, value, keep, *outputs)
    return outputs


def _backward(program, query, key, value, keep, out, lse, gradient, *, causal, scale):
    def compute(query, key, value, keep, lse, gradient):
        options, keep = dict(is_causal=causal, scale=scale, enable_gqa=True), _dense(keep, key)
        assert torch.allclose(lse, math_lse(query, key, keep, **options).float(), atol=1e-3)
        leaves = [x.detach().double().requires_grad_() for x in (query, key, value)]
        with timing.own_autograd():
            output = math_attention(*leaves, keep, **options)
            return torch.autograd.grad(output, leaves, gradient.double())

    results = [program.empty_like(x) for x in (query, key, value)]
    inputs = (query, key, value, keep, lse, gradient)
    program.call(functools.partial(_fill, compute, len(inputs)), *inputs, *results)
    return results


def _fill(compute, inputs, *tensors):
    with state.isolated():
        found = list(itertools.islice(compute(*tensors[:inputs]), len(tensors) - inputs))
    for output, values in zip(tensors[inputs:], found, strict=True):
        output.copy_(values)


def install(set_attribute):
    from attnsel.kernels import verify
    from attnsel.kernels.forward import variants

    def forward_variant(key):
        formats = variants.variants(variants.gpu_of(key.device), key.head_dim, key.values)[
            0
        ].formats
        return types.SimpleNamespace(name="plain", forward=functools.partial(_forward, formats)), ()

    def backward_variant(key, deterministic):
        after = forward_variant(key)[0]
        return types.SimpleNamespace(name="plain", after=after, backward=_backward), ()

    set_attribute(verify, "forward_variant", forward_variant)
    set_attribute(verify, "backward_variant", backward_variant)
