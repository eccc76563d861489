"""Pops a map's items in a process other than the one that opened it."""

from __future__ import annotations

import contextlib
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any

from tensorsession._sync import StagingMap, connect
from tensorsession.errors import Error, OutOfRange, Unavailable
from tensorsession.v1.staging_map_pb2 import MapRef

_PROGRAM = "import sys; sys.path[:] = sys.argv[1:]; from tensorsession._relay import serve; serve()"


def pops(source: StagingMap, timeout: float | None) -> Iterator[tuple[int, Any]]:
    with contextlib.suppress(OutOfRange):
        while True:
            yield source.pop(timeout=timeout)


@dataclass(frozen=True)
class MapLocation:
    """All that another process needs to reach a map. It pickles."""

    target: str
    options: dict[str, Any] = field(repr=False)
    ref: bytes = field(repr=False)

    @classmethod
    def of(cls, source: StagingMap) -> MapLocation:
        client = source._client
        return cls(client.target, {**client.options, "session_id": client.session_id}, source._ref.SerializeToString())

    def pops(self, timeout: float | None) -> Iterator[tuple[int, Any]]:
        with connect(self.target, **self.options) as session:
            yield from pops(StagingMap(session._client, MapRef.FromString(self.ref)), timeout)

    def relayed_pops(self, timeout: float | None) -> Iterator[tuple[int, Any]]:
        """The same, through a fresh interpreter. For a forked process, which gRPC aborts now and then if it is used."""
        ours, theirs = socket.socketpair()
        with Connection(ours.detach()) as pipe:
            with theirs:
                command = [sys.executable, "-c", _PROGRAM, *filter(None, sys.path)]
                relay = subprocess.Popen(command, stdin=theirs.fileno(), start_new_session=True)
            try:
                pipe.send((self, timeout))
                while isinstance(reply := pipe.recv(), tuple):
                    yield reply
                    pipe.send_bytes(b"")
            except (EOFError, OSError):
                raise Unavailable("the process that reads the map for this worker has died") from None
            finally:
                relay.kill()
                relay.wait()
        if reply is not None:
            raise reply


def serve() -> None:
    """The relay: for each request, sends a (key, item) pair, an error, or None at the end."""
    pipe = Connection(sys.stdin.fileno())
    location, timeout = pipe.recv()
    asked = threading.Semaphore(0)

    def listen() -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                pipe.recv_bytes()
                asked.release()
        os._exit(0)  # at once, or a blocked pop would get an item for nobody

    threading.Thread(target=listen, daemon=True).start()
    with contextlib.suppress(OSError):
        try:
            for pair in location.pops(timeout):
                pipe.send(pair)
                asked.acquire()
            pipe.send(None)
        except Error as error:
            pipe.send(error)
