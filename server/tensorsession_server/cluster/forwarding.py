"""Passes a call on to the shard that has its session or its map, so that any address serves any client."""

from __future__ import annotations

import contextlib
import secrets
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from msgspec.structs import astuple, replace

from tensorsession._protocol import messages as m
from tensorsession._protocol.dtypes import Array
from tensorsession._protocol.methods import METHOD_OF, Route
from tensorsession._protocol.placement import PARTITIONED, RESIZING, shard_of_session
from tensorsession.errors import Aborted, FailedPrecondition
from tensorsession_server.cluster.peers import Peers, peers_of
from tensorsession_server.cluster.totals import widen
from tensorsession_server.dispatch.call import Call
from tensorsession_server.dispatch.dispatcher import Serve, response_of, server_restarted
from tensorsession_server.dispatch.handlers.maps import reply_limit
from tensorsession_server.dispatch.handlers.takes import taker, takes_of
from tensorsession_server.resources.containers import check_names
from tensorsession_server.resources.staging_map.images import MapJournal
from tensorsession_server.resources.staging_map.names import is_whole_here
from tensorsession_server.sessions.takes import Takes

_CALL_OVERHEAD = 4096


class _TakenElsewhere:
    """Stands in for the map among this shard's takes, so that the items go back when they would have here."""

    journal: MapJournal | None = None

    def __init__(self, name: str, abandon: Callable[[], object]) -> None:
        self.name = name
        self.ended_by_call = False  # which then tells the other shards itself, and waits for them
        self._abandon = abandon

    def commit(self, items: Sequence[Any], count: int | None = None) -> None:
        pass

    def give_back(self, items: Sequence[Any]) -> None:
        if not self.ended_by_call:
            self._abandon()


class Forwarder:
    def __init__(self, serve_here: Serve) -> None:
        self._serve_here = serve_here

    def serve(self, call: Call) -> Any:
        route, request = call.method.route, call.request
        ref = request.map if isinstance(request, m.OnMap) else None
        if ref is not None and ref.route:
            undoes = type(request) is m.MapPutMany and request.put_back
            return self._put_back(call, request) if undoes else self._serve_here(call)
        if route in (Route.HERE, Route.GRAPH_OP) or (call.call_id and call.call_id.withdraw):
            return self._serve_here(call)
        peers = peers_of(call.tenant)
        if isinstance(request, m.OnReplay):
            return self._serve_here(call) if request.buffer.route else _to_buffer(peers, call, request)
        home = shard_of_session(call.session_id, peers.members)
        if home is not None and home != peers.index:
            return _to_session(peers, home, call)
        if ref is not None and ref.shared_name:
            return self._to_map(peers, call, request)
        if route is Route.TAKE and (session := call.tenant.sessions.get(call.session_id)):
            taken = session.takes.map_of(request.take_id)
            if isinstance(taken, _TakenElsewhere):
                return _end_take(peers, taken, call, request)
        return self._cover(peers, call) if route is Route.CLUSTER else self._serve_here(call)

    async def _put_back(self, call: Call, request: m.MapPutMany) -> Any:
        """A client undoes a pop where it made it, and the map may have moved since."""
        try:
            return await response_of(self._serve_here(call))
        except FailedPrecondition as error:
            if error.reason != RESIZING:
                raise
        with _passing_on(call, request):
            unrouted = replace(request, map=replace(request.map, route=0, resizes=0))
            return await peers_of(call.tenant).call_map(unrouted, None, lambda: None)

    async def _cover(self, peers: Peers, call: Call) -> Any:
        response = await response_of(self._serve_here(call))
        await widen(peers, call.request, response)
        return response

    async def _to_map(self, peers: Peers, call: Call, request: m.OnMap) -> Any:
        ref, route = request.map, call.method.route
        if is_whole_here(call.tenant.containers, ref.container, ref.shared_name) and not (
            ref.partitioned or route is Route.EMPTY
        ):
            try:
                return await response_of(self._serve_here(call))
            except FailedPrecondition as error:
                if error.reason not in (PARTITIONED, RESIZING):  # which came about while this call waited
                    raise
        check_names(ref.container, ref.shared_name)
        if call.session_id:
            call.use_session()
        taking = _Taking(call, request) if isinstance(request, m.MapTake) else None
        lender = takes_of(call) if taking else None
        if taking and lender is not None:
            lender.give_back(taking.name)  # to an attempt that was cut off
        _resolve_handles(call, request)

        def on_partly_done() -> None:
            call.atomic = route is Route.CONSUME  # a consumer only watches in parallel

        with _passing_on(call, request):
            response = _noted(call, await peers.call_map(request, call.timeout, on_partly_done))
        if taking and lender is not None:
            name, response.take_id = response.take_id, taking.name
            taken = _TakenElsewhere(name, lambda: peers.give_back_later(m.MapGiveBack(name)))
            lender.add(taking.name, taken, (), response.count, taking.peer, request.give_back_after)  # type: ignore[attr-defined]
            if call.session is not None and call.session.closed:  # just as the items came
                lender.give_back_all()
        return response


class _Taking:
    """What a take asks of this shard, before its request is changed for another."""

    def __init__(self, call: Call, request: m.MapTake) -> None:
        self.peer, self.name = taker(call, request), request.take_id or secrets.token_hex(16)
        # A lease would be on this shard's connection, which has other clients' takes too.
        request.take_id, request.client, request.stream_lease = self.name, "", None
        call.repeatable = self.peer is not None


async def _end_take(peers: Peers, taken: _TakenElsewhere, call: Call, request: Any) -> m.Done:
    own = call.use_session().takes
    if isinstance(request, m.MapGiveBack):
        _forget(own, request.take_id)
        await peers.give_back(replace(request, take_id=taken.name))
        return m.Done()
    _resolve_handles(call, request)
    with _passing_on(call, request), _following(own, request.take_id, request):
        await peers.on_take(replace(request, take_id=taken.name), call.timeout)
    return m.Done()


def _forget(takes: Takes, name: str) -> None:
    """A take that the call in hand ends on the other shards."""
    if isinstance(taken := takes.map_of(name), _TakenElsewhere):
        taken.ended_by_call = True
        takes.give_back(name)


@contextlib.contextmanager
def _following(takes: Takes, name: str, request: Any) -> Iterator[None]:
    """Does to this shard's stand-in, if it has one, what the request does to the take."""
    if takes.map_of(name) is None:
        yield
        return
    stand_in = takes.find(name)
    try:
        with stand_in.commit_under_way() if isinstance(request, m.MapCommit) else contextlib.nullcontext():
            yield
    except Aborted:
        if not stand_in.committing:
            takes.give_back(name)
        raise
    if isinstance(request, m.MapRenewTake):
        stand_in.renew(request.give_back_after)
    else:
        _forget(takes, name)


def _resolve_handles(call: Call, request: m.Message) -> None:
    """The other shard does not know this session's handles."""
    for fields in m.fields_in(request):
        fields.tensors = [
            call.input(each, "the item") if type(each) is m.Reference else each for each in fields.tensors
        ]


async def _to_buffer(peers: Peers, call: Call, request: m.OnReplay) -> Any:
    if call.session_id in call.tenant.sessions:
        call.use_session()
    with _passing_on(call, request):
        return _noted(call, await peers.call_replay(request, call.timeout))


async def _to_session(peers: Peers, home: int, call: Call) -> Any:
    """The session's shard treats this one as the client."""
    tenant, request, session_id = call.tenant, call.request, call.session_id
    if isinstance(request, m.RenewSession):
        for call_id in request.acknowledged:
            tenant.acknowledge(call_id)
    name = f"{session_id}/{request.take_id}" if call.method.route is Route.TAKE else ""
    if isinstance(request, m.MapGiveBack):
        _forget(tenant.takes, name)
    call.atomic = not isinstance(request, m.Run)
    taking = _Taking(call, request) if isinstance(request, m.MapTake) else None
    with _passing_on(call, request), _following(tenant.takes, name, request):
        response = _noted(call, await peers.call(home, request, session_id, call.timeout))
    if taking is not None and taking.peer is not None:
        taken = _TakenElsewhere(taking.name, lambda: peers.tell(home, m.MapGiveBack(taking.name), session_id))
        tenant.takes.add(f"{session_id}/{taking.name}", taken, (), 0, taking.peer, request.give_back_after)
    return response


@contextlib.contextmanager
def _passing_on(call: Call, request: Any) -> Iterator[None]:
    """Readies a request for another shard, and counts it on the ledger while it is here.

    This shard keeps the reply, and makes its own retries safe with ids of its own.
    """
    if call.call_id is not None and call.call_id.retry_of_epoch not in (0, call.tenant.epoch):
        raise server_restarted()
    if METHOD_OF[type(request)].route is Route.CONSUME:
        request.max_reply_bytes = reply_limit(call, request)
        request.map = replace(request.map, forwarded=True)
    account = call.tenant.account
    size = _CALL_OVERHEAD + sum([each.nbytes for each in _arrays(request) if not account.holds(each)])
    account.charge(size)
    try:
        yield
    finally:
        account.refund(size)


def _arrays(value: Any) -> Iterator[Array]:
    if isinstance(value, np.ndarray):
        yield value
    elif isinstance(value, bytearray):
        yield np.frombuffer(value, np.uint8)
    elif isinstance(value, m.Message | m.Fields | list):
        for each in (
            astuple(value) if isinstance(value, m.Message) else value.tensors if isinstance(value, m.Fields) else value
        ):
            yield from _arrays(each)


def _noted(call: Call, response: Any) -> Any:
    for array in _arrays(response):
        call.output(array)
    return response
