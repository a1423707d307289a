"""attnsel.trial: how much faster a run is on each backend, and how much its result changes."""

from __future__ import annotations

import contextlib
import math
import random
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from attnsel.adapters import registry
from attnsel.core.errors import UsageError
from attnsel.core.sparse import Sparse
from attnsel.core.text import table
from attnsel.dispatch.report import Report
from attnsel.integrations.api import report, use_backend, without_backend
from attnsel.planning.policy import BackendChoice, require_no_override

PLAIN = "plain"


@dataclass
class Trial:
    """Each dict has "plain", and then each backend."""

    seconds: dict[str, float]
    outputs: dict[str, Any]
    psnr: dict[str, float | None]
    """Against plain, in dB. Infinite for the same values, and None for no numbers to compare."""
    reports: dict[str, Report]

    def __repr__(self) -> str:
        def quality(psnr: float | None) -> str:
            return "-" if psnr is None else "identical" if psnr == math.inf else f"{psnr:.1f}"

        rows = [
            [name, f"{each:.3g}", f"{self.seconds[PLAIN] / each:.2f}", quality(self.psnr[name])]
            for name, each in self.seconds.items()
        ]
        return table(["Backend", "Seconds", "Speed", "PSNR, dB"], rows)


def _tensors_in(output: Any) -> Iterator[torch.Tensor]:
    """Tensors, arrays and images, in any lists and in a pipeline's output."""
    if isinstance(output, torch.Tensor):
        yield output.detach().cpu()
    elif hasattr(output, "__array_interface__"):
        yield torch.from_numpy(sys.modules["numpy"].array(output))
    elif isinstance(output, Mapping | list | tuple):
        for each in output.values() if isinstance(output, Mapping) else output:
            yield from _tensors_in(each)


def _psnr(output: Any, plain: Any) -> float | None:
    """The peak is 255 for bytes, 1 for values from 0 to 1, and otherwise the range of plain's."""
    actual, expected = list(_tensors_in(output)), list(_tensors_in(plain))
    count = sum(each.numel() for each in expected)
    if not count or [x.shape for x in actual] != [x.shape for x in expected]:
        return None
    squares = sum(
        float((x.float() - y.float()).square().sum()) for x, y in zip(actual, expected, strict=True)
    )
    extremes = [float(y) for x in expected if x.numel() for y in x.float().aminmax()]
    least, most = min(extremes), max(extremes)
    peak = (
        255 if expected[0].dtype == torch.uint8 else 1 if 0 <= least <= most <= 1 else most - least
    )
    if not math.isfinite(squares):
        return math.nan
    return 10 * math.log10((peak or 1) ** 2 * count / squares) if squares else math.inf


@contextlib.contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """The program's own generators go on as if nothing had run."""
    numpy = sys.modules.get("numpy")
    before = random.getstate(), numpy and numpy.random.get_state()
    with torch.random.fork_rng(range(torch.cuda.device_count())):
        torch.manual_seed(seed)
        random.seed(seed)
        if numpy:
            numpy.random.seed(seed)
        try:
            yield
        finally:
            random.setstate(before[0])
            if numpy:
                numpy.random.set_state(before[1])


def _timed(run: Callable[[], Any], seed: int) -> tuple[float, Any]:
    """The second of two runs. The first measures, compiles and warms up."""
    for _ in range(2):
        output = None
        with _seeded(seed):
            start, output = time.perf_counter(), run()
            if torch.accelerator.is_available():
                torch.accelerator.synchronize()
            seconds = time.perf_counter() - start
    return seconds, output


def _label(backend: BackendChoice) -> str:
    if not isinstance(backend, Sparse):
        return ",".join(registry.parse_names(backend))
    return (
        f"sparse, density={backend.density}"
        if backend.density
        else f"sparse, max_error={backend.max_error}"
    )


def trial(
    model: object,
    run: Callable[[], Any],
    backends: BackendChoice | Sequence[BackendChoice] = "fast",
    *,
    seed: int = 0,
    max_error: float | None = None,
) -> Trial:
    """Call `run()` from one seed, plain and then on each backend, and print what each gave.

    `run` returns the result to compare, such as `pipe(prompt).frames`. It is called twice for
    each backend. The model is left as it was.
    """
    if not callable(run):
        raise UsageError("run must be a function, such as lambda: pipe(prompt).images.")
    require_no_override("trial")
    choices: Any = backends if isinstance(backends, list | tuple) else [backends]
    chosen = {_label(each): each for each in choices}
    for backend in chosen.values():  # so that a refusal comes before any wait
        with use_backend(model, backend, max_error=max_error):
            pass
    result = Trial({}, {}, {}, {})
    for name, backend in {PLAIN: "", **chosen}.items():
        with without_backend(model), contextlib.ExitStack() as stack:
            if backend:
                stack.enter_context(use_backend(model, backend, max_error=max_error))
            result.seconds[name], result.outputs[name] = _timed(run, seed)
            result.reports[name] = report(model)
        result.psnr[name] = _psnr(result.outputs[name], result.outputs[PLAIN])
    print(result)
    return result
