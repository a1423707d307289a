"""Each kernel of sparse attention does the arithmetic of its reference."""

import functools

import pytest
import torch
from direct_launch import Direct
from support import DEVICE, clustered, error

pytest.importorskip("triton")

from attnsel import Sparse
from attnsel.kernels import verify
from attnsel.kernels.forward import variants
from attnsel.kernels.forward.quantise import measure
from attnsel.kernels.program import run_once
from attnsel.kernels.scheme import LOG2_E
from attnsel.kernels.sparse import call, order, reference, samples, scheme, tiles

HERE = variants.gpu_of(torch.device(DEVICE))
ON_GPU, NOW = DEVICE == "cuda", Direct(DEVICE)
KERNELS = {
    "fastest": lambda dim: call.choices(HERE, dim, precise=False)[0],
    "precise": lambda dim: call.choices(HERE, dim, precise=True)[0],
    "geforce": lambda dim: call.choices(variants.GpuInfo("GeForce", (8, 9), 128), dim, False)[0],
}
CASES = [
    ("fastest", 40, 330, 700, True),
    ("fastest", 128, 200, 900, False),
    # These have several tiles of summaries.
    *(
        pytest.param(*each, marks=pytest.mark.gpu)
        for each in [
            ("fastest", 128, 2000, 20000, True),
            ("precise", 128, 2000, 16384, False),
            ("geforce", 64, 2000, 9000, True),
            ("fastest", 256, 1000, 5000, False),
        ]
    ),
]


def spread(x, places):
    """The mean squared distance between neighbours in an order."""
    return float(x[places].diff(dim=0).square().sum(1).mean())


def test_the_sort_is_the_references():
    query, key, value = clustered(1500, noise=0.1)
    key[:, :, 7] = 3
    tokens = order.sort_tokens(
        NOW, HERE, query, key, value, None, measure(NOW, query, key, value, None), 40
    )
    heads = [x[0, 0].float().cpu() for x in (query, key)]
    found = (tokens.query_order[0].cpu(), tokens.key_order[0].cpu())
    for x, actual, expected in zip(heads, found, reference.orders(*heads, 40), strict=True):
        assert actual.sort().values.tolist() == list(range(1500))
        assert len(set(actual[:40].tolist()) & set(expected[:40].tolist())) >= 34
        assert spread(x, actual) == pytest.approx(spread(x, expected), rel=0.1)
        assert spread(x, actual) < 0.15 * spread(x, torch.arange(1500))
    assert found[1][0] == 7


@pytest.mark.parametrize(
    "lengths", [(1, 1), (1024, 63), (700, 2049), pytest.param((75600, 9000), marks=pytest.mark.gpu)]
)
def test_the_sort_by_centroid_is_stable_and_puts_hidden_tokens_last(lengths):
    scores = torch.randint(-9, 128, (4, max(lengths)), dtype=torch.int32, device=DEVICE).clamp(-1)
    for side, length in enumerate(lengths):
        scores[side::2, length:] = -1
    for side, found in enumerate(order._orders(NOW, scores, lengths, outliers=0)):
        expected = (scores[side::2, : lengths[side]] % 256).argsort(stable=True)
        assert torch.equal(found.long(), expected)


@pytest.mark.parametrize(("kernel", "dim", "queries", "keys", "masked"), CASES)
def test_the_choice_and_the_output_are_the_references(kernel, dim, queries, keys, masked):
    variant, scale = KERNELS[kernel](dim), 0.5 * dim**-0.5
    query, key, value = (x.half() for x in clustered(keys, 1 + ON_GPU, dim))
    query, shape = query[:, :, :queries], call.shape_for(variant, queries, keys)
    keep = torch.rand(1, keys, device=DEVICE) < 0.9 if masked else None
    found = measure(NOW, query, key, value, keep)
    tokens = order.sort_tokens(NOW, HERE, query, key, value, keep, found, shape.outliers)
    count = int(keep.sum()) if masked else keys
    assert not masked or keep[0, tokens.key_order[-1, :count]].all()
    orders = (tokens.query_order[-1].long().cpu(), tokens.key_order[-1, :count].long().cpu())
    tensors = [x[0, -1].float().cpu() for x in (query, key, value)]
    head = reference.Head(tensors, orders, scale, shape)

    ranking = tiles.rank(NOW, tokens, scale * LOG2_E, shape, None)
    worth, expected = ranking.worth[-1, :, : head.whole].cpu(), head.worth()
    assert torch.equal(worth == scheme.ALWAYS, expected.isinf())
    assert ((worth - 2**29) / 2**16 - expected).nan_to_num(neginf=0).abs().max() < 0.03
    squares = samples.errors_by_density(NOW, tokens, ranking, scale * LOG2_E, shape)[-1].cpu()
    errors = head.errors_by_density()
    assert (squares / squares[-1]).sqrt()[:-1].tolist() == pytest.approx(
        list(errors.values())[:-1], rel=0.05, abs=0.005
    )

    rung, density = 11, list(errors)[11]
    runs = worth > ranking.thresholds[-1, rung].cpu()
    assert (runs != head.runs(density)).float().mean() < 0.01 and not runs.all()
    options = dict(variant=variant, scale=scale, options=Sparse(density=density))
    output, densities = run_once(functools.partial(call.attend, **options), query, key, value, keep)
    output = output[0, -1].cpu()[orders[0]]
    limit = 0.04 if variant.formats.values == "e4m3" else 0.015
    assert error(output, head.attend(torch.arange(queries), runs)) < limit
    skipped = (~runs).float().mean(0).sum() * shape.tile_keys
    assert densities[0, -1].mean().item() == pytest.approx(1 - skipped / count)


def test_a_kernel_is_used_only_if_it_is_right_on_summaries(monkeypatch):
    def without_summaries(program, *arguments):
        lists = list_tiles(program, *arguments)
        program.call(torch.Tensor.zero_, lists.seen[:, 1:])
        return lists

    key = verify.KernelKey(torch.device(DEVICE), torch.bfloat16, 64, "int8", False, None)
    variant, failures = verify.sparse_variant(key, False)
    assert variant.name == KERNELS["fastest"](64).name and not failures
    list_tiles = tiles.list_tiles
    monkeypatch.setattr(tiles, "list_tiles", without_summaries)
    variant, failures = verify.sparse_variant.__wrapped__(key, False)
    assert variant is None and "relative error" in failures[0]
