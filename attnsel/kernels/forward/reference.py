"""The kernels' arithmetic in plain torch: the specification that tests hold them to."""

from __future__ import annotations

import functools

import torch
import torch.nn.functional as F

from attnsel.kernels import scheme
from attnsel.kernels.scheme import Scheme


@functools.cache
def rotation() -> torch.Tensor:
    width = scheme.ROTATION_WIDTH
    matrix = [
        [(-1) ** ((i & j).bit_count() + (scheme.ROTATION_SIGNS >> i & 1)) for j in range(width)]
        for i in range(width)
    ]
    return torch.tensor(matrix, device="cpu")


def rotate(x: torch.Tensor) -> torch.Tensor:
    padded = F.pad(x, (0, scheme.padded_head_dim(x.shape[-1]) - x.shape[-1]))
    groups = padded.reshape(*x.shape[:-1], -1, scheme.ROTATION_WIDTH)
    return (groups @ rotation().to(x)).flatten(-2)


def balancing_gains(query: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
    """[..., 1, D]: the powers of two that multiply the queries' channels and divide the keys'."""
    places = torch.arange(scheme.SAMPLED_QUERIES, device=query.device)
    rows = places * query.shape[-2] // scheme.SAMPLED_QUERIES
    sample = key[..., :: scheme.key_sample_stride(key.shape[-2]), :].float()
    squares = [sample.var(-2, correction=0), query[..., rows, :].float().square().mean(-2)]
    sizes = [(x + x.amax(-1, keepdim=True) * 2**-24 + 1e-36).log2() / 2 for x in squares]
    of_key, of_query = ((x - x.mean(-1, keepdim=True)).nan_to_num(0, 0, 0) for x in sizes)
    most, least = (x.clamp(0, scheme.MAX_BALANCE_EXPONENT) for x in (of_key, of_query))
    return 2 ** ((of_key - of_query) / 2).clamp(-least, most).round()[..., None, :]


def _row_steps(x: torch.Tensor, norm_limit: float, formats: Scheme) -> torch.Tensor:
    steps = (x.abs().amax(-1, keepdim=True) / 127).clamp_min(1e-30)
    if formats.integer_softmax:
        return torch.maximum(steps, x.norm(dim=-1, keepdim=True) / norm_limit)
    return steps


def _narrow(x: torch.Tensor, formats: Scheme) -> torch.Tensor:
    if formats.values == "int8":
        return x.round()
    return x.to(torch.float8_e4m3fn if formats.values == "e4m3" else torch.float16).double()


def value_grid(value: torch.Tensor, formats: Scheme) -> tuple[torch.Tensor, torch.Tensor]:
    """Each channel's scale and shift."""
    value = value.double()
    lowest, highest = value.aminmax(dim=-2, keepdim=True)
    middle, peak = (lowest + highest) / 2, formats.value_peak
    if formats.values == "int8":
        scale = ((highest - middle) / peak).clamp_min(1e-36)
        shift = torch.where(lowest * highest <= 0, (middle / scale).round() * scale, middle)
    elif formats.values == "e4m3":
        shift = middle.clamp(2 * highest.clamp_max(0), 2 * lowest.clamp_min(0))
        scale = (torch.maximum(highest - shift, shift - lowest) / peak).clamp_min(1e-36)
    else:
        shift = torch.zeros_like(middle)
        scale = 2 ** ((torch.maximum(highest, -lowest) / peak).clamp_min(1e-36).log2().floor() + 1)
    return scale, shift


def attention(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float, formats: Scheme
) -> torch.Tensor:
    """Unmasked attention over [..., S, D] half-precision inputs, in float64."""
    gains = balancing_gains(query, key)
    rotated = rotate(query.double() * gains)
    query_step = _row_steps(rotated, scheme.QUERY_NORM_LIMIT, formats)
    query_int = -(rotated / query_step).round()
    sample = key[..., :: scheme.key_sample_stride(key.shape[-2]), :]
    centred = ((key.float() - sample.float().mean(-2, keepdim=True)) / 2).to(key.dtype)

    weights, sums, maxima = [], [], []
    for tile in rotate(centred.double() / gains).split(formats.keys_per_tile, -2):
        key_step = _row_steps(tile, scheme.KEY_NORM_LIMIT, formats).amax(-2, keepdim=True)
        log2_scale = query_step * key_step * (scale * scheme.LOG2_E * 2 / scheme.ROTATION_WIDTH)
        neg_logits = query_int @ (tile / key_step).round().mT
        if formats.integer_softmax:
            neg_logits = (neg_logits / 256).floor() * 256 + 127.5
        lowest = neg_logits.amin(-1, keepdim=True)
        if formats.integer_softmax:
            slope = (log2_scale * 8 * 256).half().double()
            byte = (126 - (neg_logits - lowest) / 256 * slope).round().clamp_min(0)
            exact = byte.to(torch.uint8).view(torch.float8_e4m3fn).double()
        else:
            exact = formats.weight_peak * 2 ** ((lowest - neg_logits) * log2_scale)
        weights.append(_narrow(exact, formats))
        sums.append((weights[-1] if formats.values == "int8" else exact).sum(-1, keepdim=True))
        maxima.append(-lowest * log2_scale)

    tile_maxima = torch.stack(maxima)
    shares = 2 ** (tile_maxima - tile_maxima.amax(0))
    joined = torch.cat([tile * share for tile, share in zip(weights, shares, strict=True)], -1)
    step, shift = value_grid(value, formats)
    values = _narrow((value.double() - shift) / step, formats) * step
    return joined @ values / (torch.stack(sums) * shares).sum(0) + shift
