"""Finds the best link to a server. It blocks, so it runs on a thread."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import random
import time
from typing import Literal, NamedTuple, TypeAlias

from tensorsession._protocol import memory
from tensorsession._protocol.address import Address
from tensorsession._protocol.channels import find_mismatch
from tensorsession._protocol.credentials import Credentials
from tensorsession._protocol.frames import Offer
from tensorsession._protocol.messages import Hello, ServerInfo
from tensorsession._protocol.placement import RESIZING
from tensorsession._transport import framed_link
from tensorsession._transport.directory import Directory
from tensorsession._transport.grpc_links import GrpcStream, StreamLink, UnaryLink
from tensorsession._transport.link import Link, LinkBroken
from tensorsession.errors import FailedPrecondition, InvalidArgument, Unavailable, Unimplemented

Transport: TypeAlias = Literal["auto", "local", "tcp", "stream", "unary"]

_DIRECTIONS_SECONDS = 1.0
_NOWHERE = Address("unknown", 0)  # a shard's, until it has started
# The least that "auto" gives the direct port to accept, and then to answer. A distant server gets longer.
_ACCEPT_SECONDS, _ANSWER_SECONDS = 0.05, 0.5
_REMEMBERED_SERVERS = 256


class _Found(NamedTuple):
    """A framed socket that has been reached. Its offer lasts as long as the server does, and needs no gRPC."""

    offer: Offer
    transport: str


# For a forked child, which is slow to ask gRPC.
_found_before: dict[tuple[Address, Credentials, Transport], _Found] = {}


def _forked() -> bool:
    return GrpcStream.used_in not in (None, os.getpid())


class Dialer:
    def __init__(self, address: Address, transport: Transport, credentials: Credentials) -> None:
        self.address = address
        self.transport = transport
        self.reached = False
        # Set once the server has said that it is a shard. From then on, only that shard will do, wherever it is.
        self.directory: Directory | None = None
        self.shard = 0
        self._first_address = address
        self._credentials = credentials
        self._found: _Found | None = None
        self._reached_framed = False
        self._stream_only_in = 0  # the epoch of a server whose framed socket cannot be reached

    def to_shard(self, directory: Directory, shard: int) -> Dialer:
        """A dialer with the same settings."""
        dialer = Dialer(directory.address(shard) or _NOWHERE, self.transport, self._credentials)
        dialer.directory, dialer.shard, dialer.reached = directory, shard, True
        dialer._found = self._found if (directory, shard) == (self.directory, self.shard) else None
        return dialer

    def dial(self, hello: Hello, timeout: float) -> Link:
        """One attempt, at each address that the server may have. Raises LinkBroken."""
        tried = {self.address}
        while True:
            try:
                return self._dial(hello, timeout)
            except LinkBroken as broken:
                if self.directory is None or broken.refusal is not None:
                    raise
                self._ask_for_directions(self.directory, hello)
                if not self.directory.has(self.shard):
                    message = f"shard {self.shard} has left the cluster, with any session that it had; connect again"
                    raise LinkBroken(message, FailedPrecondition(message, RESIZING)) from None
                listed = self.directory.address(self.shard)
                untried = [each for each in (listed, self._first_address) if each and each not in tried]
                self.address = untried[0] if untried else listed or self.address
                if not untried:
                    raise
                tried.add(self.address)

    def _dial(self, hello: Hello, timeout: float) -> Link:
        if self.address == _NOWHERE:
            raise LinkBroken(f"shard {self.shard} has not said where it is")
        key = self.address, self._credentials, self.transport
        if found := self._found or (_found_before.get(key) if _forked() else None):
            with contextlib.suppress(LinkBroken):
                link = self._connect(found, hello, timeout, timeout)
                self._note(link.info)
                self._found = found
                return link
            self._found = None
        started = time.monotonic()
        stream = self._open_stream(self.address, hello, timeout)
        try:
            self._note(stream.info)
            if self.transport in ("stream", "unary") or stream.info.epoch == self._stream_only_in:
                return stream
            framed = self._try_framed(Offer.decode(stream.info.direct), hello, time.monotonic() - started, timeout)
        except BaseException:
            stream.close_now()
            raise
        if framed is None:
            self._stream_only_in = stream.info.epoch
            return stream
        stream.close_now()
        if len(_found_before) >= _REMEMBERED_SERVERS:
            _found_before.clear()
        self._found = _found_before[key] = framed[1]
        return framed[0]

    def _open_stream(self, address: Address, hello: Hello, timeout: float) -> StreamLink:
        try:
            if _forked():
                from tensorsession._transport.relay import RelayedStream

                link, timeout = StreamLink(RelayedStream(address, self._credentials)), timeout + 30  # to start Python
            else:
                link = (UnaryLink if self.transport == "unary" else StreamLink)(GrpcStream(address, self._credentials))
        except InvalidArgument as error:  # a TLS file may be in the middle of its renewal
            raise LinkBroken(error.message, None if self.reached else error) from None
        try:
            link.greet(Hello(hello.client, hello.group, direct=self.transport not in ("stream", "unary")), timeout)
        except LinkBroken as broken:
            link.close_now()
            if isinstance(broken.refusal, Unimplemented):
                broken.refusal = Unavailable(f"the gRPC server at {address} is not a tensorsession server")
            elif broken.refusal is None and not self.reached:
                broken.refusal = find_mismatch(address, self._credentials.tls, str(broken))
            raise
        return link

    def _try_framed(self, offer: Offer | None, hello: Hello, took: float, timeout: float) -> tuple[Link, _Found] | None:
        """gRPC `took` several round trips, so a port that is silent for as long again is behind a firewall."""
        insists, cause = self.transport != "auto", "it has none"
        for transport in (self.transport,) if insists else ("local", "tcp"):
            if offer is not None and (offer.port if transport == "tcp" else offer.local_address and memory.HAS_FILES):
                patience = min(timeout, max(_ACCEPT_SECONDS, took)), min(timeout, max(_ANSWER_SECONDS, 2 * took))
                try:
                    found = _Found(offer, transport)
                    return self._connect(found, hello, *((timeout, timeout) if insists else patience)), found
                except LinkBroken as broken:
                    cause = str(broken)
        if not insists:
            return None
        what = "local socket" if self.transport == "local" else "direct port"
        message = f"the server at {self.address} has no {what} that this process can reach ({cause})"
        advice = f"{message}; use transport='auto'"
        if self.transport == "local":
            refusal = FailedPrecondition(advice, "NO_LOCAL_LANE")
        else:
            refusal = FailedPrecondition(advice, "NO_DIRECT_PORT")
        raise LinkBroken(message, None if self._reached_framed else refusal)  # then the server may be stopping

    def _connect(self, found: _Found, hello: Hello, to_accept: float, to_answer: float) -> Link:
        if found.transport == "local":
            link = framed_link.connect_locally(found.offer, max(to_answer, 5))
        else:
            link = framed_link.connect_by_tcp(
                found.offer, self.address.host, self._credentials.tls, to_accept, to_answer
            )
        try:
            link.greet(hello, max(to_answer, 5))
        except LinkBroken:
            link.close()
            raise
        self._reached_framed = True
        return link

    def _note(self, info: ServerInfo) -> None:
        cluster = info.cluster
        if self.directory is not None:
            if cluster is None or (cluster.id, cluster.shard) != (self.directory.id, self.shard):
                raise LinkBroken(f"the server at {self.address} is no longer shard {self.shard} of the same cluster")
        elif cluster is not None and not self.reached:
            self.directory, self.shard = Directory(cluster.id, cluster.addresses, cluster.sizes), cluster.shard
            if tls := self._credentials.tls:  # the others are known by address, and must prove the name that this did
                tls = dataclasses.replace(tls, server_name=tls.server_name or self.address.host)
                self._credentials = Credentials(self._credentials.token, tls)
        self.reached = True

    def _ask_for_directions(self, directory: Directory, hello: Hello) -> None:
        """Asks one of the other shards where this one is now, and failing that the first, which no resize removes."""
        others = [directory.address(shard) for shard in range(len(directory.addresses)) if shard != self.shard]
        known = [address for address in others if address]
        for address in dict.fromkeys([random.choice(known), known[0]] if known else ()):
            with contextlib.suppress(LinkBroken):
                link = self._open_stream(address, Hello(hello.client), _DIRECTIONS_SECONDS)
                link.close_now()
                if link.info.cluster is not None:
                    directory.learn(link.info.cluster, self.shard)
                    return
