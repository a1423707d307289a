"""The strategy that runs a mask's blocks as calls without a mask, which every backend takes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from attnsel.core.call import Bind, Call, Measured, Result, Run, joined
from attnsel.core.spec import BlockSpec, CallSpec, dense_strides
from attnsel.masks.blocks import Block, Blocks

_SEQUENCE_MAJOR = (0, 2, 1, 3)


def block_specs(spec: CallSpec) -> dict[BlockSpec, CallSpec]:
    """The calls that the kernel gets."""
    assert spec.mask is not None and spec.mask.blocks is not None
    batch, found = spec.query_shape[0] // spec.mask.blocks.samples, {}
    for block in spec.mask.blocks.kinds:
        fields: dict[str, Any] = {"mask": None, "causal": block.causal}
        sides = [(block.rows, block.rows_are_view), *[(block.keys, block.keys_are_view)] * 2]
        for name, (length, is_view) in zip(("query", "key", "value"), sides, strict=True):
            _, heads, _, dim = getattr(spec, f"{name}_shape")
            shape = fields[f"{name}_shape"] = (batch, heads, length, dim)
            if not is_view:
                fields[f"{name}_strides"] = dense_strides(shape, _SEQUENCE_MAJOR)
        found[block] = spec._replace(**fields)
    return found


def _run_block(run: Run, block: Block, call: Call) -> Result:
    query, extra = block.rows.of(call.query), block.spec.rows - block.rows.count
    if extra:
        zeros = query.new_zeros(len(query), extra, query.shape[1], query.shape[3])
        query = torch.cat([zeros, query.transpose(1, 2)], 1).contiguous().transpose(1, 2)
    result = run(Call(query, block.keys.of(call.key), block.keys.of(call.value)))
    return result.map(lambda x: x[:, :, extra:]) if extra else result


def _measured(results: Sequence[Result]) -> Measured | None:
    """Each block is checked by itself."""
    parts = [each.measured for each in results if each.measured is not None]
    if not parts:
        return None
    whole = Measured(torch.cat([each.verdicts for each in parts if each.verdicts is not None]))

    def on_backward(verdicts: torch.Tensor) -> None:
        if whole.on_backward is not None:
            whole.on_backward(verdicts)

    for each in parts:
        each.on_backward = on_backward
    return whole


def by_blocks(bind: Bind, spec: CallSpec) -> Run:
    runs = {block: bind(each) for block, each in block_specs(spec).items()}

    def transformed(call: Call) -> Result:
        blocks, parts, samples = call.structure, [], []
        assert isinstance(blocks, Blocks)
        size = len(call.query) // len(blocks.samples)
        inputs = zip(*(x.split(size) if size < len(x) else [x] for x in call.tensors), strict=True)
        for own, order, tensors in zip(blocks.samples, blocks.orders, inputs, strict=True):
            results = [_run_block(runs[each.spec], each, Call(*tensors)) for each in own]
            parts += results
            samples.append(joined(results, 2).map(order.of))
        result = joined(samples, 0)
        return Result(result.out, result.lse, measured=_measured(parts))

    return transformed
