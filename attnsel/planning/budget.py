"""The transform that holds a lossy kernel to `max_error`: each head is checked, and mended."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable

import torch

from attnsel.adapters import int8
from attnsel.adapters.probe import probe
from attnsel.compat import state
from attnsel.core.backend import Kernel
from attnsel.core.call import Bind, Call, Gradients, Measured, Passes, Result, Run
from attnsel.core.spec import CallSpec
from attnsel.core.tensors import aligned
from attnsel.kernels.check.scheme import Rules
from attnsel.masks.runs import Runs
from attnsel.planning import autograd, budget_in_torch

Mend = Callable[..., torch.Tensor]
"""Of the tensors that `kernels.check`'s launchers take. It gives the verdicts."""


def _why_no_kernels(spec: CallSpec, rules: Rules, backward: bool) -> str | None:
    """The check's own kernels run wherever `int8` does, if they pass their trial."""
    head_dim, platform = spec.query_shape[3], probe([int8.BACKEND], spec.device)
    fits = head_dim == spec.value_shape[3] and head_dim % 8 == 0 and not spec.opaque
    if not fits or platform.accelerator != "cuda" or spec.device.type != "cuda":
        return "the error check has no kernel for this call"
    if rejections := int8.BACKEND.rejections(platform, spec._replace(mask=None, training=False)):
        return rejections[0].reason
    from attnsel.kernels.check import verify

    mask = None if spec.mask is None or spec.mask_kind == "none" else spec.mask
    form = verify.Form(
        spec.device, spec.query_dtype, head_dim, mask and (mask.dtype, mask.shape[2] > 1),
        rules._replace(max_error=1.0, scale=1.0), spec.return_lse or spec.training, backward,
    )  # fmt: skip
    with state.isolated():
        return verify.failure(form)


def _on_kernels(spec: CallSpec, rules: Rules, backward: bool) -> Mend:
    """Recorded at first use, since only then is the layout of a package's output known."""
    from attnsel.kernels.check import gradients, outputs
    from attnsel.kernels.forward.variants import gpu_of
    from attnsel.kernels.program import Program, recorded_for

    launcher = functools.partial((gradients if backward else outputs).mend, gpu_of(spec.device))
    programs: dict[Hashable, Program] = {}

    def mend(*tensors: torch.Tensor) -> torch.Tensor:
        layout = tensors[-1 if backward else -2].stride()
        if layout not in programs:
            with state.without_dispatch_modes():
                programs[layout] = recorded_for(functools.partial(launcher, rules), *tensors)
        return programs[layout](*tensors)[0]

    return mend


class Budget:
    """For one kernel. The budget is the spec's `max_error`."""

    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel

    def _mend(self, spec: CallSpec, backward: bool) -> Mend:
        assert spec.max_error is not None
        traits = (spec.return_lse, self._kernel.balances, self._kernel.skips_tiles)
        rules = Rules(spec.max_error, spec.softmax_scale, spec.causal, *traits)
        reason = _why_no_kernels(spec, rules, backward)
        if reason is None:
            return _on_kernels(spec, rules, backward)
        if self._kernel.recorded and spec.device.type == "cuda":  # they promise not to wait
            raise RuntimeError(reason)
        mend = budget_in_torch.mend_gradients if backward else budget_in_torch.mend_output
        return functools.partial(mend, rules)

    def around(self, forward: Run, spec: CallSpec) -> Run:
        mend, keys = self._mend(spec, backward=False), spec.keys
        is_packages = not self._kernel.recorded

        def run(call: Call) -> Result:
            result, mask = forward(call), call.mask
            if is_packages:
                result.out = aligned(result.out)
                padding = call.structure.padding if isinstance(call.structure, Runs) else None
                if padding is not None and padding.kind == "padding":
                    mask = padding.tensor
                mask = None if mask is None else mask.expand(-1, -1, -1, keys)
            verdicts = mend(call.query, call.key, call.value, mask, result.out, result.lse)
            result.measured = result.measured or Measured()
            result.measured.verdicts = verdicts
            return result

        return run

    def transform(self, bind: Bind, spec: CallSpec) -> Run:
        return self.around(bind(spec), spec)

    def with_backward(self, passes: Passes, spec: CallSpec) -> Run:
        """The gradients have a check of their own."""
        checked, mend = self.around(passes.forward, spec), self._mend(spec, backward=True)

        def forward(measured: Measured, call: Call) -> Result:
            result = checked(call)
            assert result.measured is not None
            measured.verdicts = result.measured.verdicts
            return result

        def backward(
            measured: Measured, call: Call, result: Result, gradient: torch.Tensor
        ) -> Gradients:
            assert passes.backward is not None
            found = passes.backward(call, result, gradient)
            verdicts = mend(*call.tensors, call.mask, result.out, result.lse, gradient, *found)
            if measured.on_backward is not None:
                measured.on_backward(verdicts)
            return found

        def run(call: Call) -> Result:
            measured = Measured()
            own = Passes(
                functools.partial(forward, measured), functools.partial(backward, measured)
            )
            result = autograd.with_backward(own, call)
            return Result(result.out, result.lse if spec.keeps_lse else None, measured=measured)

        return run
