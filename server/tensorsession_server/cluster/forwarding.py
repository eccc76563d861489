"""Passes a call on to the shard that has its session or its map, so that any address serves any client."""

from __future__ import annotations

import contextlib
import secrets
from collections.abc import Callable, Coroutine, Iterator, Sequence
from typing import Any

from tensorsession._cluster import takes
from tensorsession._cluster.maps import empties
from tensorsession._cluster.messages import tensors_in
from tensorsession._cluster.placement import PARTITIONED, shard_of_session
from tensorsession._codec import Payloads, decode_tensor, encode_tensor
from tensorsession._dtypes import Array
from tensorsession._operations.drivers import Op
from tensorsession._transport.link import Answer
from tensorsession.errors import Error, FailedPrecondition
from tensorsession.v1 import staging_map_pb2 as pb
from tensorsession.v1.session_pb2 import RenewSessionRequest, RunRequest
from tensorsession_server.cluster.member import Peers, peers_of
from tensorsession_server.cluster.totals import cover_cluster
from tensorsession_server.rpc import dispatch
from tensorsession_server.rpc.call import Call, seconds
from tensorsession_server.rpc.handlers.maps import reply_limit, taker, takes_of
from tensorsession_server.state.containers import check_names
from tensorsession_server.state.map_images import MapJournal
from tensorsession_server.state.shared_maps import is_whole_here

_CALL_OVERHEAD = 4096


def forward_calls() -> None:
    dispatch.intercept(lambda name, handler: _Routed(name, cover_cluster(name, handler)), lambda *_: None)


class _TakenElsewhere:
    """Stands in for the map among this shard's takes, so that the items go back when they would have here."""

    journal: MapJournal | None = None

    def __init__(self, name: str, abandon: Callable[[], None]) -> None:
        self.name = name
        self.ended_by_call = False  # which then tells the other shards itself, and waits for them
        self._abandon = abandon

    def commit(self, items: Sequence[Any]) -> None:
        pass

    def give_back(self, items: Sequence[Any]) -> None:
        if not self.ended_by_call:
            self._abandon()


class _Routed:
    def __init__(self, name: str, handler: dispatch.Handler) -> None:
        self._ends_take = name in ("MapCommit", "MapGiveBack")
        self._private = name in ("MapWatch", "MapOp")
        self._handler = handler

    def __call__(self, call: Call, request: Any, response: Any) -> Coroutine[Any, Any, None] | None:
        ref = getattr(request, "map", None)
        if self._private or (ref is not None and ref.route):
            return self._handler(call, request, response)
        peers, session_id = peers_of(call.tenant), getattr(ref or request, "session_id", "")
        home = shard_of_session(session_id, peers.count)
        if home is not None and home != peers.index:
            return _to_session(peers, home, call, request, response)
        if ref is not None and ref.shared_name:
            return self._to_map(peers, call, request, response)
        if self._ends_take and (session := call.tenant.sessions.get(session_id)):
            taken = session.takes.map_of(request.take_id)
            if isinstance(taken, _TakenElsewhere):
                return _end_take(peers, taken, call, request)
        return self._handler(call, request, response)

    async def _to_map(self, peers: Peers, call: Call, request: Any, response: Any) -> None:
        ref = request.map
        whole_here = is_whole_here(call.tenant.containers, ref.container, ref.shared_name)
        if whole_here and not (ref.partitioned or empties(request)):
            try:
                if (waiting := self._handler(call, request, response)) is not None:
                    await waiting
                return
            except FailedPrecondition as error:
                if error.reason != PARTITIONED:  # which it became while this call waited
                    raise
        check_names(ref.container, ref.shared_name)
        if ref.session_id:
            call.use_session(ref.session_id)
        taking = _Taking(call, request) if isinstance(request, pb.MapTakeRequest) else None
        lender = takes_of(call, ref.session_id) if taking else None
        payloads = _with_own_tensors(call, request)
        with _passing_on(call, request, payloads) as timeout:

            def on_fan_out() -> None:
                call.atomic = hasattr(request, "max_reply_bytes")  # a consumer only watches in parallel

            answer = await peers.carry(peers.router.call(request, payloads, timeout), on_fan_out)
        _relay(call, answer, response)
        if taking and lender is not None:
            name, response.take_id = response.take_id, taking.name
            taken = _TakenElsewhere(name, lambda: takes.abandon(peers.shards, name))
            lender.add(taking.name, taken, range(takes.count_items(response)), taking.peer, taking.hold)
            if call.session is not None and call.session.closed:  # just as the items came
                lender.give_back_all()


class _Taking:
    """What a take asks of this shard, before its request is changed for another."""

    def __init__(self, call: Call, request: pb.MapTakeRequest) -> None:
        self.hold, self.peer = seconds(request, "give_back_after"), taker(call, request)
        request.ClearField("stream_lease")  # it would be on this shard's stream, which has other clients' takes too
        self.name = request.take_id or secrets.token_hex(16)
        call.repeatable = self.peer is not None  # a retry means that the connection broke, and gave the items back


async def _end_take(peers: Peers, taken: _TakenElsewhere, call: Call, request: Any) -> None:
    own = call.use_session(request.session_id).takes
    committing = isinstance(request, pb.MapCommitRequest)
    count = request.count if committing and request.HasField("count") else None
    taken.ended_by_call = True
    try:
        own.commit(request.take_id, count)
    except Error:
        taken.ended_by_call = False
        raise
    shards = peers.shards
    await peers.carry(takes.commit(shards, taken.name, count) if committing else takes.give_back(shards, taken.name))


async def _to_session(peers: Peers, home: int, call: Call, request: Any, response: Any) -> None:
    """The session's shard treats this one as the client."""
    tenant = call.tenant
    if isinstance(request, RenewSessionRequest):
        for call_id in request.acknowledged:
            tenant.replies.acknowledge(call_id)
    elif isinstance(request, pb.MapCommitRequest | pb.MapGiveBackRequest):
        name = f"{request.session_id}/{request.take_id}"
        if isinstance(taken := tenant.takes.map_of(name), _TakenElsewhere):
            taken.ended_by_call = True
            tenant.takes.give_back(name)
    call.atomic = not isinstance(request, RunRequest)
    taking = _Taking(call, request) if isinstance(request, pb.MapTakeRequest) else None
    with _passing_on(call, request, call.payloads) as timeout:
        if taking is None:
            answer = await peers.carry(peers.shards.call(home, request, call.payloads, timeout))
        else:
            answer = await peers.carry(_take_for_session(peers, home, request, taking, timeout))
    _relay(call, answer, response)
    if taking is not None and taking.peer is not None:
        back = pb.MapGiveBackRequest(session_id=request.map.session_id, take_id=taking.name)
        taken = _TakenElsewhere(taking.name, lambda: peers.shards.tell(home, back))
        tenant.takes.add(f"{back.session_id}/{taking.name}", taken, (), taking.peer, taking.hold)


def _take_for_session(
    peers: Peers, home: int, request: pb.MapTakeRequest, taking: _Taking, timeout: float | None
) -> Op[Answer]:
    request.take_id, request.client = taking.name, ""
    try:
        return (yield from peers.shards.call(home, request, (), timeout))
    except GeneratorExit:  # cancelled, though the items may be on their way
        peers.shards.tell(home, pb.MapGiveBackRequest(session_id=request.map.session_id, take_id=taking.name))
        raise


@contextlib.contextmanager
def _passing_on(call: Call, request: Any, payloads: Sequence[Array]) -> Iterator[float | None]:
    """Readies a request for another shard, and counts it on the ledger while it is here. Gives its timeout."""
    if hasattr(request, "call_id"):  # this shard keeps the reply, and makes its own retries safe with ids of its own
        if request.call_id.retry_of_epoch not in (0, call.tenant.epoch):
            raise dispatch.server_restarted()
        request.ClearField("call_id")
    if hasattr(request, "max_reply_bytes"):
        request.max_reply_bytes = reply_limit(call, request)
        request.map.forwarded = True
    timeout = seconds(request) if hasattr(request, "timeout") else None
    account = call.tenant.account
    size = _CALL_OVERHEAD + request.ByteSize() + sum(each.nbytes for each in payloads if not account.holds(each))
    account.charge(size)
    try:
        yield timeout
    finally:
        account.refund(size)


def _with_own_tensors(call: Call, request: Any) -> Payloads:
    """Checks a put's tensors, and sends those that handles name, which the other shard does not know."""
    payloads = Payloads()
    for proto in tensors_in(request):
        tensor = call.decode(proto, "the item")
        proto.Clear()
        encode_tensor(tensor, proto, payloads)
    return payloads


def _relay(call: Call, answer: Answer, response: Any) -> None:
    response.CopyFrom(answer.message)
    if call.reply_payloads is not None:
        call.reply_payloads = Payloads(answer.payloads)
    elif answer.payloads:
        for proto in tensors_in(response):
            if proto.HasField("payload"):
                tensor = decode_tensor(proto, answer.payloads)
                proto.Clear()
                call.encode(tensor, proto)
