"""attnsel.compare: every backend on a model's real activations."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Hashable, Iterator
from dataclasses import replace

import torch

from attnsel.adapters import registry
from attnsel.advice.messages import one_line
from attnsel.autotune import timing, verify
from attnsel.compat import state
from attnsel.core.errors import UnsupportedError, UsageError
from attnsel.core.names import AUTOMATIC
from attnsel.core.request import Request
from attnsel.diagnose.comparison import Comparison, LayerResult
from attnsel.dispatch import run
from attnsel.dispatch.caller import NO_LAYER
from attnsel.dispatch.check import backends as all_backends
from attnsel.dispatch.context import Context
from attnsel.dispatch.nonfinite import is_finite
from attnsel.dispatch.normalise import normalise
from attnsel.dispatch.policy import BackendChoice, policy_of
from attnsel.routing.api import observing
from attnsel.transforms import split

_SECONDS_TO_TIME = 0.02
_ROWS = 64


def _run(backend: str, request: Request, training: bool) -> torch.Tensor:
    return run.run(request, NO_LAYER, policy_of((backend,)), Context(training=training)).out


class _Observer:
    def __init__(self, comparison: Comparison, backends: list[str]) -> None:
        self._comparison, self._backends = comparison, backends
        self._milliseconds: dict[Hashable, float] = {}
        self._unusable: set[tuple[str, str]] = set()

    def _time(self, backend: str, request: Request, training: bool) -> float:
        """Once for all the layers that send the same kind of call."""
        layouts = [
            None if x is None else (x.shape, x.stride(), x.dtype)
            for x in (*request.tensors, request.attn_mask)
        ]
        device = request.query.device
        key = (
            backend,
            *layouts,
            request.dropout_p,
            request.is_causal,
            training,
            device,
            state.autocast_dtype(device.type),
        )
        if key not in self._milliseconds:
            run = functools.partial(_run, backend, request, training)
            seconds = timing.seconds_per_call(run, 1, device)
            if repeats := int(_SECONDS_TO_TIME / max(seconds, 1e-4)):
                seconds = min(timing.seconds_per_call(run, repeats, device) for _ in range(2))
            self._milliseconds[key] = 1e3 * seconds
        return self._milliseconds[key]

    def _error(
        self,
        backend: str,
        request: Request,
        training: bool,
        rows: torch.Tensor,
        expected: torch.Tensor,
    ) -> float:
        scores = request.query.shape[:3].numel() * request.key.shape[2]
        if backend == "math" and scores > split.SCORES_AT_ONCE:
            raise UnsupportedError("its whole score matrix is too large at this length.")
        output = _run(backend, replace(request, dropout_p=0.0), training)
        if not is_finite(output):
            return math.inf
        return verify.relative_error(output[:, :, rows], expected)

    def _measure(self, name: str, layer: LayerResult, request: Request, training: bool) -> None:
        if not all(map(is_finite, request.tensors)):
            layer.bad_inputs = True
            return
        peak = max(map(abs, torch.stack(request.value.aminmax()).tolist()))
        layer.largest_value = max(layer.largest_value, peak)
        rows = verify.spaced_rows(request, _ROWS)
        expected = verify.reference(verify.only_rows(request, rows))
        for backend in self._backends:
            if (name, backend) in self._unusable:
                continue
            try:
                error = self._error(backend, request, training, rows, expected)
                time = self._time(backend, request, training)
            except Exception as failure:
                refused = isinstance(failure, UnsupportedError)
                reasons = [each.reason for each in getattr(failure, "rejections", ())] or [
                    str(failure)
                ]
                why = reasons[0] if refused else f"it raised {one_line(failure)}"
                self._comparison.skipped.setdefault(backend, why)
                self._unusable.add((name, backend))
                layer.errors.pop(backend, None)
                layer.milliseconds.pop(backend, None)
            else:
                layer.errors[backend] = max(error, layer.errors.get(backend, 0.0))
                layer.milliseconds[backend] = time + layer.milliseconds.get(backend, 0.0)

    def __call__(self, name: str, request: Request, training: bool) -> None:
        if request.query.is_meta or state.why_opaque(*request.tensors, request.attn_mask):
            return
        with (
            torch.no_grad(),
            state.without_dispatch_modes(),
            timing.keeping_random_state(request.query.device),
        ):
            request = normalise(request)[0]
            if request.query.numel() and request.value.numel():
                layer = self._comparison.layers.setdefault(name, LayerResult())
                self._measure(name, layer, request, training)


@contextlib.contextmanager
def compare(model: object, backends: BackendChoice | None = None) -> Iterator[Comparison]:
    """Measure each backend on every attention call of the block, and print a table at its end.

    The model's own results do not change. `backends` defaults to all that are available.
    """
    if backends is None:
        names = [each.name for each in all_backends() if each.available]
    else:
        names = list(registry.parse_names(backends))
        if set(names) & set(AUTOMATIC):
            raise UsageError("compare takes the names of backends, not auto or fast.")
    comparison = Comparison([name for name in names if not registry.backend_named(name).exact])
    with observing(model, _Observer(comparison, names)):
        yield comparison
    print(comparison)
