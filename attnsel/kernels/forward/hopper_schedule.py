"""How the Hopper kernel's query rows are dealt out to the multiprocessors."""

from __future__ import annotations

from typing import NamedTuple

GROUP_ROWS = 64
GROUPS = 3
# The time of an item with one, two or three busy warpgroups, relative to a full one.
_ITEM_TIME = {1: 0.65, 2: 0.8, 3: 1.0}


class Schedule(NamedTuple):
    """An item is a block of one head's rows. The last heads may be cut into narrower items."""

    items: int
    wide_heads: int
    narrow_groups: int


def schedule(batch_heads: int, query_length: int, sm_count: int) -> Schedule:
    """Spread a mostly empty last round over more multiprocessors where that ends sooner."""

    def blocks(groups: int) -> int:
        return -(-query_length // (groups * GROUP_ROWS))

    full_rounds, left_over = divmod(batch_heads * blocks(GROUPS), sm_count)
    best = Schedule(batch_heads * blocks(GROUPS), batch_heads, GROUPS)
    best_rounds: float = full_rounds + bool(left_over)
    wide_heads = full_rounds * sm_count // blocks(GROUPS)
    for groups in (2, 1):
        items = wide_heads * blocks(GROUPS) + (batch_heads - wide_heads) * blocks(groups)
        rounds = full_rounds + (-(-items // sm_count) - full_rounds) * _ITEM_TIME[groups]
        if rounds < best_rounds:
            best, best_rounds = Schedule(items, wide_heads, groups), rounds
    return best
