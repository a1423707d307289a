"""An autograd graph that is recorded inside one custom op and differentiated inside another.

The graph keeps none of the op's inputs or its output. The compiler decides whether to store or
recompute those, and hands them back for the backward.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.autograd.graph import get_gradient_edge, saved_tensors_hooks

from attnsel.compat import state


class _Source(torch.autograd.Function):
    """Makes a tensor need a gradient. A leaf would do, but its node keeps it alive."""

    @staticmethod
    def forward(ctx: Any, anchor: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[None, None]:
        return None, None


@dataclass
class _Saved:
    tensor: torch.Tensor | None
    owner: int = -1
    view: tuple[Sequence[int], Sequence[int]] = ((), ())


def with_strides(tensor: torch.Tensor, strides: Sequence[int]) -> torch.Tensor:
    sizes = zip(tensor.shape, tensor.stride(), strides, strict=True)
    if all(size == 1 or actual == wanted for size, actual, wanted in sizes):
        return tensor.as_strided(tensor.shape, strides)
    distinct = tensor[tuple(slice(1 if stride == 0 else None) for stride in strides)]
    copy = distinct.new_empty_strided(distinct.shape, strides).copy_(distinct)
    return copy.as_strided(tensor.shape, strides)


def _is_view_from_start(view: torch.Tensor, tensor: torch.Tensor) -> bool:
    def extent(x: torch.Tensor) -> int:
        return sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))

    same_start = view.dtype == tensor.dtype and view.data_ptr() == tensor.data_ptr()
    return same_start and 0 < view.numel() <= tensor.numel() and extent(view) <= extent(tensor)


class SavedGraph:
    def __init__(self) -> None:
        self.holder: dict[int, SavedGraph] = {}
        """Where an autograd node holds this graph, if one does."""
        self._saved: list[_Saved] = []

    def record(
        self,
        function: Callable[..., torch.Tensor],
        inputs: Sequence[torch.Tensor | None],
        needs_gradient: Sequence[bool],
    ) -> torch.Tensor:
        with state.autograd_inside_op():
            anchor = torch.zeros((), device="cpu", requires_grad=True)
            sources: list[Any] = [
                _Source.apply(anchor, x.detach()) if x is not None and needed else x  # type: ignore[no-untyped-call]
                for x, needed in zip(inputs, needs_gradient, strict=True)
            ]
            needing = zip(sources, needs_gradient, strict=True)
            self._inputs = [get_gradient_edge(x) for x, needed in needing if needed]
            saved = self._saved  # the hooks must not refer to self, or it would never be freed

            def pack(tensor: torch.Tensor) -> _Saved:
                saved.append(_Saved(tensor.detach()))
                return saved[-1]

            with saved_tensors_hooks(pack, lambda entry: entry.tensor):
                output = function(*sources)
            self._output = get_gradient_edge(output)
        output = output.detach()
        self._release([*inputs, output])
        return output

    def _release(self, owners: Sequence[torch.Tensor | None]) -> None:
        self._strides = [None if owner is None else owner.stride() for owner in owners]
        storages = {x.untyped_storage().data_ptr() for x in owners if x is not None}
        for entry in self._saved:
            tensor = entry.tensor
            if tensor is None or tensor.untyped_storage().data_ptr() not in storages:
                continue
            for index, owner in enumerate(owners):
                if owner is not None and _is_view_from_start(tensor, owner):
                    entry.tensor, entry.owner = None, index
                    entry.view = (tensor.shape, tensor.stride())
                    break
            else:
                entry.tensor = tensor.clone()  # the compiler may reuse the memory under it

    def gradients(
        self, gradient: torch.Tensor, owners: Sequence[torch.Tensor | None]
    ) -> tuple[torch.Tensor | None, ...]:
        """Of the inputs that needed one. `owners` are the inputs, then the output."""
        lent = [entry for entry in self._saved if entry.owner >= 0]
        for entry in lent:
            owner, strides = owners[entry.owner], self._strides[entry.owner]
            assert owner is not None and strides is not None
            entry.tensor = with_strides(owner.detach(), strides).as_strided(*entry.view)
        try:
            with state.autograd_inside_op():
                return torch.autograd.grad(
                    [self._output], self._inputs, [gradient], retain_graph=True, allow_unused=True
                )
        finally:
            for entry in lent:
                entry.tensor = None
