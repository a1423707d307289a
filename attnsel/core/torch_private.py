"""Every use of torch's private names, so that a new torch release can break only this file."""

from __future__ import annotations

import contextlib
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import torch.utils.checkpoint
from torch._dynamo.eval_frame import OptimizedModule
from torch._dynamo.utils import _disable_side_effect_safety_checks_for_current_subtracer
from torch._subclasses.fake_tensor import is_fake

_C: Any = torch._C
_aten = torch.ops.aten

# Unlike torch.nn.attention.sdpa_kernel, these pick a kernel without touching process-wide flags.
cudnn_attention = _aten._scaled_dot_product_cudnn_attention
efficient_attention = _aten._scaled_dot_product_efficient_attention
flash_attention = _aten._scaled_dot_product_flash_attention
cpu_flash_attention = _aten._scaled_dot_product_flash_attention_for_cpu
math_attention = _aten._scaled_dot_product_attention_math

SDPA = _C._nn.scaled_dot_product_attention  # the original, whoever has patched `F`
ATEN_SDPA = _aten.scaled_dot_product_attention
ATEN_SDPA_OVERLOAD = ATEN_SDPA.default
CompiledModule = OptimizedModule
is_being_traced = is_fake


def is_compiled(function: object) -> bool:
    return hasattr(function, "_torchdynamo_orig_callable")


def is_compiled_in_place(module: torch.nn.Module) -> bool:
    return module._compiled_call_impl is not None


def plain_name(module_name: str) -> str:
    """A module's name without the parts that torch's wrappers add."""
    wrappers = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")
    return ".".join(part for part in module_name.split(".") if part not in wrappers)


# ---- Catching SDPA in eager code, through a dispatch key that is on in one thread at a time ----

_KEY_NAME = "TESTING_ONLY_GenericMode"
_KEY = _C._parse_dispatch_key(_KEY_NAME)
_KEYS = _C.DispatchKeySet(_KEY)
_libraries: list[torch.library.Library] = []


def register_sdpa_catcher(catcher: Callable[..., torch.Tensor]) -> None:
    others, aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    others.fallback(torch.library.fallthrough_kernel, _KEY_NAME)
    aten.impl("scaled_dot_product_attention", catcher, _KEY_NAME)
    _libraries.extend((others, aten))  # a library unregisters itself when it is collected


def catching_sdpa() -> contextlib.AbstractContextManager[None]:
    return _C._IncludeDispatchKeyGuard(_KEY)  # type: ignore[no-any-return]


def not_catching_sdpa() -> contextlib.AbstractContextManager[None]:
    return _C._ExcludeDispatchKeyGuard(_KEYS)  # type: ignore[no-any-return]


def is_catching_sdpa() -> bool:
    included = _C._dispatch_tls_is_dispatch_key_included(_KEY)
    return bool(included and not _C._dispatch_tls_is_dispatch_key_excluded(_KEY))


# ---- Catching SDPA in compiled code, through a TorchFunctionMode ----

# Dynamo rejects pushing a mode inside a compiled checkpoint, although the pop follows.
unchecked: Any = _disable_side_effect_safety_checks_for_current_subtracer
frame_compiler = _C._dynamo.eval_frame.get_eval_frame_callback


def top_mode_is(kind: type) -> bool:
    depth = torch._C._len_torch_function_stack()
    return depth > 0 and isinstance(torch._C._get_function_stack_at(depth - 1), kind)


def push_mode(mode: object) -> object:
    """Put `mode` on top, in the place of another of its class, which is returned."""
    outer = torch._C._pop_torch_function_stack() if top_mode_is(type(mode)) else None
    torch._C._push_on_torch_function_stack(mode)
    return outer


def pop_mode(outer: object) -> None:
    torch._C._pop_torch_function_stack()
    if outer is not None:
        torch._C._push_on_torch_function_stack(outer)


def renamed_copy(function: Any, name: str, namespace: dict[str, Any] | None = None) -> Any:
    """The same function with a code object of its own, which is what Dynamo caches by."""
    code = function.__code__.replace(co_name=name)
    scope = namespace or function.__globals__
    copy = types.FunctionType(code, scope, name, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _never(_: object) -> bool:
    return False


# A mode sees multi_head_attention_forward as one op and is off inside it. This copy is not an op.
multi_head_attention_body = renamed_copy(
    F.multi_head_attention_forward,
    "multi_head_attention_body",
    {name: value for name, value in vars(F).items() if name[:2] != "__"}
    | {"__builtins__": vars(F)["__builtins__"], "has_torch_function": _never},
)


def without_autocast() -> contextlib.AbstractContextManager[None]:
    return _C._DisableAutocast()  # type: ignore[no-any-return]


@contextlib.contextmanager
def autograd_inside_op() -> Iterator[None]:
    """Record a graph inside a custom op, where torch has switched autograd off."""
    excluded = _C._dispatch_tls_local_exclude_set()
    for name in ("AutogradFunctionality", "AutogradOther", "ADInplaceOrView"):
        excluded = excluded.remove(getattr(_C.DispatchKey, name))
    included = _C._dispatch_tls_local_include_set()
    with _C._ForceDispatchKeyGuard(included, excluded), torch.enable_grad():
        yield


# ---- Finding the checkpoints around a call ----

_CheckpointFrame = torch.utils.checkpoint._CheckpointFrame
_Context = torch.autograd.function.BackwardCFunction


class Region(NamedTuple):
    """Code that backward may run again: a checkpoint, or an autograd.Function."""

    marker: object
    """The same object in the forward and in the replay."""
    replaying: bool
    reentrant: bool
    """Its forward runs without gradients although it is training."""
    compiled: bool = False


def may_be_in_region() -> bool:
    """False under a plain no_grad or inference_mode, which need no search."""
    if torch.is_grad_enabled() or _C._current_graph_task_id() != -1:
        return True
    return not _C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def _checkpoint_region(frame: types.FrameType) -> Region | None:
    for local in frame.f_locals.values():
        if type(local) is _CheckpointFrame:
            return Region(local, frame.f_code.co_name == "unpack_hook", reentrant=False)
        if isinstance(local, types.GeneratorType) and local.gi_frame is not None:
            return _checkpoint_region(local.gi_frame)
    return None


def _function_region(frame: types.FrameType, callee: types.FrameType) -> Region | None:
    context = frame.f_locals.get("self")
    replaying = isinstance(context, _Context)
    if not replaying:
        first = next(iter(callee.f_locals.values()), None)
        candidates = (first, *callee.f_locals.get("args", ())[:1], callee.f_locals.get("ctx"))
        context = next((each for each in candidates if isinstance(each, _Context)), None)
    function = frame.f_locals.get("cls") or getattr(context, "_forward_cls", None)
    module = getattr(function, "__module__", "")
    if function is None or module.startswith("torch._library") or "Generated" in function.__name__:
        return None  # a custom op, which never runs its forward again
    if context is None:  # a forward with setup_context is not given one
        return (
            Region(function, False, True) if _any_needs_gradient(frame.f_locals["args"]) else None
        )
    if not context.next_functions:
        return None  # applied under no_grad
    compiled = module.startswith("torch._functorch")
    return Region(context, replaying, reentrant=not compiled, compiled=compiled)


def _any_needs_gradient(values: tuple[object, ...]) -> bool:
    return any(isinstance(value, torch.Tensor) and value.requires_grad for value in values)


def enclosing_regions(boundary_module: str) -> tuple[list[Region], int]:
    """The regions on the stack, innermost first, and how many lie inside `boundary_module`."""
    regions: list[Region] = []
    inside = None
    callee = sys._getframe()
    while (frame := callee.f_back) is not None:
        module, region = frame.f_globals.get("__name__"), None
        if module == boundary_module and inside is None:
            inside = len(regions)
        elif module == "torch.utils.checkpoint":
            region = _checkpoint_region(frame)
        elif module == "torch.autograd.function" and frame.f_code.co_name.startswith("apply"):
            region = _function_region(frame, callee)
        if region is not None:
            regions.append(region)
            if region.replaying:
                break  # beyond this is the backward pass
        callee = frame
    return regions, inside or 0
