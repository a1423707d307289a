"""The names of backends and packages, and reading them as users write them. Needs no torch."""

from __future__ import annotations

import enum
import re
from collections.abc import Iterable, Mapping

from attnsel.core.errors import UsageError, nearest
from attnsel.core.sparse import Sparse

VARIABLE = "ATTNSEL_BACKEND"
AUTOMATIC = ("auto", "fast", "fast_train")
ALIASES: dict[str, tuple[str, ...]] = {
    "auto": (),
    "fast": (),
    "sdpa": ("native", "torch", "pytorch", "sdp"),
    "cudnn": ("_native_cudnn", "sdpa_cudnn", "cudnn_attention"),
    "efficient": ("_native_efficient", "sdpa_efficient", "efficient_attention", "mem_efficient"),
    "math": ("_native_math", "sdpa_math"),
    "fp32": ("float32",),
    "flash": (
        "flash_attn", "flash2", "fa2", "flash_attention", "flash_attention_2", "flash_varlen",
    ),
    "sdpa_flash": ("_native_flash",),
    "flash3": ("fa3", "flash_attn_3", "flash_attention_3", "_flash_varlen_3"),
    "flash4": ("fa4", "flash_attn_4", "flash_attention_4"),
    "xformers": (),
    "sage": ("sageattn", "sage_attention", "sage_varlen"),
    "int8": (),
    "int8_fp8": (),
    "int8_full": (),
    "int8_train": (),
    "fast_train": (),
    "sparse": (),
    "kitchen": ("comfy_kitchen", "comfy_kitchen_int8"),
    "flex": ("flex_attention",),
    "sage3": ("sageattn3", "sage_attention_3", "sageattn3_blackwell", "sage_blackwell_hub"),
    **{
        f"sage_{each}": (f"_sage_qk_int8_pv_{each}", f"sageattn_qk_int8_pv_{each}")
        for each in ("fp16_triton", "fp16_cuda", "fp8_cuda", "fp8_cuda_sm90")
    },
}  # fmt: skip
# What diffusers, OneTrainer and ComfyUI store. A Hub name means the installed package's kernel.
STORED_NAMES = {
    "sdpa": ("split", "sub_quad"),
    "flash": ("flash_hub", "flash_varlen_hub", "flash_split"),
    "flash3": ("_flash_3_hub", "_flash_3_varlen_hub"),
    "flash4": ("flash_4_hub",),
    "sage": ("sage_hub",),
}
NO_ADAPTER = {
    "_native_npu": "sdpa",
    "_native_xla": "sdpa",
    "aiter": "flash",
    "aiter_fa2_hub": "flash",
    "aiter_sage_hub": "sage",
    "comfy_kitchen_sol": "sparse",
}
"""Their other names, each with what to use instead."""
PROVIDED = ("flash_attn", "sageattention", "xformers")
"""The packages that attnsel can stand in for."""
_IGNORED = re.compile(r"""[\s_"'-]""")


def spelling(text: str) -> str:
    return _IGNORED.sub("", text).lower()


def is_blank(text: str) -> bool:
    return not text or not spelling(text)


def _by_spelling(aliases: Mapping[str, tuple[str, ...]]) -> dict[str, str]:
    return {spelling(each): name for name in aliases for each in (name, *aliases[name])}


BUILT_IN = _by_spelling(ALIASES) | _by_spelling(STORED_NAMES)


def _canonical(text: str, known: Mapping[str, str], origin: str) -> str:
    name = known.get(spelling(text))
    if name is None:
        for stored, other in NO_ADAPTER.items():
            if spelling(stored) == spelling(text):
                raise UsageError(f"attnsel has no adapter for {stored}{origin}. Use {other!r}.")
        guess = nearest(spelling(text), known)
        hint = f" Did you mean {known[guess]!r}?" if guess else ""
        choices = ", ".join(dict.fromkeys(known.values()))
        raise UsageError(
            f"Unknown backend {text.strip()!r}{origin}.{hint} Choose from {choices}. "
            "A kernel that only another program has can be added with attnsel.register_backend."
        )
    return name


def parse(choice: object, known: Mapping[str, str], origin: str = "") -> tuple[str, ...]:
    """Canonical names from a name, names with commas, an enum member, or a list of those."""
    texts = []
    for item in choice if isinstance(choice, list | tuple) else [choice]:
        item = "sparse" if isinstance(item, Sparse) else item
        if not isinstance(item, str | enum.Enum):
            raise UsageError(
                f"A backend is a name such as 'auto' or a list of names, not {item!r}."
            )
        texts += [item.name] if isinstance(item, enum.Enum) else item.split(",")
    names = [_canonical(text, known, origin) for text in texts if spelling(text)]
    if not names:
        raise UsageError(f"No backend is named{origin}. Give one, such as 'auto'.")
    return tuple(dict.fromkeys(names))


def parse_packages(texts: Iterable[object]) -> tuple[str, ...]:
    """The packages to provide, from names that may hold commas."""
    known, choices = {spelling(each): each for each in PROVIDED}, ", ".join(PROVIDED)
    found = []
    for text in texts:
        for word in filter(spelling, text.split(",")) if isinstance(text, str) else [text]:
            name = known.get(spelling(word)) if isinstance(word, str) else None
            if name is None:
                raise UsageError(f"attnsel cannot provide {word!r}. Choose from {choices}.")
            found.append(name)
    if not found:
        raise UsageError(f"No package is named to provide. Choose from {choices}.")
    return tuple(dict.fromkeys(found))
