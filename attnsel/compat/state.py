"""What surrounds a call in this thread: tracers, transforms, modes and autocast."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode

from attnsel.compat.intercept import not_intercepting
from attnsel.compat.names import private, required, without_modes
from attnsel.core import spec

_PLAIN = (torch.Tensor, torch.nn.Parameter)
_nothing = contextlib.nullcontext

# Where one of these is missing, its fallback is the cautious answer or the public spelling.
is_transforming = private("_C._are_functorch_transforms_active", lambda: True)
_is_wrapped = private("_C._functorch.is_functorch_wrapped_tensor", lambda _: True)
_transforms = private("_C._functorch.get_interpreter_stack", tuple)
_without_transforms = private(
    "_functorch.pyfunctorch.temporarily_clear_interpreter_stack", _nothing
)
is_jit_tracing = private("_C._get_tracing_state", torch.jit.is_tracing)  # type: ignore[attr-defined]
dispatch_modes = private("_C._len_torch_dispatch_stack", lambda: 1)
is_fake = private("_subclasses.fake_tensor.is_fake", lambda x: type(x) not in _PLAIN)
_fx_mode = private("fx.experimental.proxy_tensor.get_proxy_mode")
is_any_autocast_enabled = private("_C._is_any_autocast_enabled", lambda: True)
mark_static = private("_dynamo.mark_static_address", lambda tensor, guard: None)
is_inside_compiler = private("_guards.CompileContext.try_get", lambda: None)
stream_of_gpu = private(
    "_C._cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream
)


@contextlib.contextmanager
def _public_without_autocast() -> Iterator[None]:
    device = torch.accelerator.current_accelerator() or torch.device("cpu")
    with torch.autocast("cpu", enabled=False), torch.autocast(device.type, enabled=False):
        yield


without_autocast = private("_C._DisableAutocast", _public_without_autocast)


def autocast_dtype(device_type: str) -> torch.dtype | None:
    if device_type != "meta" and torch.is_autocast_enabled(device_type):
        return torch.get_autocast_dtype(device_type)
    return None


def is_in_dual_level() -> bool:
    """Forward-mode AD is on, as under `torch.func.jvp`."""
    return bool(getattr(forward_ad, "_current_level", 0) >= 0)


def is_exporting() -> bool:
    """Before torch 2.10, the public getter is also true under torch.compile."""
    return bool(getattr(torch.compiler, "_is_exporting_flag", False))


def _has_higher_derivatives(tensors: tuple[torch.Tensor, ...]) -> bool:
    if not is_transforming():
        return any(forward_ad.unpack_dual(x).tangent is not None for x in tensors)
    kinds = [each.key().name for each in _transforms() or ()]
    return is_in_dual_level() or kinds.count("Grad") > 1


def _why_opaque(tensors: tuple[torch.Tensor, ...]) -> str:
    subclasses = [x for x in tensors if type(x) not in _PLAIN]
    if any(map(is_fake, tensors if is_transforming() else subclasses)):
        return spec.FAKE
    if any(x.is_nested for x in tensors):
        return spec.NESTED
    if any(hasattr(x, "device_mesh") for x in subclasses):
        return spec.DTENSOR
    if _has_higher_derivatives(tensors):
        return spec.HIGHER_ORDER
    if is_jit_tracing():
        return spec.JIT_TRACER
    if dispatch_modes() and _fx_mode() is not None:
        return spec.TRACER
    return spec.TRANSFORM if is_transforming() else spec.SUBCLASS if subclasses else ""


def why_opaque(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor | None
) -> str:
    """Why these cannot be treated as plain values, or nothing if they can."""
    if type(query) is type(key) is type(value) is torch.Tensor and not (
        (mask is not None and type(mask) is not torch.Tensor)
        or query.is_nested
        or is_transforming()
        or is_jit_tracing()
        or dispatch_modes()
        or getattr(forward_ad, "_current_level", 0) >= 0
    ):
        return ""
    return _why_opaque((query, key, value) if mask is None else (query, key, value, mask))


def is_batched(tensor: torch.Tensor) -> bool:
    """Under vmap, where a tensor has no one value."""
    vmaps = (each.key().name == "Vmap" for each in _transforms() or ())
    return any(vmaps) and bool(_is_wrapped(tensor))


def is_capturing(device: torch.device) -> bool:
    """A CUDA graph is being captured, which will be replayed with other values."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


_sleep = private("cuda._sleep", lambda cycles: None)


def keep_gpu_busy(seconds: float) -> None:
    """For about that long, without waiting."""
    _sleep(int(seconds * 2e9))


current_gpu = private("_C._cuda_getDevice", torch.cuda.current_device)


def current_stream(device: torch.device) -> int:
    return stream_of_gpu(device.index) if device.type == "cuda" else 0


def without_dispatch_modes() -> contextlib.AbstractContextManager[object]:
    """Hide ops from a selective checkpoint or a FLOP counter, which would save or count them."""
    return without_modes() if dispatch_modes() else _nothing()


@contextlib.contextmanager
def _suspended(get: Callable[[], Any], put: Callable[[Any], object]) -> Iterator[None]:
    before = get()
    put(None)
    try:
        yield
    finally:
        put(before)


def without_jit_trace() -> contextlib.AbstractContextManager[None]:
    """Under torch.jit.trace, sizes are tensors. Here they are integers again."""
    if not is_jit_tracing():
        return _nothing()
    return _suspended(required("_C._get_tracing_state"), required("_C._set_tracing_state"))


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    """Run attnsel's own probes and timings unseen by whatever surrounds the user's call."""
    # A profile function would distort timings. cProfile's cannot be put back, and is left on.
    profiled = callable(sys.getprofile())
    with (
        _suspended(sys.getprofile, sys.setprofile) if profiled else _nothing(),
        without_jit_trace(),
        _without_transforms() if is_transforming() else _nothing(),
        without_dispatch_modes(),
        not_intercepting(),
        without_autocast(),
        torch.inference_mode(False),
        torch.no_grad(),
    ):
        yield


@contextlib.contextmanager
def compiler_inside_op() -> Iterator[None]:
    """Give torch.compile back the dispatch keys that torch switches off inside a custom op."""
    with without_dispatch_modes():
        included = required("_C._dispatch_tls_local_include_set")()
        with (
            required("_C._ForceDispatchKeyGuard")(included, included - included),
            not_intercepting(),  # FlexAttention's op has no kernel for that key
            without_autocast(),
            # A backward that reuses its saved tensors' memory fails under retain_graph=True.
            required("_functorch.config.patch")(donated_buffer=False),
        ):
            yield


def allow_retaining(output: torch.Tensor) -> None:
    """Of code compiled in `compiler_inside_op`. torch takes "no list" for some donated buffers."""
    metadata = getattr(getattr(output.grad_fn, "_forward_cls", None), "metadata", None)
    if metadata is not None and metadata.bw_donated_idxs is None:
        metadata.bw_donated_idxs = []


@contextlib.contextmanager
def autograd_inside_op() -> Iterator[None]:
    """Record a graph even inside a custom op, where torch has switched autograd off."""
    excluded = required("_C._dispatch_tls_local_exclude_set")()
    keys = required("_C.DispatchKey")
    for name in ("AutogradFunctionality", "AutogradOther", "ADInplaceOrView"):
        excluded = excluded.remove(getattr(keys, name))
    included = required("_C._dispatch_tls_local_include_set")()
    with required("_C._ForceDispatchKeyGuard")(included, excluded), torch.enable_grad():
        yield


@contextlib.contextmanager
def recomputing(device_type: str, autocast: torch.dtype | None) -> Iterator[None]:
    """Inside a backward: record a graph, under the autocast that the forward had."""
    casting = torch.autocast(device_type, autocast) if autocast else _nothing()
    with torch.enable_grad(), without_autocast(), casting:
        yield


def process_group(name: str) -> object:
    """Compiled code can pass a group only by its name."""
    return required("distributed.distributed_c10d._resolve_process_group")(name)


def random_state(device: torch.device) -> torch.Tensor:
    if device.type == "cpu":
        return torch.get_rng_state()
    return torch.get_device_module(device).get_rng_state(device)  # type: ignore[no-any-return]


def set_random_state(device: torch.device, state: torch.Tensor) -> None:
    if device.type == "cpu":
        return torch.set_rng_state(state)
    torch.get_device_module(device).set_rng_state(state, device)


class RefusingToDraw(TorchDispatchMode):
    """For a probe of someone's code. Putting the random state back would affect other threads."""

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.nondeterministic_seeded in op.tags and "attention" not in op.name():
            raise RuntimeError(f"it draws random numbers, in {op}.")
        return op(*args, **kwargs or {})
