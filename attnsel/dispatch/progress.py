"""How far a diffusers pipeline is in its denoising run, without waiting for the GPU."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch

from attnsel.compat import stack


def _step_of(pipeline: Any, timesteps: torch.Tensor) -> int | None:
    if hasattr(pipeline.scheduler, "step_index"):
        return pipeline.scheduler.step_index or 0
    # Schedulers such as CogVideoX's count nothing, but the current timestep is a view of them all.
    now = getattr(pipeline, "current_timestep", None)
    if not isinstance(now, torch.Tensor) or timesteps.stride() != (1,):
        return None
    step = (now.data_ptr() - timesteps.data_ptr()) // timesteps.element_size()
    return step if 0 <= step < len(timesteps) else None


def _share_done(pipeline: Any) -> float | None:
    """Its scheduler is looked up in each call, since users replace it."""
    timesteps = getattr(getattr(pipeline, "scheduler", None), "timesteps", None)
    if not isinstance(timesteps, torch.Tensor) or not timesteps.numel():
        return None
    step = _step_of(pipeline, timesteps)
    return None if step is None else step / len(timesteps)


def _is_pipeline(candidate: object) -> bool:
    return hasattr(type(candidate), "components") and hasattr(candidate, "scheduler")


def progress_of(pipeline: object) -> Callable[[], float | None] | None:
    """For a denoising loop that the user writes around a pipeline's parts."""
    if isinstance(pipeline, torch.nn.Module) or not hasattr(pipeline, "scheduler"):
        return None
    reference = weakref.ref(pipeline)
    return lambda: _share_done(reference())


def progress_now(known: Callable[[], float | None] | None) -> float | None:
    """The pipeline that is running comes first, since copies of one share their models."""
    callers = map(stack.self_of, stack.frames(sys._getframe(1)))
    running = next(filter(_is_pipeline, callers), None)
    return _share_done(running) if running is not None else known() if known else None
