"""Keeps shards on two machines from writing one folder, where its lock holds on each machine alone, as on NFS.

The shard that has the folder rewrites a file there each second, and then sets a timer by which the kernel kills it. So
a shard that is cut off from the disk, or frozen, is dead before another has seen the file stand still for long enough
to take the folder. Only the rates of the machines' clocks need agree.
"""

from __future__ import annotations

import contextlib
import itertools
import logging
import os
import secrets
import signal
import threading
import time
from pathlib import Path

from tensorsession.errors import FailedPrecondition
from tensorsession_server.storage import disk

log = logging.getLogger(__name__)

LEASE = "shard.lease"
_BEATS_PER_LEASE = 15
_LINE_BYTES = 200


class Fence:
    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._beat_seconds = seconds / _BEATS_PER_LEASE
        self._beats = itertools.count()
        self._lock = threading.Lock()
        self._path: Path | None = None

    def acquire(self, folder: Path) -> bool:
        """The caller has the folder's lock. Returns whether its last shard fell silent on another machine."""
        self._path = path = folder / LEASE
        place = _place_of(folder)
        self._name = f"{place} {secrets.token_hex(8)}"
        with disk.writing(path, "the shard did not start"):
            path.touch(0o600)
            found = path.read_text(errors="replace")
            elsewhere = bool(found.strip()) and not found.startswith(f"{place} ")
            if elsewhere:
                _wait_for_silence(path, found, self._seconds + 2 * self._beat_seconds, self._beat_seconds)
            self._write(f"{self._name} claims")
            if elsewhere:  # of two that come at once, the one that wrote last stays
                time.sleep(2 * self._beat_seconds)
            if not self._renew():
                raise _in_use(folder)
        threading.Thread(target=self._keep, name="fence", daemon=True).start()
        return elsewhere

    def release(self) -> None:
        """After the last write, so that the next shard need not wait."""
        with self._lock, contextlib.suppress(OSError):
            if self._path is not None and self._renew():
                self._write("")
            self._path = None

    def _keep(self) -> None:
        while True:
            time.sleep(self._beat_seconds)
            with self._lock:
                try:
                    if self._path is not None and not self._renew():
                        log.error("another shard has taken %s, so this one ends at once", self._path.parent)
                        os._exit(1)
                except OSError as error:
                    log.warning("cannot renew %s; unless that mends, the shard will end: %s", self._path, error)

    def _renew(self) -> bool:
        assert self._path is not None
        began = time.monotonic()
        if not self._path.read_text(errors="replace").startswith(f"{self._name} "):
            return False
        self._write(f"{self._name} {next(self._beats)}")
        # SIGALRM has no handler, so it ends the process even if that is stopped, or is waiting for the disk.
        signal.setitimer(signal.ITIMER_REAL, max(began + self._seconds - time.monotonic(), 1e-6))
        return True

    def _write(self, line: str) -> None:
        """In place, so that it needs no free space. NFS sends it as the file is closed, and reads anew at each open."""
        assert self._path is not None
        with self._path.open("r+") as file:
            file.write(line.ljust(_LINE_BYTES))


def _place_of(folder: Path) -> str:
    """The same for two processes only if the folder's lock excludes one."""
    boot, status = Path("/proc/sys/kernel/random/boot_id"), folder.stat()
    return f"{boot.read_text().strip() if boot.exists() else os.uname().nodename[:64]}:{status.st_dev}:{status.st_ino}"


def _wait_for_silence(path: Path, found: str, seconds: float, step: float) -> None:
    log.warning("%s was last used on another machine; waiting %.0f s for any shard there to end", path.parent, seconds)
    end, now = time.monotonic() + seconds, 0.0
    while now < end:
        time.sleep(step)
        now = time.monotonic()
        if not (line := path.read_text(errors="replace")).strip():
            return
        if line != found:
            raise _in_use(path.parent)


def _in_use(folder: Path) -> FailedPrecondition:
    return FailedPrecondition(f"a shard on another machine is using {folder}; stop it first", "STATE_DIR_IN_USE")
