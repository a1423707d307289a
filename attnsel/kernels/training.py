"""INT8 attention with gradients: the forward of `int8`, and the launches of the INT8 backward."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch

from attnsel.kernels.backward_dkv import bwd_kernel_dkv
from attnsel.kernels.backward_dq import bwd_kernel_dq
from attnsel.kernels.direct_launch import launch
from attnsel.kernels.op import require_valid
from attnsel.kernels.quantise import aligned, key_means, quantise, wide_strides
from attnsel.kernels.scheme import BACKWARD_TILE as TILE
from attnsel.kernels.variants import (
    TOLERANCE,
    KernelKey,
    Variant,
    device_of,
    empty_output,
    seeded_call,
    verified_variant,
)


class Saved(NamedTuple):
    """K is kept as the forward quantised it, so the backward meets the very same logits."""

    query: torch.Tensor
    key: torch.Tensor
    key_scale: torch.Tensor
    value: torch.Tensor
    keep: torch.Tensor | None
    output: torch.Tensor
    lse: torch.Tensor
    """In log2 units, with K centred."""


def forward(
    variant: Variant,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    keep: torch.Tensor | None,
    causal: bool,
    scale: float,
) -> Saved:
    output, lse = empty_output(query), query.new_empty(query.shape[:3], dtype=torch.float32)
    operands = quantise(query, key, value, keep, scale, variant.formats)
    variant.attend(operands, output, lse, causal)
    return Saved(query, operands.key, operands.key_scale, value, keep, output, lse)


def _columns(rows: torch.Tensor) -> torch.Tensor:
    """As `store_operand` writes them."""
    tiles = rows.view(-1, TILE // 16, 2, 4, 2, rows.shape[1])
    return tiles.permute(0, 5, 1, 3, 2, 4).contiguous()


def backward(
    variant: Variant, saved: Saved, gradient: torch.Tensor, causal: bool, scale: float
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    query, output, gradient = aligned(saved.query), aligned(saved.output), aligned(gradient)
    batch, heads, query_length, head_dim = query.shape
    dim, blocks = saved.key.shape[1], batch * heads * -(-query_length // TILE)
    # dP is to V what the logits are to K, so V is centred, rotated and rounded as a key is.
    values = quantise(query, saved.value, saved.value, saved.keep, scale, variant.formats)
    values = values._replace(value=values.key)  # frees a copy that only a forward needs
    kv_heads, key_length = values.kv_heads, values.key_length

    operands = query.new_empty(4, blocks, TILE, dim, dtype=torch.int8)
    vectors = query.new_empty(blocks, 3, TILE, dtype=torch.float32)
    non_finite = query.new_zeros(batch * kv_heads, dtype=torch.float32)
    shared = (
        *operands, vectors, non_finite, saved.key, saved.key_scale, values.key, values.key_scale,
        values.key_counts, scale, values.log2_scale,
        heads, kv_heads, query_length, key_length, values.tiles,
    )  # fmt: skip
    constants = (head_dim, dim, variant.formats.keys_per_tile, causal)
    run = functools.partial(launch, constants=constants, fuse=False)

    dq = empty_output(query)
    strided = (query, output, gradient, dq)
    strides = [stride for each in strided for stride in wide_strides(each)]
    own: tuple[object, ...] = (
        _columns(saved.key),
        key_means(values),
        saved.lse,
        *strided,
        *strides,
    )
    run(bwd_kernel_dq, (blocks, 1), values.types, (*shared, *own), num_stages=3)

    dk, dv = empty_output(saved.value), empty_output(saved.value)
    if saved.keep is not None:  # the kernel writes the kept keys alone
        dk, dv = dk.zero_(), dv.zero_()
    grid = (batch * kv_heads * -(-key_length // TILE), 1)
    stages = 3 if dim == 64 else 2  # so that two blocks fit a GeForce multiprocessor
    own = (values.order, dk, dv, *wide_strides(dk))
    run(bwd_kernel_dkv, grid, values.types, (*shared, *own), num_stages=stages)
    return dq, dk, dv


@functools.cache
def verified_for_training(kernel_key: KernelKey) -> Variant:
    """The forward's variant, once the gradients after it have matched float64 on this device."""
    variant, failures = verified_variant(kernel_key)
    if variant is None:
        raise RuntimeError("; ".join(failures))
    (query, key, value), keep, scale, scores = seeded_call(kernel_key)
    gradient, weights = key[:, :, : query.shape[2]].flip(3), scores.softmax(-1)
    of_weights = gradient.double() @ value.double().mT
    of_scores = weights * (of_weights - (weights * of_weights).sum(3, keepdim=True)) * scale
    products = ((of_scores, key), (of_scores.mT, query), (weights.mT, gradient))
    with device_of(kernel_key.device):
        query_on, key_on, value_on, gradient_on = (
            x.to(kernel_key.device) for x in (query, key, value, gradient)
        )
        keep = None if keep is None else keep.to(kernel_key.device)
        saved = forward(variant, query_on, key_on, value_on, keep, kernel_key.causal, scale)
        found = backward(variant, saved, gradient_on, kernel_key.causal, scale)
    for name, actual, (left, right) in zip(("dq", "dk", "dv"), found, products, strict=True):
        expected = left @ right.double()
        error = float((actual.cpu() - expected).norm() / expected.norm())
        if not error < TOLERANCE:
            raise RuntimeError(f"its {name} had a relative error of {error:.2f} against float64")
    return variant


class Attention(torch.autograd.Function):
    """`apply(variant, query, key, value, keep, causal, scale)`, with a positive scale."""

    @staticmethod
    def forward(ctx: Any, variant: Variant, *call: Any) -> torch.Tensor:
        query, key, value, keep, causal, scale = call
        require_valid(query, key, value, keep, causal)
        with device_of(query.device):
            saved = forward(variant, *call)
        ctx.save_for_backward(*saved)
        ctx.variant, ctx.options = variant, (causal, scale)
        return saved.output

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        with device_of(gradient.device), torch.no_grad():
            found = backward(ctx.variant, Saved(*ctx.saved_tensors), gradient, *ctx.options)
        return None, *found, None, None, None
