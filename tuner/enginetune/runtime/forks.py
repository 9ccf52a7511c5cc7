"""Looks after the engines that a forked process inherits. It gets their memory, but none of their threads."""

import ctypes
import os
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")

_watched: "weakref.WeakKeyDictionary[Any, Callable[[Any], None]]" = weakref.WeakKeyDictionary()


def after_fork(owner: T, adapt: Callable[[T], None]) -> None:
    """Calls `adapt` with `owner` in each forked child, which never frees what `owner` held at the fork.

    A runtime's session waits for its threads when it is freed, so the child would hang, at the latest when it exits.
    """
    _watched[owner] = adapt


def _in_child() -> None:
    for owner, adapt in list(_watched.items()):
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(dict(vars(owner))))  # The interpreter's exit frees any other.
        adapt(owner)


os.register_at_fork(after_in_child=_in_child)
