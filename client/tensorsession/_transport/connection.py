"""A connection: calls over whichever link is alive, sent again when a link breaks.

`Connection` has the call ids and the one retry loop, and waits for nothing. A blocking caller borrows a
`BlockingConnection` for itself and reads its own reply, so no lock is shared, and one that is interrupted is simply
thrown away. An event loop has one `LoopConnection` for all of its calls.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import queue
import secrets
import time
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from tensorsession._protocol.messages import CallId, Envelope, Hello, OnMap, tensor_bytes
from tensorsession._protocol.methods import DRAINING
from tensorsession._protocol.placement import RESIZING
from tensorsession._transport.background import start_thread
from tensorsession._transport.call import Call
from tensorsession._transport.link import Link, LinkBroken
from tensorsession.errors import Cancelled, DeadlineExceeded, Error, NotFound, Unavailable

if TYPE_CHECKING:
    from tensorsession._transport.endpoint import Endpoint

_DIAL_SECONDS = 5.0
_LONGEST_DIAL_SECONDS = 3600
# How long past a call's timeout the server may stay silent, before the client stops waiting for it to say so.
_SILENCE_SECONDS = 10.0


class Connection:
    """It belongs to one thread, but for `close`."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.link: Link | None = None
        self.calls: dict[int, Call] = {}
        self.closed = False
        self.endpoint = endpoint
        self._name = secrets.token_urlsafe(12)
        # Each `CallId.client` has one call at a time, which acknowledges the one before. With one for all calls, a
        # single blocked call would hold back the acknowledgement of every later one.
        self._idle_ids: list[CallId] = []
        self._last_number = 0
        self._dialed: Link | None = None
        self._failed_dials = 0  # since a link last carried an answer
        self._answers = 0
        self._activity = 0, 0
        self._last_heard = time.monotonic()

    def start(self, call: Call) -> None:
        if self.link is not None and not self.calls:
            try:
                self.link.check()  # or a call after a restart would be one that may have run before it
            except LinkBroken as broken:
                self._on_break(broken)
        if call.method.changes_state and call.call_id is None:
            last = self._idle_ids.pop() if self._idle_ids else CallId(secrets.token_urlsafe(12))
            call.call_id = CallId(last.client, last.sequence + 1, last.sequence + 1)
        call.connection = self
        call.number = self._last_number = self._last_number + 1
        self.calls[call.number] = call
        if self.endpoint.closed:
            self._finish(call, NotFound("this session has been closed; connect again for a new one", "SESSION_CLOSED"))
        elif self.link is not None:
            self._send(call, self.link, call.timeout)

    def withdraw(self, call: Call) -> None:
        """Asks for a call to be cancelled, and never sends it again. It still gets its outcome."""
        if call.outcome is not None or call.withdrawn:
            return
        call.withdrawn = True
        if self.link is None:
            self._finish(call, self._lost(call, "it was cancelled meanwhile"))
            return
        with contextlib.suppress(LinkBroken):  # which the reader finds too
            self.link.cancel(call.number, Envelope(call_id=call.call_id and call.withdrawal().call_id))

    def close(self) -> None:
        self.closed = True
        for link in (self.link, self._dialed):
            if link is not None:
                link.close()

    def check_silence(self) -> None:
        if self.link is None:
            return
        now = time.monotonic()
        if self._activity != (activity := (self._answers, self.link.moved_bytes)):
            self._activity, self._last_heard = activity, now
        for call in list(self.calls.values()):
            timeout = call.timeout if call.persistent else 0
            if timeout is not None and now - _SILENCE_SECONDS > max(call.started + timeout, self._last_heard):
                self.withdraw(call)
                address = self.endpoint.address
                message = f"the server at {address} has stopped answering; the call may or may not have run"
                self._finish(call, DeadlineExceeded(message, "SERVER_SILENT"))

    def _send(self, call: Call, link: Link, timeout: float | None) -> None:
        earlier_epoch = call.first_epoch
        if call.call_id is not None:
            call.call_id.retry_of_epoch = earlier_epoch
        call.first_epoch = earlier_epoch or link.info.epoch
        try:
            envelope = Envelope(call.session_id, timeout, call.call_id)
            call.size = link.send(call.number, call.method, envelope, call.request)
        except LinkBroken:
            call.first_epoch = earlier_epoch
            link.close()  # so that the reader finds the break, and mends it
        except BaseException as error:
            if not isinstance(error, Error) or error.reason != "MESSAGE_LIMIT":
                link.close()  # half of a frame may have been written
                raise
            call.first_epoch = earlier_epoch
            self._finish(call, type(error)(error.message, error.reason))

    def _deliver(self, number: int, outcome: Any) -> None:
        self._answers += 1
        self._failed_dials = 0
        call = self.calls.get(number)
        if call is None:
            return
        if isinstance(outcome, Error):
            assert self.link is not None
            self.link.stop_payloads(number)
            if outcome.reason == DRAINING and call.persistent and not call.withdrawn:
                # It stays in progress, and so goes out on the next link.
                call.first_epoch = 0 if call.first_epoch == self.link.info.epoch else call.first_epoch
                return
        call.outcome, call.answered = outcome, True
        if (call_id := call.call_id) is not None:
            self.endpoint.finished[call_id.client] = call_id.sequence
            if not call_id.withdraw:
                self._idle_ids.append(call_id)
        self._finish(call, outcome)

    def _finish(self, call: Call, outcome: Any) -> None:
        call.outcome = outcome
        self.calls.pop(call.number, None)

    def _on_break(self, broken: LinkBroken) -> None:
        link, self.link = self.link, None
        if link is not None:
            link.close()
        if not self._failed_dials:
            self._last_heard = time.monotonic()
        self._fail_calls(broken, dialed=False)

    def _dial(self, done: Callable[[Link | LinkBroken], object]) -> None:
        """`done` is called on another thread, and is to have `_on_dialed` called on this one."""
        endpoint, delay = self.endpoint, min(0.02 * self._failed_dials, 0.25)
        timeout = _DIAL_SECONDS if endpoint.dialer.reached else min(max(1.0, endpoint.patience), _LONGEST_DIAL_SECONDS)
        self._failed_dials += 1

        def dial() -> None:
            time.sleep(delay)
            result: Link | LinkBroken
            try:
                result = self._dialed = endpoint.dialer.dial(Hello(self._name, endpoint.group), timeout)
                if self.closed:
                    result.close()
            except Exception as error:  # such as being out of descriptors
                result = error.with_traceback(None) if isinstance(error, LinkBroken) else LinkBroken(repr(error))
            done(result)

        start_thread(dial)

    def _on_dialed(self, result: Link | LinkBroken) -> None:
        self.endpoint.unreachable = isinstance(result, LinkBroken)
        if isinstance(result, LinkBroken):
            self._fail_calls(result, dialed=True)
            return
        self.link, self._dialed = result, None
        if self.closed:
            result.close()
        self.endpoint.transport, self.endpoint.info = result.transport, result.info
        result.deliver_to(self._deliver)
        now = time.monotonic()
        for call in list(self.calls.values()):
            self._send(call, result, call.timeout and max(0.0, call.started + call.timeout - now))

    def _fail_calls(self, broken: LinkBroken, *, dialed: bool) -> None:
        """Ends the calls that should not wait for a new link."""
        now = time.monotonic()
        for call in list(self.calls.values()):
            waited = now - max(call.started, self._last_heard)
            late = not call.persistent or (call.timeout is not None and now > call.started + call.timeout)
            late = late or (call.movable and not call.first_epoch) or waited >= self.endpoint.patience
            if self.endpoint.closed:
                self._finish(call, Cancelled("the session was closed during this call", "SESSION_CLOSED"))
            elif broken.refusal is not None:
                unsure = call.in_doubt and broken.refusal.reason == RESIZING  # so it must not go to another shard
                self._finish(call, self._lost(call, broken) if unsure else broken.refusal)
            elif call.withdrawn or self.closed or (dialed and late):
                self._finish(call, self._lost(call, broken))

    def _lost(self, call: Call, cause: object) -> Error:
        address = self.endpoint.address
        if not self.endpoint.dialer.reached:
            return Unavailable(
                f"no server answers at {address}; start one with `tensorsession serve`, or call ts.connect() with no "
                f"address for a private one ({cause})",
                "NO_SERVER",
            )
        effect = "the call may or may not have run" if call.first_epoch else "the call was not sent"
        return Unavailable(
            f"lost the server at {address}, and could not reconnect; {effect} ({cause})", "CONNECTION_LOST"
        )


class BlockingConnection(Connection):
    def perform(self, call: Call) -> None:
        self.start(call)
        while call.outcome is None:
            if (link := self.link) is None:
                dialed: queue.SimpleQueue[Link | LinkBroken] = queue.SimpleQueue()
                self._dial(dialed.put)
                self._on_dialed(dialed.get())
                continue
            try:
                if not link.wait(1):
                    self.check_silence()
            except LinkBroken as broken:
                self._on_break(broken)


class _Window:
    """The calls on one map, or on none, that the server has yet to answer."""

    def __init__(self) -> None:
        self.nbytes = 0
        self.waiting: deque[asyncio.Future[None]] = deque()


class LoopConnection(Connection):
    def __init__(self, endpoint: Endpoint, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__(endpoint)
        self.loop = loop
        self._dialing = False
        self._windows: dict[object, _Window] = {}

    async def perform(self, call: Call, *, outlasts_cancellation: Callable[[Call], bool] | None = None) -> None:
        """A cancellation withdraws the call, and is raised at once unless the call is to outlast it."""
        key = call.request.map if isinstance(call.request, OnMap) else None
        window = self._windows.get(key) or self._windows.setdefault(key, _Window())
        limit, counted = self.endpoint.window_bytes, 0
        try:
            if (window.waiting or window.nbytes >= limit) and tensor_bytes(call.request):
                await self._wait_for_room(call, window)
            if call.outcome is None:
                self.start(call)
                counted = call.size or tensor_bytes(call.request)
                window.nbytes += counted
                if self.link is None:
                    self._dial_if_needed()
                elif call.spins and len(self.calls) == 1:
                    self.link.expect_reply(lambda: not self.calls)
            while call.outcome is None:
                answered = self.loop.create_future()
                call.on_outcome = functools.partial(_resolve, answered)
                try:
                    await answered
                except asyncio.CancelledError:
                    if outlasts_cancellation is None or not outlasts_cancellation(call):
                        self.withdraw(call)
                        raise
        finally:
            window.nbytes -= counted
            if window.waiting:
                if window.nbytes < limit:
                    _resolve(window.waiting[0])
            elif not window.nbytes and len(self._windows) > 64:
                self._windows.pop(key, None)

    async def _wait_for_room(self, call: Call, window: _Window) -> None:
        window.waiting.append(turn := self.loop.create_future())
        try:
            await asyncio.wait([turn], timeout=call.timeout)
        finally:
            window.waiting.remove(turn)
        if not turn.done():
            call.outcome = DeadlineExceeded(
                f"earlier calls filled the window for all of the timeout of {call.timeout:.3g} s"
            )
        elif call.timeout:
            now = time.monotonic()
            call.timeout, call.started = max(0.0, call.started + call.timeout - now), now
        if window.waiting and window.nbytes < self.endpoint.window_bytes:
            _resolve(window.waiting[0])

    def _finish(self, call: Call, outcome: Any) -> None:
        call.outcome = outcome
        if call.on_outcome is not None:
            call.on_outcome()
        self.calls.pop(call.number, None)

    def _on_break(self, broken: LinkBroken) -> None:
        super()._on_break(broken)
        self._dial_if_needed()

    def _dial_if_needed(self) -> None:
        def done(result: Link | LinkBroken) -> None:
            with contextlib.suppress(RuntimeError):  # the loop has closed, and this connection soon will
                self.loop.call_soon_threadsafe(self._on_dialed, result)

        if self.link is None and self.calls and not self._dialing:
            self._dialing = True
            self._dial(done)

    def _on_dialed(self, result: Link | LinkBroken) -> None:
        self._dialing = False
        if isinstance(result, Link):
            result.watch(self.loop, lambda broken: self._on_break(broken) if self.link is result else None)
        super()._on_dialed(result)
        self._dial_if_needed()


def _resolve(future: asyncio.Future[None]) -> None:
    if not future.done():
        future.set_result(None)
