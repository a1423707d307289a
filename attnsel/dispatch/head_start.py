"""Starting a call while its mask is still on its way to the host.

The GPU idles from the moment a mask is read until the next kernel is launched. With the call
launched first, it works on. The mask is still read before the result is returned.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable

import torch

from attnsel.adapters import registry
from attnsel.core import masks, torch_private
from attnsel.core.call import Call
from attnsel.core.inputs import Inputs
from attnsel.core.mask_reading import Reading
from attnsel.dispatch import looks
from attnsel.dispatch.adapt import run_adapted, widened
from attnsel.dispatch.measured.automatic import Outcome
from attnsel.dispatch.policy import Policy
from attnsel.dispatch.select import Choice
from attnsel.dispatch.site import Site

Run = Callable[[Reading], Outcome]
_UNREAD_CALLS = 50  # then one waits for its mask, in case another way has become faster
_MOST_HISTORIES = 64


class _History:
    """Of the masks that came with one form of call."""

    def __init__(self) -> None:
        self._latest: Reading | None = None
        self._repeats = self._changes = self._unread_calls = 0
        self._masked: Choice | None = None

    def guess(self, inputs: Inputs, call: Call) -> Reading | None:
        """The latest reading, once the waits for it have cost as much as a miss would."""
        is_steady = inputs.operations < self._repeats * looks.operations_in_a_look(call.device)
        return self._latest if is_steady else None

    def choice_for_any_mask(self) -> Choice | None:
        """While every mask is new, and the last one that was waited for stayed a mask."""
        return self._masked if self._changes > 1 and self._unread_calls < _UNREAD_CALLS else None

    def note_mask(self, reading: Reading) -> None:
        is_repeat = reading == self._latest
        self._repeats = self._repeats + 1 if is_repeat else 0
        self._changes = 0 if is_repeat else self._changes + 1
        self._latest = reading if reading.kind in ("none", "padding") else None

    def note_run(self, outcome: Outcome, was_read: bool) -> None:
        self._masked = outcome.choice if outcome.kept_mask else None
        self._unread_calls = 0 if was_read else self._unread_calls + 1


_histories: dict[Hashable, _History] = {}


def _history_of(form: Hashable, look: looks.Look) -> _History:
    switches = torch_private.sdpa_switches(), torch_private.wants_repeatable_results()
    key = (form, look.stream, registry.revision, switches)
    history = _histories.get(key)
    if history is None:
        if len(_histories) >= _MOST_HISTORIES:
            _histories.clear()
        history = _histories[key] = _History()
    return history


def _run_unread(choice: Choice, inputs: Inputs, call: Call, look: looks.Look) -> Outcome:
    assert choice.kernel is not None and inputs.mask is not None
    mask, empty = masks.open_empty_rows(inputs.mask)
    output = run_adapted(choice.kernel, widened(inputs, call)._replace(mask=mask), empty_rows=False)
    padding = look.reading().padding
    if padding is not None and padding.hides_rows:
        output = torch.where(empty, 0.0, output)
    return Outcome(output, choice, final=False, kept_mask=padding is not None)


def _run_read(run: Run, look: looks.Look, guess: Reading | None) -> Outcome:
    if guess is not None:
        outcome = run(guess)
        if look.reading() == guess:
            return outcome
        del outcome
    return run(look.reading())


def run_with(
    look: looks.Look, run: Run, policy: Policy, inputs: Inputs, call: Call, site: Site
) -> Outcome:
    """`run` the call with its mask's reading, or do what gives the same result sooner."""
    query, key, value, mask = inputs[:4]
    assert mask is not None
    # A call that ran twice would draw twice, or be traced twice.
    if call.dropout or not torch_private.is_plain(query):
        return run(look.reading())
    form = (policy, call, query.shape, key.shape, value.shape, mask.shape, mask.dtype)
    history, guess, choice = _history_of(form, look), None, None
    if look.is_new:
        guess = history.guess(inputs, call)
        if masks.is_padding_by_shape(mask) and mask.shape[3] > 1:
            choice = history.choice_for_any_mask()
    if site.pins is not None:
        choice = site.pins.unread.setdefault((site.layer, form), choice)
        if not site.compiled:  # an eager checkpoint counts the saved tensors, a miss's among them
            guess = site.pins.guesses.setdefault((site.layer, form), guess)

    outcome = _run_unread(choice, inputs, call, look) if choice else _run_read(run, look, guess)
    history.note_run(outcome, was_read=choice is None)
    if look.is_new:
        history.note_mask(look.reading())
    return outcome
