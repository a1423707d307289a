"""A dict that cannot grow without end."""

from __future__ import annotations

import weakref
from collections import OrderedDict
from typing import Any, TypeVar

_Key = TypeVar("_Key")
_Value = TypeVar("_Value")
_caches: list[weakref.ref[BoundedCache[Any, Any]]] = []


class BoundedCache(OrderedDict[_Key, _Value]):
    """It forgets its oldest entry when it is full."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size
        _caches.append(weakref.ref(self))

    def put(self, key: _Key, value: _Value) -> None:
        self[key] = value
        if len(self) > self.size:
            self.popitem(last=False)


def clear_caches() -> None:
    """Forget every plan and ranking, as a new process would have."""
    for reference in _caches:
        if (cache := reference()) is not None:
            cache.clear()
