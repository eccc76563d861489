"""Memory for large tensors: plain mappings, and the sealed memory files that the local lane passes.

Python's `mmap` keeps a descriptor for each mapping and cannot remap in place, so this calls libc.
"""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import queue
import resource
import sys
import threading
from collections.abc import Iterable
from functools import cache

import numpy as np

from tensorsession._dtypes import Array
from tensorsession.errors import InvalidArgument

if sys.platform == "linux":
    import fcntl

HAS_FILES = sys.platform == "linux" and hasattr(os, "memfd_create")
# Below this, copying through the socket is quicker than filling and mapping new pages.
FILE_BYTES = 4 * 1024**2
HUGE_PAGE_BYTES = 2 * 1024**2
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 1
# The sizes of file that a second thread helps to fill. A long copy must leave a core free, or small calls would wait.
_TWO_THREAD_BYTES = range(16 * 1024**2, sys.maxsize if CORES > 2 else 256 * 1024**2)
# Giving this much back to the system takes milliseconds, so a thread does it.
_SLOW_TO_FREE_BYTES = 32 * 1024**2
_MAX_SPARE_BYTES = 128 * 1024**2
_SPARE_SECONDS = 1
_MAX_FILE_MAPPINGS = 30_000  # Linux allows a process 65,530 mappings by default
_MAP_FIXED = 0x10
_MADV_COLLAPSE = 25  # from Linux 6.1
_READ_WRITE = mmap.PROT_READ | mmap.PROT_WRITE

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long)
_libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
_libc.madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)

_live: set[int] = set()  # the addresses of file mappings
_descriptors: set[int] = set()  # those that mappings keep open
_spare: list[Mapping] = []  # one at most
_to_free: queue.SimpleQueue[tuple[int, int, int]] | None = None


def _map(address: int | None, size: int, protection: int, flags: int, descriptor: int) -> int:
    mapped: int = _libc.mmap(address, size, protection, flags, descriptor, 0)
    if mapped == ctypes.c_void_p(-1).value:
        raise MemoryError(f"cannot map {size} bytes: {os.strerror(ctypes.get_errno())}")
    return mapped


def _map_aligned(size: int, protection: int, descriptor: int) -> int:
    """Maps a file privately, at the start of a huge page, so that each of its own takes one entry of the page table."""
    length = size + -size % mmap.PAGESIZE
    room = _map(None, length + HUGE_PAGE_BYTES, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1)
    before = -room % HUGE_PAGE_BYTES
    _libc.munmap(room, before)
    _libc.munmap(room + before + length, HUGE_PAGE_BYTES - before)
    try:
        return _map(room + before, size, protection, mmap.MAP_PRIVATE | _MAP_FIXED, descriptor)
    except MemoryError:
        _libc.munmap(room + before, length)
        raise


def _free(address: int, size: int, descriptor: int) -> None:
    _live.discard(address)
    _descriptors.discard(descriptor)
    _libc.munmap(address, size)
    if descriptor >= 0:
        os.close(descriptor)


def free_in_background() -> None:
    """From now on, a thread unmaps large tensors. For the server, whose event loop must not stall."""
    global _to_free
    pending = _to_free = queue.SimpleQueue()

    def work() -> None:
        while True:
            try:
                _free(*pending.get(timeout=_SPARE_SECONDS))
            except queue.Empty:
                _spare.clear()

    threading.Thread(target=work, name="unmap", daemon=True).start()


class Mapping:
    """Mapped memory, which lives as long as any array that views it."""

    def __init__(self, address: int, size: int, *, writable: bool, descriptor: int = -1, sealed: bool = False) -> None:
        self.address = address
        self.size = size
        self.descriptor = descriptor
        # Whether the file is sealed, and is sure to hold what the mapping shows.
        self.sealed = sealed
        self.__array_interface__ = {"version": 3, "shape": (size,), "typestr": "|u1", "data": (address, not writable)}
        if descriptor >= 0:
            _descriptors.add(descriptor)

    def __del__(self, finalizing: object = sys.is_finalizing) -> None:
        if finalizing() or not self.size:  # type: ignore[operator]
            return
        if _to_free is not None and self.size >= _SLOW_TO_FREE_BYTES:
            _to_free.put((self.address, self.size, self.descriptor))
        else:
            _free(self.address, self.size, self.descriptor)


class _Reusable(Mapping):
    """Once dropped it is the spare, as the next tensor is likely to be of its size, and new pages are slow."""

    def __del__(self, finalizing: object = sys.is_finalizing) -> None:
        if finalizing():  # type: ignore[operator]
            return
        if _to_free is None and hasattr(mmap, "MADV_FREE"):  # no thread will free it, so let the system, at need
            _libc.madvise(self.address, self.size, mmap.MADV_FREE)
        _spare[:] = [Mapping(self.address, self.size, writable=True)]


def keep_chunk_buffers() -> None:
    """Has glibc reuse the buffers of chunks, and not map each anew: it does so up to the largest block yet freed."""
    np.empty(8 * 1024**2, np.uint8)


def allocate(size: int) -> Array:
    """Bytes to be filled, all of them: they may hold an earlier tensor. Pages are taken as they are written."""
    if size < _SLOW_TO_FREE_BYTES:
        return np.empty(size, np.uint8)
    address = _take_spare(size) or _map(None, size, _READ_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1)
    array = np.asarray((_Reusable if size <= _MAX_SPARE_BYTES else Mapping)(address, size, writable=True))
    use_huge_pages(array, True)
    return array


def use_huge_pages(allocated: Array, wanted: bool) -> None:
    """They fill faster, but the first write to each can stall its thread for milliseconds."""
    owner = allocated.base
    if isinstance(owner, Mapping) and hasattr(mmap, "MADV_HUGEPAGE"):
        _libc.madvise(owner.address, owner.size, mmap.MADV_HUGEPAGE if wanted else mmap.MADV_NOHUGEPAGE)


def _take_spare(size: int) -> int | None:
    """Its address, if it is of that size. If not, it is freed."""
    try:
        spare = _spare.pop()
    except IndexError:
        return None
    if spare.size != size:
        return None
    spare.size = 0  # so that it has nothing to free
    return spare.address


def _new_file() -> int:
    return os.memfd_create("tensorsession", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)


def _seals() -> int:
    return fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_WRITE


def _may_keep_descriptor() -> bool:
    return len(_descriptors) < resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2


def write_file(size: int, pieces: Iterable[memoryview]) -> int:
    """A new sealed file of `size` bytes. The caller closes the descriptor."""
    descriptor = _new_file()
    try:
        os.ftruncate(descriptor, size)
        progress, ready, written = _give_huge_pages(descriptor, size), 0, 0
        for piece in pieces:
            written += len(piece)
            while ready < written:
                ready = progress.get()
            while piece:
                piece = piece[os.write(descriptor, piece) :]
        fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, _seals())
    except BaseException:
        os.close(descriptor)
        raise
    return descriptor


def _give_huge_pages(descriptor: int, size: int) -> queue.SimpleQueue[int]:
    """Starts on a new file's pages, and tells how far it may be written. Huge ones halve the cost of its whole life.

    Few hosts give memory files huge pages by themselves, but any recent one makes them on request, if it has some.
    """
    progress: queue.SimpleQueue[int] = queue.SimpleQueue()
    starts = range(0, size - HUGE_PAGE_BYTES + 1, HUGE_PAGE_BYTES)
    for start in starts:
        os.pwrite(descriptor, b"\0", start)  # a huge page is made only around a small one
    mapping = Mapping(_map_aligned(size, mmap.PROT_READ, descriptor), size, writable=False)

    def work() -> None:
        try:
            for start in starts:
                if _libc.madvise(mapping.address + start, HUGE_PAGE_BYTES, _MADV_COLLAPSE):
                    break
                progress.put(start + HUGE_PAGE_BYTES)
                # The file keeps the page. Left mapped, it would count as this process's memory too.
                _libc.madvise(mapping.address + start, HUGE_PAGE_BYTES, mmap.MADV_DONTNEED)
        finally:
            progress.put(sys.maxsize)

    if size in _TWO_THREAD_BYTES:
        with contextlib.suppress(RuntimeError):  # the interpreter is ending, or has no room for a thread
            threading.Thread(target=work, name="tensorsession-pages", daemon=True).start()
            return progress
    work()
    return progress


def allocate_shared(size: int) -> Array:
    """Zeroed bytes in a file that `file_of` can seal. Plain memory if the tensor is small or files are short."""
    if not HAS_FILES or size < FILE_BYTES or not _may_keep_descriptor():
        return np.zeros(size, np.uint8)
    descriptor = _new_file()
    try:
        os.ftruncate(descriptor, size)
        address = _map(None, size, _READ_WRITE, mmap.MAP_SHARED, descriptor)
    except BaseException:
        os.close(descriptor)
        raise
    return np.asarray(Mapping(address, size, writable=True, descriptor=descriptor))


_sealing = threading.Lock()


def owner_of(array: Array) -> object:
    """What keeps the array's memory, if that is no array."""
    owner: object = array
    while isinstance(owner, np.ndarray):
        owner = owner.base
    return owner


def could_be_file(array: Array) -> bool:
    """Whether no file holds it as it is laid out, and one should."""
    if array.nbytes < FILE_BYTES or array.dtype.hasobject:
        return False
    return not (getattr(owner_of(array), "sealed", False) and array.flags.c_contiguous) and _may_keep_descriptor()


def file_of(array: Array) -> int | None:
    """A new descriptor of a sealed file that holds just `array`, if there is one without a copy."""
    owner = owner_of(array)
    if not isinstance(owner, Mapping) or owner.size != array.nbytes or not array.flags.c_contiguous:
        return None
    with _sealing:
        if owner.descriptor < 0:
            return None
        if owner.sealed:
            return os.dup(owner.descriptor)
        # No writable shared mapping may exist at the seal. A private one at the same address keeps the views valid,
        # but their later writes will not reach the file, so it serves this once.
        _map(owner.address, owner.size, _READ_WRITE, mmap.MAP_PRIVATE | _MAP_FIXED, owner.descriptor)
        descriptor, owner.descriptor = owner.descriptor, -1
        _descriptors.discard(descriptor)
    with contextlib.suppress(OSError):  # a forked child still maps it
        fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, _seals())
        return descriptor
    os.close(descriptor)
    return None


@cache
def _memory_file_device() -> int:
    with open(_new_file(), "rb", buffering=0) as file:
        return os.fstat(file.fileno()).st_dev


def map_file(descriptor: int, size: int, *, writable: bool) -> Array:
    """Maps a file that a peer sent, and takes over its descriptor. Writes go to private copies of the pages."""
    try:
        # The seals come first: only then is the size final. Reading past the end of a file would be a SIGBUS.
        sealed = fcntl.fcntl(descriptor, fcntl.F_GET_SEALS) & _seals() == _seals()
        status = os.fstat(descriptor)
        if not sealed or status.st_size != size or size < FILE_BYTES or status.st_dev != _memory_file_device():
            raise OSError
        address = _map_aligned(size, _READ_WRITE if writable else mmap.PROT_READ, descriptor)
    except (OSError, MemoryError):
        os.close(descriptor)
        raise InvalidArgument(f"a payload's file must be a sealed memory file of {size} bytes") from None
    if writable or not _may_keep_descriptor():
        os.close(descriptor)
        descriptor = -1
    _live.add(address)
    array = np.asarray(Mapping(address, size, writable=writable, descriptor=descriptor, sealed=True))
    return array.copy() if len(_live) > _MAX_FILE_MAPPINGS else array
