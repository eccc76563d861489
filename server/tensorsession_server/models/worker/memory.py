"""Shared memory, and the limit on a worker's own.

It calls libc, since Python's `mmap` keeps a descriptor for each mapping and cannot make one read-only.
"""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import resource
import tempfile

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long)
_libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
_libc.mprotect.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
_MIB = 1024**2


def new_file() -> int:
    """The descriptor of an empty file with no name, which on Linux is in memory."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create("tensorsession-model")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def _protection(writable: bool) -> int:
    return mmap.PROT_READ | mmap.PROT_WRITE * writable


def map_shared(descriptor: int, size: int, *, writable: bool) -> int:
    address: int = _libc.mmap(None, size, _protection(writable), mmap.MAP_SHARED, descriptor, 0)
    if address == ctypes.c_void_p(-1).value:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return address


def protect(address: int, size: int, *, writable: bool) -> None:
    if _libc.mprotect(address, size, _protection(writable)):
        raise MemoryError(os.strerror(ctypes.get_errno()))


def unmap(address: int, size: int) -> None:
    _libc.munmap(address, size)


def tune_malloc(*, reuse: bool) -> None:
    """A load should leave no holes in the heap, which the limit would count. Calls should not fault pages in anew."""
    with contextlib.suppress(AttributeError):  # it is not glibc
        _libc.mallopt(_M_ARENA_MAX, 1)
        _libc.mallopt(_M_MMAP_THRESHOLD, 32 * _MIB if reuse else _MIB // 8)
        _libc.mallopt(_M_TRIM_THRESHOLD, 64 * _MIB if reuse else _MIB // 8)


def trim() -> None:
    with contextlib.suppress(AttributeError):
        _libc.malloc_trim(0)


def usage() -> tuple[int, int]:
    """This process's own resident bytes, and those that RLIMIT_DATA counts. Zeros where there is no /proc."""
    trim()
    with contextlib.suppress(OSError), open("/proc/self/statm") as statm:
        _, resident, shared, _, _, data, _ = (int(pages) * mmap.PAGESIZE for pages in statm.read().split())
        return resident - shared, data
    return 0, 0


def allow(size: int) -> None:
    """From now on, allocations fail once they come to `size` more than the process has."""
    if data := usage()[1]:
        hard = resource.getrlimit(resource.RLIMIT_DATA)[1]
        with contextlib.suppress(ValueError, OverflowError):  # a tighter limit is in force
            resource.setrlimit(resource.RLIMIT_DATA, (data + size, hard))


def stack_bytes() -> int:
    """What a new thread's stack counts toward the limit, however little of it is used."""
    return max(resource.getrlimit(resource.RLIMIT_STACK)[0], 8 * _MIB)
