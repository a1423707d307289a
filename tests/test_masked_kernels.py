"""The INT8 kernels on a mask's visible tiles and with a bias on the keys, with no error check."""

import functools

import pytest
import torch
from custom_models import Layer
from support import DEVICE, error, math_attention, math_lse, random_qkv, results

pytest.importorskip("triton")

from direct_launch import Direct
from test_int8_train import BACKWARDS, kernel_on

import attnsel
from attnsel.kernels import visible_tiles
from attnsel.kernels.forward import variants
from attnsel.kernels.program import run_once
from attnsel.kernels.scheme import USUAL_ERROR
from attnsel.masks import classify

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
ON_GPU = DEVICE == "cuda"
HERE = variants.gpu_of(torch.device(DEVICE))
GEFORCE = variants.GpuInfo("GeForce RTX 4090", (8, 9), 128)
SIZE = 6 if ON_GPU else 1  # the interpreter is slow
QUERIES, KEYS = 130 * SIZE, 300 * SIZE
FORWARDS = [
    (GEFORCE, "int8"),
    *[(HERE, x) for x in ("e4m3", "float16", "int8")][: 3 if ON_GPU else 1],
]


def sample_masks():
    """A window with a sink; and blocks, of which one sees nothing and one only the last keys."""
    q, k = torch.arange(QUERIES, device=DEVICE)[:, None], torch.arange(KEYS, device=DEVICE)
    window = (k < 3) | ((k > q + 40 * SIZE) & (k <= q + 170 * SIZE))
    blocks = torch.where(q < 70 * SIZE, k < 140 * SIZE, k >= 270 * SIZE) & (q // 4 != 17 * SIZE)
    return torch.stack([window, blocks])[:, None]


def edges_of(mask):
    return classify.classify(mask, *mask.shape[2:], None).edges(len(mask))


def sample_biases():
    """On a few keys, with some hidden; and on all of them, with whole tiles hidden."""
    bias = torch.randn(2, 1, 1, KEYS, device=DEVICE)
    bias[0, ..., 50:], bias[0, ..., 9:20] = 0, torch.finfo().min
    bias[1, ..., :140] = -torch.inf
    return bias


def masks(kind):
    """As SDPA takes it, and as the kernels do."""
    mask = sample_masks() if kind == "edges" else sample_biases()
    return mask, edges_of(mask) if kind == "edges" else mask


@pytest.mark.parametrize("tile", [(192, 128), (32, 64)])
def test_the_lists_hold_the_whole_tiles_and_then_those_on_an_edge(tile):
    mask, edges = masks("edges")
    lists = visible_tiles.for_keys(Direct(DEVICE), edges, KEYS, tile)
    columns = [x for sample in mask[:, 0] for x in sample.split(tile[1], 1)]
    for (_, whole, needed, *blocks), column in zip(lists.tolist(), columns, strict=True):
        parts = column.split(tile[0])
        full = [i for i, x in enumerate(parts) if x.all() and x.shape[1] == tile[1]]
        assert blocks[:whole] == full
        assert blocks[whole:needed] == [i for i, x in enumerate(parts) if x.any() and i not in full]


@pytest.mark.parametrize(("gpu", "values"), FORWARDS, ids=lambda x: getattr(x, "name", x))
@pytest.mark.parametrize("kind", ["edges", "bias"])
@pytest.mark.parametrize(("dim", "gain"), [(64, 1e-3), *[(128, 1), (40, 2)] * ON_GPU])
def test_the_forward(gpu, values, kind, dim, gain):
    query, key, value = random_qkv(2, 1 + 3 * ON_GPU, QUERIES, KEYS, dim, kv_heads=1 + ON_GPU)
    tensors, (mask, own) = (query * gain, key, value), masks(kind)
    value[..., 0] += 5
    variant = variants.variants(gpu, dim, values)[0]
    launcher = functools.partial(variant.forward, causal=False, scale=dim**-0.5, lse=True)
    out, lse = run_once(launcher, *tensors, own)
    right = math_attention(*tensors, mask, enable_gqa=True)
    assert error(out[..., 1:], right[..., 1:]) < 1.5 * max(gain, 1) * USUAL_ERROR[values]
    assert not out[right == 0].any()
    right_lse = math_lse(*tensors[:2], mask, enable_gqa=True)
    torch.testing.assert_close(lse.double(), right_lse, atol=0.15, rtol=0)


@pytest.mark.parametrize("gpu", BACKWARDS if ON_GPU else ["geforce"])
@pytest.mark.parametrize("kind", ["edges", "bias"])
def test_the_backward(gpu, kind):
    tensors, (mask, own) = random_qkv(2, 2, QUERIES, KEYS, 64 << ON_GPU, kv_heads=1), masks(kind)
    gradient, options = torch.randn_like(tensors[0]), {"enable_gqa": True}
    found = results(kernel_on(gpu), tensors, own, options, gradient)
    right = results(math_attention, [x.double() for x in tensors], mask, options, gradient)
    assert max(map(error, found, right)) < 0.03


@pytest.mark.parametrize("kind", ["edges", "bias"])
@pytest.mark.parametrize("backend", ["int8_full", "int8_train", *["int8_fp8"] * ON_GPU])
def test_a_whole_call_redoes_only_its_bad_head(kind, backend, plain_int8):
    layer, tensors, mask = Layer(), random_qkv(2, 2, QUERIES, KEYS), masks(kind)[0]
    attnsel.set_backend(layer, backend)
    training = backend == "int8_train"
    layer(*(x.requires_grad_(training) for x in random_qkv(1, 1)))  # with ordinary logits
    tensors[0][:, 1] *= 60
    gradient = torch.randn_like(tensors[0])

    def run(function, tensors):
        return (
            results(function, tensors, mask, {}, gradient)
            if training
            else [function(*tensors, mask)]
        )

    found, right = run(layer, tensors), run(math_attention, [x.double() for x in tensors])
    assert (
        max(
            error(x[:, head], y[:, head])
            for x, y in zip(found, right, strict=True)
            for head in (0, 1)
        )
        < 0.05
    )
    report = attnsel.report(layer)
    assert list(report.calls) == [backend]
    assert ("on visible tiles" in report.kernels["Layer"][-1]) == (kind == "edges")
    assert not ON_GPU or report.redone == {"Layer": 2 + 2 * training}


def test_a_learned_bias_is_refused():
    tensors, bias = random_qkv(), torch.randn(1, 1, 1, 77, device=DEVICE, requires_grad=True)
    with pytest.raises(attnsel.UnsupportedError, match="the mask needs a gradient"):
        attnsel.attention(*tensors, bias, backend="int8_train")
