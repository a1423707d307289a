"""The rules of the check, which its kernels and their torch reference agree on.

Each row of a result has a size, its squared norm, and a reach, the squared norm of its query. A
sample is drawn evenly along the rows' cumulative chances, so a run of rows gets its share.
"""

from __future__ import annotations

from typing import NamedTuple

# A row's chance: an even share, and shares by its size, by size times reach, and by reach.
EVEN, BY_SIZE, BY_BOTH, BY_REACH = 0.5, 0.2, 0.2, 0.1
GOLDEN_RATIO = 0.618034  # shifts each draw, so that no video's grid lines up with them
PROBES = 32  # queries and keys, which give K's mean and the channels' balance

# A head is redone unless it is within the budget after two additions to its estimate. One is a
# standard error. The other is one unseen row, as wrong as the noise in its logits allows.
WORST_ROW = 2.0  # the squared relative error of a row that attends to the wrong key
SURE_SPREAD = 0.35  # a row that is drawn about three times has no like that could be missed

# Where so many samples in a row are so many budgets off, the rows around them are redone.
WINDOW, WINDOW_BUDGETS = 12, 1.2
ROW_BUDGETS = 3.0  # the most that one sample counts for, so that a lone near tie redoes nothing
BLOCK = 128  # rows that are weighed, or redone, together
GRADIENT_BUDGETS = 2.0


class Rules(NamedTuple):
    """For one kind of call."""

    max_error: float
    """Infinite for a call whose error is only estimated."""
    scale: float
    causal: bool = False
    judges_lse: bool = False
    """The log-sum-exp reaches the user, so its error counts."""
    balanced: bool = False
    """The kernel balances q's and k's channels, so their sizes add no noise."""
    thorough: bool = False
    """The kernel's error differs much from row to row."""

    def samples(self, rows: int) -> int:
        return 512 if self.thorough else 256 if rows > 49152 else 128
