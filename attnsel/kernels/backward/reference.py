"""The backward kernels' arithmetic in plain torch, for unmasked [..., S, D] inputs in 16 bits."""

from __future__ import annotations

import torch
import torch.nn.functional as F

from attnsel.kernels import scheme
from attnsel.kernels.forward.reference import balancing_gains, rotate, rotation, value_grid


def _rounded(x: torch.Tensor, dims: tuple[int, ...]) -> tuple[torch.Tensor, torch.Tensor]:
    """Integers up to 127, and the step that they share along `dims`."""
    step = (x.abs().amax(dims, keepdim=True) / 127).clamp_min(1e-37)
    return (x / step).round(), step


def _as_key(x: torch.Tensor, keys_per_tile: int, gains: torch.Tensor) -> torch.Tensor:
    """Centred, balanced, rotated and rounded with a step for each tile."""
    mean = x[..., :: scheme.key_sample_stride(x.shape[-2]), :].float().mean(-2, keepdim=True)
    tiles = rotate(((x - mean) / 2).to(x.dtype).float() / gains).split(keys_per_tile, -2)
    rounded = torch.cat([torch.mul(*_rounded(tile, (-2, -1))) for tile in tiles], -2)
    return rounded * (2 / scheme.ROTATION_WIDTH)


def _unrotated(x: torch.Tensor) -> torch.Tensor:
    groups = x.reshape(*x.shape[:-1], -1, scheme.ROTATION_WIDTH)
    return (groups @ rotation().to(x).T).flatten(-2)


def _product(weights: torch.Tensor, operand: torch.Tensor) -> torch.Tensor:
    """With a step for each row of each tile of the weights, and the rotation undone."""
    length, tile = weights.shape[-1], scheme.BACKWARD_TURN
    tiles = F.pad(weights, (0, -length % tile)).unflatten(-1, (-1, tile))
    return _unrotated(torch.mul(*_rounded(tiles, (-1,))).flatten(-2)[..., :length] @ operand)


def weights(
    query: torch.Tensor, key: torch.Tensor, scale: float, keys_per_tile: int
) -> torch.Tensor:
    """P, from the same INT8 logits in the forward and the backward."""
    gains = balancing_gains(query, key)
    rows = torch.mul(*_rounded(rotate(query * gains), (-1,)))
    return (rows @ _as_key(key, keys_per_tile, gains).mT * scale).softmax(-1)


def gradients(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    output: torch.Tensor,
    gradient: torch.Tensor,
    scale: float,
    keys_per_tile: int,
) -> list[torch.Tensor]:
    """The portable backward's dQ, dK and dV, in float32."""
    gains = balancing_gains(query, key)
    q, query_step = _rounded(rotate(query * gains), (-1,))
    g, gradient_step = _rounded(rotate(gradient.float()), (-1,))
    value_scale, shift = (
        x.float() for x in value_grid(value, scheme.Scheme("int8", keys_per_tile))
    )
    scaled = torch.mul(*_rounded(gradient * value_scale, (-1,)))
    delta = (scaled * (output - shift) / value_scale).sum(-1, keepdim=True)
    p = weights(query, key, scale, keys_per_tile)
    ds = p * (scaled @ ((value - shift) / value_scale).round().mT - delta)
    dq = _unrotated(ds @ _as_key(key, keys_per_tile, gains)) * scale
    dk = _product((ds * query_step).mT, q) * (scale / scheme.ROTATION_WIDTH)
    dv = _product((p * gradient_step).mT, g) / scheme.ROTATION_WIDTH
    dq, dk, dv = (each[..., : query.shape[-1]] for each in (dq, dk, dv))
    return [dq * gains, dk / gains, dv]


def hopper_gradients(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    output: torch.Tensor,
    gradient: torch.Tensor,
    scale: float,
    keys_per_tile: int,
) -> list[torch.Tensor]:
    """The Hopper backward's. Only P, and the K in dQ, come from integers."""
    p = weights(query, key, scale, keys_per_tile).to(query.dtype).float()
    q, v, g = query.float(), value.float(), gradient.float()
    ds = (p * (g @ v.mT - (g * output).sum(-1, keepdim=True))).to(query.dtype).float()
    gains = balancing_gains(query, key)
    dq = _unrotated(ds @ _as_key(key, keys_per_tile, gains))[..., : query.shape[-1]]
    return [dq * gains * scale, ds.mT @ q * scale, p.mT @ g]
