"""Replaying recorded launches gives what launching them one by one gives."""

import functools

import pytest
import torch
from direct_launch import Direct
from support import DEVICE, clustered, random_qkv

pytest.importorskip("triton")

from attnsel import Sparse
from attnsel.kernels.forward import variants
from attnsel.kernels.program import Program, run_once, stand_in
from attnsel.kernels.sparse import call

HERE = variants.gpu_of(torch.device(DEVICE))


@pytest.mark.parametrize("kind", ["dense", pytest.param("sparse", marks=pytest.mark.gpu)])
def test_one_shared_workspace_changes_no_bit(kind):
    tensors = random_qkv(1, 2, 70, 130) if kind == "dense" else clustered(9000, heads=3)
    keep = torch.rand(1, tensors[1].shape[2], device=DEVICE) < 0.8
    if kind == "dense":
        forward = variants.variants(HERE, 64, "float16")[0].forward
        launcher = functools.partial(forward, causal=False, scale=0.1, lse=True)
    else:
        options = dict(variant=call.choices(HERE, 64, False)[0], scale=0.1, options=Sparse())
        launcher = functools.partial(call.attend, **options)
    expected = launcher(Direct(DEVICE), *tensors, keep)
    assert all(map(torch.equal, run_once(launcher, *tensors, keep), expected))


def chain(program, x, seen):
    """Each step adds the two results before it, so no more than three are in use at once."""

    def add(out, first, second):
        seen.add(out.data_ptr())
        torch.add(first, second, out=out)

    values = [x, x]
    for _ in range(8):
        values.append(program.empty(x.dtype, *x.shape))
        program.call(add, values[-1], values[-2], values[-3])
    return values[-1:]


def recorded_chain(seen):
    x = stand_in((1, 2, 3, 8), (48, 24, 8, 1), torch.float16)
    return Program(functools.partial(chain, seen=seen), torch.empty(0, device=DEVICE).device, x)


def test_temporaries_share_memory_only_when_their_lives_do_not_meet():
    seen = set()
    (out,) = recorded_chain(seen)(torch.ones(1, 2, 3, 8, device=DEVICE).half())
    assert (out == 55).all() and len(seen) == 3 + 1


def test_another_layout_is_copied_and_another_size_refused():
    program, x = recorded_chain(set()), torch.randint(9, (1, 3, 2, 9), device=DEVICE).half()
    x = x[..., 1:].transpose(1, 2)
    assert torch.equal(program(x)[0], x * 55)
    for wrong in (x[:, :, :2], x.bfloat16()):
        with pytest.raises(ValueError, match="as recorded"):
            program(wrong)
