"""The ways in which one backend can run a call, or its reasons not to."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch

from attnsel.adapters import known_faults, registry
from attnsel.adapters.probe import hardware_of, probe
from attnsel.compat import state
from attnsel.core.advice.causes import UNKNOWN, explain
from attnsel.core.advice.messages import one_line
from attnsel.core.backend import Backend, Kernel
from attnsel.core.errors import Rejection
from attnsel.core.platform import Platform
from attnsel.core.spec import HIGHER_ORDER, SUBCLASS, CallSpec
from attnsel.masks.unblock import block_spec, edges_spec
from attnsel.masks.unpad import Strategy, kernel_spec

# Floating-point operations from which removing a call's padding repays reading its mask.
LARGE_CALL = {"cpu": 5e7, "gpu": 2e10, "cudnn": 2e12}
# Above this many query rows in all heads, one sample fills a GPU on its own.
_ROWS_THAT_FILL = 2**16
STRATEGY_NAMES = {
    "mask": "",
    "unpad": " on kept keys",
    "varlen": " packed",
    "blocks": " by blocks",
    "tiles": " on visible tiles",
}
_MOST_LENGTHS_TO_PREPARE = 32


@dataclass(frozen=True)
class Candidate:
    backend: Backend
    kernel: Kernel
    strategy: Strategy = "mask"
    max_error: float | None = None
    """The budget that its calls are held to, if they are checked."""

    @property
    def name(self) -> str:
        return self.backend.name + self.backend.variant + STRATEGY_NAMES[self.strategy]

    @property
    def label(self) -> str:
        """Its name in the cache on disk, which changes whenever the kernel may have."""
        checked = "" if self.backend.exact else ", checked"
        return f"{self.name} ({self.backend.fingerprint or self.kernel.source}{checked})"


def is_large(spec: CallSpec, kernel: Kernel) -> bool:
    """cuDNN runs a mask well and must prepare each new length, so it needs a call of video size."""
    where = "cudnn" if kernel.plans_lengths else "cpu" if spec.device.type == "cpu" else "gpu"
    return spec.operations * spec.cost >= LARGE_CALL[where]


def is_out_of_memory(error: BaseException) -> bool:
    """A passing state, of which nothing may be remembered."""
    words = ("out of memory", "ALLOC_FAILED", "ALLOCATION_FAILED", "can't allocate memory")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(
        each in str(error) for each in words
    )


def budget_of(backend: Backend, spec: CallSpec) -> float | None:
    return None if backend.exact else backend.max_error(spec)


def rejections_of(backend: Backend, platform: Platform, spec: CallSpec) -> list[Rejection]:
    """Every reason against the call that shows before a kernel is loaded."""
    found = backend.rejections(platform, spec) + known_faults.refusals(backend.name, platform, spec)
    follows = backend.composite if spec.opaque == HIGHER_ORDER else backend.traceable
    if spec.opaque not in ("", SUBCLASS) and not follows:
        reason = f"the call is under {spec.opaque}, which {backend.name} cannot follow."
        found.append(Rejection(backend.name, "transform", reason, "Use auto or math for this."))
    is_unseen = spec.opaque not in ("", SUBCLASS) or spec.dropout > 0
    if is_unseen and backend.fingerprint and budget_of(backend, spec):
        reason = f"its error cannot be checked under {spec.opaque or 'dropout'}."
        found.append(Rejection(backend.name, "transform", reason, "Use auto for this."))
    if platform.gpus and any(each.subject == "device" for each in found):
        # Nobody is sent to install or change anything for a kernel that their card cannot run.
        fix = f"Use auto, since {backend.name} cannot run on this GPU anyway."
        return [each if each.subject == "device" else replace(each, fix=fix) for each in found]
    return found


def backend_for_block(backend: Backend, platform: Platform, block: CallSpec) -> Backend:
    return backend.for_block(platform, block) or backend


def _load_for_blocks(backend: Backend, platform: Platform, spec: CallSpec) -> list[Candidate]:
    form, takes_masks = spec.blocks, backend.limits(platform, spec).dense_mask
    assert form is not None and spec.mask is not None

    def candidate(strategy: Strategy, inner: CallSpec) -> list[Candidate]:
        return [
            Candidate(backend, backend.load(platform, inner), strategy, budget_of(backend, spec))
        ]

    tiles = candidate("tiles", edges_spec(spec)) if backend.takes_edges and form.has_edges else []
    bare = spec._replace(mask=None)
    tiles = [each for each in tiles if not known_faults.must_be_split(each.kernel, platform, bare)]
    has_many_lengths = len(form.kinds) > _MOST_LENGTHS_TO_PREPARE
    if tiles and (has_many_lengths or takes_masks):  # flex would compile for each length
        return tiles
    whole = candidate("mask", spec) if takes_masks and spec.mask.shape else []
    parts = [block_spec(spec, each, takes_masks) for each in form.kinds]
    unfit = (rejections_of(backend_for_block(backend, platform, x), platform, x) for x in parts)
    if (tiles or whole) and any(unfit):
        return tiles or whole
    apart = candidate("blocks", max(parts, key=lambda each: each.scores))
    if whole and has_many_lengths and apart[0].kernel.plans_lengths:
        return whole
    each_block = spec.operations * form.work / form.calls
    is_worth_a_call = each_block >= LARGE_CALL["cpu" if spec.device.type == "cpu" else "gpu"]
    if form.packing and _may_pack(apart[0].kernel, platform, spec):
        apart.insert(is_worth_a_call, replace(apart[0], strategy="varlen"))
    gains = is_worth_a_call and form.work < 1 and not backend.fingerprint
    return [*tiles, *apart, *whole] if gains else [*tiles, *whole, *apart]


def _may_pack(kernel: Kernel, platform: Platform, spec: CallSpec) -> bool:
    has_varlen = kernel.bind_varlen is not None and not spec.return_lse
    return has_varlen and not known_faults.must_be_split(kernel, platform, spec)


def _load_all(backend: Backend, platform: Platform, spec: CallSpec) -> list[Candidate]:
    def candidate(strategy: Strategy) -> Candidate:
        kernel = backend.load(platform, kernel_spec(spec, strategy))
        return Candidate(backend, kernel, strategy, budget_of(backend, spec))

    if spec.blocks:
        return _load_for_blocks(backend, platform, spec)
    padding = spec.mask and spec.mask.padding
    if not padding or spec.mask_kind == "none" or backend.key_mask:
        return [candidate("mask")]
    found = [candidate("unpad")]
    kernel, (_, heads, queries, _) = found[0].kernel, spec.query_shape
    if padding.samples > 1 and _may_pack(kernel, platform, spec):
        found.insert(heads * queries >= _ROWS_THAT_FILL, replace(found[0], strategy="varlen"))
    if backend.limits(platform, spec).dense_mask:
        masked = candidate("mask")
        gains = is_large(spec, masked.kernel) and not backend.fingerprint
        found.insert(len(found) if gains else 0, masked)
    return found


def candidates_of(backend: Backend, spec: CallSpec) -> tuple[list[Candidate], list[Rejection]]:
    """Its candidates, with the likeliest to be fastest first, or else its rejections."""
    platform = probe([backend], spec.device)

    def rejected(*reason: str) -> tuple[list[Candidate], list[Rejection]]:
        return [], [Rejection(backend.name, *reason)]

    if rejections := rejections_of(backend, platform, spec):
        return [], rejections
    is_unread = spec.mask is not None and spec.mask.padding is None and not spec.blocks
    if is_unread and not (backend.key_mask or backend.limits(platform, spec).dense_mask):
        reason = f"{backend.name} must read a mask to remove its padding, and cannot here."
        return rejected("mask", reason, f'Give such calls a fallback: ["{backend.name}", "sdpa"].')
    try:
        found = _load_all(backend, platform, spec)
    except Exception as error:
        if is_out_of_memory(error) or state.is_capturing(spec.device):
            raise
        fix = explain(f"{error} {one_line(error)}") or UNKNOWN
        return rejected("package", f"its kernel does not load: {one_line(error)}", fix)
    return found, []


def is_switched_on(backend: Backend, spec: CallSpec) -> bool:
    """A kernel that `sdpa_kernel` has switched off is not chosen by `auto` or `fast`."""
    return not backend.switch or bool(getattr(spec.enabled, backend.switch))


def _may_choose(name: str, backend: Backend, spec: CallSpec) -> bool:
    if backend.trains_lossily:
        return name == "fast_train" and spec.training
    return backend.exact or name != "auto"


def competitors(spec: CallSpec, name: str) -> list[Backend]:
    """The backends that `auto`, `fast` or `fast_train` times on this device."""
    accelerator = hardware_of(spec.device).accelerator
    here = {
        "everywhere": True,
        "on GPUs": accelerator in ("cuda", "rocm"),
        "off NVIDIA GPUs": accelerator != "cuda",
        "on long calls with blocks": spec.blocks is not None
        and spec.blocks.has_edges
        and accelerator == "cuda"
        and spec.operations >= LARGE_CALL["cudnn"],
        "never": False,
    }
    return [
        backend
        for named in registry.all_backends()
        for backend in (named, *named.alternatives)
        if here[backend.competes]
        and _may_choose(name, backend, spec)
        and is_switched_on(backend, spec)
    ]


def alternatives(spec: CallSpec) -> list[str]:
    """The exact backends whose limits admit the call."""
    exact = [backend for backend in registry.all_backends() if backend.exact]
    platform = probe(exact, spec.device)
    return sorted(backend.name for backend in exact if not rejections_of(backend, platform, spec))
