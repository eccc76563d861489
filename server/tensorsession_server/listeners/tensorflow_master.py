"""TensorFlow's master protocol, on the same sessions as ours. It has one encoding, so its handlers take messages."""

from __future__ import annotations

import asyncio
import itertools
import secrets
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from tensorsession._protocol import messages as m
from tensorsession._protocol import protobuf
from tensorsession._protocol.codec import Admit
from tensorsession._protocol.dtypes import Array
from tensorsession._protocol.methods import Method, Route
from tensorsession._protocol.protobuf import DEVICE
from tensorsession._protocol.text import quote, shortened
from tensorsession.errors import (
    Aborted,
    Error,
    FailedPrecondition,
    InvalidArgument,
    NotFound,
    ResourceExhausted,
)
from tensorsession.v1 import tensorflow_master_pb2 as pb
from tensorsession.v1.run_metadata_pb2 import RunOptions
from tensorsession.v1.tensor_pb2 import TensorProto
from tensorsession_server.dispatch.call import Call
from tensorsession_server.dispatch.decoding import decoded
from tensorsession_server.dispatch.dispatcher import handles, response_of
from tensorsession_server.dispatch.handlers.runs import feeds_of, run_graph
from tensorsession_server.engine.runner import PartialRun
from tensorsession_server.listeners.grpc_unary import Encoding, check_reply_size
from tensorsession_server.resources.containers import check_names
from tensorsession_server.resources.staging_map.map import StagingMap
from tensorsession_server.sessions.session import Session

SERVICE = "tensorflow.MasterService"
_REMEMBERED_REQUESTS = 10_000
_MAX_PARTIAL_RUNS = 1000
_MAX_CALLABLES = 10_000
# No node can have this name, so it is free in the session's private state.
_KEY = "^master"

Finish: TypeAlias = Callable[[], Any]

METHODS: dict[Method, Encoding] = {}


def _serves(name: str, route: Route = Route.HERE, *, changes_state: bool = True) -> Callable[[Any], Any]:
    """Declares a method, whose handler fills in the response that it is given, or returns what will."""
    request_type, response_type = getattr(pb, f"Master{name}Request"), getattr(pb, f"Master{name}Response")
    has_session = "session_handle" in request_type.DESCRIPTOR.fields_by_name
    METHODS[Method(f"Master{name}", request_type, response_type, route, changes_state=changes_state)] = Encoding(
        request_type,
        lambda request: m.Envelope(request.session_handle if has_session else ""),
        lambda request, _: request,
        lambda response, _: response() if callable(response) else response,
    )

    def register(fill: Any) -> Any:
        @handles(request_type)
        async def handler(call: Call, request: Any) -> Any:
            return await response_of(fill(call, request, response := response_type())) or response

        return fill

    return register


async def _feeds(call: Call, named: Sequence[tuple[str, TensorProto]]) -> dict[str, Array]:
    def decode(admit: Admit) -> list[m.Feed]:
        source = protobuf.Source(admit=admit)
        return [m.Feed(name, protobuf.read_tensor(proto, source, f"feed {quote(name)}")) for name, proto in named]

    return feeds_of(call, await decoded(call.tenant, call.session_id, decode))


def _with_outputs(call: Call, response: Any, outputs: Sequence[Array], places: Sequence[TensorProto]) -> Finish:
    """They are copied into the response only once the listener has room for that."""
    tensors = [*map(call.output, outputs)]
    check_reply_size(call.reply_bytes + sum([each.nbytes for each in call.reply_tensors]))

    def finish() -> Any:
        for tensor, place in zip(tensors, places, strict=True):
            protobuf.write_tensor(tensor, place, None)
        return response

    return finish


class MasterState:
    """What only this protocol keeps of a session."""

    def __init__(self) -> None:
        self.graph_version = 0
        self.timeout_ms = 0
        self.request_ids: OrderedDict[int, None] = OrderedDict()
        self.partial_runs: dict[str, PartialRun] = {}
        self.callables: dict[int, pb.MasterCallableOptions] = {}
        self.callable_handles = itertools.count()

    def timeout(self, options: RunOptions) -> float | None:
        milliseconds = options.timeout_in_ms if options.timeout_in_ms > 0 else self.timeout_ms
        return milliseconds / 1000 if milliseconds > 0 else None

    def destroy(self) -> None:
        for partial in self.partial_runs.values():
            partial.cancel()


def _session(call: Call, request_id: int = 0) -> tuple[Session, MasterState]:
    try:
        session = call.use_session()
    except NotFound as error:  # MonitoredSession recovers from ABORTED, but not from NOT_FOUND
        raise Aborted(error.message, error.reason) from None
    master: MasterState = session.state.private.get(_KEY) or session.state.private.setdefault(_KEY, MasterState())
    if request_id:
        if request_id in master.request_ids:
            raise Aborted(f"request {request_id} was received before, and is not run twice", "REPLY_NOT_KEPT")
        master.request_ids[request_id] = None
        if len(master.request_ids) > _REMEMBERED_REQUESTS:
            master.request_ids.popitem(last=False)
    return session, master


@_serves("CreateSession")
async def create_session(
    call: Call, request: pb.MasterCreateSessionRequest, response: pb.MasterCreateSessionResponse
) -> None:
    session = await call.tenant.create_session(request.graph_def, isolated=request.config.isolate_session_state)
    master = session.state.private[_KEY] = MasterState()
    master.timeout_ms = request.config.operation_timeout_in_ms
    response.session_handle = session.id


@_serves("ExtendSession")
async def extend_session(
    call: Call, request: pb.MasterExtendSessionRequest, response: pb.MasterExtendSessionResponse
) -> None:
    session, master = _session(call)
    if request.current_graph_version != master.graph_version:
        raise FailedPrecondition(
            f"the graph is at version {master.graph_version}, but the request extends {request.current_graph_version}"
        )
    await session.runner.extend(request.graph_def)
    response.new_graph_version = master.graph_version = master.graph_version + 1


@_serves("RunStep")
async def run_step(call: Call, request: pb.MasterRunStepRequest, response: pb.MasterRunStepResponse) -> Finish | None:
    try:
        return await _run_step(call, request, response)
    except Error as error:
        if not request.store_errors_in_response_body:
            raise
        response.Clear()
        response.status_code, response.status_error_message = error.code, shortened(error.message)
        return None


async def _run_step(call: Call, request: pb.MasterRunStepRequest, response: pb.MasterRunStepResponse) -> Finish:
    session, master = _session(call, request.request_id)
    feeds = await _feeds(call, [(feed.name, feed.tensor) for feed in request.feed])
    fetches, timeout = tuple(request.fetch), master.timeout(request.options)
    if name := request.partial_run_handle:
        partial = master.partial_runs.get(name)
        if partial is None:
            raise InvalidArgument(f"there is no partial run {quote(name)}: it has ended; call partial_run_setup first")
        try:
            outputs = await session.with_deadline(partial.run(feeds, fetches), timeout)
        except asyncio.CancelledError:
            partial.cancel()
            raise
        finally:
            if partial.done:
                master.partial_runs.pop(name, None)
    else:
        trace = request.options.trace_level > 0
        call.atomic = False
        outcome = await run_graph(session, feeds, fetches, tuple(request.target), timeout, trace=trace)
        outputs, response.metadata = outcome.outputs, outcome.metadata
    return _with_outputs(call, response, outputs, [response.tensor.add(name=fetch).tensor for fetch in fetches])


@_serves("PartialRunSetup")
async def partial_run_setup(
    call: Call, request: pb.MasterPartialRunSetupRequest, response: pb.MasterPartialRunSetupResponse
) -> None:
    session, master = _session(call, request.request_id)
    partial = await session.runner.start_partial(tuple(request.feed), tuple(request.fetch), tuple(request.target))
    if len(master.partial_runs) >= _MAX_PARTIAL_RUNS:  # the protocol has no way to abandon one
        master.partial_runs.pop(next(iter(master.partial_runs))).cancel()
    response.partial_run_handle = secrets.token_hex(8)
    master.partial_runs[response.partial_run_handle] = partial


@_serves("CloseSession")
def close_session(call: Call, request: pb.MasterCloseSessionRequest, response: pb.MasterCloseSessionResponse) -> None:
    call.tenant.close_session(_session(call)[0])


@_serves("Reset", Route.CLUSTER)
def reset(call: Call, request: pb.MasterResetRequest, response: pb.MasterResetResponse) -> None:
    for container in request.container:
        check_names(container, "")
    for session in list(call.tenant.sessions.values()):
        if _KEY in session.state.private:
            call.tenant.close_session(session, "Session.reset closed it")
    call.maps = [found for _, _, found in call.tenant.containers if isinstance(found, StagingMap)]
    for container in request.container or [""]:
        call.tenant.containers.reset(container)


@_serves("ListDevices", changes_state=False)
def list_devices(call: Call, request: pb.MasterListDevicesRequest, response: pb.MasterListDevicesResponse) -> None:
    if request.session_handle:
        _session(call)
    tenant = call.tenant
    response.local_device.add(
        name=DEVICE, device_type="CPU", memory_limit=tenant.account.tightest_limit, incarnation=tenant.epoch
    )


def _connections(options: pb.MasterCallableOptions) -> tuple[tuple[str, str], ...]:
    return tuple((each.from_tensor, each.to_tensor) for each in options.tensor_connection)


@_serves("MakeCallable")
async def make_callable(
    call: Call, request: pb.MasterMakeCallableRequest, response: pb.MasterMakeCallableResponse
) -> None:
    session, master = _session(call, request.request_id)
    options = pb.MasterCallableOptions.FromString(request.options.SerializeToString())
    if len(master.callables) >= _MAX_CALLABLES:
        raise ResourceExhausted(f"the session has {_MAX_CALLABLES} callables, which is the most; release some")
    await session.runner.check(tuple(options.feed), tuple(options.fetch), tuple(options.target), _connections(options))
    response.handle = next(master.callable_handles)
    master.callables[response.handle] = options


@_serves("RunCallable")
async def run_callable(
    call: Call, request: pb.MasterRunCallableRequest, response: pb.MasterRunCallableResponse
) -> Finish:
    session, master = _session(call, request.request_id)
    options = master.callables.get(request.handle)
    if options is None:
        raise InvalidArgument(f"the session has no callable {request.handle}: it was released, or never made")
    if len(request.feed) != len(options.feed):
        raise InvalidArgument(f"the callable takes {len(options.feed)} feeds, but got {len(request.feed)}")
    feeds = await _feeds(call, list(zip(options.feed, request.feed, strict=True)))
    timeout, trace = master.timeout(options.run_options), options.run_options.trace_level > 0
    call.atomic = False
    fetches, targets = tuple(options.fetch), tuple(options.target)
    outcome = await run_graph(session, feeds, fetches, targets, timeout, trace=trace, connections=_connections(options))
    response.metadata = outcome.metadata
    return _with_outputs(call, response, outcome.outputs, [response.fetch.add() for _ in outcome.outputs])


@_serves("ReleaseCallable")
def release_callable(
    call: Call, request: pb.MasterReleaseCallableRequest, response: pb.MasterReleaseCallableResponse
) -> None:
    _session(call)[1].callables.pop(request.handle, None)
