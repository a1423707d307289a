"""How the Hopper kernel's query rows are dealt out to the multiprocessors."""

from __future__ import annotations

import functools
from typing import NamedTuple

GROUP_ROWS = 64
GROUPS = 3
# The time of an item with one, two or three busy warpgroups, relative to a full one.
_ITEM_COST = {1: 0.65, 2: 0.8, 3: 1.0}


class Schedule(NamedTuple):
    """An item is a block of one head's rows. The last heads may be cut into narrower items."""

    items: int
    wide_slots: int
    narrow_groups: int


@functools.lru_cache(maxsize=1024)
def schedule(slots: int, query_length: int, processors: int) -> Schedule:
    """Spread a mostly empty last round over more multiprocessors where that ends sooner."""

    def blocks(groups: int) -> int:
        return -(-query_length // (groups * GROUP_ROWS))

    full_rounds, left_over = divmod(slots * blocks(GROUPS), processors)
    best = Schedule(slots * blocks(GROUPS), slots, GROUPS)
    best_cost: float = full_rounds + bool(left_over)
    wide_slots = full_rounds * processors // blocks(GROUPS)
    for groups in (2, 1):
        items = wide_slots * blocks(GROUPS) + (slots - wide_slots) * blocks(groups)
        cost = full_rounds + (-(-items // processors) - full_rounds) * _ITEM_COST[groups]
        if cost < best_cost:
            best, best_cost = Schedule(items, wide_slots, groups), cost
    return best
