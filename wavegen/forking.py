"""What keeps wavegen working in a child of `os.fork()`, which has all its parent's memory but only one of its threads.

Every lock in the package comes from here.
"""

from __future__ import annotations

import ctypes
import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar
from weakref import WeakSet

_Owner = TypeVar("_Owner")

_locks: WeakSet[Any] = WeakSet()
_this_thread = threading.local()
_guards: WeakSet[Any] = WeakSet()  # a lock for each thread, which it holds while it delays forks
_guards_lock = threading.RLock()
_held_by_fork: list[ExitStack] = []


def new_lock(reentrant: bool = False) -> Any:
    """A lock that is free in a forked child, whichever thread held it."""
    lock = threading.RLock() if reentrant else threading.Lock()
    _locks.add(lock)
    return lock


@contextmanager
def delaying_forks() -> Iterator[None]:
    """Makes a fork in another thread wait. Any number of threads may be in here at once.

    A child cannot recover from a compilation that is half done: it would inherit half-imported modules, locks in
    Python and MLIR, and a pipe to `iree-compile` that it never closes.
    """
    if not hasattr(_this_thread, "guard"):
        with _guards_lock:
            _this_thread.guard = threading.RLock()
            _guards.add(_this_thread.guard)
    with _this_thread.guard:
        yield


def never_freed(owner: _Owner) -> _Owner:
    """For a native object that joins its threads when it is freed, for which a child would wait for ever at exit."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner))
    return owner


def _before_fork() -> None:
    with ExitStack() as held:
        held.enter_context(_guards_lock)
        for guard in list(_guards):
            held.enter_context(guard)
        _held_by_fork.append(held.pop_all())


def _after_fork() -> None:
    if _held_by_fork:  # not if the wait was interrupted
        _held_by_fork.pop().close()


def _after_fork_in_child() -> None:
    _after_fork()
    for lock in _locks:
        lock._at_fork_reinit()  # as the standard library does with its own


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork_in_child)
