"""attnsel.compare: every backend on a model's real activations."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Hashable, Iterator

import torch

from attnsel.adapters import registry, sparse
from attnsel.adapters.transforms import split
from attnsel.compat import state
from attnsel.core.advice.messages import one_line
from attnsel.core.budget import UNLIMITED
from attnsel.core.call import Call, Options, Run
from attnsel.core.errors import UnsupportedError, UsageError
from attnsel.core.names import AUTOMATIC
from attnsel.core.sparse import options_in
from attnsel.core.tensors import relative_error
from attnsel.diagnose.comparison import Comparison, LayerResult
from attnsel.dispatch import run
from attnsel.dispatch.context import Context
from attnsel.dispatch.nonfinite import is_finite
from attnsel.integrations.api import observing
from attnsel.planning.autotune import timing, verify
from attnsel.planning.check import backends as all_backends
from attnsel.planning.describe import describe
from attnsel.planning.normalise import Normal
from attnsel.planning.policy import BackendChoice, policy_of

_SECONDS_TO_TIME = 0.02
_ROWS = 64


def _sampled(
    attend: Callable[[Call], torch.Tensor], call: Call, gradients: bool
) -> list[torch.Tensor]:
    """The sampled rows, and perhaps dq, dk and dv for a seeded gradient on them."""
    with torch.set_grad_enabled(gradients):
        leaves = [x.detach().requires_grad_(gradients) for x in call.tensors]
        output = attend(call.with_tensors(*leaves))
    if not gradients:
        return [output]
    seeded = torch.randn(output.shape, generator=torch.Generator().manual_seed(0), device="cpu")
    return [output.detach(), *torch.autograd.grad(output, leaves, seeded.bfloat16().to(output))]


class _Observer:
    def __init__(self, comparison: Comparison, backends: list[str], gradients: bool) -> None:
        self._comparison, self._backends, self._gradients = comparison, backends, gradients
        self._milliseconds: dict[Hashable, float] = {}
        self._unusable: set[tuple[str, str]] = set()

    def _runner(self, backend: str, options: Options, training: bool) -> Run:
        # One kernel is left unmended, which shows the layers that it suits.
        sparse = self._comparison._sparse if backend == "sparse" else None
        budget = None if backend in AUTOMATIC else UNLIMITED
        policy = policy_of((backend,), sparse=sparse, max_error=budget)
        return lambda call: run.run(Context(policy, training), call, options)

    def _time(self, backend: str, call: Call, options: Options, training: bool) -> float:
        """Once for all the layers that send the same kind of call."""
        layouts = [
            None if x is None else (x.shape, x.stride(), x.dtype)
            for x in (*call.tensors, call.mask)
        ]
        device = call.query.device
        key = (backend, *layouts, options, training, device, state.autocast_dtype(device.type))
        if key not in self._milliseconds:
            runner = self._runner(backend, options, training)
            run = functools.partial(verify.results, runner, call, self._gradients)
            seconds = timing.seconds_per_call(run, 1, device)
            if repeats := int(_SECONDS_TO_TIME / max(seconds, 1e-4)):
                seconds = min(timing.seconds_per_call(run, repeats, device) for _ in range(2))
            self._milliseconds[key] = 1e3 * seconds
        return self._milliseconds[key]

    def _error(
        self,
        backend: str,
        call: Call,
        options: Options,
        training: bool,
        rows: torch.Tensor,
        expected: list[torch.Tensor],
    ) -> float:
        scores = call.query.shape[:3].numel() * call.key.shape[2]
        if backend == "math" and scores > split.SCORES_AT_ONCE:
            raise UnsupportedError("its whole score matrix is too large at this length.")

        spec = describe(call, options, Context())
        if backend == "sparse" and (reason := sparse.why_unsuited(spec)):
            raise UnsupportedError(f"some calls stay dense, since {reason}.")

        def attend(call: Call) -> torch.Tensor:
            output = self._runner(backend, options, training)(call).out
            return output[:, :, rows] * (1.0 if is_finite(output) else math.nan)

        found = _sampled(attend, call, self._gradients)
        if not all(map(is_finite, found)):
            return math.inf
        return max(map(relative_error, found, (each.double() for each in expected)))

    def _measure(
        self, name: str, layer: LayerResult, call: Call, options: Options, training: bool
    ) -> None:
        if not all(map(is_finite, call.tensors)):
            layer.bad_inputs = True
            return
        peak = max(map(abs, torch.stack(call.value.aminmax()).tolist()))
        layer.largest_value = max(layer.largest_value, peak)
        rows = verify.spaced_rows(call, _ROWS)
        expected = _sampled(
            lambda x: verify.reference(verify.only_rows(x, rows, options.is_causal), options.scale),
            call,
            self._gradients,
        )
        for backend in self._backends:
            if (name, backend) in self._unusable:
                continue
            try:
                error = self._error(backend, call, options, training, rows, expected)
                time = self._time(backend, call, options, training)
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

    def __call__(self, name: str, call: Call, options: Options, training: bool) -> None:
        if call.query.is_meta or state.why_opaque(*call.tensors, call.mask):
            return
        if self._gradients and torch.is_inference_mode_enabled():
            raise UsageError("Under inference_mode there are no gradients. Use torch.no_grad().")
        with (
            timing.own_autograd() if self._gradients else contextlib.nullcontext(),
            torch.no_grad(),
            state.without_dispatch_modes(),
        ):
            # Without dropout, which would draw from the program's random numbers.
            normal = Normal(call, Options(0.0, *options[1:4], reshaped=options.reshaped))
            call, options = normal.call, normal.options
            if call.query.numel() and call.value.numel():
                layer = self._comparison.layers.setdefault(name, LayerResult())
                self._measure(name, layer, call, options, training or self._gradients)


@contextlib.contextmanager
def compare(
    model: object, backends: BackendChoice | None = None, *, gradients: bool = False
) -> Iterator[Comparison]:
    """Measure each backend on every attention call of the block, and print a table at its end.

    The model's own results do not change. `backends` defaults to all that are available.
    With `gradients`, errors and times include the backward, which the block need not run.
    """
    if backends is None:
        names = [each.name for each in all_backends() if each.available]
        names = [n for n in names if gradients or not registry.backend_named(n).trains_lossily]
    else:
        names = list(registry.parse_names(backends))
    lossy = [name for name in names if policy_of((name,)).may_be_lossy]
    comparison = Comparison(lossy, options_in(backends))
    with observing(model, _Observer(comparison, names, gradients)):
        yield comparison
    print(comparison)
