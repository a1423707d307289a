"""The cache of plans, and its type: a dict that cannot grow without end."""

from __future__ import annotations

import weakref
from collections import OrderedDict
from collections.abc import Hashable
from typing import Any, TypeVar

_Key = TypeVar("_Key")
_Value = TypeVar("_Value")
_caches: weakref.WeakValueDictionary[int, BoundedCache[Any, Any]] = weakref.WeakValueDictionary()


class BoundedCache(OrderedDict[_Key, _Value]):
    """It forgets its oldest entry when it is full."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size
        _caches[id(self)] = self

    def put(self, key: _Key, value: _Value) -> None:
        self[key] = value
        if len(self) > self.size:
            self.popitem(last=False)


def clear_caches() -> None:
    """Forget every plan and ranking, as a new process would have."""
    for cache in list(_caches.values()):
        cache.clear()


plans: BoundedCache[Hashable, Any] = BoundedCache(4096)
"""The one cache on a call's way."""
