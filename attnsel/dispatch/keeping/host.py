"""Outputs in pinned host memory. They travel on a stream of their own, beside the kernels."""

from __future__ import annotations

import contextlib
import functools
import weakref
from typing import Any

import torch

from attnsel.adapters.transforms.size_workarounds import span
from attnsel.planning.autotune import timing

MOST_BYTES = 6 * 2**30  # on a PC of 32 GB, this leaves room for a 14B model's swapped blocks
CHUNK_BYTES = 2**24  # chunks of one size serve outputs of every size


class Pool:
    """One device's pinned memory. Its copies share a stream, so a free chunk is safe to reuse."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.free, self._made = device, list[torch.Tensor](), 0
        self._module: Any = torch.get_device_module(device)
        with torch.cuda.device(device if device.type == "cuda" else -1):
            self._stream = self._module.Stream()
        self._can_pin = True
        self.last: weakref.ref[OnHost] | None = None

    def take(self, size: int) -> list[torch.Tensor] | None:
        """Chunks for that many bytes, or None past the cap or once pinning has failed."""
        count = -(-size // CHUNK_BYTES)
        missing = count - len(self.free)
        if missing > 0 and (not self._can_pin or (self._made + missing) * CHUNK_BYTES > MOST_BYTES):
            return None
        try:
            for _ in range(missing):
                self.free.append(self._new_chunk())
                self._made += 1
        except RuntimeError:
            self._can_pin = False
            return None
        return [self.free.pop() for _ in range(count)]

    def _new_chunk(self) -> torch.Tensor:
        is_pinned = self.device.type == "cuda"
        return torch.empty(CHUNK_BYTES, dtype=torch.uint8, device="cpu", pin_memory=is_pinned)

    def start_copy(self, flat: torch.Tensor, chunks: list[torch.Tensor], upload: bool) -> None:
        self._stream.wait_stream(self._module.current_stream(self.device))
        with self._module.stream(self._stream):
            for part, chunk in zip(flat.view(torch.uint8).split(CHUNK_BYTES), chunks, strict=True):
                target, source = (
                    (part, chunk[: len(part)]) if upload else (chunk[: len(part)], part)
                )
                target.copy_(source, non_blocking=True)
        if flat.is_cuda:
            flat.record_stream(self._stream)

    def finish_copies(self) -> None:
        """The current stream waits, not the host."""
        self._module.current_stream(self.device).wait_stream(self._stream)

    def seconds_to_copy(self, size: int) -> float:
        """One way, or infinity if nothing can be pinned."""
        return size * self._seconds_per_byte

    @functools.cached_property
    def _seconds_per_byte(self) -> float:
        if (chunks := self.take(CHUNK_BYTES)) is None:
            return torch.inf
        flat = torch.empty(CHUNK_BYTES, dtype=torch.uint8, device=self.device)
        copies = [functools.partial(self.start_copy, flat, chunks, up) for up in (False, True)]
        seconds = max(timing.seconds_per_call(each, 4, self.device) for each in copies)
        self.free += chunks
        return seconds / CHUNK_BYTES


pool_of = functools.cache(Pool)


class OnHost:
    """One output. A backward meets them in reverse, so each one fetches the one before it.

    The newest stays on the device too, since the backward starts with it.
    """

    def __init__(self, pool: Pool, chunks: list[torch.Tensor], out: torch.Tensor) -> None:
        self._pool, self._chunks, self._layout = pool, chunks, (out.shape, out.stride())
        self._dtype, self._arriving = out.dtype, [out.as_strided((_elements(out),), (1,))]
        self._is_uploaded = False
        self._before, pool.last = pool.last, weakref.ref(self)
        if self._before is not None and (before := self._before()) is not None:
            before._arriving.clear()
        weakref.finalize(self, pool.free.extend, chunks).atexit = False
        pool.start_copy(self._arriving[0], chunks, upload=False)

    def _fetch(self) -> None:
        if not self._arriving:
            size, device = span(*self._layout) + 1, self._pool.device
            self._arriving = [torch.empty(size, dtype=self._dtype, device=device)]
            self._pool.start_copy(self._arriving[0], self._chunks, upload=True)
            self._is_uploaded = True

    def __call__(self) -> torch.Tensor:
        self._fetch()
        if self._is_uploaded:
            self._pool.finish_copies()
        if self._before is not None and (before := self._before()) is not None:
            with contextlib.suppress(torch.OutOfMemoryError):
                before._fetch()
        return self._arriving.pop().as_strided(*self._layout)


def _elements(tensor: torch.Tensor) -> int:
    return span(tensor.shape, tensor.stride()) + 1


def sent_to_host(out: torch.Tensor) -> OnHost | None:
    pool = pool_of(out.device)
    chunks = pool.take(_elements(out) * out.element_size())
    return None if chunks is None else OnHost(pool, chunks, out)
