"""attnsel.provide: putting our functions into `sys.modules` under the packages' names.

A provided module is a new one, with the real module's other names if that loads. The real module
is not changed, so its kernels stay available to attnsel's own backends.
"""

from __future__ import annotations

import functools
import importlib.machinery
import importlib.util
import sys
import types
from typing import NamedTuple, NoReturn

import torch

from attnsel.adapters import real_modules
from attnsel.core import names
from attnsel.core.import_hook import Execute, ImportHook
from attnsel.integrations.provided import (
    attn_bias,
    bert_padding,
    finder,
    flash_attn,
    rotary,
    sageattention,
    xformers,
)
from attnsel.routing import discovery
from attnsel.routing.packages import FUNCTIONS


class _Module(NamedTuple):
    replaced: dict[str, object]
    missing: dict[str, object]
    """Names that programs import, for when the real module does not load or lacks them."""


def _of(module: types.ModuleType, *members: str) -> dict[str, object]:
    return {name: getattr(module, name) for name in members}


_FLASH = _of(
    flash_attn,
    *("flash_attn_func", "flash_attn_qkvpacked_func", "flash_attn_kvpacked_func"),
    *("flash_attn_varlen_func", "flash_attn_varlen_qkvpacked_func"),
    "flash_attn_varlen_kvpacked_func",
)
_FLASH_FORWARD = _of(flash_attn, "_flash_attn_forward", "_flash_attn_varlen_forward")
_FLASH_OTHERS = _of(flash_attn, "flash_attn_with_kvcache", "_flash_attn_backward") | {
    "_wrapped_flash_attn_forward": flash_attn._flash_attn_forward,
    "_wrapped_flash_attn_backward": flash_attn._flash_attn_backward,
}
_PADDING = _of(bert_padding, "unpad_input", "pad_input", "index_first_axis", "index_put_first_axis")
_SAGE = _of(
    sageattention,
    *("sageattn", "sageattn_varlen", "sageattn_qk_int8_pv_fp16_triton"),
    *("sageattn_qk_int8_pv_fp16_cuda", "sageattn_qk_int8_pv_fp8_cuda_sm90"),
) | {"sageattn_qk_int8_pv_fp8_cuda": sageattention.sageattn_qk_int8_pv_fp16_cuda}
_XFORMERS = _of(xformers, "memory_efficient_attention", "memory_efficient_attention_forward")
_BIASES = _of(attn_bias, "AttentionBias", *xformers.MASKS, "LowerTriangularMaskWithTensorBias")
_XFORMERS_OTHERS = _BIASES | {"unbind": torch.unbind} | dict.fromkeys(xformers.OPS, (None, None))

# Parents first. Programs choose a flash_attn signature by its version, so that is ours too.
_MODULES = {
    "flash_attn": _Module(_FLASH | {"__version__": flash_attn.VERSION}, _FLASH_OTHERS),
    "flash_attn.flash_attn_interface": _Module(_FLASH | _FLASH_FORWARD, _FLASH_OTHERS),
    "flash_attn.bert_padding": _Module(_PADDING, {}),
    "sageattention": _Module(_SAGE, {"__version__": sageattention.VERSION}),
    "sageattention.core": _Module(_SAGE, {}),
    "xformers": _Module({}, {"__version__": xformers.VERSION}),
    "xformers.ops": _Module(_XFORMERS, _XFORMERS_OTHERS),
    "xformers.ops.fmha": _Module(_XFORMERS, _XFORMERS_OTHERS),
    "xformers.ops.fmha.attn_bias": _Module({}, _BIASES),
}
_VERSIONS = {"flash_attn": flash_attn, "sageattention": sageattention, "xformers": xformers}
_IF_ABSENT: dict[str, finder.Members] = {
    "flash_attn.layers.rotary": _of(rotary, "apply_rotary_emb", "rotate_half")
    | {"apply_rotary_emb_func": rotary.apply_rotary_emb},
    "flash_attn.ops.triton.rotary": _of(rotary, "apply_rotary"),
}


def _no_attribute(module: str, name: str) -> NoReturn:
    raise AttributeError(finder.lacks(f"{module}.{name}"))


def _trust_flash_attn(execute: Execute, module: types.ModuleType) -> None:
    """transformers also asks for a GPU, which the provided functions do not need."""
    execute(module)
    vars(module)["is_flash_attn_2_available"] = lambda *_, **__: True


def _folders(name: str) -> list[str]:
    """The real package's, so that its other submodules import even if its kernels do not."""
    parent = name.rpartition(".")[0]
    if parent:
        spec = importlib.machinery.PathFinder.find_spec(name, sys.modules[parent].__path__)
    else:
        spec = importlib.util.find_spec(name)
    return list((spec and spec.submodule_search_locations) or ())


def _install(name: str, real: types.ModuleType | None) -> None:
    module, (replaced, missing) = types.ModuleType(name), _MODULES[name]
    vars(module).update(missing | (vars(real) if real else {}) | replaced)
    if real is None:
        vars(module)["__getattr__"] = functools.partial(_no_attribute, name)
        module.__spec__ = importlib.machinery.ModuleSpec(name, None, is_package=True)
        module.__path__ = _folders(name)
    else:
        vars(module)["__getattr__"] = functools.partial(getattr, real)
    sys.modules[name] = module
    parent, _, child = name.rpartition(".")
    if parent:
        setattr(sys.modules[parent], child, module)


def provide(*packages: str) -> None:
    """Make the attention functions of these packages call attnsel, installed or not.

    The packages are "flash_attn", "sageattention" and "xformers". Call this before the model's
    code is imported. The functions follow their layer's backend, and otherwise use "auto".
    """
    wanted = names.parse_packages(packages)
    new = [n for n in _MODULES if n.partition(".")[0] in wanted and not real_modules.is_hidden(n)]
    if "flash_attn" in new:
        real_modules.try_import("xformers.ops")  # it takes flash_attn's kernels as it loads
    for name, real in {name: real_modules.hide(name) for name in new}.items():
        _install(name, real)
        discovery.add_attention_names(n for n in _MODULES[name].replaced if n.startswith(FUNCTIONS))
    for package in (each for each in wanted if each in new):
        sys.meta_path.insert(0, finder.Versions(package, _VERSIONS[package].VERSION))
        sys.meta_path.append(finder.OtherModules(package, _IF_ABSENT))
    if "flash_attn" in new:
        is_wanted = "transformers.utils.import_utils".__eq__
        sys.meta_path.insert(0, ImportHook(is_wanted, _trust_flash_attn))
