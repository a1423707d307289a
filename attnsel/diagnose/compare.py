"""attnsel.compare: every backend on a model's real activations."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Hashable, Iterator

import torch

from attnsel.adapters import chunks, registry
from attnsel.adapters.probe import autocast_dtype
from attnsel.core import timing, torch_private
from attnsel.core.errors import UnsupportedError, UsageError, one_line
from attnsel.core.inputs import Arguments, Inputs, normalise
from attnsel.diagnose import sampled_rows
from attnsel.diagnose.comparison import Comparison, LayerResult
from attnsel.dispatch.check import backends as all_backends
from attnsel.dispatch.nonfinite import is_finite
from attnsel.dispatch.policy import BackendChoice, Policy
from attnsel.dispatch.run import run_call
from attnsel.dispatch.site import Site
from attnsel.routing.install import observing

_SECONDS_TO_TIME = 0.02


def _run(backend: str, inputs: Inputs, training: bool) -> torch.Tensor:
    arguments = Arguments(*inputs, enable_gqa=inputs.grouped)
    # Compiled code may have written a new mask into the last one's memory.
    return run_call(Policy((backend,)), arguments, Site(compiled=True), training)[0]


class _Observer:
    def __init__(self, comparison: Comparison, backends: list[str]) -> None:
        self._comparison, self._backends = comparison, backends
        self._milliseconds: dict[Hashable, float] = {}
        self._unusable: set[tuple[str, str]] = set()

    def _time(self, backend: str, inputs: Inputs, training: bool) -> float:
        """Once for all the layers that send the same kind of call."""
        layouts = [None if x is None else (x.shape, x.stride(), x.dtype) for x in inputs[:4]]
        device = inputs.query.device
        key = (backend, *layouts, inputs[4:6], training, device, autocast_dtype(device.type))
        if key not in self._milliseconds:
            run = functools.partial(_run, backend, inputs, training)
            seconds = timing.seconds_per_call(run, 1, device)
            if repeats := int(_SECONDS_TO_TIME / max(seconds, 1e-4)):
                seconds = min(timing.seconds_per_call(run, repeats, device) for _ in range(2))
            self._milliseconds[key] = 1e3 * seconds
        return self._milliseconds[key]

    def _error(
        self,
        backend: str,
        inputs: Inputs,
        training: bool,
        rows: torch.Tensor,
        expected: torch.Tensor,
    ) -> float:
        scores = inputs.query.shape[:3].numel() * inputs.key.shape[2]
        if backend == "math" and scores > chunks.SCORES_AT_ONCE:
            raise UnsupportedError("its whole score matrix is too large at this length.")
        output = _run(backend, inputs._replace(dropout_p=0.0), training)
        if not is_finite(output):
            return math.inf
        return float((output[:, :, rows] - expected).norm() / (expected.norm() or 1))

    def _measure(self, name: str, layer: LayerResult, inputs: Inputs, training: bool) -> None:
        if not all(map(is_finite, inputs[:3])):
            layer.bad_inputs = True
            return
        peak = max(map(abs, torch.stack(inputs.value.aminmax()).tolist()))
        layer.largest_value = max(layer.largest_value, peak)
        rows = sampled_rows.rows_of(inputs)
        expected = sampled_rows.reference(inputs, rows)
        for backend in self._backends:
            if (name, backend) in self._unusable:
                continue
            try:
                error = self._error(backend, inputs, training, rows, expected)
                time = self._time(backend, inputs, training)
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

    def __call__(self, name: str, arguments: Arguments, hidden_training: bool) -> None:
        query = arguments.query
        if query.is_nested or not torch_private.is_plain(query):
            return
        device = query.device
        training = hidden_training or Inputs(*arguments[:6], 1.0).needs_gradient
        with (
            torch.no_grad(),
            torch_private.without_dispatch_modes(),
            timing.keeping_random_state(device),
        ):
            inputs = normalise(arguments)[0]
            if inputs.operations and inputs.value.numel():
                layer = self._comparison.layers.setdefault(name, LayerResult())
                self._measure(name, layer, inputs, training)


@contextlib.contextmanager
def compare(model: object, backends: BackendChoice | None = None) -> Iterator[Comparison]:
    """Measure each backend on every attention call of the block, and print a table at its end.

    The model's own results do not change. `backends` defaults to all that are available.
    """
    if backends is None:
        names = [each.name for each in all_backends() if each.available]
    else:
        names = list(registry.parse_names(backends))
        if set(names) & set(registry.AUTOMATIC):
            raise UsageError("compare takes the names of backends, not auto or fast.")
    comparison = Comparison([name for name in names if not registry.backend_named(name).exact])
    with observing(model, _Observer(comparison, names)):
        yield comparison
    print(comparison)
