"""Finds the best link to a server."""

from __future__ import annotations

import contextlib
import dataclasses
import random
from typing import Any, Literal, TypeAlias, get_args

import grpc

from tensorsession._address import Address
from tensorsession._credentials import Credentials
from tensorsession._transport import direct_stream
from tensorsession._transport.directory import Directory
from tensorsession._transport.grpc_links import Metadata, StreamLink, UnaryLink, broken_by
from tensorsession._transport.lane_link import LaneLink
from tensorsession._transport.link import Deliver, Link, LinkBroken, inherited_links
from tensorsession._transport.tls import channel_credentials, find_mismatch
from tensorsession._wire import memory
from tensorsession._wire.lane import Offer
from tensorsession._wire.methods import SERVICE
from tensorsession.errors import Error, FailedPrecondition, InvalidArgument, Unavailable, Unimplemented
from tensorsession.v1.session_pb2 import GetServerInfoRequest, GetServerInfoResponse

Transport: TypeAlias = Literal["auto", "local", "stream", "unary"]

_LONGEST_ATTEMPT_SECONDS = 3600  # gRPC takes an infinite timeout for one that has passed
_DIRECTIONS_SECONDS = 1.0
_NOWHERE = Address("unknown", 0)  # a shard's, until it has started
_CHANNEL_OPTIONS = (
    ("grpc.max_receive_message_length", -1),
    # A connection of its own, which starts with no back-off and shares no flow control.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.enable_retries", 0),
    # Finds a dead server within a minute, even during a blocked call.
    ("grpc.keepalive_time_ms", 15_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.ping_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
)


class Dialer:
    def __init__(self, address: Address, transport: Transport, credentials: Credentials) -> None:
        if transport not in get_args(Transport):
            raise InvalidArgument(f"transport must be one of {get_args(Transport)}, not {transport!r}")
        self.address = address
        # Set once the server has said that it is a shard. From then on, only that shard will do, wherever it is.
        self.directory: Directory | None = None
        self.shard = 0
        self._first_address = address
        self._transport = transport
        self._token = credentials.token
        self._tls = credentials.tls
        self._metadata: Metadata = (("authorization", f"Bearer {credentials.token}"),) if credentials.token else ()
        self._reached = False
        self._offer: Offer | None = None

    def to_shard(self, directory: Directory, shard: int) -> Dialer:
        """A dialer with the same settings."""
        dialer = Dialer(directory.address(shard) or _NOWHERE, self._transport, Credentials(self._token, self._tls))
        dialer.directory, dialer.shard, dialer._reached = directory, shard, True
        return dialer

    def dial(self, client: str, deliver: Deliver, timeout: float) -> Link:
        """One attempt, at each address that the server may have. Raises LinkBroken."""
        tried = {self.address}
        while True:
            try:
                return self._dial(client, deliver, timeout)
            except LinkBroken as broken:
                if self.directory is None or broken.refusal is not None:
                    raise
                self._ask_for_directions(self.directory)
                listed = self.directory.address(self.shard)
                untried = [each for each in (listed, self._first_address) if each and each not in tried]
                self.address = untried[0] if untried else listed or self.address
                if not untried:
                    raise
                tried.add(self.address)

    def _dial(self, client: str, deliver: Deliver, timeout: float) -> Link:
        if self.address == _NOWHERE:
            raise LinkBroken(f"shard {self.shard} has not said where it is")
        timeout = min(timeout, _LONGEST_ATTEMPT_SECONDS)
        if self._offer is not None:  # it lasts as long as the server does, and needs no gRPC, which a fork may lack
            with contextlib.suppress(LinkBroken):
                return LaneLink(self._offer, client, deliver, timeout)
            self._offer = None
        if any(link.transport != "local" for link in inherited_links):
            message = (
                "this process was forked from one with a gRPC connection, and gRPC may crash if it is used here; start "
                'workers with multiprocessing.get_context("spawn"), or connect only after the fork'
            )
            raise LinkBroken(message, FailedPrecondition(message, "FORKED_PROCESS"))
        try:
            channel = self.open_channel()
        except InvalidArgument as error:  # the TLS files are read each time, as they may have been renewed
            raise LinkBroken(error.message, None if self._reached else error) from None
        try:
            offer = self._ask_for_lane(channel, timeout)
            self._reached = True
            if offer is not None:
                with contextlib.suppress(LinkBroken):
                    link = LaneLink(offer, client, deliver, timeout)
                    self._offer = offer
                    channel.close()
                    return link
            if self._transport == "local":
                message = f"the server at {self.address} has no local lane that this process can reach"
                raise LinkBroken(message, FailedPrecondition(f"{message}; use transport='auto'", "NO_LOCAL_LANE"))
            stream = direct_stream.DirectStreamLink if direct_stream.AVAILABLE else StreamLink
            return (UnaryLink if self._transport == "unary" else stream)(channel, self._metadata, client, deliver)
        except BaseException:
            channel.close()
            raise

    def open_channel(self, address: Address | None = None) -> grpc.Channel:
        address = address or self.address
        options = [*_CHANNEL_OPTIONS, ("grpc.enable_http_proxy", int(not address.is_loopback))]
        if self._tls is None:
            return grpc.insecure_channel(f"dns:///{address}", options)
        renamed = [("grpc.ssl_target_name_override", self._tls.server_name)] if self._tls.server_name else []
        return grpc.secure_channel(f"dns:///{address}", channel_credentials(self._tls), [*options, *renamed])

    def find_mismatch(self) -> Error | None:
        return find_mismatch(self.address, self._tls)

    def _ask_for_lane(self, channel: grpc.Channel, timeout: float) -> Offer | None:
        try:
            info = self._ask(channel, timeout, local_lane=memory.HAS_FILES and self._transport in ("auto", "local"))
            self._note_shard(info)
            return Offer.decode(info.local_lane)
        except grpc.RpcError as failure:
            broken = broken_by(failure)
        if isinstance(broken.refusal, Unimplemented):
            broken.refusal = Unavailable(f"the gRPC server at {self.address} is not a tensorsession server")
        elif broken.refusal is None and not self._reached:
            broken.refusal = self.find_mismatch()
        raise broken

    def _ask(self, channel: grpc.Channel, timeout: float, *, local_lane: bool = False) -> GetServerInfoResponse:
        ask: Any = channel.unary_unary(f"/{SERVICE}/GetServerInfo", None, GetServerInfoResponse.FromString)
        request = GetServerInfoRequest(local_lane=local_lane).SerializeToString()
        return ask(request, timeout=timeout, metadata=self._metadata)  # type: ignore[no-any-return]

    def _note_shard(self, info: GetServerInfoResponse) -> None:
        if self.directory is not None:
            if (info.cluster.id, info.cluster.shard) != (self.directory.id, self.shard):
                raise LinkBroken(f"the server at {self.address} is no longer shard {self.shard} of the same cluster")
        elif info.HasField("cluster") and not self._reached:
            self.directory, self.shard = Directory(info.cluster.id, info.cluster.addresses), info.cluster.shard
            if self._tls is not None:  # the others are known by address, and must prove the name that this one did
                self._tls = dataclasses.replace(self._tls, server_name=self._tls.server_name or self.address.host)

    def _ask_for_directions(self, directory: Directory) -> None:
        """Asks one of the other shards where this one is now."""
        others = [directory.address(shard) for shard in range(directory.count) if shard != self.shard]
        if known := [address for address in others if address]:
            with contextlib.suppress(grpc.RpcError, Error), self.open_channel(random.choice(known)) as channel:
                directory.learn(self._ask(channel, _DIRECTIONS_SECONDS).cluster, self.shard)
