"""Carries captured resources to another shard, as a file in the format of a snapshot, in pieces."""

from __future__ import annotations

import asyncio
import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tensorsession._protocol import messages as m
from tensorsession.errors import Aborted, InvalidArgument
from tensorsession_server.cluster import moves
from tensorsession_server.cluster.peers import Peers
from tensorsession_server.memory.chunks import Chunk
from tensorsession_server.resources.containers import check_names
from tensorsession_server.resources.fields import text
from tensorsession_server.resources.registry import Document, Source, import_kinds
from tensorsession_server.sessions.host import Host
from tensorsession_server.sessions.tenant import Tenant
from tensorsession_server.storage import disk
from tensorsession_server.storage.capture import records_of
from tensorsession_server.storage.documents import Outside
from tensorsession_server.storage.restore import SnapshotLoader
from tensorsession_server.storage.snapshot_file import SnapshotFile

_PIECE_BYTES = 2 * 1024**2
_EFFECT = "nothing was moved"


class Transfers:
    """Their files are in the shard's `folder`, or with none in the system's temporary directory."""

    def __init__(self, host: Host, folder: Path | None) -> None:
        self._host = host
        self._folder = folder and folder / "moving"
        self._arriving: dict[tuple[str, int], Path] = {}

    def forget(self) -> None:
        """Removes what an attempt that ended early has left."""
        while self._arriving:
            shutil.rmtree(self._arriving.popitem()[1].parent, ignore_errors=True)
        if self._folder is not None:
            shutil.rmtree(self._folder, ignore_errors=True)

    async def send(self, peers: Peers, shard: int, attempt: int, documents: list[Document]) -> None:
        """Returns once that shard has them, on its disk if it has one."""
        step = min(_PIECE_BYTES, self._host.limits.max_message_size // 2)
        with _removing(self._new_path()) as path:
            await asyncio.to_thread(_write, path, documents)
            for offset in range(0, path.stat().st_size, step):
                piece = await asyncio.to_thread(np.fromfile, path, np.uint8, step, offset=offset)
                await peers.call(shard, m.MoveResources(attempt, peers.index, offset, piece))
        await peers.call(shard, m.MoveResources(attempt, peers.index))

    def receive(self, tenant: Tenant, request: m.MoveResources) -> None:
        key = tenant.name, request.sender
        if key not in self._arriving and request.piece is not None:
            self._arriving[key] = self._new_path()
        path = self._arriving.get(key)
        if path is None or (path.stat().st_size != request.offset and request.piece is not None):
            raise Aborted("a shard restarted while resources were on their way to it")
        if request.piece is None:
            import_kinds()
            with _removing(self._arriving.pop(key)):
                _Loader(self._host, tenant).load(SnapshotFile(path))
        elif isinstance(request.piece, m.Reference) or request.piece.dtype != np.uint8:
            raise InvalidArgument("piece must be a tensor of uint8")
        else:
            with disk.writing(path, _EFFECT), path.open("ab") as file:
                file.write(request.piece.tobytes())

    def _new_path(self) -> Path:
        with disk.writing(self._folder or Path(tempfile.gettempdir()), _EFFECT):
            if self._folder is not None:
                self._folder.mkdir(0o700, exist_ok=True)
            path = Path(tempfile.mkdtemp(prefix="tensorsession-", dir=self._folder), "moving.db")
            os.close(os.open(path, os.O_CREAT, 0o600))
        return path


@contextlib.contextmanager
def _removing(path: Path) -> Iterator[Path]:
    try:
        yield path
    finally:
        shutil.rmtree(path.parent, ignore_errors=True)


def _write(path: Path, documents: list[Document]) -> None:
    outside: Outside = {}
    header = {"kind": "snapshot", "serial": 0, "ended_epoch": 0}
    with disk.writing(path, _EFFECT):
        SnapshotFile(path).write(records_of([header, *documents], outside), outside)


class _Loader(SnapshotLoader):
    """It gives all to the tenant that sent it, and loads no session."""

    def __init__(self, host: Host, tenant: Tenant) -> None:
        super().__init__(host, (), lambda name, serial: False, {})
        self._tenant = tenant

    def _shared(self, document: Document) -> None:
        container, name, containers = text(document["container"]), text(document["name"]), self._tenant.containers
        if document["durable"]:  # or the journal could not be opened again
            check_names(container, name)
        chunk = self._placed_chunk if document["durable"] else self._chunk
        moves.take_in(
            self._tenant, document, Source(containers, containers.account, container, name, self._tensor, chunk)
        )

    def _placed_chunk(self, token: Any) -> Chunk:
        """Until the log has it, it can spill by being read again from the file, which stays open for as long."""
        chunk = self._chunk(token)
        chunk.place = self._file.places[token]
        return chunk
