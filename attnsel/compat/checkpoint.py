"""Finding the checkpoints around a call, and telling a recompute from a forward.

torch has no interface for this, so the Python stack is searched. `selftest` proves the search.
"""

from __future__ import annotations

import functools
import inspect
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

import torch

from attnsel.compat.names import private

_Frame = private("utils.checkpoint._CheckpointFrame", ())
_Context = private("autograd.function.BackwardCFunction", ())
_current_node = private("_C._current_autograd_node")
_is_forward_ad_enabled = private("_C._is_fwd_grad_enabled", lambda: False)
_saved_tensor_hooks = private("_C._autograd._top_saved_tensors_default_hooks", lambda _: True)
current_backward = private("_C._current_graph_task_id", lambda: 0)
"""A number for the backward pass that is running, or -1."""
keeps_graph = private("_C._autograd._get_current_graph_task_keep_graph", lambda: True)
MODULE = "torch.utils.checkpoint"


class Checkpoint(NamedTuple):
    """Code that backward may run again."""

    kind: Literal["non-reentrant", "reentrant", "compiled", "custom op"]
    """Any autograd.Function counts as reentrant: its forward trains without gradients."""
    identity: object
    """The same object in the forward and in the recompute, or None if there is none."""
    recomputing: bool = False
    inside_layer: bool = False
    """It lies between the call and the innermost routed method."""
    training: bool = True
    """False for an autograd.Function none of whose inputs needs a gradient."""


def may_be_in_checkpoint() -> bool:
    """False under a plain no_grad or inference_mode, which need no search."""
    return bool(
        torch.is_grad_enabled()
        or current_backward() != -1
        or _saved_tensor_hooks(False)
        # autograd.Function turns forward-mode AD off in its forward, as inference mode does.
        or not (_is_forward_ad_enabled() or torch.is_inference_mode_enabled())
    )


def _non_reentrant(frame: types.FrameType) -> Checkpoint | None:
    """The forward holds its state in a generator, and the recompute in a hook's closure."""
    for name, local in frame.f_locals.items():
        if isinstance(local, _Frame):
            return Checkpoint("non-reentrant", local, name in frame.f_code.co_freevars)
        if isinstance(local, types.GeneratorType) and local.gi_frame is not None:
            return _non_reentrant(local.gi_frame)
    return None


def _subclasses(kind: type[object]) -> Iterator[type[object]]:
    for each in kind.__subclasses__():
        yield each
        yield from _subclasses(each)


@functools.lru_cache(maxsize=4096)
def _is_function_method(code: types.CodeType) -> bool:
    """Whether it is an autograd.Function's, and not some other `forward` or `backward`."""
    functions = _subclasses(torch.autograd.Function)
    methods = (getattr(each, code.co_name) for each in functions)
    return any(getattr(inspect.unwrap(each), "__code__", None) == code for each in methods)


def _takes_no_context(function: Any) -> bool:
    return function.setup_context is not torch.autograd.Function.setup_context


def _function(frame: types.FrameType) -> Checkpoint | None:
    code = frame.f_code
    starred = bool(code.co_flags & inspect.CO_VARARGS)
    arguments = [frame.f_locals.get(name) for name in code.co_varnames[: code.co_argcount]]
    if starred:
        arguments += frame.f_locals.get(
            code.co_varnames[code.co_argcount + code.co_kwonlyargcount], ()
        )
    context: Any = arguments[0] if arguments else None
    if not isinstance(context, _Context):  # a forward with setup_context is not given one
        if code.co_name != "forward" or not _is_function_method(code):
            return None
        training = any(isinstance(x, torch.Tensor) and x.requires_grad for x in arguments)
        return Checkpoint("reentrant", None, training=training)
    function, recomputing = context._forward_cls, _current_node() is context
    if str(frame.f_globals.get("__name__")).startswith("torch._library"):
        return Checkpoint("custom op", context)
    if function.__module__.startswith("torch._functorch"):
        return Checkpoint("compiled", context, recomputing, training=bool(context.next_functions))
    identity = None if _takes_no_context(function) else context
    return Checkpoint("reentrant", identity, recomputing, training=bool(context.next_functions))


def enclosing(layer_module: str = "") -> list[Checkpoint]:
    """The checkpoints on the stack, innermost first. Routed methods are in `layer_module`."""
    found: list[Checkpoint] = []
    inside_layer = None
    frame: types.FrameType | None = sys._getframe(1)
    while frame is not None:
        module, code, checkpoint = frame.f_globals.get("__name__"), frame.f_code, None
        if module == layer_module:
            inside_layer = len(found) if inside_layer is None else inside_layer
        elif code.co_varnames[:1] == ("ctx",) or (
            code.co_name in ("forward", "backward") and _is_function_method(code)
        ):
            checkpoint = _function(frame)
        elif module == MODULE:
            checkpoint = _non_reentrant(frame)
        if checkpoint is not None and not (found and checkpoint == found[-1]):
            found.append(checkpoint)
            if checkpoint.recomputing:
                break  # beyond this is the backward pass
        frame = frame.f_back
    for index in range(inside_layer or 0):
        found[index] = found[index]._replace(inside_layer=True)
    return found


def savepoint(checkpoint: Checkpoint) -> Callable[[], None]:
    """A function that makes a checkpoint's forward forget what it saves from now on."""
    lists = [getattr(checkpoint.identity, name, []) for name in ("weak_holders", "x_metadatas")]
    length = len(lists[0])

    def roll_back() -> None:
        for each in lists:
            del each[length:]

    return roll_back


def is_any_on_stack() -> bool:
    """A coarser search, which relies on no private name."""
    frame: types.FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_globals.get("__name__") == MODULE or frame.f_code.co_varnames[:1] == ("ctx",):
            return True
        frame = frame.f_back
    return False
