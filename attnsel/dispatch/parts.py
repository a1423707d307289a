"""The outer transforms, which run a call as parts that each have a plan of their own.

They depend on values, or act in backward, so the parts cannot be bound while planning.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

from attnsel.compat import intercept, state
from attnsel.core.call import READ, SPLIT, Call, Options, Result, Run, RunPart
from attnsel.core.errors import UnsupportedError
from attnsel.core.spec import BlockSpec
from attnsel.dispatch import lse, nonfinite, ring
from attnsel.dispatch.context import Context, RunIn
from attnsel.masks import classify, unblock, varlen
from attnsel.masks.classify import Found
from attnsel.masks.segments import Segments
from attnsel.planning.normalise import validate

Split = Callable[[RunIn, Context, Call], Result]


def show(context: Context, call: Call, options: Options) -> None:
    """To the caller's observer, once it is an ordinary call."""
    observer = context.caller.observer
    is_ordinary = call.structure is None and options.window is None and not options.ring
    if observer is not None and is_ordinary and context.is_counted and not context.recomputing:
        with intercept.not_intercepting():
            observer(call, options, context.training)


def _showing(run: RunIn) -> RunIn:
    def run_part(context: Context, call: Call, options: Options) -> Result:
        show(context, call, options)
        return run(context, call, options)

    return run_part


def _ring(options: Options, run: RunIn, context: Context, call: Call) -> Result:
    return ring.around_ring(options, _showing(run), context, call)


def _as_calls(run: RunPart, options: Options, takes_masks: bool, call: Call) -> Result:
    def run_of(block: BlockSpec) -> Run:
        if unblock.is_masked(block, takes_masks):
            return lambda part: run(part, options.after(READ))
        return lambda part: run(part, options._replace(is_causal=block.shape == "causal"))

    result = unblock.run_blocks(run_of, takes_masks, call)
    return Result(result.out, result.lse)  # each call's check has been counted


def _run_found(options: Options, run: RunIn, context: Context, call: Call, found: Found) -> Result:
    """A call whose mask came as offsets or as a window, and has no tensor."""
    run_part, window = functools.partial(_showing(run), context), options.window
    call, options = classify.narrowed(call, options.after(SPLIT)._replace(window=None), found)
    if call.structure is None:
        return run_part(call, options)
    # None of these can follow runs of keys, so each block becomes an ordinary call.
    needs_calls = context.opaque or context.caller.observer or options.return_lse
    needs_calls = needs_calls or context.has_huge_logits or state.is_capturing(call.query.device)
    try:
        if context.policy is None or needs_calls:
            takes_masks = context.policy is None or context.policy.starts_with_torch
            return _as_calls(run_part, options, takes_masks, call)
        return run(context, call, options.after(READ))
    except UnsupportedError as error:
        if window is None or window[0] < 0:
            raise
        note = f"The call has window_size={window}, which runs as a mask."
        raise UnsupportedError(f"{error}\n{note}", error.rejections) from None


def _sequences(options: Options, run: RunIn, context: Context, call: Call) -> Result:
    run_found = functools.partial(_run_found, options, run, context)
    if call.structure is not None:
        return varlen.within_segments(run_found, call, options)
    return varlen.within(run_found, call, options, [(call.query.shape[2], call.key.shape[2])])


def with_mask_read(options: Options, run: RunIn, context: Context, call: Call) -> Result:
    return run(context, *classify.with_mask_read(call, options))


def split_for(context: Context, call: Call, options: Options) -> Split | None:
    """The outermost that the call has yet to go through."""
    is_guarded = context.policy is not None and context.policy.on_nonfinite is not None
    if options.ring:
        return functools.partial(_ring, options)
    if isinstance(call.structure, Segments) or options.window is not None:
        validate(call, options)
        return functools.partial(_sequences, options)
    if is_guarded and nonfinite.GUARDED not in options.applied:
        return functools.partial(nonfinite.guarded, options.after(nonfinite.GUARDED))
    if options.return_lse and lse.DIFFERENTIATED not in options.applied:
        return functools.partial(lse.with_gradient, options.after(lse.DIFFERENTIATED))
    return None
