"""Who makes a call: a layer, or `attnsel.attention`."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import nn

from attnsel.core.call import Call, Options
from attnsel.core.errors import UnsupportedError
from attnsel.core.respelling import PYTHON, Respelling, respelled
from attnsel.dispatch.huge_logits import LogitWatch
from attnsel.dispatch.record import Record
from attnsel.dispatch.trainable import Trainable
from attnsel.planning.weights import float32_weights


class Caller:
    is_routed_from_the_start = True
    """If not, a recompute may come whose forward ran before the backend was set."""
    chooses_in_place = True
    """Its backend is named at the call, or inside a checkpoint, whose recompute names it again."""
    is_recomputed_when_compiled = False
    """It lies in a checkpoint inside a compiled graph."""
    respelling: Respelling = PYTHON
    """For where the user chose the backend."""
    progress: Callable[[], float | None] | None = None
    """The share of the denoising run that is done, if its pipeline or sampler can tell."""
    own_progress: Callable[[], float] | None = None
    """The same from the user's `Sparse`, which wins."""
    after_call: Callable[[], None] | None = None
    """A routed process saves its report from here, in the thread that uses the GPU."""
    trainable: Trainable | None = None
    """Of the model that it belongs to."""

    def __init__(self, name: str = "this call", module: nn.Module | None = None) -> None:
        self.name = name
        self.module = _no_module if module is None else weakref.ref(module)
        self.record = Record()
        self.logits = None if module is None else LogitWatch()
        self.awaited: weakref.WeakSet[object] = weakref.WeakSet()
        """The checkpoints that have yet to run this layer again."""
        self.observer: Callable[[Call, Options, bool], None] | None = None
        """`compare` gets each call, and whether it is part of training."""

    def explained(self, refusal: UnsupportedError, call: Call) -> UnsupportedError:
        """With this layer's name and float32 weights, and fixes spelled for its user."""
        layer, is_wide = self.module(), any(x.dtype == torch.float32 for x in call.tensors)
        weights = float32_weights(layer) if layer and is_wide else []
        note = f"\n    This layer has float32 weights: {', '.join(weights)}." * bool(weights)
        rejections = [
            replace(
                each,
                reason=each.reason + note * (each.subject == "dtype" and "float32" in each.reason),
                fix=respelled(each.fix, self.respelling),
            )
            for each in refusal.rejections
        ]
        return refusal.restated(rejections, self.name)


def _no_module() -> None:
    return None


NO_LAYER = Caller()
