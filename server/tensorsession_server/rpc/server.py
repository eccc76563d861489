"""Opens and closes the doors."""

from __future__ import annotations

import logging
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from tensorsession import __version__
from tensorsession._wire import express, memory
from tensorsession._wire.methods import MAX_MESSAGE_BYTES, SERVICE
from tensorsession.v1 import service_pb2, session_pb2  # noqa: F401  (reflection finds the service by this import)
from tensorsession_server.rpc import dispatch
from tensorsession_server.rpc.admission import Admission
from tensorsession_server.rpc.call import Call
from tensorsession_server.rpc.conversation import Conversation
from tensorsession_server.rpc.dispatch import handles
from tensorsession_server.rpc.drain import drain
from tensorsession_server.rpc.grpc_doors import GrpcDoors
from tensorsession_server.rpc.lane_door import LaneDoor
from tensorsession_server.sessions.host import Host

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
    def __init__(self, host: Host, admission: Admission) -> None:
        self.draining = False
        self._host = host
        self._grpc = grpc.aio.server(options=_grpc_options(host.limits.max_message_size))
        self._doors = GrpcDoors(lambda context: host.tenant(admission.tenant_of_call(context)), host.epoch)
        self._doors.add_to(self._grpc)
        self._lane: LaneDoor | None = None
        self._health = health.aio.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._grpc)
        reflection.enable_server_reflection([SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME], self._grpc)
        handles(session_pb2.GetServerInfoRequest)(self._server_info)

    async def start(self, address: str, tls: grpc.ServerCredentials | None, *, local_lane: bool) -> int:
        """Returns the port. RuntimeError if the address cannot be bound."""
        port = self._grpc.add_insecure_port(address) if tls is None else self._grpc.add_secure_port(address, tls)
        if local_lane and memory.HAS_FILES:
            try:
                self._lane = LaneDoor()
            except OSError as error:
                log.warning("no local lane, so clients on this host will use gRPC: %s", error)
        await self._health.set(SERVICE, health_pb2.HealthCheckResponse.SERVING)
        await self._grpc.start()
        return port

    async def stop(self, drain_timeout: float) -> None:
        self.draining = True
        await self._health.enter_graceful_shutdown()
        if self._lane is not None:
            await self._lane.close()
        if not await drain(self._host, self._conversations, drain_timeout):
            log.warning("some calls were still in progress after the --drain-timeout of %g s", drain_timeout)
        for conversation in self._conversations():
            conversation.end()
        await self._grpc.stop(_STOP_GRACE_SECONDS)

    def _conversations(self) -> list[Conversation[Any]]:
        return [*self._doors.conversations, *(self._lane.conversations if self._lane else ())]

    def _server_info(
        self, call: Call, request: session_pb2.GetServerInfoRequest, response: session_pb2.GetServerInfoResponse
    ) -> None:
        response.version = __version__
        response.express_version = 0 if dispatch.express_observers is None else express.VERSION
        response.max_message_bytes = min(self._host.limits.max_message_size, MAX_MESSAGE_BYTES)
        if call.tenant.containers.shard is not None:
            response.cluster.CopyFrom(call.tenant.containers.shard.info())
        if request.local_lane and self._lane is not None:
            response.local_lane = self._lane.offer(call.tenant)
