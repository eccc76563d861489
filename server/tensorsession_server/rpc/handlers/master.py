"""TensorFlow's master protocol, on the same sessions as ours."""

from __future__ import annotations

import asyncio
import itertools
import secrets
from collections import OrderedDict
from typing import Any

from tensorsession._text import quote
from tensorsession._wire.methods import Method
from tensorsession.errors import (
    Aborted,
    Error,
    FailedPrecondition,
    InvalidArgument,
    NotFound,
    ResourceExhausted,
    Unimplemented,
)
from tensorsession.v1 import tensorflow_master_pb2 as pb
from tensorsession.v1.run_metadata_pb2 import RunOptions
from tensorsession_server.engine.runner import PartialRun
from tensorsession_server.rpc.call import Call
from tensorsession_server.rpc.dispatch import handles
from tensorsession_server.rpc.handlers.runs import decode_feeds, run_graph
from tensorsession_server.rpc.status import shortened
from tensorsession_server.sessions.session import Session
from tensorsession_server.state.containers import check_names
from tensorsession_server.state.values import DEVICE

SERVICE = "tensorflow.MasterService"
METHODS = [
    Method(name, b"", getattr(pb, f"Master{name}Request"), getattr(pb, f"Master{name}Response"), False)
    for name in (
        *("CreateSession", "ExtendSession", "RunStep", "PartialRunSetup", "CloseSession", "Reset", "ListDevices"),
        *("MakeCallable", "RunCallable", "ReleaseCallable"),
    )
]

_REMEMBERED_REQUESTS = 10_000
_MAX_PARTIAL_RUNS = 1000
_MAX_CALLABLES = 10_000
# No node can have this name, so it is free in the session's private state.
_KEY = "^master"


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


def _session(call: Call, request: Any) -> tuple[Session, MasterState]:
    try:
        session = call.use_session(request.session_handle)
    except NotFound as error:  # MonitoredSession recovers from ABORTED, but not from NOT_FOUND
        raise Aborted(error.message, error.reason) from None
    master: MasterState = session.state.private.get(_KEY) or session.state.private.setdefault(_KEY, MasterState())
    if request_id := getattr(request, "request_id", 0):
        if request_id in master.request_ids:
            raise Aborted(f"request {request_id} was received before, and is not run twice", "REPLY_NOT_KEPT")
        master.request_ids[request_id] = None
        if len(master.request_ids) > _REMEMBERED_REQUESTS:
            master.request_ids.popitem(last=False)
    return session, master


@handles(pb.MasterCreateSessionRequest)
def create_session(
    call: Call, request: pb.MasterCreateSessionRequest, response: pb.MasterCreateSessionResponse
) -> None:
    session = call.tenant.create_session(request.graph_def, isolated=request.config.isolate_session_state)
    master = session.state.private[_KEY] = MasterState()
    master.timeout_ms = request.config.operation_timeout_in_ms
    response.session_handle = session.id


@handles(pb.MasterExtendSessionRequest)
def extend_session(
    call: Call, request: pb.MasterExtendSessionRequest, response: pb.MasterExtendSessionResponse
) -> None:
    session, master = _session(call, request)
    if request.current_graph_version != master.graph_version:
        raise FailedPrecondition(
            f"the graph is at version {master.graph_version}, but the request extends {request.current_graph_version}"
        )
    session.runner.extend(request.graph_def)
    response.new_graph_version = master.graph_version = master.graph_version + 1


@handles(pb.MasterRunStepRequest)
async def run_step(call: Call, request: pb.MasterRunStepRequest, response: pb.MasterRunStepResponse) -> None:
    try:
        await _run_step(call, request, response)
    except Error as error:
        if not request.store_errors_in_response_body:
            raise
        response.Clear()
        response.status_code, response.status_error_message = error.code, shortened(error.message)


async def _run_step(call: Call, request: pb.MasterRunStepRequest, response: pb.MasterRunStepResponse) -> None:
    session, master = _session(call, request)
    feeds = decode_feeds(call, [(feed.name, feed.tensor) for feed in request.feed])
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
        outcome = await run_graph(session, feeds, fetches, tuple(request.target), timeout, trace=trace)
        outputs, response.metadata = outcome.outputs, outcome.metadata
    for fetch, output in zip(fetches, outputs, strict=True):
        call.encode(output, response.tensor.add(name=fetch).tensor)


@handles(pb.MasterPartialRunSetupRequest)
def partial_run_setup(
    call: Call, request: pb.MasterPartialRunSetupRequest, response: pb.MasterPartialRunSetupResponse
) -> None:
    session, master = _session(call, request)
    partial = session.runner.start_partial(tuple(request.feed), tuple(request.fetch), tuple(request.target))
    if len(master.partial_runs) >= _MAX_PARTIAL_RUNS:  # the protocol has no way to abandon one
        master.partial_runs.pop(next(iter(master.partial_runs))).cancel()
    response.partial_run_handle = secrets.token_hex(8)
    master.partial_runs[response.partial_run_handle] = partial


@handles(pb.MasterCloseSessionRequest)
def close_session(call: Call, request: pb.MasterCloseSessionRequest, response: pb.MasterCloseSessionResponse) -> None:
    call.tenant.close_session(_session(call, request)[0])


@handles(pb.MasterResetRequest)
def reset(call: Call, request: pb.MasterResetRequest, response: pb.MasterResetResponse) -> None:
    for container in request.container:
        check_names(container, "")
    for session in list(call.tenant.sessions.values()):
        if _KEY in session.state.private:
            call.tenant.close_session(session, "Session.reset closed it")
    for container in request.container or [""]:
        call.tenant.containers.reset(container)


@handles(pb.MasterListDevicesRequest)
def list_devices(call: Call, request: pb.MasterListDevicesRequest, response: pb.MasterListDevicesResponse) -> None:
    if request.session_handle:
        _session(call, request)
    tenant = call.tenant
    response.local_device.add(
        name=DEVICE, device_type="CPU", memory_limit=tenant.account.tightest_limit, incarnation=tenant.epoch
    )


@handles(pb.MasterMakeCallableRequest)
def make_callable(call: Call, request: pb.MasterMakeCallableRequest, response: pb.MasterMakeCallableResponse) -> None:
    session, master = _session(call, request)
    options = pb.MasterCallableOptions.FromString(request.options.SerializeToString())
    if options.tensor_connection:
        raise Unimplemented("a callable's tensor_connection is not supported; connect the tensors in the graph")
    if len(master.callables) >= _MAX_CALLABLES:
        raise ResourceExhausted(f"the session has {_MAX_CALLABLES} callables, which is the most; release some")
    session.runner.check(tuple(options.feed), tuple(options.fetch), tuple(options.target))
    response.handle = next(master.callable_handles)
    master.callables[response.handle] = options


@handles(pb.MasterRunCallableRequest)
async def run_callable(
    call: Call, request: pb.MasterRunCallableRequest, response: pb.MasterRunCallableResponse
) -> None:
    session, master = _session(call, request)
    options = master.callables.get(request.handle)
    if options is None:
        raise InvalidArgument(f"the session has no callable {request.handle}: it was released, or never made")
    if len(request.feed) != len(options.feed):
        raise InvalidArgument(f"the callable takes {len(options.feed)} feeds, but got {len(request.feed)}")
    feeds = decode_feeds(call, zip(options.feed, request.feed, strict=True))
    timeout, trace = master.timeout(options.run_options), options.run_options.trace_level > 0
    outcome = await run_graph(session, feeds, tuple(options.fetch), tuple(options.target), timeout, trace=trace)
    response.metadata = outcome.metadata
    for output in outcome.outputs:
        call.encode(output, response.fetch.add())


@handles(pb.MasterReleaseCallableRequest)
def release_callable(
    call: Call, request: pb.MasterReleaseCallableRequest, response: pb.MasterReleaseCallableResponse
) -> None:
    _session(call, request)[1].callables.pop(request.handle, None)
