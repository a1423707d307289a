"""Finding the layers whose logits or masks are too large for a fused backward.

Such a backward rebuilds each weight from a float32 log-sum-exp, and rounds dS to the inputs' dtype.
The first loses the weights of huge logits. The second ruins dq where the keys share a large part.
"""

from __future__ import annotations

import torch

from attnsel.adapters.transforms.semantics import ABSORBING
from attnsel.compat import state
from attnsel.core.call import Call, Options
from attnsel.core.spec import CallSpec
from attnsel.masks import convert
from attnsel.planning.autotune.verify import spaced_rows
from attnsel.planning.normalise import Normal

_ROWS = 16  # of each head
_KEYS = 1024
# The relative error above which a gradient counts as wrong, by the bytes of its dtype.
_TOLERANCE = {2: 0.05, 4: 0.01}


def predicted_error(call: Call, scale: float, dtype: torch.dtype) -> torch.Tensor:
    """Of a fused backward in `dtype`, in the worst head of a 4-D call."""
    query = call.query[:, :, spaced_rows(call, _ROWS)].float()
    key = call.key[:, :, :: max(1, call.key.shape[2] // _KEYS)].float()
    query = query.reshape(*key.shape[:2], -1, key.shape[3])  # a group's heads together
    of_lse = (query @ key.mT * scale).amax(3).abs().mean(2) * torch.finfo(torch.float32).eps
    shared, spread = key.mean(2).norm(dim=2), key.var(2, correction=0).sum(2).sqrt()
    # The factors fit cuDNN, FlashAttention 2 and the efficient kernel, which err alike.
    of_dq = torch.where(spread > 0, shared / spread, 0.0) * (0.4 * torch.finfo(dtype).eps + of_lse)
    return (4 * of_lse + of_dq).amax()


class LogitWatch:
    """Of one layer. Its first training call decides, as a layer's weights change slowly."""

    def __init__(self) -> None:
        self._are_huge: bool | None = None
        self._has_huge_masks: bool | None = None

    def _swallows_rows(self, mask: torch.Tensor) -> bool:
        """A row of the least float has even weights, of which its log-sum-exp keeps no trace."""
        mask = convert.compact(mask.detach())
        finite = mask.masked_fill(mask == -torch.inf, 0.0)
        top = mask.amax(-1)
        facts = [((top < ABSORBING) & (top > -torch.inf)).any(), finite.amin() < ABSORBING]
        swallows, is_huge, says_anything = torch.stack([*facts, mask.any()]).tolist()
        if self._has_huge_masks is None and says_anything:  # those are looked at in every call
            self._has_huge_masks = is_huge
        return bool(swallows)

    def are_huge(self, call: Call, options: Options) -> bool:
        """Looking waits for the GPU."""
        mask, device = call.mask, call.query.device
        is_float = mask is not None and mask.dtype in (torch.bfloat16, torch.float32)
        looks_at_mask = is_float and self._has_huge_masks is not False
        if self._are_huge or not (self._are_huge is None or looks_at_mask):
            return bool(self._are_huge)
        dtype = state.autocast_dtype(device.type) or call.query.dtype
        if device.type == "meta" or state.is_capturing(device) or dtype.itemsize not in _TOLERANCE:
            return False
        with state.isolated():
            normal = Normal(call.with_mask(None), options._replace(dropout_p=0.0)).call
            if not all(x.numel() for x in normal.tensors):
                return False
            if self._are_huge is None:
                scale = CallSpec(normal.query.shape, scale=options.scale).softmax_scale
                error = predicted_error(normal, scale, dtype)
                self._are_huge = bool(error > _TOLERANCE[dtype.itemsize])
            return self._are_huge or (
                mask is not None and looks_at_mask and self._swallows_rows(mask)
            )
