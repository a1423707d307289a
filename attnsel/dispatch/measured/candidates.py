"""The backends, and the ways of handling a mask, that compete for a call."""

from __future__ import annotations

import sys
from typing import NamedTuple

import torch

from attnsel.adapters import registry
from attnsel.adapters.probe import installed_version, probe, probe_package
from attnsel.core import torch_private
from attnsel.core.backend import Backend, Kernel
from attnsel.core.call import Call
from attnsel.core.errors import Rejection
from attnsel.core.inputs import Inputs
from attnsel.core.mask_reading import Reading
from attnsel.core.padding import Way
from attnsel.dispatch import padded
from attnsel.dispatch.measured import kinds, store
from attnsel.dispatch.select import Choice, hardware_of, select

# Fewer operations than this cannot repay quantising, on any GPU.
_LEAST_FOR_LOSSY = 4e9
_WAY_NAMES = {"mask": "", "split": " on kept keys", "pack": " packed"}


class Candidate(NamedTuple):
    choice: Choice
    way: Way

    @property
    def backend(self) -> Backend:
        return registry.backend_named(self.choice.backend)

    @property
    def kernel(self) -> Kernel:
        assert self.choice.kernel is not None
        return self.choice.kernel

    @property
    def name(self) -> str:
        return self.choice.backend + _WAY_NAMES[self.way]

    @property
    def label(self) -> str:
        """It changes whenever the kernel may have."""
        return f"{self.name} ({self.backend.fingerprint or self.kernel.source})"

    def run(self, inputs: Inputs, reading: Reading) -> torch.Tensor:
        return padded.run_masked(self.kernel, self.way, inputs, reading)


def allows_lossy(name: str, inputs: Inputs) -> bool:
    return name == "fast" and (inputs.query.is_cpu or inputs.operations >= _LEAST_FOR_LOSSY)


def _competes(backend: Backend, call: Call, may_let_go: bool) -> bool:
    accelerator = hardware_of(call.device).accelerator
    if backend.fingerprint:
        return True
    if backend.name == "sdpa":
        return may_let_go or accelerator != "cuda"  # there its kernels compete one by one
    flash, efficient, cudnn = torch_private.sdpa_switches()
    switches = {"flash": flash, "sdpa_flash": flash, "efficient": efficient, "cudnn": cudnn}
    too_slow = backend.name in ("math", "fp32")
    return accelerator in ("cuda", "rocm") and not too_slow and switches.get(backend.name, True)


def _is_absent(backend: Backend, choice: Choice) -> bool:
    """The report has nothing to say of a package that is not there."""
    subjects = {each.subject for each in choice.skipped}
    return "device" in subjects or ("package" in subjects and not probe([backend]).packages)


def _import_packages(backend: Backend, call: Call) -> Rejection | None:
    """A wheel for another torch may end the process as it loads, which must happen only once."""
    for requirement in backend.requirements:
        version = installed_version(requirement.distribution)
        if version is not None and requirement.module not in sys.modules:
            machine, label = kinds.machine(call), f"import {requirement.distribution} {version}"
            if crash := store.earlier_crash(machine, label, backend.name):
                return crash
            with store.attempt(machine, label):
                probe_package(requirement)
    return None


def candidates(
    lossy: bool, may_let_go: bool, inputs: Inputs, call: Call, reading: Reading
) -> tuple[list[Candidate], list[Rejection]]:
    """Those that fit the call, and why the other installed backends do not."""
    found: list[Candidate] = []
    skipped: list[Rejection] = []
    for backend in registry.all_backends():
        if not (backend.exact or lossy) or not _competes(backend, call, may_let_go):
            continue
        if crash := _import_packages(backend, call):
            skipped.append(crash)
            continue
        choice = select((backend.name,), call)
        if choice.kernel is None:
            skipped += [] if _is_absent(backend, choice) else choice.skipped
        elif inputs.mask is not None and not choice.takes_mask:
            continue
        elif all(each.kernel.run is not choice.kernel.run for each in found):
            found += (Candidate(choice, way) for way in padded.ways(choice, inputs, reading))
    return found, skipped
