"""What a state directory adds to calls: replies that wait for the disk, and retries from before a restart."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Coroutine
from typing import Any

from tensorsession._codec import Payloads
from tensorsession.errors import Error, SessionRestored
from tensorsession.v1 import staging_map_pb2 as pb
from tensorsession_server.rpc import dispatch
from tensorsession_server.rpc.call import Call
from tensorsession_server.sessions.durability import Storage
from tensorsession_server.sessions.replies import Reply
from tensorsession_server.sessions.session import Session
from tensorsession_server.state.shared_maps import find_maps
from tensorsession_server.state.staging_map import StagingMap

_READ_ONLY = {"GetServerInfo", "GetStats", "GetTensor", "ListResources", "MapWatch", "Snapshot"}
# A client makes these by itself, or ignores their errors, so its user would not hear of a restart from them.
_UNATTENDED = {"RenewSession", "MapGiveBack", "CloseSession"}
# These succeed on a full disk too, since a session is needed to free anything.
_WAIT_AND_GO_ON = {"CreateSession", "CloseSession", "GetStats"}


def keep_in(storage: Storage) -> None:
    dispatch.intercept(lambda name, handler: _StoredCall(storage, name, handler))


class _StoredCall:
    def __init__(self, storage: Storage, name: str, handler: dispatch.Handler) -> None:
        self._storage = storage
        self._name = name
        self._handler = handler

    def __call__(self, call: Call, request: Any, response: Any) -> Coroutine[Any, Any, None]:
        return self._answer(call, request, response)

    async def _answer(self, call: Call, request: Any, response: Any) -> None:
        storage, tenant, name = self._storage, call.tenant, self._name
        session = tenant.sessions.get(getattr(getattr(request, "map", request), "session_id", ""))
        call_id = request.call_id if hasattr(request, "call_id") and request.HasField("call_id") else None
        for done in request.acknowledged if name == "RenewSession" else [call_id] if call_id else ():
            storage.acknowledge(tenant, done)
        if call_id is not None and call_id.retry_of_epoch not in (0, tenant.epoch):
            if await self._answer_retry(call, request, response):
                return
        elif session is not None and session.restored and _can_tell(name, request, session):
            session.restored = False
            call.use_session(session.id)
            raise SessionRestored(
                "the server restarted after a crash, and this session went back to its last snapshot; durable maps "
                "lost nothing. This call did not run, and the next will"
            )

        changes = name not in _READ_ONLY and (name != "RenewSession" or bool(request.release))
        durable = name == "MasterReset" or _is_durable(call, request, session)
        try:
            if (waiting := self._handler(call, request, response)) is not None:
                storage.changed |= changes
                await waiting
        except Error:  # it may tell of another call's change, as ALREADY_EXISTS does
            if (durable or _is_durable(call, request, session)) and (failure := await self._commit()):
                raise failure from None
            raise
        finally:
            storage.changed |= changes

        if name == "CreateSession":
            storage.session_began(tenant, tenant.sessions[response.session_id])
        if name in _WAIT_AND_GO_ON:
            await self._commit()
        elif durable or _is_durable(call, request, session):
            take_id = getattr(response, "take_id", "")
            if call_id is not None and not take_id:  # a restart gives back what was taken
                storage.keep_reply(tenant, call_id, Reply(response.SerializeToString(), call.reply_payloads))
            if failure := await self._commit():
                if take_id:
                    (session or tenant).takes.give_back(take_id)
                raise failure

    async def _answer_retry(self, call: Call, request: Any, response: Any) -> bool:
        """False if the call never ran, and is to run now."""
        reply = await self._storage.earlier_reply(call.tenant, request.call_id)
        if reply is not None:
            response.ParseFromString(reply.body)
            call.reply_payloads = Payloads(reply.payloads or ())
            return True
        if self._name == "MapCommit":  # it will find that its take has ended
            return False
        if hasattr(request, "map"):
            maps, epoch = _named_maps(call, request.map), request.call_id.retry_of_epoch
            if request.map.durable or (maps and all(self._storage.was_durable(each, epoch) for each in maps)):
                return False
        raise dispatch.server_restarted()

    async def _commit(self) -> Error | None:
        outcome = self._storage.commit()
        if outcome is None:
            return None
        with contextlib.suppress(asyncio.CancelledError):  # too late: it comes once the outcome is known
            await outcome
        failure = outcome.result()
        return failure and type(failure)(failure.message, failure.reason)


def _can_tell(name: str, request: Any, session: Session) -> bool:
    """Whether SessionRestored may stand in for the call. A take that was retried must be able to end."""
    return session.takes.map_of(request.take_id) is None if name == "MapCommit" else name not in _UNATTENDED


def _named_maps(call: Call, ref: pb.MapRef) -> list[StagingMap]:
    return find_maps(call.tenant.containers, ref.container, ref.shared_name)


def _is_durable(call: Call, request: Any, session: Session | None) -> bool:
    if isinstance(request, pb.MapCommitRequest):
        staging = (session or call.tenant).takes.map_of(request.take_id)
        return staging is not None and staging.journal is not None
    return hasattr(request, "map") and any(each.journal is not None for each in _named_maps(call, request.map))
