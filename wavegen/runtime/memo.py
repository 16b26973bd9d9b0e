"""An in-memory cache of bounded size."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import TypeVar

from wavegen.forking import new_lock

_Entry = TypeVar("_Entry")


class Memo(dict[Hashable, _Entry]):
    """Drops its oldest entry when full. A warm path may use `get`, which takes no lock."""

    def __init__(self, capacity: int) -> None:
        super().__init__()
        self._capacity = capacity
        self._lock = new_lock()

    def get_or_make(self, key: Hashable, make: Callable[[], _Entry]) -> _Entry:
        """Threads that race may each call `make`, but they all get the same entry."""
        entry = self.get(key)
        if entry is None:
            made = make()
            with self._lock:
                entry = self.setdefault(key, made)
                self._trim()
        return entry

    def put(self, key: Hashable, entry: _Entry) -> None:
        with self._lock:
            self[key] = entry
            self._trim()

    def _trim(self) -> None:
        if len(self) > self._capacity:
            del self[next(iter(self))]
