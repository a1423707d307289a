"""CallSpec: an attention call as the planner sees it, in four dims and without its values."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from attnsel.core.sparse import Sparse

MaskKind = Literal["none", "padding", "dense"]
Shape = tuple[int, ...]
# A kernel that skips hidden tiles gets a mask's edges: int32 [B, 1, Sq, 2 * RUNS_IN_A_ROW], which
# holds where each of a row's runs of keys starts and stops.
RUNS_IN_A_ROW = 3
HALF = ("float16", "bfloat16")
TRAINING_COST = 3.5  # of a forward and a backward, in forwards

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


def dim_order(strides: Shape) -> Shape:
    """The dims of a [B, H, S, D] tensor, from the outermost in memory."""
    if 0 in strides:
        return 0, 1, 2, 3
    return *sorted(range(3), key=lambda dim: -strides[dim]), 3


def dense_strides(shape: Shape, order: Shape = ()) -> Shape:
    """Without an order of the dims, those of a contiguous tensor."""
    dims = range(len(shape))
    inner = ((order or dims)[(order or dims).index(dim) + 1 :] for dim in dims)
    return tuple(math.prod(shape[dim] for dim in each) for each in inner)


class PaddingSpec(NamedTuple):
    """The form of padding that has been read, without its lengths."""

    samples: int
    """How many samples have keys of their own: 1 if all keep the same."""
    holes: bool
    keys_per_kept_key: int
    """To the nearest power of two."""


BlockShape = Literal["full", "causal", "band"]
"""In a causal block the last row sees all the keys, and each row before it one fewer."""


class BlockSpec(NamedTuple):
    """`count` of a mask's blocks, as one call."""

    rows: int
    keys: int
    shape: BlockShape
    count: int  # type: ignore[assignment]
    rows_are_view: bool
    keys_are_view: bool

    @property
    def scores(self) -> float:
        """Every kernel's `is_causal` suits a square, so a causal block is given more rows."""
        return self.keys**2 / 2 if self.shape == "causal" else self.rows * self.keys


class BlocksSpec(NamedTuple):
    """The form of a mask that is more than padding, without the places of its blocks."""

    kinds: tuple[BlockSpec, ...]
    samples: int
    """How many samples have blocks of their own: 1 if all have the same."""
    blocks: int
    calls: int
    runs: int
    """The most in any row."""
    packing: BlockShape | None
    """The blocks' shape, if they suit one varlen call."""
    visible: float
    work: float
    """The share of the scores that the blocks' calls compute."""

    @property
    def has_edges(self) -> bool:
        return self.runs <= RUNS_IN_A_ROW

    @property
    def slides(self) -> bool:
        return any(each.shape == "band" for each in self.kinds)

    def __str__(self) -> str:
        return f"{self.blocks} block{'s' * (self.blocks > 1)}, {self.visible:.0%} visible"


class MaskSpec(NamedTuple):
    kind: MaskKind
    """As far as is known: a mask that has not been read is judged by its shape and dtype."""
    shape: Shape = ()
    """Empty for a window or for packed sequences, which have no tensor."""
    dtype: Any = None
    empty_rows: bool = False
    """Some query may see no key."""
    gradient: bool | None = False
    """None in a reentrant checkpoint's first pass, where no tensor shows that it needs one."""
    readable: bool = False
    """Its values could be read, and have not been."""
    padding: PaddingSpec | None = None
    blocks: BlocksSpec | None = None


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
    mask: MaskSpec | None = None
    mask_read: bool = False
    """The call came with a mask whose values were read. `mask` is what is left of it."""
    reshaped: bool = False
    """The call came in a form that torch runs on its math kernel, such as 3-D tensors."""
    dropout: float = 0.0
    causal: bool = False
    scale: float | None = None
    return_lse: bool = False
    keeps_lse: bool = False
    training: bool = False
    autocast: Any = None
    """The dtype that autocast casts to."""
    deterministic: bool = False
    enabled: Switches = Switches()
    opaque: str = ""
    """One of the reasons at the top of this file, or nothing for plain tensors."""
    in_graph: bool = False
    """The plan is traced into a compiled graph, and its sizes may be symbols."""
    is_example: bool = False
    """It stands for such a call, in which the host's time does not count."""
    sparse: Sparse | None = None
    max_error: float | None = None
    """The user's, if any. A kernel and its transforms see the one that applies to them."""

    def remade(self, shapes: Sequence[Shape | None]) -> CallSpec:
        """With contiguous tensors of these shapes. None leaves that tensor as it is."""
        fields: dict[str, Any] = {}
        for name, shape in zip(("query", "key", "value"), shapes, strict=True):
            if shape is not None:
                fields |= {f"{name}_shape": shape, f"{name}_strides": dense_strides(shape)}
        return self._replace(**fields)

    def with_dense_mask(self, **facts: Any) -> CallSpec:
        """With any mask and `is_causal` merged into one."""
        mask = (self.mask or MaskSpec("dense"))._replace(kind="dense", **facts)
        return self._replace(mask=mask, causal=False)

    @property
    def softmax_scale(self) -> float:
        return 1 / math.sqrt(max(self.query_shape[3], 1)) if self.scale is None else self.scale

    @property
    def gives_lse(self) -> bool:
        """A kernel that has a backward of its own then returns its log-sum-exp."""
        return self.return_lse or self.keeps_lse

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
        return bool(self.query_shape[1] != self.key_shape[1])

    @property
    def scores(self) -> int:
        """The number of elements in the whole score matrix."""
        return self.query_shape[0] * self.query_shape[1] * self.queries * self.keys

    @property
    def operations(self) -> int:
        """Floating-point operations in the forward, with nothing masked."""
        return 4 * self.scores * self.head_dim

    @property
    def cost(self) -> float:
        """In forwards."""
        return TRAINING_COST if self.training else 1

    @property
    def is_timed_on_gpu_alone(self) -> bool:
        return self.is_example and self.device.type == "cuda"

    @property
    def mask_kind(self) -> MaskKind:
        return "none" if self.mask is None else self.mask.kind

    @property
    def blocks(self) -> BlocksSpec | None:
        return None if self.mask is None else self.mask.blocks

    @property
    def mask_gradient(self) -> bool:
        return self.mask is not None and bool(self.mask.gradient)

    @property
    def has_empty_rows(self) -> bool:
        """Some query may see no key, once any mask and `is_causal` are merged."""
        return self.mask is not None and (self.mask.empty_rows or self.causal)

    @property
    def has_key_bias(self) -> bool:
        """The mask holds floats that are the same for every head and query."""
        mask = self.mask
        is_float = mask is not None and getattr(mask.dtype, "is_floating_point", False)
        return bool(mask and is_float and mask.shape[1:3] == (1, 1) and not self.causal)

    @property
    def has_wide_bias(self) -> bool:
        """The mask holds floats of another dtype than q, k and v have after autocast."""
        return self.mask is not None and dtype_name(self.mask.dtype) not in (
            "bool",
            *self.cast_dtypes,
        )
