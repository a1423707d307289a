"""What one layer's calls have been, as they are counted."""

from __future__ import annotations

import warnings
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

from attnsel.core.cache import BoundedCache
from attnsel.core.errors import Rejection
from attnsel.core.text import family
from attnsel.dispatch.tally import Tally
from attnsel.planning.plan import Choice, Plan, choice_of

_MOST_CHOICES = 64
IDLE = "ran without calling scaled_dot_product_attention"


class _Calls(dict[Choice, int]):
    _earlier_seconds = (0.0, 0.0)

    def __missing__(self, choice: Choice) -> int:
        """In a long run, the oldest choices lose their reasons and keep their counts."""
        if len(self) >= _MOST_CHOICES:
            before = self.seconds()
            for old in list(self)[: _MOST_CHOICES // 2]:
                facts: dict[str, Any] = {"why_dense": old.why_dense, "max_error": old.max_error}
                count, bare = self.pop(old, 0), choice_of(old.backend, old.source, **facts)
                self[bare] = self.get(bare, 0) + count
            self._earlier_seconds = (0.0, 0.0)
            ours, theirs = self.seconds()
            self._earlier_seconds = (before[0] - ours, before[1] - theirs)
        return self.get(choice, 0)

    def by_backend(self) -> Counter[str]:
        counts = Counter[str]()
        for choice, count in list(self.items()):
            counts[choice.backend] += count
        return counts

    def seconds(self) -> tuple[float, float]:
        """Of the calls whose kind was timed: as they ran, and on torch's default."""
        ours, theirs = self._earlier_seconds
        for choice, count in list(self.items()):
            ours, theirs = ours + count * choice.seconds[0], theirs + count * choice.seconds[1]
        return ours, theirs


def _size(plan: Plan) -> int:
    return plan.spec.scores if plan.candidate else 0


class Record:
    """One layer's calls."""

    def __init__(self, warned: set[str] | None = None) -> None:
        """The layers of one model share `warned`, so that a warning comes once."""
        self.calls = _Calls()
        self.not_routed: dict[str, int] = {}
        """Attention that went past attnsel: how, and how often if that is known."""
        # Compiled code can set a flag, but not count.
        self.left_to_torch_when_compiled = self.idle_when_compiled = self.ran_in_graph = False
        self.retries = self.failed_retries = 0
        self.tallies: defaultdict[str, Tally] = defaultdict(Tally)
        """Of its checked calls, by backend."""
        self.lacks_progress = self.is_checkpointed = False
        self.recomputes: Counter[str] = Counter()
        """Under `keep_outputs`, by the reason why a kernel ran. With no reason, none did."""
        self.failures: BoundedCache[Hashable, tuple[Rejection, ...]] = BoundedCache(256)
        """The kernels that could not launch, by the call's key. Other layers may still try them."""
        self._warned = set() if warned is None else warned

    def count(self, plans: Sequence[Plan]) -> None:
        """One call, which the largest of its parts stands for."""
        plan = plans[0] if len(plans) == 1 else max(plans, key=_size)
        self.calls[plan.choice] += 1

    def warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(f"attnsel: {message}", stacklevel=1)

    def note_not_routed(self, layer: str, how: str, fix: str, count: int = 0) -> None:
        if not self.not_routed:
            self.warn_once(not_routed_message(layer, how, fix))
        self.not_routed[how] = self.not_routed.get(how, 0) + count


def not_routed_message(layer: str, how: str, fix: str) -> str:
    return f"{family(layer)} {how}, so the backend did not apply. {fix}"
