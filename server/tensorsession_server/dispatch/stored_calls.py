"""What a state directory adds to calls: replies that wait for the disk, and retries from before a restart."""

from __future__ import annotations

import asyncio
import contextlib
from types import CoroutineType
from typing import Any

import numpy as np

from tensorsession._protocol import messages as m
from tensorsession._protocol import protobuf
from tensorsession._protocol.methods import Route
from tensorsession._protocol.payloads import Payloads
from tensorsession.errors import Error, SessionRestored
from tensorsession_server.dispatch.call import Call
from tensorsession_server.dispatch.dispatcher import Serve, cancelled, server_restarted
from tensorsession_server.dispatch.handlers.maps import popped_response
from tensorsession_server.resources.replay_buffer.names import find_buffer
from tensorsession_server.resources.staging_map.names import find_maps
from tensorsession_server.sessions.durability import Storage, StoredReply
from tensorsession_server.sessions.session import Session


class StoredCalls:
    def __init__(self, storage: Storage, handle: Serve) -> None:
        self._storage = storage
        self._handle = handle

    async def serve(self, call: Call) -> Any:
        storage, tenant, call_id = self._storage, call.tenant, call.call_id
        if call_id is not None:
            storage.acknowledge(tenant, call_id)
        session = tenant.sessions.get(call.session_id)
        if call_id is not None and call_id.retry_of_epoch and call_id.retry_of_epoch != tenant.epoch:
            if (earlier := await self._earlier_response(call, call_id)) is not None:
                return earlier
        elif session is not None and session.restored and _can_tell(call, session):
            session.restored = False
            call.use_session()
            raise SessionRestored(
                "the server restarted after a crash, and this session went back to its last snapshot; durable maps "
                "lost nothing. This call did not run, and the next will"
            )
        try:
            response = self._handle(call)
            if type(response) is CoroutineType:
                storage.running.add(call)
                response = await response
        except BaseException as error:
            storage.changed |= call.changed and not (call.atomic and call.method.waits)
            # It may tell of another call's change, as ALREADY_EXISTS does.
            if isinstance(error, Error) and _is_durable(call) and (failure := await self._commit()):
                raise failure from None
            raise
        finally:
            storage.running.discard(call)
        storage.changed |= call.changed
        if call.method.syncs:
            await self._commit()
        elif _is_durable(call):
            if call_id is not None and call.stores_reply and not call.take_id:  # a restart gives back what was taken
                storage.keep_reply(tenant, call_id, _stored(call, response))
            if failure := await self._commit():
                (session or tenant).takes.give_back(call.take_id)
                raise failure
        return response

    async def _earlier_response(self, call: Call, call_id: m.CallId) -> Any:
        """None if the call never ran, and is to run now."""
        reply = await self._storage.earlier_reply(call.tenant, call_id)
        if reply is not None and reply.popped:
            return popped_response(call, reply.popped)
        if reply is not None:
            call.reply_bytes, call.reply_tensors = len(reply.body), reply.payloads
            payloads = [each.reshape(-1).view(np.uint8) for each in reply.payloads]
            proto = protobuf.BINDINGS[call.method].response.FromString(reply.body)
            return protobuf.read(call.method.response, proto, protobuf.Source(payloads))
        if call_id.withdraw:
            raise cancelled()
        if call.method.route is Route.TAKE:  # it will find that its take has ended
            return None
        if isinstance(call.request, m.OnMap):
            ref = call.request.map
            maps = find_maps(call.tenant.containers, ref.container, ref.shared_name)
            if ref.durable or (maps and all(self._storage.was_durable(each, call_id.retry_of_epoch) for each in maps)):
                return None
        if isinstance(call.request, m.OnReplay):
            buffer = find_buffer(call.tenant.containers, call.request.buffer)
            if call.request.buffer.durable or (buffer and self._storage.was_durable(buffer, call_id.retry_of_epoch)):
                return None
        raise server_restarted()

    async def _commit(self) -> Error | None:
        outcome = self._storage.commit()
        if outcome is None:
            return None
        with contextlib.suppress(asyncio.CancelledError):  # too late: it comes once the outcome is known
            await outcome
        failure = outcome.result()
        return failure and type(failure)(failure.message, failure.reason)


def _can_tell(call: Call, session: Session) -> bool:
    """Whether SessionRestored may stand in for the call. A take that was retried must be able to end."""
    if call.method.unattended or (isinstance(call.request, m.MapPutMany) and call.request.put_back):
        return False
    return call.method.route is not Route.TAKE or session.takes.map_of(call.request.take_id) is None


def _is_durable(call: Call) -> bool:
    for staging in call.maps:  # noqa: SIM110 (`any` is slower, and this is in every call)
        if staging.journal is not None:
            return True
    return False


def _stored(call: Call, response: Any) -> StoredReply:
    if call.popped:
        return StoredReply(popped=call.popped)
    proto, payloads = protobuf.BINDINGS[call.method].response(), Payloads()
    protobuf.write(response, proto, payloads)
    return StoredReply(proto.SerializeToString(), [array for (array,) in payloads.parts])
