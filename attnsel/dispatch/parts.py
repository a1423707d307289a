"""The outer transforms, which run a call as parts that each have a plan of their own.

They depend on values, or act in backward, so the parts cannot be bound while planning.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

from attnsel.compat import intercept
from attnsel.core.call import Call, Options, Result
from attnsel.dispatch import lse, nonfinite, ring
from attnsel.dispatch.context import Context, RunIn
from attnsel.masks import classify
from attnsel.masks.segments import Segments
from attnsel.masks.varlen import within_segments
from attnsel.masks.window import within_window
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


def _segments(options: Options, run: RunIn, context: Context, call: Call) -> Result:
    return within_segments(functools.partial(_showing(run), context), call, options)


def _window(options: Options, run: RunIn, context: Context, call: Call) -> Result:
    takes_masks = context.policy is None or context.policy.starts_with_torch
    return within_window(functools.partial(_showing(run), context), call, options, takes_masks)


def with_mask_read(options: Options, run: RunIn, context: Context, call: Call) -> Result:
    return run(context, *classify.with_mask_read(call, options))


def split_for(context: Context, call: Call, options: Options) -> Split | None:
    """The outermost that the call has yet to go through."""
    is_guarded = context.policy is not None and context.policy.on_nonfinite is not None
    if options.ring:
        return functools.partial(_ring, options)
    if (is_varlen := isinstance(call.structure, Segments)) or options.window is not None:
        validate(call, options)
        return functools.partial(_segments if is_varlen else _window, options)
    if is_guarded and nonfinite.GUARDED not in options.applied:
        return functools.partial(nonfinite.guarded, options.after(nonfinite.GUARDED))
    if options.return_lse and lse.DIFFERENTIATED not in options.applied:
        return functools.partial(lse.with_gradient, options.after(lse.DIFFERENTIATED))
    return None
