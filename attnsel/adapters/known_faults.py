"""The known faults of outside kernels, each with its exact workaround or its refusal.

Workarounds are applied in this order, the first outermost. scripts/generate_docs.py lists them in
docs/known-faults.md.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from packaging.version import Version

from attnsel.adapters.transforms import cudnn_workarounds as cudnn
from attnsel.adapters.transforms import gradients, layout, semantics
from attnsel.adapters.transforms import sage_workarounds as sage
from attnsel.adapters.transforms import size_workarounds as size
from attnsel.core.advice.target import parse_version
from attnsel.core.backend import Kernel
from attnsel.core.call import Transform
from attnsel.core.errors import Rejection
from attnsel.core.platform import Platform, capability, package
from attnsel.core.spec import JIT_TRACER, CallSpec
from attnsel.core.tensors import are_aligned


@dataclass(frozen=True, kw_only=True)
class KnownFault:
    kernels: tuple[str, ...]
    """Tags of kernels. A refusal comes before the kernel is loaded, so its tag is a backend."""
    versions: str
    calls: str
    effect: str
    remedy: str
    """What the workaround does, or what the user can do about the refusal."""
    source: str
    applies: Callable[[Platform, CallSpec], bool] = lambda platform, spec: True
    """It may say yes too often: a workaround that depends on a length checks it again."""
    workaround: Transform | None = None
    refusal: str = ""
    """The subject of the rejection, where there is no workaround."""


def _cudnn(platform: Platform) -> tuple[int, int]:
    return platform.cudnn or (0, 0)


def _is_before(platform: Platform, distribution: str, version: str) -> bool:
    found = package(platform, distribution)
    installed = found and parse_version(found.version)
    return bool(installed and installed.release < Version(version).release)


def _is_misaligned(_: Platform, spec: CallSpec) -> bool:
    return spec.misaligned_start or not all(map(are_aligned, spec.strides))


def _has_far_offsets(_: Platform, spec: CallSpec) -> bool:
    spans = [*map(size.span, spec.shapes, spec.strides), size.workspace(*spec.shapes[:2])]
    return any(each > size.LARGEST_OFFSET for each in spans)


def _has_many_scores(spec: CallSpec) -> bool:
    return 2 * spec.scores > size.LARGEST_OFFSET


def _is_jit_traced(_: Platform, spec: CallSpec) -> bool:
    return spec.opaque == JIT_TRACER and spec.device.type == "cuda"


def _is_torchs_flash_traced(platform: Platform, spec: CallSpec) -> bool:
    """A traced `flash` call runs torch's copy even where the package is installed."""
    return _is_jit_traced(platform, spec) and platform.torch_flash


_CUTLASS = ("efficient", "xformers")
_FUSED = (*_CUTLASS, "cudnn", "flash", "flash3", "flash4", "flex", "sage", "sage3", "kitchen")
_TORCH, _SAGE = "pytorch/pytorch#", "thu-ml/SageAttention"
_SEEN = "Seen on Hopper with torch 2.11"

KNOWN_FAULTS = (
    *(
        KnownFault(
            kernels=kernels,
            versions=versions,
            calls="Under `torch.jit.trace` on a GPU",
            effect="The tracer fails on the kernel's integer results.",
            remedy="Use efficient or sdpa.",
            source=_SEEN,
            applies=applies,
            refusal="layout",
        )
        for kernels, versions, applies in [
            (("cudnn", "sdpa_flash"), "All", _is_jit_traced),
            (("flash",), "torch's own", _is_torchs_flash_traced),
        ]
    ),
    KnownFault(
        kernels=_FUSED,
        versions="All",
        calls="More than 65,535 samples or heads, as in temporal attention",
        effect="The launch fails.",
        remedy="The call runs in parts.",
        source=f"{_TORCH}142228",
        applies=lambda _, spec: any(each > size.LARGEST_GRID for each in spec.query_shape[:2]),
        workaround=size.within_grid,
    ),
    KnownFault(
        kernels=_FUSED,
        versions="All",
        calls="A tensor that spans 2^31 elements, such as a slice of a long video's fused QKV",
        effect="Offsets wrap in efficient, Sage and flash's backward: noise or a crash.",
        remedy="Views are copied, and larger calls run in parts, on every fused kernel.",
        source=f"{_TORCH}186075, {_SAGE}#386, PriorLabs/TabPFN#1184",
        applies=_has_far_offsets,
        workaround=size.within_offsets,
    ),
    KnownFault(
        kernels=(*_CUTLASS, "cudnn"),
        versions="All",
        calls="A mask of 2^31 elements",
        effect="efficient reads other rows of it: wrong values, or a crash in backward.",
        remedy="The queries run in parts, on cuDNN too.",
        source=f"{_TORCH}187227, {_TORCH}150054",
        applies=lambda _, spec: spec.mask is not None and _has_many_scores(spec),
        workaround=size.within_score_offsets,
    ),
    KnownFault(
        kernels=_CUTLASS,
        versions="All",
        calls="Dropout on 2^32 scores",
        effect="The backward drops other weights than the forward did.",
        remedy="The queries run in parts.",
        source=f"{_TORCH}187227",
        applies=lambda _, spec: spec.dropout > 0 and _has_many_scores(spec),
        workaround=size.within_score_offsets,
    ),
    KnownFault(
        kernels=_CUTLASS,
        versions="All",
        calls="One K/V head expanded to many, with a mask",
        effect="The last query's result is wrong at some lengths.",
        remedy="Broadcast tensors are copied.",
        source=f"{_TORCH}191937",
        applies=_is_misaligned,
        workaround=layout.align,
    ),
    KnownFault(
        kernels=_CUTLASS,
        versions="All",
        calls="A mask that needs a gradient while q, k and v need none",
        effect="The backward fails.",
        remedy="The query is made to need one.",
        source=_SEEN,
        applies=lambda _, spec: spec.mask_gradient,
        workaround=gradients.require_query_gradient,
    ),
    KnownFault(
        kernels=("flash-attn", "flash3", "flash4", "xformers"),
        versions="All",
        calls="An output gradient that is not aligned to 16 bytes",
        effect="FlashAttention 3 crashes the GPU.",
        remedy="It is copied, for the other flash kernels too.",
        source=_SEEN,
        applies=lambda _, spec: spec.training,
        workaround=gradients.align_gradient,
    ),
    KnownFault(
        kernels=("cudnn",),
        versions="All",
        calls="Tensors that are not aligned to 16 bytes",
        effect="Wrong values.",
        remedy="They are copied.",
        source=_SEEN,
        applies=_is_misaligned,
        workaround=layout.align,
    ),
    KnownFault(
        kernels=("cudnn",),
        versions="All",
        calls="A float32 bias with 16-bit tensors",
        effect="Wrong values.",
        remedy="The bias is cast, less each row's largest value.",
        source=_SEEN,
        applies=lambda _, spec: spec.has_wide_bias,
        workaround=semantics.narrow_bias,
    ),
    KnownFault(
        kernels=("cudnn",),
        versions="All, except cuDNN 9.19 and later on sm90, which take -inf for a hidden key",
        calls="A query that sees no key",
        effect="The result is not zero.",
        remedy="Such rows are zeroed afterwards.",
        source=_SEEN,
        applies=lambda platform, spec: (
            spec.has_empty_rows and (_cudnn(platform) < (9, 19) or capability(platform) != (9, 0))
        ),
        workaround=semantics.zero_empty_rows,
    ),
    KnownFault(
        kernels=("cudnn",),
        versions="All",
        calls="One key",
        effect="No kernel is found.",
        remedy="Hidden keys are added.",
        source="torch's sdp_utils.cpp",
        applies=lambda _, spec: spec.keys == 1 or spec.mask_read or spec.causal,
        workaround=cudnn.pad_one_key,
    ),
    KnownFault(
        kernels=("cudnn",),
        versions="All",
        calls="Training on 64 more keys than a multiple of 128, with a row of logits below -88",
        effect="The queries' gradient is NaN.",
        remedy="Hidden keys are added. Without a mask, the keys of heads in danger are centred.",
        source=f"{_TORCH}196678. {_SEEN}, without a mask too",
        applies=lambda _, spec: (
            spec.training and (spec.keys % 128 == 64 or spec.mask_read or spec.causal)
        ),
        workaround=cudnn.avoid_half_tile,
    ),
    KnownFault(
        kernels=("cudnn",),
        versions="All",
        calls="One query, in training or with dropout",
        effect="The gradients of K and V may be NaN, and dropout finds no kernel.",
        remedy="The queries are padded to 128.",
        source=f"NVIDIA/cudnn-frontend#1072. {_SEEN}",
        applies=lambda _, spec: (
            (spec.queries == 1 or (spec.causal and spec.queries == spec.keys + 1))
            and (spec.training or spec.dropout > 0)
        ),
        workaround=cudnn.pad_queries,
    ),
    KnownFault(
        kernels=("cudnn",),
        versions="cuDNN 9.15 and earlier",
        calls="Training on a number of queries that 128 does not divide",
        effect="An illegal memory access.",
        remedy="The queries are padded to a multiple of 128.",
        source=f"{_TORCH}171627, {_TORCH}167101",
        applies=lambda platform, spec: spec.training and _cudnn(platform) <= (9, 15),
        workaround=cudnn.pad_queries,
    ),
    KnownFault(
        kernels=("cudnn",),
        versions="All",
        calls="Output gradients with different strides at one shape, as in Flux",
        effect="The backward keeps the first strides: wrong gradients, or a crash.",
        remedy="It gets one layout, on plans of its own. Under torch.func, sdpa avoids cuDNN.",
        source=_SEEN,
        applies=lambda _, spec: spec.training,
        workaround=cudnn.fix_gradient_layout,
    ),
    KnownFault(
        kernels=("cudnn",),
        versions="All",
        calls="A dropout_p that is no multiple of 1/16",
        effect="cuDNN would round it to one.",
        remedy="Use such a multiple, or flash.",
        source="torch's sdp_utils.cpp",
        applies=lambda _, spec: spec.dropout * 16 % 1 > 0,
        refusal="dropout",
    ),
    KnownFault(
        kernels=("cudnn",),
        versions="cuDNN 9.11 to 9.13",
        calls="Dropout",
        effect="This cuDNN's dropout does not work.",
        remedy="Use flash or efficient, or upgrade torch.",
        source="torch's sdp_utils.cpp",
        applies=lambda platform, spec: spec.dropout > 0 and (9, 11) <= _cudnn(platform) <= (9, 13),
        refusal="dropout",
    ),
    KnownFault(
        kernels=("flash3",),
        versions="All",
        calls="Deterministic training with a head dim above 192",
        effect="FlashAttention 3 would fail in backward.",
        remedy="Use flash, or turn deterministic algorithms off.",
        source="Dao-AILab/flash-attention, hopper/flash_api.cpp",
        applies=lambda _, spec: spec.deterministic and spec.training and spec.head_dim > 192,
        refusal="training",
    ),
    KnownFault(
        kernels=("xformers",),
        versions="xformers before 0.0.33",
        calls="Any call on a card after sm90, such as an RTX 50",
        effect="This xformers would launch a Hopper kernel, and end the process.",
        remedy="Use efficient or cudnn, or upgrade torch and xformers together.",
        source="facebookresearch/xformers#1323, facebookresearch/xformers#1251",
        applies=lambda platform, _: (
            capability(platform) > (9, 0) and _is_before(platform, "xformers", "0.0.33")
        ),
        refusal="package",
    ),
    KnownFault(
        kernels=("sage in float16",),
        versions="Version 1, and version 2's float16 kernels",
        calls="Values above about 1000",
        effect="Float16 sums overflow: NaN, and black images.",
        remedy="Each head's values are scaled by a power of two.",
        source=f"{_SAGE}, core.py",
        workaround=sage.scale_values,
    ),
    KnownFault(
        kernels=("sage in FP8",),
        versions="Version 2's FP8 kernels",
        calls="A channel of V that is all zeros",
        effect="It is divided by its peak: NaN.",
        remedy="That channel of the result is zeroed.",
        source=_SEEN,
        workaround=sage.zero_silent_channels,
    ),
    KnownFault(
        kernels=("sage with an unmasked tail",),
        versions="Version 1, and version 2 from before August 2025 on RTX 30. A probe finds them.",
        calls="A number of keys that 64 does not divide, as in cross-attention",
        effect="The zeros that fill the last block get weight: an error of 0.28 at 77 keys.",
        remedy="A second call measures that share and removes it, wherever it could exceed 0.4%.",
        source=f"{_SAGE}, commit 3917283",
        workaround=sage.renormalise,
    ),
    KnownFault(
        kernels=("sage with unfilled tiles",),
        versions="Version 2's float16 CUDA kernel, before the Windows fork's post6",
        calls="Fewer than 64 keys",
        effect="The rest of the tile is whatever shared memory held: NaN.",
        remedy="The keys and values are repeated to fill it.",
        source="woct0rdho/SageAttention#98",
        applies=lambda _, spec: spec.keys < 64 or spec.mask_read or spec.causal,
        workaround=sage.fill_one_tile,
    ),
    KnownFault(
        kernels=("sage 1", "sage3"),
        versions="Versions 1 and 3",
        calls="All",
        effect="It overwrites the caller's keys.",
        remedy="It gets a copy.",
        source=f"{_SAGE}, core.py",
        workaround=sage.copy_key,
    ),
    KnownFault(
        kernels=("sage on the default stream",),
        versions="Version 2, before the Windows fork's post5",
        calls="Any call on a side stream",
        effect="It launches on the default stream, and may read tensors before they are written.",
        remedy="The streams are synchronised. It cannot be captured in a CUDA graph.",
        source=f"{_SAGE}, csrc",
        applies=lambda _, spec: spec.device.type == "cuda",
        workaround=sage.on_default_stream,
    ),
)


def must_be_split(kernel: Kernel, platform: Platform, spec: CallSpec) -> bool:
    return not {size.within_grid, size.within_offsets}.isdisjoint(
        workarounds(kernel, platform, spec)
    )


def refusals(backend: str, platform: Platform, spec: CallSpec) -> list[Rejection]:
    return [
        Rejection(backend, fault.refusal, f"{fault.calls}: {fault.effect}", fault.remedy)
        for fault in KNOWN_FAULTS
        if fault.refusal and backend in fault.kernels and fault.applies(platform, spec)
    ]


def workarounds(kernel: Kernel, platform: Platform, spec: CallSpec) -> list[Transform]:
    return [
        fault.workaround
        for fault in KNOWN_FAULTS
        if fault.workaround and set(kernel.tags) & set(fault.kernels)
        if fault.applies(platform, spec)
    ]
