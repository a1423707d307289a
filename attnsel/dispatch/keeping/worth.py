"""Whether to keep an output: the GPU must have room, and under "auto" it must save time."""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable

import torch

from attnsel.compat import state
from attnsel.core.cache import BoundedCache
from attnsel.core.call import Call, Run
from attnsel.core.keeping import KeepOutputs
from attnsel.dispatch.keeping.host import pool_of
from attnsel.planning.autotune import timing

SECONDS_OF_WORK = 2e-3  # the hashes, the wait for them, and the launches of the copies
_OUTPUTS_IN_FLIGHT = 3  # one that leaves or arrives early, and as much again for fragmentation
_LEAST_SPARE = 0.05  # of the GPU's memory
UNMEASURED = "it was the first of its size"
_pays: BoundedCache[Hashable, bool] = BoundedCache(1024)
_peaks: dict[torch.device, int] = {}


def kind_of(kernel: str, call: Call) -> Hashable:
    """Calls within a tenth of each other's size share a measurement."""
    sizes = (call.query.nbytes, call.key.shape[2])
    return kernel, call.query.device, *(round(7 * math.log2(each)) for each in sizes)


def is_nearly_full(device: torch.device, size: int) -> bool:
    """At the peak so far, which a program may have reset since."""
    if device.type != "cuda":
        return False
    peak = _peaks[device] = max(_peaks.get(device, 0), torch.cuda.max_memory_allocated(device))
    free, total = torch.cuda.mem_get_info(device)
    allowed = total * torch.cuda.get_per_process_memory_fraction(device)
    spare = min(free + torch.cuda.memory_reserved(device), allowed) - peak
    return bool(spare < max(_OUTPUTS_IN_FLIGHT * size, _LEAST_SPARE * allowed))


def why_not_keep(where: KeepOutputs, kernel: str, call: Call) -> str:
    """Empty if the output should be kept."""
    device = call.query.device
    if where != "device" and device.type not in ("cuda", "cpu"):
        return f"{device.type} has no pinned memory"
    if where == "auto":
        if device.type == "cpu":
            return "on a CPU, keeping costs the memory that a checkpoint saves"
        # Only after a backward is the peak known too.
        if (pays := _pays.get(kind_of(kernel, call))) is None:
            return UNMEASURED
        if not pays:
            return "the copy would take longer than the kernel"
    return "the GPU is nearly full" * is_nearly_full(device, call.query.nbytes)


def measure(kernel: str, forward: Run, call: Call, has_dropout: bool) -> None:
    """Time the kernel against the copy, in two more runs.

    The first is not timed: cuDNN prepares a call anew on each thread, the backward's included.
    """
    kind, device = kind_of(kernel, call), call.query.device
    if kind in _pays:
        return
    with state.without_dispatch_modes(), torch.random.fork_rng([device], enabled=has_dropout):
        seconds = timing.gpu_seconds_per_call(functools.partial(forward, call), 1, device)
        # No memory is pinned for a kernel that is too short anyway.
        is_long = seconds > SECONDS_OF_WORK
        # A copy that is shorter than the kernel hides behind the next layer's, and costs nothing.
        _pays.put(kind, is_long and seconds > pool_of(device).seconds_to_copy(call.query.nbytes))
