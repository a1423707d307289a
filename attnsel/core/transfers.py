"""Copying small tensors between the host and a GPU without emptying the GPU's queue."""

from __future__ import annotations

import torch

from attnsel.core import torch_private


class Download:
    """A tensor's values as they are now. Waiting for them waits for no later work."""

    def __init__(self, tensor: torch.Tensor) -> None:
        is_queued = tensor.is_cuda and torch_private.is_plain(tensor)
        self._copy = tensor.to("cpu", non_blocking=is_queued, copy=True)
        self._done = torch.cuda.current_stream(tensor.device).record_event() if is_queued else None

    def wait(self) -> torch.Tensor:
        if self._done is not None:
            self._done.synchronize()
        return self._copy


def upload(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A copy for use on the current stream."""
    is_queued = device.type == "cuda" and torch_private.is_plain(tensor)
    with torch.inference_mode(False):  # a later call may save it for backward
        return (tensor.pin_memory() if is_queued else tensor).to(
            device, non_blocking=is_queued, copy=True
        )
