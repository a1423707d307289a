"""Holding a backend for one sampling run. The branches of a workflow share their modules."""

from __future__ import annotations

import contextlib
import functools
import logging
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from attnsel.compat.intercept import CompiledModule
from attnsel.core.respelling import NODE
from attnsel.integrations.api import report, use_backend
from attnsel.integrations.comfyui import hook, recipe
from attnsel.integrations.comfyui.reports import Reports
from attnsel.planning.policy import BackendChoice, OnNonFinite
from attnsel.planning.rules import Rules, requested_rules
from attnsel.routing import discovery
from attnsel.routing.subclass import route_of

_EXACT_IS_SLOWER = "ComfyUI was started with 8-bit attention, which may be faster. Choose fast."
_logger = logging.getLogger("attnsel")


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
    reports: Reports = field(default_factory=Reports)
    notes: list[str] = field(default_factory=list)

    @contextlib.contextmanager
    def applied_to(
        self, model: nn.Module, progress: Callable[[], float] | None = None
    ) -> Iterator[list[str]]:
        """It gives what the checkpoint's recipe changed."""
        discovery.add_attention_names(hook.FUNCTIONS)
        # The model is a layer too, for the attention that other nodes patch into its blocks.
        root = next(each for each in model.modules() if not isinstance(each, CompiledModule))
        holders = recipe.holders(model)
        for layer in (root, *holders):  # these may get attention as an argument
            discovery.missed.setdefault(discovery.own_class(layer), set()).add("forward")
        options: dict[str, Any] = {"on_nonfinite": self.on_nonfinite, "max_error": self.max_error}
        with use_backend(model, self.backend, rules=self.rules, **options):
            for route in filter(None, map(route_of, model.modules())):
                route.respelling, route.progress, route.is_left_to_program = NODE, progress, False
                if route.module() is root:  # a cache node skips all its blocks
                    route.expects_calls = False
            yield list(recipe.follow(holders, requested_rules(self.rules)))

    def rehearse(self, model: nn.Module) -> None:
        """So that a refusal shows on the node, and a warning in the report."""
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            with self.applied_to(model):
                self.notes = [str(each.message) for each in caught]
        if self.backend == ("auto",) and hook.is_started_in_8_bits():
            self.notes.append(f"attnsel: auto is exact. {_EXACT_IS_SLOWER}")
        for note in self.notes:
            _logger.warning(note)

    def __call__(
        self, sample: Callable[..., Any], guider: Any, sigmas: Any, extra_args: Any, callback: Any,
        *args: Any, **kwargs: Any,
    ) -> Any:  # fmt: skip
        clones = extra_args.get("model_options", {}).get("multigpu_clones", {})
        copies = {each.model.diffusion_model: f"On {gpu}: " for gpu, each in clones.items()}
        models = copies or {guider.inner_model.diffusion_model: ""}
        progress, samples = _Progress(guider.inner_model, sigmas, callback), None
        with contextlib.ExitStack() as stack:
            changes = [stack.enter_context(self.applied_to(each, progress)) for each in models]
            stack.enter_context(hook.passed_everywhere())
            try:
                samples = sample(guider, sigmas, extra_args, progress.after_step, *args, **kwargs)
            finally:
                tables = [f"{where}{report(model)}" for model, where in models.items()]
                text = "\n".join([*tables, *changes[0], *self.notes])
                self.reports.add(text, guider.inner_model, samples)
        return samples
