"""Refuses, untouched, a call that was routed by another placement, or is on something that a resize is moving."""

from __future__ import annotations

from collections.abc import Callable, Coroutine
from types import CoroutineType
from typing import Any

from tensorsession._protocol import messages as m
from tensorsession._protocol.placement import RESIZING
from tensorsession.errors import FailedPrecondition
from tensorsession.v1.staging_map_pb2 import MAP_ROUTE_WHOLE
from tensorsession_server.cluster.position import Position, resizing
from tensorsession_server.dispatch.call import Call
from tensorsession_server.dispatch.dispatcher import handle


class Gate:
    """It stands behind the stored replies, so that the retry of a call that ran gets its reply wherever the map is."""

    def __init__(self, position: Position, receive: Callable[[Call, m.MoveResources], Any]) -> None:
        self._position = position
        self._receive = receive
        self._running: dict[Call, tuple[m.MapRef | m.ReplayRef, str]] = {}

    def serve(self, call: Call) -> Any:
        request, position = call.request, self._position
        ref: m.MapRef | m.ReplayRef
        if isinstance(request, m.OnMap):
            ref, name = request.map, request.map.shared_name
        elif isinstance(request, m.OnReplay):
            ref, name = request.buffer, request.buffer.name
        else:
            return self._receive(call, request) if type(request) is m.MoveResources else handle(call)
        if ref.route and ref.resizes != position.placement.resizes:
            raise resizing() if ref.resizes else _resized()
        if position.change is not None and self._is_moved(ref, name) and (position.paused or _lends(request)):
            raise resizing()
        response = handle(call)
        if type(response) is CoroutineType and type(request) is not m.MapWatch:  # which is only ever a waiter
            return self._watched(call, response, ref, name)
        return response

    def is_busy(self) -> bool:
        """Whether a call that it let through is still at work on something that moves."""
        return any(self._is_moved(*each) for each in self._running.values())

    def _is_moved(self, ref: m.MapRef | m.ReplayRef, name: str) -> bool:
        return bool(name) and (ref.route > MAP_ROUTE_WHOLE or self._position.moves(ref.container, name))

    async def _watched(
        self, call: Call, response: Coroutine[Any, Any, Any], ref: m.MapRef | m.ReplayRef, name: str
    ) -> Any:
        self._running[call] = ref, name
        try:
            return await response
        except FailedPrecondition as error:
            if error.reason == "WRONG_SHARD" and self._is_moved(ref, name) and self._position.paused:
                raise resizing() from None  # the pause began before it had opened its map
            raise
        finally:
            del self._running[call]


def _lends(request: m.Message) -> bool:
    return isinstance(request, m.MapTake) or (isinstance(request, m.MapOp) and request.action.startswith("Unstage"))


def _resized() -> FailedPrecondition:
    """A client that knows of resizes never shows this."""
    return FailedPrecondition(
        "the cluster has been resized, and this client cannot find its maps any more; upgrade tensorsession here, or "
        "connect with transport='unary'",
        RESIZING,
    )
