"""A gRPC stream by way of a fresh interpreter. It is for a forked process, where gRPC aborts now and then."""

from __future__ import annotations

import contextlib
import os
import socket
import subprocess
import sys
from collections.abc import Iterator
from multiprocessing.connection import Connection

import msgspec

from tensorsession import errors
from tensorsession._protocol.address import Address
from tensorsession._protocol.credentials import Credentials, Tls
from tensorsession._transport.background import start_thread
from tensorsession._transport.grpc_links import GrpcStream
from tensorsession._transport.link import LinkBroken
from tensorsession._transport.processes import python_command


class RelayedStream:
    def __init__(self, address: Address, credentials: Credentials) -> None:
        self._socket, theirs = socket.socketpair()
        with theirs:
            command = python_command("from tensorsession._transport.relay import serve; serve()")
            self._process = subprocess.Popen(command, stdin=theirs.fileno(), start_new_session=True)
        self._pid = os.getpid()
        self._pipe = Connection(os.dup(self._socket.fileno()))
        self._pipe.send_bytes(msgspec.json.encode((address, credentials), enc_hook=os.fspath))

    def exchange(self, requests: Iterator[bytes]) -> Iterator[bytes]:
        start_thread(self._send, requests)
        try:
            yield from iter(self._pipe.recv_bytes, b"")
            cause, refusal = msgspec.json.decode(self._pipe.recv_bytes())
        except (EOFError, OSError):
            raise LinkBroken("the process that speaks gRPC for this forked one has ended") from None
        raise LinkBroken(cause, refusal and errors._from_status(*refusal))

    def close(self) -> None:
        if self._pid != os.getpid():
            self._pipe.close()
        elif self._socket.fileno() >= 0:
            self._process.kill()
            self._process.wait()
        self._socket.close()

    def _send(self, requests: Iterator[bytes]) -> None:
        with contextlib.suppress(OSError):
            for message in requests:
                self._pipe.send_bytes(message)


def serve() -> None:
    pipe = Connection(sys.stdin.fileno())

    def requests() -> Iterator[bytes]:
        with contextlib.suppress(EOFError, OSError):
            while True:
                yield pipe.recv_bytes()
        os._exit(0)  # at once, or a blocked pop would get an item for nobody

    with contextlib.suppress(EOFError, OSError):
        address, given = msgspec.json.decode(pipe.recv_bytes())
        try:
            stream = GrpcStream(Address(*address), Credentials(given["token"], given["tls"] and Tls(**given["tls"])))
            for message in stream.exchange(requests()):
                pipe.send_bytes(message)
        except (LinkBroken, errors.Error) as broken:
            refusal = broken.refusal if isinstance(broken, LinkBroken) else broken
            pipe.send_bytes(b"")
            pipe.send_bytes(
                msgspec.json.encode((str(broken), refusal and (refusal.code, refusal.message, refusal.reason)))
            )
    os._exit(0)
