"""Files that appear whole or not at all, and what to say when the disk or a file fails."""

from __future__ import annotations

import contextlib
import errno
import os
import sqlite3
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path

from tensorsession.errors import DataLoss, Error, FailedPrecondition, ResourceExhausted
from tensorsession_server.resources.fields import Damaged

# What a document of the wrong shape raises, on its way through the decoder.
_MALFORMED = ValueError, TypeError, LookupError, OverflowError, RecursionError, AttributeError, struct.error, zlib.error


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def start_draft(path: Path) -> Path:
    """An empty file beside `path`, for its owner's eyes only."""
    draft = draft_of(path)
    draft.unlink(missing_ok=True)
    draft.touch(0o600)
    return draft


def draft_of(path: Path) -> Path:
    return path.with_name(f"{path.name}.new")


def publish_draft(path: Path) -> None:
    sync(draft_of(path))
    draft_of(path).replace(path)
    sync(path.parent)


def write_failure(path: Path, error: Exception, effect: str) -> Error:
    cause = getattr(error, "strerror", None) or str(error)
    if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT) or "disk is full" in cause:
        return ResourceExhausted(
            f"cannot write {path.name}: the disk of --state-dir is full; {effect}; free some space", "DISK_FULL"
        )
    return FailedPrecondition(
        f"cannot write {path.name} in --state-dir: {cause}; {effect}; check the disk, its permissions and quotas",
        "DISK_ERROR",
    )


def no_room() -> Error:
    return ResourceExhausted(
        "the disk of --state-dir is full, so nothing was put; pop some items, or free some space", "DISK_FULL"
    )


@contextlib.contextmanager
def writing(path: Path, effect: str) -> Iterator[None]:
    try:
        yield
    except (OSError, sqlite3.Error) as error:
        raise write_failure(path, error, effect) from None


@contextlib.contextmanager
def reading(path: Path, way_out: str) -> Iterator[None]:
    """Turns whatever goes wrong while a file is loaded into one error that names it."""

    def damaged(cause: object) -> DataLoss:
        return DataLoss(f"{path} is damaged: {cause}; nothing was changed; {way_out}", "STATE_DAMAGED")

    try:
        yield
    except ResourceExhausted as error:
        raise ResourceExhausted(
            f"the state in {path} is more than this server's limits allow, and was left as it is: {error.message}",
            error.reason,
        ) from None
    except MemoryError:
        raise ResourceExhausted(f"this machine has too little memory to load {path}", "MEMORY_LIMIT") from None
    except Error as error:
        raise (error if error.reason == "STATE_FORMAT" else damaged(error.message)) from None
    except (OSError, sqlite3.Error) as error:
        if isinstance(error, OSError) or any(sign in str(error) for sign in ("unable to open", "I/O", "full", "lock")):
            raise FailedPrecondition(
                f"cannot read {path}: {error}; check its permissions, and that the disk has room", "DISK_ERROR"
            ) from None
        raise damaged(ascii(str(error)[:200])[1:-1]) from None
    except Damaged as error:
        raise damaged(error) from None
    except _MALFORMED as error:
        raise damaged(f"a record is malformed ({type(error).__name__})") from None
