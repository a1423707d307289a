"""Loading and quantising one warpgroup's queries in the Hopper kernel."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma

from attnsel.kernels.numerics import to_int8
from attnsel.kernels.rotation import WIDTH, hadamard, row_steps

_PRODUCT = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, WIDTH.value, 16]))
# A thread loads 8 neighbouring channels and stores 16, but in a product it holds pairs that lie
# apart. The rotation's rows and columns are reordered instead, so that nothing changes thread.
QUERY_LAYOUT = gl.constexpr(gl.DotOperandLayout(0, _PRODUCT.value, 8))


@gluon.jit
def shared_rotation(dtype: gl.constexpr) -> gl.shared_memory_descriptor:
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    rows = gl.arange(0, WIDTH, gl.SliceLayout(1, LAYOUT))[:, None]
    columns = gl.arange(0, WIDTH, gl.SliceLayout(0, LAYOUT))[None, :]
    matrix = hadamard(
        rows & 33 | (rows & 6) << 2 | (rows & 24) >> 2,
        columns & 1 | (columns & 6) << 3 | (columns & 56) >> 2,
    )
    return gl.allocate_shared_memory(
        dtype, [WIDTH, WIDTH], gl.NVMMASharedLayout(128, 16), matrix.to(dtype)
    )


@gluon.jit
def quantise_query(
    query: gl.tensor,
    Gains: gl.tensor,
    rotation: gl.shared_memory_descriptor,
    log2_scale: gl.tensor,
    NORM_LIMIT: gl.constexpr,
) -> gl.tuple:
    """The balanced, rotated and negated rows in INT8, and each row's scale."""
    ROWS: gl.constexpr = query.shape[0]
    GROUPS: gl.constexpr = query.shape[1] // WIDTH
    gains = gl.load(Gains + gl.arange(0, query.shape[1], gl.SliceLayout(0, QUERY_LAYOUT)))
    query *= gains.to(query.dtype)[None, :]
    stacked = query.reshape([ROWS, GROUPS, 2, 4, 4, 2]).permute([1, 0, 2, 4, 3, 5])
    stacked = gl.convert_layout(
        stacked.reshape([GROUPS * ROWS, WIDTH]),
        gl.DotOperandLayout(0, _PRODUCT, 2),
        assert_trivial=True,
    )
    rotated = gl.zeros([GROUPS * ROWS, WIDTH], gl.float32, _PRODUCT)
    rotated = warpgroup_mma(stacked, rotation, rotated, use_acc=False)
    rotated = rotated.reshape([GROUPS, ROWS, 8, 4, 2]).permute([1, 0, 3, 2, 4])
    rotated = rotated.reshape([ROWS, GROUPS * WIDTH])
    steps = row_steps(rotated, NORM_LIMIT)
    gain = gl.where(log2_scale < 0, 1.0, -1.0) / steps
    return to_int8(rotated * gain[:, None]), steps * gl.abs(log2_scale)
