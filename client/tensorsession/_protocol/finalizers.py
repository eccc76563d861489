"""Frees a resource once its object has gone, on a thread.

A `__del__` would run on whichever thread dropped the object. There it would swallow a KeyboardInterrupt, or stall an
event loop. Here that thread runs no Python at all: a weak reference puts itself in a queue.
"""

from __future__ import annotations

import _thread
import os
import queue
import weakref
from collections.abc import Callable
from typing import Any

_IDLE_SECONDS = 1

_dead: queue.SimpleQueue[weakref.ref[Any]] = queue.SimpleQueue()
_actions: dict[weakref.ref[Any], tuple[Callable[..., object], tuple[Any, ...]]] = {}
_running_in = 0
# Called when a second has passed with nothing more to free.
when_idle: list[Callable[[], object]] = []


def finalize(owner: object, action: Callable[..., object], *arguments: Any) -> None:
    global _running_in
    _actions[weakref.ref(owner, _dead.put)] = action, arguments
    if _running_in != os.getpid():
        _thread.start_new_thread(_work, ())
        _running_in = os.getpid()


def _work() -> None:
    timeout = None
    while True:
        try:
            action, arguments = _actions.pop(_dead.get(timeout=timeout))
        except queue.Empty:
            timeout = None
            for each in when_idle:
                each()
        else:
            timeout = _IDLE_SECONDS
            action(*arguments)
            del action, arguments
