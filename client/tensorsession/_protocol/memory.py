"""Memory for large tensors: plain mappings, and the sealed memory files that a local socket passes.

This calls libc, and only on Linux. Python's `mmap` keeps a descriptor for each mapping and cannot remap in place, and
some builds of Python lack `os.memfd_create` and the names of the seals.
"""

from __future__ import annotations

import _thread
import contextlib
import ctypes
import mmap
import os
import platform
import queue
import sys
from collections.abc import Iterable, Iterator
from functools import cache

import numpy as np

from tensorsession._protocol import finalizers
from tensorsession._protocol.dtypes import Array
from tensorsession.errors import InvalidArgument

HAS_FILES = sys.platform == "linux"
# Below this, copying through the socket is quicker than filling and mapping new pages.
FILE_BYTES = 4 * 1024**2
HUGE_PAGE_BYTES = 2 * 1024**2
CORES = len(os.sched_getaffinity(0)) if HAS_FILES else os.cpu_count() or 1
# The sizes of file that a second thread helps to fill. A long copy must leave a core free, or small calls would wait.
_TWO_THREAD_BYTES = range(16 * 1024**2, sys.maxsize if CORES > 2 else 256 * 1024**2)
# From this size glibc maps each block anew, and giving one back to the system takes milliseconds.
_MAPPED_BYTES = 32 * 1024**2
_MAX_SPARE_BYTES = 256 * 1024**2
_MAX_FILE_MAPPINGS = 30_000  # Linux allows a process 65,530 mappings by default

_READ, _READ_WRITE = 1, 3
_MAP_SHARED, _MAP_PRIVATE, _MAP_FIXED, _MAP_ANONYMOUS = 1, 2, 0x10, 0x20
_MADV_DONTNEED, _MADV_HUGEPAGE, _MADV_COLLAPSE = 4, 14, 25  # the last from Linux 6.1
_MFD_CLOEXEC_AND_SEALING = 3
_ADD_SEALS, _GET_SEALS, _SEALS = 1033, 1034, 14  # against shrinking, growing and writing
_MEMFD_CREATE = {"x86_64": 319, "aarch64": 279}  # the system call, for a libc that has no function

if HAS_FILES:
    import fcntl
    import resource

    _libc = ctypes.CDLL(None, use_errno=True)
    _libc.mmap.restype = ctypes.c_void_p
    _libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long)
    _libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
    _libc.madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)

_file_mappings: set[int] = set()  # their addresses
_descriptors: set[int] = set()
_spares: list[tuple[int, int]] = []  # the address and size of plain mappings that were dropped


class NoFile(Exception):
    """This process is out of descriptors, or the host out of shared memory."""


class Descriptor:
    """Closed when it is dropped."""

    def __init__(self, number: int) -> None:
        self.number = number
        _descriptors.add(number)
        finalizers.finalize(self, _close, number)


def _close(number: int) -> None:
    _descriptors.discard(number)
    os.close(number)


class Mapping:
    """Mapped memory, which lives as long as any array that views it."""

    def __init__(self, address: int, size: int, *, writable: bool) -> None:
        self.address = address
        self.size = size
        self.file: Descriptor | None = None
        # Whether its file is sealed, and is sure to hold what the mapping shows.
        self.sealed = False
        self.__array_interface__ = {"version": 3, "shape": (size,), "typestr": "|u1", "data": (address, not writable)}


def _map(address: int | None, size: int, protection: int, flags: int, descriptor: int = -1) -> int:
    mapped: int = _libc.mmap(address, size, protection, flags, descriptor, 0)
    if mapped == ctypes.c_void_p(-1).value:
        raise MemoryError(f"cannot map {size} bytes: {os.strerror(ctypes.get_errno())}")
    return mapped


def _map_file(file: Descriptor, size: int, protection: int, flags: int = _MAP_PRIVATE) -> Mapping:
    """At the start of a huge page, so that each of the file's own takes one entry of the page table."""
    length = size + -size % mmap.PAGESIZE
    room = _map(None, length + HUGE_PAGE_BYTES, 0, _MAP_PRIVATE | _MAP_ANONYMOUS)
    address = room + -room % HUGE_PAGE_BYTES
    mapping = Mapping(address, size, writable=protection == _READ_WRITE)
    _file_mappings.add(room)
    finalizers.finalize(mapping, _unmap, room, length + HUGE_PAGE_BYTES)
    _map(address, size, protection, flags | _MAP_FIXED, file.number)
    return mapping


def _unmap(address: int, size: int) -> None:
    _file_mappings.discard(address)
    _libc.munmap(address, size)


def keep_chunk_buffers() -> None:
    """Has glibc reuse the buffers of chunks, and not map each anew: it does so up to the largest block yet freed."""
    np.empty(8 * 1024**2, np.uint8)


def allocate(size: int) -> Array:
    """Bytes to be filled, all of them: they may hold an earlier tensor. Pages are taken as they are written."""
    if size < _MAPPED_BYTES or not HAS_FILES:
        return np.empty(size, np.uint8)
    address = _take_spare(size)
    if address is None:
        address = _map(None, size, _READ_WRITE, _MAP_PRIVATE | _MAP_ANONYMOUS)
        _libc.madvise(address, size, _MADV_HUGEPAGE)
    mapping = Mapping(address, size, writable=True)
    finalizers.finalize(mapping, _keep_spare if size <= _MAX_SPARE_BYTES else _unmap, address, size)
    return np.asarray(mapping)


def _keep_spare(address: int, size: int) -> None:
    """The next tensor is likely to be of this size, and new pages are slow."""
    _free_spares()
    _spares.append((address, size))


def _take_spare(size: int) -> int | None:
    with contextlib.suppress(IndexError):
        spare = _spares.pop()
        if spare[1] == size:
            return spare[0]
        _unmap(*spare)
    return None


def _free_spares() -> None:
    _take_spare(0)


finalizers.when_idle.append(_free_spares)


def new_file(size: int) -> Descriptor:
    arguments = b"tensorsession", _MFD_CLOEXEC_AND_SEALING
    try:
        number = _libc.memfd_create(*arguments)
    except AttributeError:
        number = _libc.syscall(_MEMFD_CREATE.get(platform.machine(), -1), *arguments)
    if number < 0:
        raise NoFile
    file = Descriptor(number)
    os.ftruncate(number, size)
    return file


def _may_keep_descriptor() -> bool:
    return len(_descriptors) < resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2


def fill(file: Descriptor, size: int, pieces: Iterable[memoryview]) -> Iterator[None]:
    """Writes a new file and seals it, pausing after each piece."""
    try:
        progress, ready, written = _give_huge_pages(file, size), 0, 0
        for piece in pieces:
            written += len(piece)
            while ready < written:
                ready = next(progress)
            while piece:
                piece = piece[os.write(file.number, piece) :]
            yield
        fcntl.fcntl(file.number, _ADD_SEALS, _SEALS)
    except OSError as error:
        raise (error if error.errno is None else NoFile()) from None


def _give_huge_pages(file: Descriptor, size: int) -> Iterator[int]:
    """Works on a new file's pages, and tells how far it may be written. Huge ones halve the cost of its whole life.

    Few hosts give memory files huge pages by themselves, but any recent one makes them on request, if it has some.
    """
    mapping = _map_file(file, size, _READ)

    def collapse() -> Iterator[int]:
        with contextlib.suppress(OSError):  # which the write meets again
            for start in range(0, size - HUGE_PAGE_BYTES + 1, HUGE_PAGE_BYTES):
                os.pwrite(file.number, b"\0", start)  # a huge page is made only around a small one
                if _libc.madvise(mapping.address + start, HUGE_PAGE_BYTES, _MADV_COLLAPSE):
                    break
                # The file keeps the page. Left mapped, it would count as this process's memory too.
                _libc.madvise(mapping.address + start, HUGE_PAGE_BYTES, _MADV_DONTNEED)
                yield start + HUGE_PAGE_BYTES
        yield sys.maxsize

    if size in _TWO_THREAD_BYTES:
        progress: queue.SimpleQueue[int] = queue.SimpleQueue()
        work = map(progress.put, collapse())
        with contextlib.suppress(RuntimeError):  # the interpreter is ending, or has no room for a thread
            _thread.start_new_thread(list, (work,))
            return iter(progress.get, None)
    return collapse()


def allocate_shared(size: int) -> Array:
    """Zeroed bytes in a file that `file_of` can seal. Plain memory if the tensor is small or files are short."""
    if HAS_FILES and size >= FILE_BYTES and _may_keep_descriptor():
        with contextlib.suppress(NoFile):
            file = new_file(size)
            mapping = _map_file(file, size, _READ_WRITE, _MAP_SHARED)
            mapping.file = file
            return np.asarray(mapping)
    return np.zeros(size, np.uint8)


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
    owner = owner_of(array)
    return not (isinstance(owner, Mapping) and owner.sealed and array.flags.c_contiguous) and _may_keep_descriptor()


def file_of(array: Array) -> Descriptor | None:
    """A sealed file that holds just `array`, if there is one without a copy."""
    owner = owner_of(array)
    if not isinstance(owner, Mapping) or owner.size != array.nbytes or not array.flags.c_contiguous:
        return None
    if owner.sealed:
        return owner.file
    # No writable shared mapping may exist at the seal. A private one at the same address keeps the views valid,
    # but their later writes will not reach the file, so it serves this once, and one thread.
    file: Descriptor | None = vars(owner).pop("file", None)
    if file is None:
        return None
    _map(owner.address, owner.size, _READ_WRITE, _MAP_PRIVATE | _MAP_FIXED, file.number)
    try:
        fcntl.fcntl(file.number, _ADD_SEALS, _SEALS)
    except OSError:  # a forked child still maps it
        return None
    return file


@cache
def _memory_file_device() -> int:
    file = new_file(0)
    return os.fstat(file.number).st_dev


def map_file(file: Descriptor, size: int, *, writable: bool) -> Array:
    """Maps a file that a peer sent. Writes go to private copies of the pages."""
    try:
        # The seals come first: only then is the size final. Reading past the end of a file would be a SIGBUS.
        sealed = fcntl.fcntl(file.number, _GET_SEALS) & _SEALS == _SEALS
        status = os.fstat(file.number)
        if not sealed or status.st_size != size or size < FILE_BYTES or status.st_dev != _memory_file_device():
            raise NoFile
        mapping = _map_file(file, size, _READ_WRITE if writable else _READ)
    except (OSError, MemoryError, NoFile):
        raise InvalidArgument(f"a payload's file must be a sealed memory file of {size} bytes") from None
    mapping.sealed = True
    if not writable and _may_keep_descriptor():
        mapping.file = file
    array = np.asarray(mapping)
    return array.copy() if len(_file_mappings) > _MAX_FILE_MAPPINGS else array
