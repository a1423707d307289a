"""Holding a backend for one sampling run. The branches of a workflow share their modules."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import nn

from attnsel.compat.intercept import CompiledModule
from attnsel.core.respelling import NODE
from attnsel.integrations.api import report, use_backend
from attnsel.integrations.comfyui import hook
from attnsel.planning.policy import BackendChoice, OnNonFinite
from attnsel.planning.rules import Rules
from attnsel.routing import discovery
from attnsel.routing.subclass import route_of


class _Progress:
    """By the sigmas, so that a sampler that takes over halfway is not at the start."""

    def __init__(self, model: Any, sigmas: Any, callback: Callable[..., Any] | None) -> None:
        self._model, self._sigmas, self._callback, self._step = model, sigmas.tolist(), callback, 0

    def after_step(self, step: int, *args: Any) -> None:
        self._step = min(step + 1, len(self._sigmas) - 1)
        if self._callback is not None:
            self._callback(step, *args)

    @functools.cached_property
    def _percents(self) -> list[float]:
        return [self._model.model_sampling.percent_to_sigma(each / 100) for each in range(1, 101)]

    def __call__(self) -> float:
        return sum(1 for each in self._percents if each >= self._sigmas[self._step] - 1e-6) / 100


@dataclass(eq=False)
class Sampling:
    """A wrapper for ComfyUI's samplers."""

    backend: BackendChoice
    rules: Rules
    on_nonfinite: OnNonFinite
    max_error: float | None = None
    last_report: str = "This model has not sampled yet."

    @contextlib.contextmanager
    def applied_to(
        self, model: nn.Module, progress: Callable[[], float] | None = None
    ) -> Iterator[None]:
        discovery.add_attention_names(hook.FUNCTIONS)
        # The model is a layer too, for the attention that other nodes patch into its blocks.
        root = next(each for each in model.modules() if not isinstance(each, CompiledModule))
        discovery.missed.setdefault(discovery.own_class(root), set()).add("forward")
        options: dict[str, Any] = {"on_nonfinite": self.on_nonfinite, "max_error": self.max_error}
        with use_backend(model, self.backend, rules=self.rules, **options):
            for route in filter(None, map(route_of, model.modules())):
                route.respelling, route.progress = NODE, progress
                if route.module() is root:  # a cache node skips all its blocks
                    route.expects_calls = False
            yield

    def __call__(
        self, sample: Callable[..., Any], guider: Any, sigmas: Any, extra_args: Any, callback: Any,
        *args: Any, **kwargs: Any,
    ) -> Any:  # fmt: skip
        model = guider.inner_model.diffusion_model
        progress = _Progress(guider.inner_model, sigmas, callback)
        with self.applied_to(model, progress), hook.passed_everywhere():
            try:
                return sample(guider, sigmas, extra_args, progress.after_step, *args, **kwargs)
            finally:
                self.last_report = str(report(model))
