"""Holding a backend for one sampling run. The branches of a workflow share their modules."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import nn

from attnsel.comfyui import hook
from attnsel.compat.intercept import CompiledModule
from attnsel.core.respelling import NODE
from attnsel.dispatch.policy import OnNonFinite
from attnsel.dispatch.rules import Rules
from attnsel.routing import discovery
from attnsel.routing.api import report, use_backend
from attnsel.routing.subclass import route_of


@dataclass(eq=False)
class Sampling:
    """A wrapper for ComfyUI's samplers."""

    backend: str
    rules: Rules
    on_nonfinite: OnNonFinite
    last_report: str = "This model has not sampled yet."

    @contextlib.contextmanager
    def applied_to(self, model: nn.Module) -> Iterator[None]:
        discovery.add_attention_names(hook.FUNCTIONS)
        # The model is a layer too, for the attention that other nodes patch into its blocks.
        root = next(each for each in model.modules() if not isinstance(each, CompiledModule))
        discovery.missed.setdefault(discovery.own_class(root), set()).add("forward")
        with use_backend(model, self.backend, rules=self.rules, on_nonfinite=self.on_nonfinite):
            for route in filter(None, map(route_of, model.modules())):
                route.respelling = NODE
                if route.module() is root:  # a cache node skips all its blocks
                    route.expects_calls = False
            yield

    def __call__(self, sample: Callable[..., Any], guider: Any, *args: Any, **kwargs: Any) -> Any:
        model = guider.inner_model.diffusion_model
        with self.applied_to(model), hook.passed_everywhere():
            try:
                return sample(guider, *args, **kwargs)
            finally:
                self.last_report = str(report(model))
