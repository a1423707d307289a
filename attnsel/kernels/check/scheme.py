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

# A head is redone unless the estimate is within the budget after these two additions.
STANDARD_ERRORS = 1.0
UNSEEN_SAMPLES = 2.5
"""So many more samples are taken to be as wrong as the noise in their logits allows."""
WORST_ROW = 2.0  # the squared relative error of a row that attends to the wrong key

# Where three samples in a row are each this many budgets off, the rows around them are redone.
MINORITY_BUDGETS = 1.5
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
