"""CallSpec: the one hashable description of an attention call."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple

MaskKind = Literal["none", "padding", "dense"]
Shape = tuple[int, ...]
HALF = ("float16", "bfloat16")

# Why attnsel cannot treat a call's tensors as plain values. Reports and errors show these words.
TRANSFORM = "a torch.func transform"
HIGHER_ORDER = "forward-mode or nested differentiation"
TRACER = "a tracer"
JIT_TRACER = "a tracer of torch.jit"
FAKE = "fake tensors"
SUBCLASS = "a tensor subclass"
NESTED = "a nested tensor"
DTENSOR = "a DTensor"


def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


class PaddingSpec(NamedTuple):
    """The form of padding that has been read, without its lengths."""

    samples: int
    """How many samples have keys of their own: 1 if all keep the same."""
    holes: bool
    keys_per_kept_key: int
    """To the nearest power of two."""


class MaskSpec(NamedTuple):
    kind: MaskKind
    """As far as is known: a mask that has not been read is judged by its shape and dtype."""
    shape: Shape = ()
    dtype: Any = None
    empty_rows: bool = False
    """Some query may see no key."""
    gradient: bool | None = False
    """None in a reentrant checkpoint's first pass, where no tensor shows that it needs one."""
    readable: bool = False
    """Its values could be read, and have not been."""
    padding: PaddingSpec | None = None


class Switches(NamedTuple):
    """torch's process-wide settings for SDPA, as `sdpa_kernel` leaves them."""

    flash: bool = True
    efficient: bool = True
    cudnn: bool = True
    math: bool = True
    cudnn_deterministic: bool = False
    priority: tuple[int, ...] = ()


class CallSpec(NamedTuple):
    """Everything that a Plan depends on. The defaults stand for "not known yet", as in `check`."""

    query_shape: Shape = ()  # [B, H, Sq, D]
    key_shape: Shape = ()  # [B, Hkv, Sk, D]
    value_shape: Shape = ()  # [B, Hkv, Sk, Dv]
    query_strides: Shape = ()
    key_strides: Shape = ()
    value_strides: Shape = ()
    misaligned_start: bool = False
    query_dtype: Any = None  # before autocast
    key_dtype: Any = None
    value_dtype: Any = None
    device: Any = None
    on_one_device: bool = True
    mask: MaskSpec | None = None
    mask_read: bool = False
    """The call came with a mask whose values were read. `mask` is what is left of it."""
    reshaped: bool = False
    """The call came in a form that torch runs on its math kernel, such as 3-D tensors."""
    dropout: float = 0.0
    causal: bool = False
    positive_scale: bool = True
    return_lse: bool = False
    training: bool = False
    autocast: Any = None
    """The dtype that autocast casts to."""
    deterministic: bool = False
    switches: tuple[Any, ...] = ()
    """The fields of `Switches`, or nothing where they cannot matter."""
    opaque: str = ""
    """One of the reasons at the top of this file, or nothing for plain tensors."""

    @property
    def shapes(self) -> tuple[Shape, ...]:
        return (self.query_shape, self.key_shape, self.value_shape) if self.query_shape else ()

    @property
    def strides(self) -> tuple[Shape, ...]:
        return self.query_strides, self.key_strides, self.value_strides

    @property
    def dtypes(self) -> tuple[Any, ...]:
        return (self.query_dtype, self.key_dtype, self.value_dtype) if self.query_dtype else ()

    @property
    def cast_dtypes(self) -> tuple[str, ...]:
        """The names of the dtypes of query, key and value, after autocast."""
        cast = self.autocast and dtype_name(self.autocast)
        names = map(dtype_name, self.dtypes)
        return tuple(cast if cast and name != "float64" else name for name in names)

    @property
    def head_dim(self) -> int:
        return max((shape[3] for shape in self.shapes), default=0)

    @property
    def queries(self) -> int:
        return self.query_shape[2]

    @property
    def keys(self) -> int:
        return self.key_shape[2]

    @property
    def grouped(self) -> bool:
        return self.query_shape[1] != self.key_shape[1]

    @property
    def scores(self) -> int:
        """The number of elements in the whole score matrix."""
        return self.query_shape[0] * self.query_shape[1] * self.queries * self.keys

    @property
    def operations(self) -> int:
        """Floating-point operations in the forward, with nothing masked."""
        return 4 * self.scores * self.head_dim

    @property
    def mask_kind(self) -> MaskKind:
        return "none" if self.mask is None else self.mask.kind

    @property
    def mask_gradient(self) -> bool:
        return self.mask is not None and bool(self.mask.gradient)

    @property
    def has_empty_rows(self) -> bool:
        """Some query may see no key, once any mask and `is_causal` are merged."""
        return self.mask is not None and (self.mask.empty_rows or self.causal)

    @property
    def has_wide_bias(self) -> bool:
        """The mask holds floats of another dtype than q, k and v have after autocast."""
        return self.mask is not None and dtype_name(self.mask.dtype) not in (
            "bool",
            *self.cast_dtypes,
        )

    @property
    def enabled(self) -> Switches:
        return Switches(*self.switches)
