"""Finding the checkpoints around a call, and telling a recompute from a forward.

torch has no interface for this, so the Python stack is searched. `selftest` proves the search.
"""

from __future__ import annotations

import inspect
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

import torch

from attnsel.compat import stack
from attnsel.compat.names import private
from attnsel.compat.saved_tensors import top_hooks
from attnsel.compat.state import dispatch_modes

_Frame = private("utils.checkpoint._CheckpointFrame", ())
_Context = private("autograd.function.BackwardCFunction", ())
_current_node = private("_C._current_autograd_node")
_is_forward_ad_enabled = private("_C._is_fwd_grad_enabled", lambda: False)
current_backward = private("_C._current_graph_task_id", lambda: 0)
"""A number for the backward pass that is running, or -1."""
keeps_graph = private("_C._autograd._get_current_graph_task_keep_graph", lambda: True)
_SelectiveMode = private("utils.checkpoint._CachingTorchDispatchMode", ())
_dispatch_modes = private("utils._python_dispatch._get_current_dispatch_mode_stack", list)
_SAVED_IN = ("weak_holders", "x_metadatas")
MODULE = "torch.utils.checkpoint"
_LAYER_MODULE = "attnsel.routing.scope"  # where a layer's routed methods are entered


class Checkpoint(NamedTuple):
    """Code that backward may run again."""

    kind: Literal["non-reentrant", "reentrant", "compiled"]
    """Any autograd.Function counts as reentrant: its forward trains without gradients."""
    identity: object
    """The same object in the forward and in the recompute, or None if there is none."""
    recomputing: bool = False
    inside_layer: bool = False
    """It lies between the call and the innermost routed method."""
    training: bool = True
    """False for an autograd.Function none of whose inputs needs a gradient."""


def may_be_in_checkpoint() -> bool:
    """If not, no search is needed. Whether gradients are on has no say."""
    return (
        current_backward() != -1
        or top_hooks(True) is not None
        # autograd.Function turns forward-mode AD off in its forward, as inference mode does.
        or not (_is_forward_ad_enabled() or torch.is_inference_mode_enabled())
    )


def __getattr__(name: str) -> bool:
    """`IS_POSSIBLE` is `may_be_in_checkpoint()` for compiled code, which guards on attributes."""
    if name != "IS_POSSIBLE":
        raise AttributeError(name)
    return may_be_in_checkpoint()


def _non_reentrant(frame: types.FrameType) -> Checkpoint | None:
    """The forward holds its state in a generator, and the recompute in a hook's closure."""
    for name, local in stack.locals_of(frame).items():
        if type(local) is _Frame:
            return Checkpoint("non-reentrant", local, name in frame.f_code.co_freevars)
        if type(local) is types.GeneratorType and local.gi_frame is not None:
            return _non_reentrant(local.gi_frame)
    return None


def _subclasses(kind: type[object]) -> Iterator[type[object]]:
    for each in kind.__subclasses__():
        yield each
        yield from _subclasses(each)


def _is_function_method(code: types.CodeType) -> bool:
    """Whether it is an autograd.Function's, and not some other `forward` or `backward`."""
    functions = _subclasses(torch.autograd.Function)
    methods = (getattr(each, code.co_name) for each in functions)
    return any(getattr(inspect.unwrap(each), "__code__", None) == code for each in methods)


def _takes_no_context(function: Any) -> bool:
    return function.setup_context is not torch.autograd.Function.setup_context


def _function(frame: types.FrameType) -> Checkpoint | None:
    code, values = frame.f_code, stack.locals_of(frame)
    starred = bool(code.co_flags & inspect.CO_VARARGS)
    arguments = [values.get(name) for name in code.co_varnames[: code.co_argcount]]
    if starred:
        arguments += values.get(code.co_varnames[code.co_argcount + code.co_kwonlyargcount], ())
    context: Any = arguments[0] if arguments else None
    if not isinstance(context, _Context):  # a forward with setup_context is not given one
        if code.co_name != "forward" or not _is_function_method(code):
            return None
        training = any(isinstance(x, torch.Tensor) and x.requires_grad for x in arguments)
        return Checkpoint("reentrant", None, training=training)
    function, recomputing = context._forward_cls, _current_node() is context
    if str(frame.f_globals.get("__name__")).startswith("torch._library"):
        return None  # a custom op's own
    if function.__module__.startswith("torch._functorch"):
        return Checkpoint("compiled", context, recomputing, training=bool(context.next_functions))
    identity = None if _takes_no_context(function) else context
    return Checkpoint("reentrant", identity, recomputing, training=bool(context.next_functions))


def _is_layer(_: types.FrameType) -> None:
    """Stands for the frame of a routed method."""


_Reader = Callable[[types.FrameType], Checkpoint | None]
# By id, since hashing code is slow. Holding the code keeps its id from being used again.
_readers: dict[int, tuple[types.CodeType, _Reader | None]] = {}


def _reader_for(frame: types.FrameType) -> tuple[types.CodeType, _Reader | None]:
    module, code = frame.f_globals.get("__name__"), frame.f_code
    reader: _Reader | None = None
    if module == _LAYER_MODULE:
        reader = _is_layer
    elif code.co_varnames[:1] == ("ctx",) or (
        code.co_name in ("forward", "backward") and _is_function_method(code)
    ):
        reader = _function
    elif module == MODULE:
        reader = _non_reentrant
    if len(_readers) > 2**14:
        _readers.clear()
    return _readers.setdefault(id(code), (code, reader))


def enclosing() -> list[Checkpoint]:
    """The checkpoints on the stack, innermost first."""
    found: list[Checkpoint] = []
    inside_layer = None
    frame: types.FrameType | None = sys._getframe(1)
    while frame is not None:
        reader = (_readers.get(id(frame.f_code)) or _reader_for(frame))[1]
        if reader is _is_layer:
            inside_layer = len(found) if inside_layer is None else inside_layer
        elif reader is not None and (each := reader(frame)) and not (found and each == found[-1]):
            found.append(each)
            if each.recomputing:
                break  # beyond this is the backward pass
        frame = frame.f_back
    for index in range(inside_layer or 0):
        found[index] = found[index]._replace(inside_layer=True)
    return found


def savepoint(forwards: list[Checkpoint]) -> Callable[[], None]:
    """A function that makes these forwards, and any selective one, forget what they save next."""
    lengths = [
        (saved, len(saved))
        for each in forwards
        for name in _SAVED_IN
        if (saved := getattr(each.identity, name, None)) is not None
    ]
    modes = [x for x in _dispatch_modes() if type(x) is _SelectiveMode] if dispatch_modes() else []
    counts = [{op: len(saved) for op, saved in mode.storage.items()} for mode in modes]

    def roll_back() -> None:
        for each, length in lengths:
            del each[length:]
        for mode, before in zip(modes, counts, strict=True):
            for op, saved in mode.storage.items():  # a list, or a dict by each call's number
                for index in reversed(range(before.get(op, 0), len(saved))):
                    del saved[index]
                getattr(mode, "func_counter", {})[op] = len(saved)

    return roll_back


def is_any_on_stack() -> bool:
    """A coarser search, which relies on no private name."""
    frame: types.FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_globals.get("__name__") != MODULE:
        if frame.f_code.co_varnames[:1] == ("ctx",):
            break
        frame = frame.f_back
    return frame is not None
