"""Has Linux run the server and its clients ahead of a model that is busy on every core."""

from __future__ import annotations

import contextlib
import ctypes
import os
import platform
import struct

_SCHED_SETATTR = {"x86_64": 314, "aarch64": 274}  # the system call, for which most libcs have no function
# Size, policy, flags, niceness, priority, slice, deadline and period.
_ATTRIBUTES = struct.Struct("IIQiIQQQ")
# Beside a process that never sleeps, this still leaves the model a quarter of a core.
_NICENESS = 5
# From Linux 6.12, a thread that wakes takes the core at once from one whose slice is longer than its own.
_SLICE_NANOSECONDS = 20_000_000


def give_way() -> None:
    """For all the threads that the process has. Where the system refuses, nothing changes."""
    with contextlib.suppress(OSError, KeyError):
        niceness = os.getpriority(os.PRIO_PROCESS, 0) + _NICENESS
        for thread in map(int, os.listdir("/proc/self/task")):
            attributes = _ATTRIBUTES.pack(_ATTRIBUTES.size, os.SCHED_OTHER, 0, niceness, 0, _SLICE_NANOSECONDS, 0, 0)
            ctypes.CDLL(None).syscall(_SCHED_SETATTR[platform.machine()], thread, attributes, 0)
