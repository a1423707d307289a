"""torch's means of intercepting SDPA: a dispatch key in eager code, and a mode in compiled code."""

from __future__ import annotations

import contextlib
import functools
import types
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from attnsel.compat import ops
from attnsel.compat.names import private, required

# ---- Eager code: a dispatch key that is on in one thread at a time ----

_KEY_NAME = "TESTING_ONLY_GenericMode"
KEY = private("_C._parse_dispatch_key", lambda name: None)(_KEY_NAME)
set_key = private("_C._dispatch_tls_set_dispatch_key_included")
"""`set_key(KEY, True)` turns interception on in this thread."""
_is_key_excluded = private("_C._dispatch_tls_is_dispatch_key_excluded")
_libraries: list[torch.library.Library] = []  # a library unregisters itself when it is collected


def register_kernel(kernel: Callable[..., torch.Tensor]) -> None:
    """Have `kernel` called in SDPA's place while the key is on."""
    others, aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    others.fallback(torch.library.fallthrough_kernel, _KEY_NAME)
    aten.impl("scaled_dot_product_attention", kernel, _KEY_NAME)
    _libraries.extend((others, aten))


def _exclusion() -> Callable[[], contextlib.AbstractContextManager[None]]:
    if KEY is None:  # then nothing is intercepted
        return contextlib.nullcontext
    keys = private("_C.DispatchKeySet", lambda key: key)(KEY)
    return functools.partial(private("_C._ExcludeDispatchKeyGuard"), keys)


not_intercepting = _exclusion()


def is_interception_suspended() -> bool:
    """Inside `not_intercepting`, which is where attnsel calls other people's code."""
    return KEY is not None and bool(_is_key_excluded(KEY))


def intercept_everywhere(
    eager: Callable[..., torch.Tensor], traced: Callable[..., torch.Tensor]
) -> None:
    """Intercept for good, in every thread. Dynamo traces `traced` in the place of SDPA."""
    user_function = required("_dynamo.variables.UserFunctionVariable")
    handlers = required("_dynamo.variables.TorchInGraphFunctionVariable._get_handlers")()
    is_transforming = required("_C._are_functorch_transforms_active")

    def kernel(query: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        is_plain = type(query) in (torch.Tensor, torch.nn.Parameter) and not is_transforming()
        if is_interception_suspended() or not is_plain:
            return ops.ATEN_SDPA_OVERLOAD.decompose(query, *args, **kwargs)
        return eager(query, *args, **kwargs)

    def inlining(function: Any) -> Callable[..., object]:
        return lambda _, tx, *args, **kwargs: user_function(function).call_function(
            tx, list(args), kwargs
        )

    _libraries.append(torch.library.Library("aten", "IMPL"))
    for device in ("CPU", "CUDA", "MPS", "XPU"):
        for key in (device, f"Autograd{device}"):
            _libraries[-1].impl("scaled_dot_product_attention", kernel, key)
    handlers |= dict.fromkeys((ops.SDPA, ops.ATEN_SDPA, ops.ATEN_SDPA_OVERLOAD), inlining(traced))
    handlers[F.multi_head_attention_forward] = inlining(multi_head_attention_body)


def watch_softmax(note: Callable[[torch.Tensor], None]) -> None:
    """Show `note` the input of each softmax that eager code outside attnsel takes."""
    softmax, is_transforming = (
        torch.ops.aten.softmax.int,
        required("_C._are_functorch_transforms_active"),
    )

    def kernel(scores: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if type(scores) is torch.Tensor and not (is_interception_suspended() or is_transforming()):
            note(scores)
        return softmax.decompose(scores, *args, **kwargs)

    _libraries.append(torch.library.Library("aten", "IMPL"))
    for key in (f"{kind}{device}" for device in ("CPU", "CUDA") for kind in ("", "Autograd")):
        _libraries[-1].impl("softmax.int", kernel, key)


# ---- Compiled code: a TorchFunctionMode ----


def _call(function: Callable[..., object], *args: object) -> object:
    return function(*args)


# Dynamo rejects a side effect inside a compiled checkpoint, even a push that a pop undoes.
# torch 2.7 has no way round that, and breaks the graph there.
unchecked = private("_dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer", _call)
never_compile = private("_dynamo.eval_frame.skip_code", lambda code: None)
CompiledModule = private("_dynamo.eval_frame.OptimizedModule", ())
function_modes = private("_C._len_torch_function_stack")
_mode_at = private("_C._get_function_stack_at")
_pop_mode = private("_C._pop_torch_function_stack")
_push_mode = private("_C._push_on_torch_function_stack")
_set_frame_compiler = private("_C._dynamo.eval_frame.set_eval_frame")


def is_compiling_frames() -> bool:
    """Whether Dynamo will compile the next Python call. torch 2.7's own getter corrupts memory."""
    compiler = _set_frame_compiler(None)
    if compiler is None:
        return False
    _set_frame_compiler(compiler)
    return True


never_compile(is_compiling_frames.__code__)


def bottom_mode() -> Any:
    """Ours is always at the bottom of the stack."""
    return _mode_at(0)


def has_mode(kind: type) -> bool:
    """Whether the bottom mode is a `kind`."""
    return function_modes() > 0 and isinstance(_mode_at(0), kind)


def _replace_bottom_mode(mode: object, is_replaced: Callable[[object], bool]) -> object:
    modes = [_pop_mode() for _ in range(function_modes())]
    replaced = modes.pop() if modes and is_replaced(modes[-1]) else None
    for each in ([] if mode is None else [mode]) + modes[::-1]:
        _push_mode(each)
    return replaced


def insert_mode(mode: object) -> object:
    """Put `mode` last in line, so that other modes win, in the place of another of its class."""
    return _replace_bottom_mode(mode, lambda bottom: isinstance(bottom, type(mode)))


def remove_mode(outer: object) -> None:
    """`outer` is what `insert_mode` returned."""
    _replace_bottom_mode(outer, lambda _: True)


def is_compiled(function: object) -> bool:
    return hasattr(function, "_torchdynamo_orig_callable")


def is_compiled_in_place(module: torch.nn.Module) -> bool:
    return getattr(module, "_compiled_call_impl", None) is not None


def pre_hooks_of(module: torch.nn.Module) -> dict[int, Any]:
    return getattr(module, "_forward_pre_hooks", {})


def plain_name(module_name: str) -> str:
    """A module's name without the parts that torch's wrappers add."""
    wrappers = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")
    return ".".join(part for part in module_name.split(".") if part not in wrappers)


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
