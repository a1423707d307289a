"""How far a diffusers pipeline is in its denoising run, without waiting for the GPU."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch


def _step_of(pipeline: Any, timesteps: torch.Tensor) -> int | None:
    if hasattr(pipeline.scheduler, "step_index"):
        return pipeline.scheduler.step_index or 0
    # Schedulers such as CogVideoX's count nothing, but the current timestep is a view of them all.
    now = getattr(pipeline, "current_timestep", None)
    if not isinstance(now, torch.Tensor) or timesteps.stride() != (1,):
        return None
    step = (now.data_ptr() - timesteps.data_ptr()) // timesteps.element_size()
    return step if 0 <= step < len(timesteps) else None


def progress_of(pipeline: object) -> Callable[[], float | None] | None:
    """Its scheduler is looked up in each call, since users replace it."""
    if isinstance(pipeline, torch.nn.Module) or not hasattr(pipeline, "scheduler"):
        return None
    reference = weakref.ref(pipeline)

    def progress() -> float | None:
        timesteps = getattr(getattr(reference(), "scheduler", None), "timesteps", None)
        if not isinstance(timesteps, torch.Tensor) or not timesteps.numel():
            return None
        step = _step_of(reference(), timesteps)
        return None if step is None else step / len(timesteps)

    return progress
