"""The kind of an attention call: all that choosing a backend depends on."""

from __future__ import annotations

from typing import Literal, NamedTuple

MaskKind = Literal["none", "padding", "dense"]
HALF = ("float16", "bfloat16")


class Call(NamedTuple):
    """It holds no lengths, so a new length needs no new choice. None is "not known yet"."""

    dtypes: tuple[str, str, str] | None = None
    """Of query, key and value, after autocast."""
    head_dim: int | None = None
    mask: MaskKind = "none"
    training: bool = False
    dropout: float = 0.0
    causal: bool = False
    mask_gradient: bool = False
    deterministic: bool = False
    autocast: bool = False
    long: bool = False
    """Enough queries and keys to repay quantising them."""
    device: tuple[str, int | None] = ("cpu", None)


def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")
