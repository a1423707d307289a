"""The transforms that one candidate needs for one call, from the outermost in."""

from __future__ import annotations

import bisect
from collections.abc import Iterator
from functools import partial

import torch

from attnsel.adapters import known_faults, sdpa_math
from attnsel.adapters.probe import probe
from attnsel.adapters.transforms import gradients, layout, semantics
from attnsel.compat import ops
from attnsel.core.backend import Kernel
from attnsel.core.call import Bind, Run, Transform
from attnsel.core.errors import unsupported
from attnsel.core.spec import CallSpec, Shape, dim_order
from attnsel.core.tensors import are_aligned
from attnsel.masks import unblock, unpad
from attnsel.planning import autograd, kernel_op
from attnsel.planning.budget import Budget
from attnsel.planning.candidates import Candidate, backend_for_block, rejections_of
from attnsel.planning.describe import compute_dtype, result_dtype

_TORCH_LAYOUTS = {"math": "contiguous", "efficient": "sequence-major"}


def _order_of(layout: str, spec: CallSpec) -> Shape | None:
    if layout == "query":
        return dim_order(spec.query_strides)
    return {"sequence-major": (0, 2, 1, 3), "contiguous": (0, 1, 2, 3)}.get(layout)


def _for_tensors(kernel: Kernel, spec: CallSpec) -> Iterator[Transform]:
    compute = compute_dtype(spec, kernel.float32)
    if spec.autocast or set(spec.dtypes) != {compute}:
        result = result_dtype(*(getattr(torch, name) for name in spec.cast_dtypes))
        yield partial(layout.cast, compute, result)
    if 0 in spec.query_shape[:3] or 0 in spec.value_shape:
        yield semantics.nothing_to_attend
    if spec.scale is not None and not spec.scale > 0:
        yield semantics.make_scale_positive
    if spec.grouped and not kernel.grouped_kv:
        yield layout.repeat_kv_heads
    is_aligned = not spec.misaligned_start and all(map(are_aligned, spec.strides))
    if kernel.head_dims:
        head_dim = kernel.head_dims[bisect.bisect_left(kernel.head_dims, spec.head_dim)]
        if any(shape[3] != head_dim for shape in spec.shapes):
            yield partial(layout.pad_head_dim, head_dim)
            is_aligned = False
    if kernel.aligned and not is_aligned:
        yield layout.align


def _bind_math(spec: CallSpec) -> Run:
    """A varlen kernel gets its padding itself, so this may be given any type of mask."""
    is_read = spec.mask is not None and spec.mask.padding is not None
    return unpad.with_key_mask(sdpa_math.bind, spec) if is_read else sdpa_math.bind(spec)


def _for_derivatives(
    candidate: Candidate, torch_uses_math: bool, math: Bind
) -> Iterator[Transform]:
    backend, support = candidate.backend, candidate.kernel.second_derivatives
    if support != "yes" and torch_uses_math and not backend.fingerprint:
        yield partial(gradients.second_derivatives_from, math, backend.name)
    elif support == "wrong":
        yield partial(gradients.refuse_second_derivatives, backend.name)


def _for_masks(kernel: Kernel, spec: CallSpec) -> Iterator[Transform]:
    if spec.mask is None and spec.causal and spec.queries != spec.keys and not kernel.uneven_causal:
        yield semantics.square_causal
    if spec.has_empty_rows and (spec.return_lse or not kernel.zeroes_empty_rows):
        yield semantics.zero_empty_rows
    if spec.has_wide_bias and not kernel.wide_bias and not kernel.float32:
        yield semantics.narrow_bias


def _math_on_blocks(whole: CallSpec, spec: CallSpec) -> Run:
    return unblock.by_blocks(True, sdpa_math.bind, spec._replace(mask=whole.mask))


def _on_runs(candidate: Candidate, spec: CallSpec, torch_uses_math: bool) -> Iterator[Transform]:
    """For a kernel that takes all the blocks in one call. The runs hold any `is_causal`."""
    kernel, bare = candidate.kernel, spec._replace(mask=None, causal=False)
    assert spec.blocks is not None
    yield unblock.without_tensor
    yield from _for_tensors(kernel, spec)
    if spec.training and not spec.opaque:
        yield from _for_derivatives(candidate, torch_uses_math, partial(_math_on_blocks, spec))
    yield from known_faults.workarounds(kernel, probe([candidate.backend], spec.device), bare)
    if candidate.strategy == "tiles":
        yield unblock.on_edges
    else:
        yield partial(unblock.in_one_varlen_call, spec.blocks.packing == "causal")


def _inside(candidate: Candidate, spec: CallSpec, torch_uses_math: bool) -> Iterator[Transform]:
    kernel, inner = candidate.kernel, unpad.kernel_spec(spec, candidate.strategy)
    yield from _for_tensors(kernel, spec)
    is_padded = spec.mask is not None and spec.mask.padding is not None
    if is_padded:
        yield unpad.fill_padded_queries
    elif spec.mask is not None and spec.causal:
        yield semantics.merge_causal
    # A package is checked with its workarounds, and attnsel's own kernels in `_bind_kernel`.
    if spec.max_error is not None and not kernel.recorded:
        yield Budget(kernel).transform
    if is_padded and candidate.strategy != "varlen":
        yield unpad.with_key_mask if candidate.strategy == "mask" else unpad.on_kept_keys
    if spec.training and not spec.opaque:
        yield from _for_derivatives(candidate, torch_uses_math, _bind_math)
    yield from _for_masks(kernel, inner)
    yield from known_faults.workarounds(kernel, probe([candidate.backend], spec.device), inner)
    if candidate.strategy == "varlen":
        yield unpad.end_to_end


def _torch_choice(spec: CallSpec) -> str:
    return ops.torch_choice(spec, masked=spec.mask is not None or spec.mask_read)


def transforms_for(candidate: Candidate, spec: CallSpec) -> tuple[Transform, ...]:
    """Most calls need none."""
    kernel, torch_choice = candidate.kernel, _torch_choice(spec)
    inside = _on_runs if spec.blocks and candidate.strategy != "mask" else _inside
    found = list(dict.fromkeys(inside(candidate, spec, torch_choice == "math")))
    order = _order_of(_TORCH_LAYOUTS.get(torch_choice, "query"), spec)
    if order and not spec.opaque and (found or order != _order_of(kernel.layout, spec)):
        found.insert(0, partial(layout.order_output, order))
    return (*[layout.without_interception] * kernel.calls_sdpa, *found)


def _bind_kernel(candidate: Candidate, spec: CallSpec) -> Run:
    kernel = candidate.kernel
    if kernel.recorded and (spec.in_graph or (spec.opaque and candidate.backend.traceable)):
        return kernel_op.bind(candidate.backend, spec)
    varlen = kernel.bind_varlen if candidate.strategy == "varlen" else None
    passes = (varlen or kernel.bind)(spec)
    if spec.max_error is not None and kernel.recorded:
        budget = Budget(kernel)
        return (
            budget.with_backward(passes, spec)
            if passes.backward
            else budget.around(passes.forward, spec)
        )
    # torch's own autograd serves its tracers and transforms, and a learned mask.
    if not spec.training or (spec.opaque and not kernel.recorded):
        return passes.forward
    if passes.backward is None or spec.mask_gradient:
        is_fused = kernel.second_derivatives != "yes"
        return partial(autograd.with_own_backward, passes.forward) if is_fused else passes.forward
    return partial(autograd.with_backward, passes)


def _bind_blocks(candidate: Candidate, spec: CallSpec) -> Run:
    """Each size of block is a call of its own, with its own workarounds and error check."""
    backend, platform = candidate.backend, probe([candidate.backend], spec.device)

    def bind_block(block: CallSpec) -> Run:
        own = backend_for_block(backend, platform, block)
        if rejections := rejections_of(own, platform, block):
            raise unsupported(rejections, "one of the mask's blocks")
        return bind(Candidate(own, own.load(platform, block), "mask", candidate.max_error), block)

    whole = partial(unblock.by_blocks, backend.limits(platform, spec).dense_mask, bind_block)
    order = _order_of(_TORCH_LAYOUTS.get(_torch_choice(spec), "query"), spec)
    return layout.order_output(order, whole, spec) if order and not spec.opaque else whole(spec)


def bind(candidate: Candidate, spec: CallSpec) -> Run:
    """The kernel inside its transforms, with every option bound."""
    if candidate.strategy == "blocks":
        return _bind_blocks(candidate, spec)
    assert candidate.strategy != "mask" or spec.mask is None or spec.mask.shape, "no mask to run"
    plain, mask_format = partial(_bind_kernel, candidate), candidate.kernel.mask_format

    def innermost(spec: CallSpec) -> Run:
        return mask_format(plain, spec) if mask_format and spec.mask else plain(spec)

    rest: Bind = innermost
    spec = spec._replace(max_error=candidate.max_error)
    for transform in reversed(transforms_for(candidate, spec)):
        rest = partial(transform, rest)
    return rest(spec)
