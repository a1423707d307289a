"""Recording a call's Triton launches once, and replaying them.

A launcher is a function of a `Recorder` and some meta tensors, which returns its outputs. All that
it works out, such as grids, strides and compiled kernels, is worked out once. A replay only
allocates the outputs and one workspace, and fills in addresses.
"""

from __future__ import annotations

import functools
import operator
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from attnsel.compat import state
from attnsel.core.spec import Shape, dense_strides, dim_order
from attnsel.core.tensors import are_aligned, with_strides
from attnsel.kernels.numerics import INTERPRETED

Launcher = Callable[..., Sequence[torch.Tensor]]
_Maker = Callable[[list[torch.Tensor], list[int]], object]
"""Gives one argument of a step, from a replay's buffers and their addresses."""
_ALIGNMENT = 256


def stand_in(shape: Shape, strides: Shape, dtype: torch.dtype) -> torch.Tensor:
    """For a [B, H, S, D] input. The kernels need aligned rows, so a replay copies any others."""
    strides = strides if are_aligned(strides) else dense_strides(shape)
    return torch.empty_strided(shape, strides, dtype=dtype, device="meta")


class Step(NamedTuple):
    function: Any
    grid: Shape
    """Empty for a torch function."""
    arguments: tuple[object, ...]
    options: dict[str, object]

    def compiled(self) -> Any:
        return self.function.warmup(*self.arguments, grid=self.grid, **self.options)


class Recorder:
    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.made: list[torch.Tensor] = []

    def empty(self, dtype: torch.dtype, *shape: int) -> torch.Tensor:
        self.made.append(torch.empty(shape, dtype=dtype, device="meta"))
        return self.made[-1]

    def empty_like(self, tensor: torch.Tensor) -> torch.Tensor:
        """In the same order of heads and rows, so that merging the heads copies nothing."""
        strides = dense_strides(tensor.shape, dim_order(tensor.stride()))
        self.made.append(stand_in(tensor.shape, strides, tensor.dtype))
        return self.made[-1]

    def launch(self, kernel: Any, grid: Shape, /, *arguments: object, **keywords: object) -> None:
        """`keywords` are the kernel's other arguments, and Triton's options."""
        arguments += tuple(keywords.pop(name) for name in kernel.arg_names[len(arguments) :])
        self.steps.append(Step(kernel, (*grid, 1, 1)[:3], arguments, keywords))

    def call(self, function: Callable[..., object], *arguments: object) -> None:
        """A step in torch, which writes to some of its tensors."""
        self.steps.append(Step(function, (), arguments, {}))


def _tensor_in(argument: Any) -> torch.Tensor | None:
    """A tensor comes by itself, first in a tuple, or as the base of a tensor descriptor."""
    inner = argument[0] if isinstance(argument, tuple) else getattr(argument, "base", argument)
    return inner if isinstance(inner, torch.Tensor) else None


def _storage(tensor: torch.Tensor) -> int:
    return id(tensor.untyped_storage())


def _workspace_offsets(temporaries: list[torch.Tensor], steps: list[Step]) -> dict[int, range]:
    """The bytes of each storage. Two that are never in use at once may share theirs."""
    lives: dict[int, range] = {}
    for index, step in enumerate(steps):
        for tensor in (x for x in map(_tensor_in, step.arguments) if x is not None):
            first = lives.get(_storage(tensor), range(index, 0)).start
            lives[_storage(tensor)] = range(first, index + 1)
    placed: dict[int, range] = {}
    for tensor in sorted(temporaries, key=lambda each: -each.nbytes):
        life, size, start = lives[_storage(tensor)], -(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT, 0
        rivals = (span for other, span in placed.items() if set(lives[other]) & set(life))
        for span in sorted(rivals, key=lambda each: each.start):
            if span.start < start + size:
                start = max(start, span.stop)
        placed[_storage(tensor)] = range(start, start + size)
    return placed


def _maker(argument: Any, tensor: torch.Tensor, buffer: int, offset: int, as_view: bool) -> _Maker:
    """For an argument that is more than an address."""

    def view(buffers: list[torch.Tensor], _: list[int]) -> object:
        whole = buffers[buffer].view(tensor.dtype)
        start = whole.storage_offset() + offset // tensor.element_size()
        made = whole.as_strided(tensor.shape, tensor.stride(), start)
        return made if argument is tensor else (made, *argument[1:])

    def descriptor(_: list[torch.Tensor], addresses: list[int]) -> object:
        made, start = object.__new__(type(argument)), addresses[buffer] + offset
        made.__dict__ = vars(argument) | {"base": types.SimpleNamespace(data_ptr=start.__int__)}
        return made

    if as_view:
        return view
    if isinstance(argument, tuple):
        rest = argument[1:]
        return lambda _, addresses: (addresses[buffer] + offset, *rest)
    return descriptor


def _runner(step: Step) -> tuple[Callable[..., object], tuple[object, ...]]:
    """A function of the stream, these constants and the step's arguments."""
    if not step.grid or INTERPRETED:
        function = step.function[step.grid] if step.grid else step.function
        return lambda _, *arguments: function(*arguments), ()
    kernel = step.compiled()
    # What Triton itself calls. The last three are a profiler's hooks, which cost as much again.
    run = functools.partial(kernel.run, *step.grid)
    return run, (kernel.function, kernel.packed_metadata, None, None, None)


class Program:
    """A launcher's steps for one layout of its inputs. Call it with the real tensors."""

    def __init__(
        self, launcher: Launcher, device: torch.device, *inputs: torch.Tensor | None
    ) -> None:
        recorder = Recorder()
        outputs = self.outputs = launcher(recorder, *inputs)
        given = [x for x in inputs if x is not None]
        places = {_storage(x): (index, 0) for index, x in enumerate((*given, *outputs))}
        temporaries = [x for x in recorder.made if _storage(x) not in places]
        spans = _workspace_offsets(temporaries, recorder.steps)
        places |= {storage: (-1, span.start) for storage, span in spans.items()}

        self._device, self._gpu = device, device.index if device.type == "cuda" else -1
        self._inputs = [(x.shape, x.dtype, x.stride()) for x in given]
        self._allocations = [(x.shape, x.dtype, x.stride()) for x in outputs]
        size = max((each.stop for each in spans.values()), default=0)
        self._allocations.append((torch.Size([size]), torch.uint8, (1,)))
        with torch.cuda.device(self._gpu):
            runners = list(map(_runner, recorder.steps))
        # A replay's values are the stream, the addresses, the makers' results and the constants.
        pointers: dict[tuple[int, bool], tuple[int, int]] = {}
        makers: dict[tuple[int, bool], _Maker] = {}
        constants: dict[tuple[int, bool], object] = {}
        names: list[list[tuple[int, bool]]] = []
        for step, (_, leading) in zip(recorder.steps, runners, strict=True):
            arguments, as_view = (*leading, *step.arguments), bool(INTERPRETED) or not step.grid
            names.append([(id(each), as_view) for each in arguments])
            for name, argument in zip(names[-1], arguments, strict=True):
                if (tensor := _tensor_in(argument)) is None:
                    constants[name] = argument
                    continue
                buffer, offset = places[_storage(tensor)]
                offset += int(tensor.storage_offset()) * tensor.element_size()
                if argument is tensor and not as_view:
                    pointers[name] = buffer, offset
                else:
                    makers[name] = _maker(argument, tensor, buffer, offset, as_view)
        index = {name: place for place, name in enumerate((*pointers, *makers, *constants), 1)}
        self._pointers, self._makers = list(pointers.values()), list(makers.values())
        self._constants = list(constants.values())
        self._steps = [
            (run, operator.itemgetter(0, *map(index.__getitem__, each)))
            for (run, _), each in zip(runners, names, strict=True)
        ]

    def __call__(self, *inputs: torch.Tensor | None) -> list[torch.Tensor]:
        device = self._device
        if self._gpu >= 0 and self._gpu != state.current_gpu():  # Triton launches on that one
            with torch.cuda.device(device):
                return self(*inputs)
        buffers = [x for x in inputs if x is not None]
        for index, (shape, dtype, strides) in enumerate(self._inputs):
            x = buffers[index]
            # The kernels read raw memory, so nothing but what was recorded may reach them.
            if x.shape != shape or x.dtype is not dtype or x.device != device:
                raise ValueError(f"Expected {dtype} {list(shape)} on {device}, as recorded.")
            if x.stride() != strides or x.data_ptr() % 16:
                x = with_strides(x, strides)
                buffers[index] = (
                    x.new_empty_strided(shape, strides).copy_(x) if x.data_ptr() % 16 else x
                )
        for shape, dtype, strides in self._allocations:
            buffers.append(torch.empty_strided(shape, strides, dtype=dtype, device=device))
        addresses = [x.data_ptr() for x in buffers]
        values: list[object] = [self._gpu >= 0 and state.stream_of_gpu(self._gpu)]
        values += [addresses[buffer] + offset for buffer, offset in self._pointers]
        values += [make(buffers, addresses) for make in self._makers]
        values += self._constants
        for run, arguments in self._steps:
            run(*arguments(values))
        return buffers[len(self._inputs) : -1]


def recorded_for(launcher: Launcher, *inputs: torch.Tensor | None) -> Program:
    """For tensors like these, the first of which says where."""

    def like(x: torch.Tensor) -> torch.Tensor:
        if x.dim() == 4 and x.is_floating_point():
            return stand_in(x.shape, x.stride(), x.dtype)
        return torch.empty(x.shape, dtype=x.dtype, device="meta")

    assert inputs[0] is not None
    return Program(launcher, inputs[0].device, *(None if x is None else like(x) for x in inputs))


def run_once(launcher: Launcher, *inputs: torch.Tensor | None) -> list[torch.Tensor]:
    return recorded_for(launcher, *inputs)(*inputs)
