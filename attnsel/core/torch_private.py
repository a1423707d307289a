"""Every use of torch's private names, so that a new torch release can break only this file."""

from __future__ import annotations

import contextlib
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch._dynamo.utils
import torch.nn.functional as F
import torch.utils.checkpoint
from torch._dynamo.eval_frame import OptimizedModule, skip_code
from torch._subclasses.fake_tensor import is_fake
from torch.utils._python_dispatch import _disable_current_modes

_C: Any = torch._C
_aten = torch.ops.aten

# Unlike torch.nn.attention.sdpa_kernel, these pick a kernel without touching process-wide flags.
cudnn_attention = torch._scaled_dot_product_cudnn_attention
efficient_attention = torch._scaled_dot_product_efficient_attention
flash_attention = torch._scaled_dot_product_flash_attention
packed_flash_attention = _aten._flash_attention_forward
cpu_flash_attention = torch._scaled_dot_product_flash_attention_for_cpu
math_attention = torch._scaled_dot_product_attention_math

SDPA = _C._nn.scaled_dot_product_attention  # the original, whoever has patched `F`
ATEN_SDPA = _aten.scaled_dot_product_attention
ATEN_SDPA_OVERLOAD = ATEN_SDPA.default
CompiledModule = OptimizedModule
is_being_traced = is_fake
is_batched = _C._functorch.is_functorch_wrapped_tensor


def sdpa_uses_math(*arguments: Any, **options: Any) -> bool:
    return torch._fused_sdp_choice(*arguments, **options) == 0


def sdpa_uses_cudnn(*arguments: Any, **options: Any) -> bool:
    return torch._fused_sdp_choice(*arguments, **options) == 3


def sdpa_switches() -> tuple[bool, bool, bool]:
    """Whether the user leaves flash, efficient and cuDNN on, without torch's slower wrappers."""
    return (
        _C._get_flash_sdp_enabled(),
        _C._get_mem_efficient_sdp_enabled(),
        _C._get_cudnn_sdp_enabled(),
    )


def wants_repeatable_results() -> bool:
    return bool(_C._get_deterministic_algorithms() or _C._get_cudnn_deterministic())


def is_transforming() -> bool:
    """Under torch.func or torch.jit.trace."""
    return _C._functorch.peek_interpreter_stack() is not None or _C._is_tracing()


def is_plain(tensor: torch.Tensor) -> bool:
    """It holds its own values, and no tracer or function transform is watching."""
    ordinary = type(tensor) in (torch.Tensor, torch.nn.Parameter)
    return ordinary and not tensor.is_meta and not is_transforming()


def is_watched(tensor: torch.Tensor) -> bool:
    return not is_plain(tensor) or _C._len_torch_dispatch_stack() > 0


def version_of(tensor: torch.Tensor) -> int | None:
    """It rises with each change in place. None where a change could go uncounted."""
    if not is_plain(tensor) or tensor.is_inference():
        return None
    shared_with_numpy = tensor.is_cpu and not tensor.untyped_storage().resizable()
    return None if shared_with_numpy else tensor._version


def current_stream(tensor: torch.Tensor) -> int:
    """A number for the stream that its device's ops now go to, without torch's slower wrapper."""
    return _C._cuda_getCurrentRawStream(tensor.device.index) if tensor.is_cuda else 0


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


_everywhere: list[torch.library.Library] = []


def is_catching_everywhere() -> bool:
    return bool(_everywhere)


def catch_everywhere(
    eager: Callable[..., torch.Tensor], traced: Callable[..., torch.Tensor]
) -> None:
    """For good, in every thread. Dynamo traces `traced` in the place of SDPA."""
    from torch._dynamo.variables import TorchInGraphFunctionVariable, UserFunctionVariable

    def kernel(*args: Any, **kwargs: Any) -> Any:
        if _C._dispatch_tls_is_dispatch_key_excluded(_KEY) or not is_plain(args[0]):
            composite = _C.DispatchKey.CompositeImplicitAutograd
            return ATEN_SDPA_OVERLOAD._op_dk(composite, *args, **kwargs)
        return eager(*args, **kwargs)

    def inlining(function: Any) -> Callable[..., object]:
        return lambda _, tx, *args, **kwargs: UserFunctionVariable(function).call_function(
            tx, list(args), kwargs
        )

    _everywhere.append(torch.library.Library("aten", "IMPL"))
    for device in ("CPU", "CUDA", "MPS", "XPU"):
        for key in (device, f"Autograd{device}"):
            _everywhere[0].impl("scaled_dot_product_attention", kernel, key)
    handlers = TorchInGraphFunctionVariable._get_handlers()
    handlers |= dict.fromkeys((SDPA, ATEN_SDPA, ATEN_SDPA_OVERLOAD), inlining(traced))
    handlers[F.multi_head_attention_forward] = inlining(multi_head_attention_body)


# ---- Catching SDPA in compiled code, through a TorchFunctionMode ----


def _call(function: Callable[..., object], *args: object) -> object:
    return function(*args)


# Dynamo rejects pushing a mode inside a compiled checkpoint, although the pop follows.
# torch 2.7 has no way round that, and breaks the graph there.
unchecked: Any = getattr(
    torch._dynamo.utils, "_disable_side_effect_safety_checks_for_current_subtracer", _call
)


def is_compiling_frames() -> bool:
    """Whether Dynamo will compile the next Python call. torch 2.7's own getter corrupts memory."""
    callback = _C._dynamo.eval_frame.set_eval_frame(None)
    _C._dynamo.eval_frame.set_eval_frame(callback)
    return callback is not None


skip_code(is_compiling_frames.__code__)


function_modes = _C._len_torch_function_stack


def has_mode(kind: type) -> bool:
    """Ours is always at the bottom."""
    depth = torch._C._len_torch_function_stack()
    return depth > 0 and isinstance(torch._C._get_function_stack_at(0), kind)


def _replace_bottom_mode(mode: object, is_replaced: Callable[[object], bool]) -> object:
    modes = [
        torch._C._pop_torch_function_stack() for _ in range(torch._C._len_torch_function_stack())
    ]
    replaced = modes.pop() if modes and is_replaced(modes[-1]) else None
    for each in ([] if mode is None else [mode]) + modes[::-1]:
        torch._C._push_on_torch_function_stack(each)
    return replaced


def insert_mode(mode: object) -> object:
    """Put `mode` last in line, so that other modes win, in the place of another of its class."""
    return _replace_bottom_mode(mode, lambda bottom: isinstance(bottom, type(mode)))


def remove_mode(outer: object) -> None:
    """`outer` is what `insert_mode` returned."""
    _replace_bottom_mode(outer, lambda _: True)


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


def autocasting(
    device_type: str, dtype: torch.dtype | None = None
) -> contextlib.AbstractContextManager[object]:
    return contextlib.nullcontext() if dtype is None else torch.autocast(device_type, dtype)


@contextlib.contextmanager
def autograd_inside_op() -> Iterator[None]:
    """Record a graph inside a custom op, where torch has switched autograd off."""
    excluded = _C._dispatch_tls_local_exclude_set()
    for name in ("AutogradFunctionality", "AutogradOther", "ADInplaceOrView"):
        excluded = excluded.remove(getattr(_C.DispatchKey, name))
    included = _C._dispatch_tls_local_include_set()
    with _C._ForceDispatchKeyGuard(included, excluded), torch.enable_grad():
        yield


def without_dispatch_modes() -> contextlib.AbstractContextManager[object]:
    """Hide ops from a selective checkpoint or a FLOP counter, which would save or count them."""
    return _disable_current_modes() if _C._len_torch_dispatch_stack() else contextlib.nullcontext()


# ---- Finding the checkpoints around a call ----

_CheckpointFrame = torch.utils.checkpoint._CheckpointFrame
_Context = torch.autograd.function.BackwardCFunction


class Region(NamedTuple):
    """Code that backward may run again: a checkpoint, or an autograd.Function."""

    marker: object
    """The same object in the forward and in the replay, or None if there is no such object."""
    replaying: bool
    reentrant: bool
    """Its forward runs without gradients although it is training."""
    compiled: bool = False


def may_be_in_region() -> bool:
    """False under a plain no_grad or inference_mode, which need no search."""
    if torch.is_grad_enabled() or _C._current_graph_task_id() != -1:
        return True
    return not _C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


_hooks = torch.nn.modules.module


def is_bare_sampling_call(module: torch.nn.Module) -> bool:
    """Calling it would only call its forward, with no gradient, checkpoint, hook or mode."""
    return not (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._compiled_call_impl
        or _hooks._global_forward_hooks
        or _hooks._global_forward_pre_hooks
        or function_modes()
        or _C.is_grad_enabled()
        or not (_C._is_fwd_grad_enabled() or _C.is_inference_mode_enabled())
    )


def _checkpoint_region(frame: types.FrameType) -> Region | None:
    for local in frame.f_locals.values():
        if type(local) is _CheckpointFrame:
            return Region(local, frame.f_code.co_name == "unpack_hook", reentrant=False)
        if isinstance(local, types.GeneratorType) and local.gi_frame is not None:
            return _checkpoint_region(local.gi_frame)
    return None


def _may_be_function_method(code: types.CodeType) -> bool:
    """`Function.apply` has no Python frame in newer torch, so its static methods are sought."""
    first = code.co_varnames[0] if code.co_argcount else ""
    return first == "ctx" or (code.co_name in ("forward", "backward") and first != "self")


def _function_region(frame: types.FrameType) -> Region | None:
    if str(frame.f_globals.get("__name__")).startswith("torch._library"):
        return None  # a custom op, which never runs its forward again
    arguments = [
        frame.f_locals.get(n) for n in frame.f_code.co_varnames[: frame.f_code.co_argcount]
    ]
    context: Any = arguments[0] if arguments else None
    if not isinstance(context, _Context):  # a forward with setup_context is not given one
        in_function = not _C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()
        training = any(isinstance(x, torch.Tensor) and x.requires_grad for x in arguments)
        return Region(None, replaying=False, reentrant=True) if in_function and training else None
    if not context.next_functions:
        return None  # applied under no_grad
    function = context._forward_cls  # type: ignore[attr-defined]
    compiled = function.__module__.startswith("torch._functorch")
    return Region(context, _C._current_autograd_node() is context, not compiled, compiled)


def enclosing_regions(boundary_module: str) -> tuple[list[Region], int]:
    """The regions on the stack, innermost first, and how many lie inside `boundary_module`."""
    regions: list[Region] = []
    inside = None
    frame: types.FrameType | None = sys._getframe(1)
    while frame is not None:
        module, region = frame.f_globals.get("__name__"), None
        if module == boundary_module:
            inside = len(regions) if inside is None else inside
        elif _may_be_function_method(frame.f_code):
            region = _function_region(frame)
        elif module == "torch.utils.checkpoint":
            region = _checkpoint_region(frame)
        if region is not None:
            regions.append(region)
            if region.replaying:
                break  # beyond this is the backward pass
        frame = frame.f_back
    return regions, inside or 0
