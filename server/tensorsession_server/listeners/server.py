"""Opens and closes the listeners."""

from __future__ import annotations

import logging
import socket
import ssl
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from tensorsession import __version__
from tensorsession._protocol import memory
from tensorsession._protocol import messages as m
from tensorsession._protocol.address import Address
from tensorsession._protocol.methods import HELLO, MAX_MESSAGE_BYTES, METHODS, SERVICE
from tensorsession.errors import Error
from tensorsession.v1 import service_pb2  # noqa: F401  (reflection finds the service by this import)
from tensorsession_server.dispatch import handlers  # noqa: F401  (which registers them)
from tensorsession_server.dispatch.call import Call
from tensorsession_server.dispatch.dispatcher import Dispatcher, handles
from tensorsession_server.listeners import tensorflow_master
from tensorsession_server.listeners.authentication import Authenticator
from tensorsession_server.listeners.connection import Connection
from tensorsession_server.listeners.drain import drain
from tensorsession_server.listeners.framed_socket import FramedListener
from tensorsession_server.listeners.grpc_stream import StreamConnection
from tensorsession_server.listeners.grpc_unary import UnaryListener, encoding_of
from tensorsession_server.listeners.status import Context, abort
from tensorsession_server.sessions.host import Host
from tensorsession_server.sessions.tenant import Tenant

log = logging.getLogger(__name__)

_STOP_GRACE_SECONDS = 1
_LEAST_MESSAGE_BYTES = 2 * 1024**2  # room for the chunks that the protocol advises


def _grpc_options(max_message_bytes: int) -> list[tuple[str, int]]:
    return [
        ("grpc.max_receive_message_length", min(max(max_message_bytes, _LEAST_MESSAGE_BYTES), MAX_MESSAGE_BYTES)),
        # Or a second server would share the port in silence.
        ("grpc.so_reuseport", 0),
        # Or a burst of over 1,000 calls would have some dropped as CANCELLED.
        ("grpc.server.max_pending_requests", 1_000_000),
        ("grpc.server.max_pending_requests_hard_limit", 1_000_000),
        # Finds a dead client within a minute, and lets clients look for a dead server as often.
        ("grpc.keepalive_time_ms", 20_000),
        ("grpc.keepalive_timeout_ms", 30_000),
        ("grpc.http2.ping_timeout_ms", 30_000),
        ("grpc.keepalive_permit_without_calls", 1),
        ("grpc.http2.max_pings_without_data", 0),
        ("grpc.http2.min_ping_interval_without_data_ms", 1000),
    ]


class Server:
    def __init__(self, host: Host, dispatcher: Dispatcher, authenticator: Authenticator) -> None:
        self._host = host
        self._dispatcher = dispatcher
        self._authenticator = authenticator
        self._connections: set[Connection[Any]] = set()
        self._framed = FramedListener(dispatcher, authenticator, self._connections)
        self._grpc = grpc.aio.server(options=_grpc_options(host.limits.max_message_size))
        unary = UnaryListener(dispatcher, self._admit, host.epoch)
        ours = {method.name: unary.handler(method, encoding_of(method)) for method in METHODS if method is not HELLO}
        ours["Stream"] = grpc.stream_stream_rpc_method_handler(self._stream)
        theirs = {
            method.name: unary.handler(method, encoding) for method, encoding in tensorflow_master.METHODS.items()
        }
        theirs = {name.removeprefix("Master"): handler for name, handler in theirs.items()}
        services = {SERVICE: ours, tensorflow_master.SERVICE: theirs}
        self._grpc.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(*each) for each in services.items()])
        self._health = health.aio.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._grpc)
        reflection.enable_server_reflection([SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME], self._grpc)
        handles(m.GetServerInfo)(self._server_info)

    def listen_by_grpc(self, address: Address, tls: grpc.ServerCredentials | None) -> int:
        """Returns the port. RuntimeError if the address cannot be bound."""
        where = str(address)
        return self._grpc.add_insecure_port(where) if tls is None else self._grpc.add_secure_port(where, tls)

    def listen_locally(self) -> None:
        try:
            if memory.HAS_FILES:
                self._framed.listen_locally()
        except OSError as error:
            log.warning("there is no local socket, so clients on this host will use TCP: %s", error)

    def listen_directly(self, bound: socket.socket, tls: ssl.SSLContext | None, advertised: Address) -> None:
        self._framed.listen_on(bound, tls, advertised)

    async def start(self) -> None:
        await self._health.set(SERVICE, health_pb2.HealthCheckResponse.SERVING)
        await self._grpc.start()

    async def stop(self, drain_timeout: float) -> None:
        self._dispatcher.draining = True
        await self._health.enter_graceful_shutdown()
        await self._framed.close()
        if not await drain(self._host, self._connections, drain_timeout):
            log.warning("some calls were still in progress after the --drain-timeout of %g s", drain_timeout)
        for connection in list(self._connections):
            connection.end()
        await self._grpc.stop(_STOP_GRACE_SECONDS)

    def end_revoked(self) -> None:
        for connection in list(self._connections):
            if not self._authenticator.still_admits(connection.tenant_name, connection.credential):
                connection.end()

    def _admit(self, context: Context) -> tuple[Tenant, bytes]:
        name, credential = self._authenticator.identify_call(context)
        return self._host.tenant(name), credential

    async def _stream(self, _: object, context: Context) -> None:
        try:
            tenant, credential = self._admit(context)
            connection = StreamConnection(self._dispatcher, tenant, self._connections, context)
            connection.credential = credential
            await connection.serve()
        except Error as error:
            await abort(context, error, self._host.epoch)

    def _server_info(self, call: Call, request: m.GetServerInfo) -> m.ServerInfo:
        host, shard = self._host, call.tenant.containers.shard
        offer = self._framed.offer(call.tenant, call.credential) if request.direct else b""
        limit = min(host.limits.max_message_size, MAX_MESSAGE_BYTES)
        window = call.tenant.account.tightest_limit // 4
        return m.ServerInfo(__version__, limit, host.epoch, None if shard is None else shard.info(), offer, window)
