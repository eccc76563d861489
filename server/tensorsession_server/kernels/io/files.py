"""The files that graphs may touch: those under one directory. Every method blocks, so call it from the pool."""

from __future__ import annotations

import contextlib
import errno
import fnmatch
import os
import re
import secrets
import stat
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import BinaryIO
from urllib.parse import quote as percent_encode

from tensorsession._protocol.text import quote
from tensorsession.errors import (
    Error,
    FailedPrecondition,
    InvalidArgument,
    NotFound,
    PermissionDenied,
    ResourceExhausted,
)
from tensorsession_server.kernels.strings.texts import Meter
from tensorsession_server.kernels.work import reserve_bytes

_MAX_PATH = 4096
_BYTES_PER_MATCH = 100
_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_WILDCARD = re.compile(r"[*?\[\\]")
_ERRORS: dict[int | None, type[Error]] = {
    errno.ENOENT: NotFound,
    errno.ENAMETOOLONG: InvalidArgument,
    **dict.fromkeys((errno.EACCES, errno.EPERM, errno.EROFS, errno.ELOOP), PermissionDenied),
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EMFILE, errno.ENFILE), ResourceExhausted),
}


def shown(path: bytes | str) -> str:
    return quote(path, 300)


def draft_name() -> str:
    return f".tensorsession-{secrets.token_hex(8)}.tmp"


@contextlib.contextmanager
def file_errors(verb: str, path: bytes | str) -> Iterator[None]:
    """Turns the system's errors into ours. Put it round the reads of an open file too."""
    try:
        yield
    except OSError as error:
        raise _ERRORS.get(error.errno, FailedPrecondition)(f"cannot {verb} {shown(path)}: {error.strerror}") from None


@dataclass(frozen=True)
class Files:
    """A relative path starts at `directory`, and an absolute one must lie within it."""

    directory: str | None = None
    flag: str = "--files-dir"
    writable: bool = True

    def of_tenant(self, name: str) -> Files:
        """The tenant's own folder, which is made if it is missing."""
        if self.directory is None:
            return self
        # A certificate's name can be any text.
        folder = os.path.join(self.directory, re.sub(r"^\.", "%2E", percent_encode(name, safe="@")) or "%")
        with contextlib.suppress(OSError):  # the first use will say what is wrong
            os.mkdir(folder)
        return Files(folder)

    def require(self) -> str:
        """The directory, or the refusal. This alone does not block."""
        if self.directory is None:
            raise FailedPrecondition(
                "a graph can read and write files only on a server that was started with --files-dir", "NO_FILES_DIR"
            )
        return self.directory

    def open(self, path: bytes | str) -> BinaryIO:
        """Opens a regular file for reading."""
        with file_errors("read", path):
            return os.fdopen(self._open(path, os.O_RDONLY), "rb")

    def append(self, path: bytes | str, data: bytes) -> None:
        """Adds to a file that exists, in one write, so that those of several threads do not mix."""
        with file_errors("write", path), os.fdopen(self._open(path, os.O_WRONLY | os.O_APPEND), "ab") as file:
            file.write(data)

    def _open(self, path: bytes | str, mode: int) -> int:
        with self._parent(path, writing=mode != os.O_RDONLY) as (folder, name):
            descriptor = os.open(name, mode | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)  # a pipe would block
        if not stat.S_ISREG(os.fstat(descriptor).st_mode):
            os.close(descriptor)
            raise FailedPrecondition(f"{shown(path)} is not a regular file")
        return descriptor

    def read(self, path: bytes | str) -> bytes:
        """A whole file, which is reserved first."""
        with self.open(path) as file, file_errors("read", path):
            size = os.fstat(file.fileno()).st_size
            reserve_bytes(size)
            return file.read(size)

    @contextlib.contextmanager
    def create(self, path: bytes | str) -> Iterator[BinaryIO]:
        """Writes a file, and the folders above it. It takes its name, whole and synced, only if the block ends well."""
        with file_errors("write", path), self._parent(path, writing=True) as (folder, name):
            draft = draft_name()
            descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666, dir_fd=folder)
            try:
                with os.fdopen(descriptor, "wb") as file:
                    yield file
                    file.flush()
                    os.fsync(descriptor)
                os.replace(draft, name, src_dir_fd=folder, dst_dir_fd=folder)
            except BaseException:
                os.unlink(draft, dir_fd=folder)
                raise
            os.fsync(folder)

    def rename(self, path: bytes | str, new_path: bytes | str) -> None:
        self._name_anew(os.replace, "move", path, new_path)

    def link(self, path: bytes | str, new_path: bytes | str) -> None:
        """Gives a file a second name."""
        self._name_anew(partial(os.link, follow_symlinks=False), "link", path, new_path)

    def _name_anew(self, call: Callable[..., None], verb: str, path: bytes | str, new_path: bytes | str) -> None:
        with (
            file_errors(verb, path),
            self._parent(path) as (folder, name),
            self._parent(new_path, writing=True) as (new_folder, new_name),
        ):
            call(name, new_name, src_dir_fd=folder, dst_dir_fd=new_folder)
            os.fsync(new_folder)

    def discard(self, path: bytes | str) -> None:
        """Removes a file or an empty folder, if it can."""
        with contextlib.suppress(OSError), self._parent(path, writing=True) as (folder, name):
            is_folder = stat.S_ISDIR(os.stat(name, dir_fd=folder, follow_symlinks=False).st_mode)
            (os.rmdir if is_folder else os.unlink)(name, dir_fd=folder)

    def real_path(self, path: bytes | str) -> str:
        """For telling whether two paths are one, and not for opening."""
        root, names = self._locate(path)
        return os.path.join(root, *names)

    def exists(self, path: bytes | str) -> bool:
        try:
            with self._parent(path) as (folder, name):
                os.stat(name, dir_fd=folder, follow_symlinks=False)
        except OSError:
            return False
        return True

    def glob(self, pattern: bytes | str, meter: Meter | None = None) -> list[bytes]:
        """The files and folders that match, sorted, and spelled as the pattern spells its fixed part."""
        text, meter = os.fsdecode(pattern), meter or Meter()
        fixed, slash, _ = _WILDCARD.split(text, 1)[0].rpartition("/")
        if not _WILDCARD.search(text):
            return [os.fsencode(text if slash else f"./{text}")] if self.exists(text) else []
        self._locate(fixed + slash or ".")
        if len(text) > _MAX_PATH:
            raise InvalidArgument(f"pattern {shown(text)} is longer than {_MAX_PATH} characters")
        found = [fixed if slash else "."]
        for part in filter(None, text[len(fixed + slash) :].split("/")):
            wildcard = re.sub(r"\\(.)|\[\^", lambda m: "[!" if m[1] is None else _literal(m[1]), part)
            matches = []
            for folder in found:
                names = fnmatch.filter(self._names(folder or "/"), wildcard)
                meter.add(sum(len(folder) + len(name) + _BYTES_PER_MATCH for name in names))
                matches += [f"{folder}/{name}" for name in names]
            found = matches
        return sorted(map(os.fsencode, found))

    def _names(self, path: str) -> list[str]:
        """Of a folder's entries. What is no folder, or is a link that leads outside, has none."""
        try:
            with self._parent(path) as (parent, name):
                folder = os.open(name, _FOLDER, dir_fd=parent)
                try:
                    return os.listdir(folder)
                finally:
                    os.close(folder)
        except (OSError, PermissionDenied):
            return []

    def _locate(self, path: bytes | str) -> tuple[str, list[str]]:
        """The directory's real path, and the names that lead from there to `path`, with links resolved."""
        given, text = os.path.abspath(self.require()), os.fsdecode(path).removeprefix("file://")
        if not text or "\0" in text or len(text) > _MAX_PATH:
            raise InvalidArgument(f"{shown(path)} is not a file's name: it is empty, too long, or holds a zero byte")
        if re.match(r"\w+://", text):
            raise InvalidArgument(f"{shown(path)} is a URL, and the server opens only files within {self.flag}")
        root = os.path.realpath(given)
        target = os.path.normpath(os.path.join(root, text))
        # The spelling is judged first, so that nothing outside is even looked at on a client's word.
        if _within(target, root) or _within(target, given):
            target = os.path.realpath(target)
            if _within(target, root):
                return root, os.path.relpath(target, root).split("/")
        raise PermissionDenied(
            f"{shown(path)} leads outside {self.flag}; use a path within {shown(given)}", "OUTSIDE_FILES_DIR"
        )

    @contextlib.contextmanager
    def _parent(self, path: bytes | str, *, writing: bool = False) -> Iterator[tuple[int, str]]:
        """The folder that holds `path`, open, and the name in it. It follows no link, so one put in meanwhile fails."""
        root, (*folders, name) = self._locate(path)
        if writing and not self.writable:
            raise PermissionDenied(f"cannot write {shown(path)}: the server only reads {self.flag}")
        folder = os.open(root, _FOLDER)
        try:
            for each in folders:
                if writing:
                    with contextlib.suppress(FileExistsError):
                        os.mkdir(each, dir_fd=folder)
                above, folder = folder, os.open(each, _FOLDER, dir_fd=folder)
                os.close(above)
            yield folder, name
        finally:
            os.close(folder)


def _within(path: str, directory: str) -> bool:
    return (path + "/").startswith(directory.rstrip("/") + "/")


def _literal(character: str) -> str:
    return f"[{character}]" if character in "*?[" else character
