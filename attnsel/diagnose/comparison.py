"""What `compare` found: each backend's error and time in each layer."""

from __future__ import annotations

import math
import warnings
from dataclasses import dataclass, field
from typing import Any

from attnsel.core.errors import UsageError
from attnsel.core.names import AUTOMATIC
from attnsel.core.sparse import Sparse
from attnsel.core.text import family, paragraph, table

_LAYERS_SHOWN = 20
_LARGE_VALUE = 1023  # 64 such values overflow a float16 sum


@dataclass
class LayerResult:
    """Of the backends that ran every one of the layer's calls."""

    errors: dict[str, float] = field(default_factory=dict)
    """The worst relative L2 error against float64; infinity for a result that was not finite."""
    milliseconds: dict[str, float] = field(default_factory=dict)
    """Of the forward, and with `gradients` the backward, summed over the calls."""
    largest_value: float = 0.0
    """The largest |v|."""
    bad_inputs: bool = False
    """Some call's inputs were not finite, and it was left out."""


def _error_text(error: float | None) -> str:
    return "-" if error is None else f"{error:.4f}" if math.isfinite(error) else "NaN!"


class Comparison:
    def __init__(self, lossy: list[str], sparse: Sparse | None = None) -> None:
        self.layers: dict[str, LayerResult] = {}
        self.skipped: dict[str, str] = {}
        """For each backend that some layer cannot use, the first reason."""
        self._lossy, self._sparse = lossy, sparse

    def rules(self, max_error: float) -> dict[str, Any]:
        """For `set_backend`: each layer's fastest backend within this relative error, then auto."""
        if (
            isinstance(max_error, bool)
            or not isinstance(max_error, int | float)
            or not max_error >= 0
        ):
            raise UsageError(f"max_error is {max_error!r}; pass a relative error such as 0.02.")
        if not self.layers:
            raise UsageError("No attention call was seen. Run the model inside the compare block.")
        rules, missed = {}, []
        for name, layer in self.layers.items():
            finite = {b: error for b, error in layer.errors.items() if math.isfinite(error)}
            within = [backend for backend, error in finite.items() if error <= max_error]
            if within:
                # These two can win only by the noise of a busy machine.
                fused = [each for each in within if each not in ("math", "fp32")] or within
                rules[name] = min(fused, key=layer.milliseconds.__getitem__)
            else:
                rules[name] = min(finite, key=finite.__getitem__, default="fp32")
                missed.append(name)
        if missed:
            warnings.warn(
                f"attnsel: no backend is within {max_error:g} in {len(missed)} layers, such as "
                f"{family(missed[0])}. They get their most accurate backend.",
                stacklevel=2,
            )
        return {layer: self._with_fallback(name) for layer, name in rules.items()}

    def _with_fallback(self, name: str) -> Any:
        """A later call may have a mask that the backend does not take."""
        if name == "sparse" and self._sparse:
            return [self._sparse, "auto"]
        return name if name in (*AUTOMATIC, "fp32") else f"{name},auto"

    def _layer_table(self) -> str:
        def worst(name: str) -> float:
            layer = self.layers[name]
            return math.inf if layer.bad_inputs else max(layer.errors.values(), default=0.0)

        lossy = [b for b in self._lossy if any(b in each.errors for each in self.layers.values())]
        largest = max(self.layers, key=lambda name: self.layers[name].largest_value)
        ordered = sorted(self.layers, key=worst, reverse=True)
        rows = []
        for name in dict.fromkeys([*ordered[:_LAYERS_SHOWN], largest]):
            layer = self.layers[name]
            exact = max((e for b, e in layer.errors.items() if b not in lossy), default=None)
            flags = "!" * (layer.largest_value > _LARGE_VALUE) + " <- largest" * (name == largest)
            errors = map(_error_text, [exact, *map(layer.errors.get, lossy)])
            value = "NaN inputs!" if layer.bad_inputs else f"{layer.largest_value:.4g}{flags}"
            rows.append([name, *errors, value])
        more = f"\nand {len(ordered) - len(rows)} better layers" if len(ordered) > len(rows) else ""
        return table(["Layer", "Worst exact", *lossy, "Max |v|"], rows) + more

    def _backend_table(self) -> str:
        rows = []
        for backend in dict.fromkeys(b for layer in self.layers.values() for b in layer.errors):
            usable = [layer for layer in self.layers.values() if backend in layer.errors]
            time = sum(layer.milliseconds[backend] for layer in usable)
            error = _error_text(max(layer.errors[backend] for layer in usable))
            rows.append((-len(usable), time, [backend, len(usable), f"{time:.3f}", error]))
        rows.sort(key=lambda row: row[:2])
        return table(["Backend", "Layers", "ms in all", "Worst error"], [row[2] for row in rows])

    def __repr__(self) -> str:
        if not self.layers:
            return "No attention call was seen."
        skipped = [paragraph(f"Skipped {name}: {why}", 2) for name, why in self.skipped.items()]
        return "\n".join([self._layer_table(), "", self._backend_table(), *skipped])
