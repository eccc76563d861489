"""A connection: many calls at a time over whichever link is alive, sent again when a link breaks.

Whoever waits for an answer reads the link, one thread at a time, and hands others theirs. So a lone caller makes no
hop to another thread. A background thread reads for the calls on which no thread waits.
"""

from __future__ import annotations

import itertools
import queue
import secrets
import threading
import time
from collections import deque
from collections.abc import Callable

from tensorsession._address import Address
from tensorsession._text import format_bytes
from tensorsession._transport.call_ids import Slots
from tensorsession._transport.calls import Call
from tensorsession._transport.dialer import Dialer
from tensorsession._transport.link import Answer, Link, LinkBroken, inherited_links
from tensorsession._wire import express
from tensorsession._wire.methods import DRAINING, MAX_MESSAGE_BYTES
from tensorsession.errors import Cancelled, DeadlineExceeded, Error, NotFound, ResourceExhausted, Unavailable

_DIAL_SECONDS = 5.0
# How long past a call's timeout the server may stay silent, before the client stops waiting for it to say so.
_SILENCE_SECONDS = 10.0


class _ThisThread(threading.local):
    relieve: Callable[[], None] | None = None  # on a background thread: starts another in its place


_this_thread = _ThisThread()


def before_waiting_for_callbacks() -> None:
    """A callback that is to wait for other callbacks leaves those to a new thread, or they would never run."""
    if (relieve := _this_thread.relieve) is not None:
        _this_thread.relieve = None
        relieve()


class Connection:
    def __init__(self, dialer: Dialer, timeout: float | None, reconnect_timeout: float) -> None:
        """Dials for up to `timeout` seconds. With None, its first call does."""
        self.transport, self.epoch, self.max_message_bytes, self.express = "stream", 0, MAX_MESSAGE_BYTES, False
        self.unreachable = False  # as its last dial found
        self.reconnect_timeout = reconnect_timeout
        self._dialer = dialer
        self._closed = False
        self._reset()
        if timeout is None:
            return
        give_up = time.monotonic() + timeout
        while self._link is None:
            try:
                self._adopt(dialer.dial(self.client, self._deliver, max(1.0, give_up - time.monotonic())))
            except LinkBroken as broken:
                if broken.refusal is not None or time.monotonic() >= give_up:
                    raise broken.refusal or Unavailable(
                        f"no server answers at {self.address}; start one with `tensorsession serve`, or call "
                        f"ts.connect() with no address for a private one ({broken})",
                        "NO_SERVER",
                    ) from None
                time.sleep(0.05)  # it may be starting

    def _reset(self) -> None:
        self.client = secrets.token_urlsafe(12)
        self.slots = Slots()
        self._link: Link | None = None
        self._ids = itertools.count(1)
        self._lock = threading.Lock()  # a new link and a new call must not miss each other
        self._reading = threading.RLock()
        self._calls: dict[int, Call] = {}
        self._sleepers: dict[Call, None] = {}  # whose threads wait to be woken, or for their turn to read
        self._unattended: set[Call] = set()
        self._callbacks: deque[Call] = deque()
        self._background: threading.Thread | None = None
        self._background_wake: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._last_heard = time.monotonic()
        self._failed_dials = 0

    @property
    def address(self) -> Address:
        return self._dialer.address

    @property
    def moved_bytes(self) -> int:
        """What the present link has carried in gRPC's messages, both ways."""
        return getattr(self._link, "moved_bytes", 0)

    def call(self, call: Call) -> Answer:
        try:
            self._start(call, may_block=True)
            self._wait(call)
        except BaseException:
            self.abandon(call)
            raise
        outcome, call.outcome = call.outcome, None
        if isinstance(outcome, Answer):
            return outcome
        assert outcome is not None
        try:
            raise outcome
        finally:
            del outcome  # no cycle through the traceback, which would keep the caller's tensors

    def submit(self, call: Call, callback: Callable[[Answer | Error], None]) -> None:
        """Returns at once. `callback` runs on the background thread."""
        call.callback = callback
        self._start(call, may_block=False)
        self._leave_to_background(call)

    def abandon(self, call: Call) -> None:
        call.abandoned = True
        if call.id in self._calls:
            if call.link is not None:
                call.link.cancel(call.id)
            self._leave_to_background(call)
        elif call.orphaned is not None and isinstance(call.outcome, Answer):
            call.orphaned(call.outcome.message)

    def withdraw(self, call: Call) -> None:
        """Asks for a call to be cancelled, and never sends it again. Unlike an abandoned one, it gets its answer."""
        with self._lock:
            call.withdrawn = True
        if call.link is not None and call.id in self._calls:
            call.link.cancel(call.id)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            link, self._link = self._link, None
        for call in list(self._calls):
            self._deliver(call, Cancelled("the session was closed during this call", "SESSION_CLOSED"))
        if link is not None:
            link.close()
        self._background_wake.put(None)

    def after_fork(self) -> None:
        """In the child: the parent keeps the link and its calls, and this process dials anew when it needs to."""
        if self._link is not None:
            self._link.disown()
            inherited_links.append(self._link)
        self._reset()

    def _start(self, call: Call, *, may_block: bool) -> None:
        if call.size > self.max_message_bytes:
            raise ResourceExhausted(
                f"the request is {format_bytes(call.size)}, over the server's limit of "
                f"{format_bytes(self.max_message_bytes)} for one message; send less at a time, or raise "
                "--max-message-size",
                "MESSAGE_LIMIT",
            )
        if call.changes_state:
            call.slot = self.slots.acquire()
        call.id = next(self._ids)
        with self._lock:
            if self._closed:
                raise NotFound("this session has been closed; connect again for a new one", "SESSION_CLOSED")
            self._calls[call.id] = call
            link = self._link
        if link is not None:
            self._send(call, link, may_block)

    def _send(self, call: Call, link: Link, may_block: bool) -> None:
        request, earlier_epoch = call.encoded(), call.first_epoch
        call.link, call.first_epoch = link, earlier_epoch or link.epoch
        try:
            call.send(link, request, may_block)
        except LinkBroken:  # the reader will find the break too, and mend it
            if call.link is link:
                call.first_epoch = earlier_epoch

    def _wait(self, call: Call) -> None:
        try:
            while call.outcome is None:
                if self._reading.acquire(blocking=False):
                    while call.outcome is None:
                        self._read()
                elif call.wake is None:
                    call.wake = queue.SimpleQueue()
                    self._sleepers[call] = None  # and look again, as the reader may have just left
                else:
                    call.wake.get()
        finally:
            self._sleepers.pop(call, None)
            self._stop_reading()

    def _stop_reading(self) -> None:
        try:  # noqa: SIM105  (suppress is slow)
            self._reading.release()
        except RuntimeError:  # this thread was not the reader
            pass
        if self._sleepers:
            for sleeper in list(self._sleepers)[:1]:
                assert sleeper.wake is not None
                sleeper.wake.put(None)
        elif self._unattended:
            self._background_wake.put(None)

    def _read(self) -> None:
        link = self._link
        if link is None:
            self._redial()
            return
        try:
            if link.receive():
                self._last_heard, self._failed_dials = time.monotonic(), 0
            else:
                self._give_up_on_silence()
        except LinkBroken as broken:
            with self._lock:
                self._link = None
            link.close()
            self._last_heard = time.monotonic() if not self._failed_dials else self._last_heard
            self._fail_calls(broken, dialed=False)

    def _redial(self) -> None:
        if self._closed:
            return
        time.sleep(min(0.02 * self._failed_dials, 0.25))
        self._failed_dials += 1  # until the new link has carried something
        try:
            link = self._dialer.dial(self.client, self._deliver, _DIAL_SECONDS)
        except LinkBroken as broken:
            self.unreachable = True
            self._fail_calls(broken, dialed=True)
        else:
            self.unreachable = False
            self._adopt(link)

    def _adopt(self, link: Link) -> None:
        self.transport, self.epoch, self.max_message_bytes = link.transport, link.epoch, link.max_message_bytes
        self.express = link.express and link.max_message_bytes > 2 * express.MAX_BYTES
        with self._lock:
            if self._closed:
                link.close()
                return
            # Under the lock, so that no later call passes these.
            for call in list(self._calls.values()):
                if call.abandoned:
                    self._deliver(call.id, Cancelled("the call was cancelled"))
                elif call.withdrawn:
                    self._deliver(call.id, self._lost(call, "it was cancelled meanwhile"))
                else:
                    self._send(call, link, may_block=False)
            self._link = link

    def _fail_calls(self, broken: LinkBroken, *, dialed: bool) -> None:
        """Ends the calls that should not wait for a new link."""
        now = time.monotonic()
        for call in list(self._calls.values()):
            waited = now - max(call.started, self._last_heard)
            late = not call.persistent or (call.timeout is not None and now > call.started + call.timeout)
            late = late or (call.movable and not call.first_epoch)
            if broken.refusal is not None:
                self._deliver(call.id, type(broken.refusal)(broken.refusal.message, broken.refusal.reason))
            elif call.abandoned or call.withdrawn or (dialed and (late or waited >= self.reconnect_timeout)):
                self._deliver(call.id, self._lost(call, broken))

    def _lost(self, call: Call, cause: object) -> Error:
        effect = "the call may or may not have run" if call.first_epoch else "the call was not sent"
        message = f"lost the server at {self.address}, and could not reconnect; {effect} ({cause})"
        return Unavailable(message, "CONNECTION_LOST")

    def _give_up_on_silence(self) -> None:
        now = time.monotonic()
        for call in list(self._calls.values()):
            timeout = call.timeout if call.persistent else 0
            if timeout is None or call.link is None or call.payloads:
                continue
            if now - _SILENCE_SECONDS > max(call.started + timeout, self._last_heard):
                call.link.cancel(call.id)
                message = f"the server at {self.address} has stopped answering; the call may or may not have run"
                self._deliver(call.id, DeadlineExceeded(message, "SERVER_SILENT"))

    def _deliver(self, call_id: int, outcome: Answer | Error) -> None:
        if type(outcome) is Unavailable and outcome.reason == DRAINING and self._hold_for_next_server(call_id):
            return
        call = self._calls.pop(call_id, None)
        if call is None:
            return
        if call.slot is not None:
            self.slots.release(call.slot)
        call.outcome = outcome
        if call.wake is not None:
            call.wake.put(None)
        if call.abandoned or call.callback is not None:
            self._callbacks.append(call)
            self._unattended.discard(call)
            self._background_wake.put(None)

    def _hold_for_next_server(self, call_id: int) -> bool:
        """A stopping server turned the call away. It stays in progress, and so goes out on the next link."""
        call = self._calls.get(call_id)
        if call is None or call.abandoned or call.withdrawn or not call.persistent:
            return False
        if call.first_epoch == self.epoch:  # no other server has had it
            call.first_epoch = 0
        return True

    def _leave_to_background(self, call: Call) -> None:
        self._unattended.add(call)
        if call.id not in self._calls:  # it was answered meanwhile
            self._unattended.discard(call)
        with self._lock:
            if self._background is None:
                self._start_background()
        self._background_wake.put(None)

    def _start_background(self) -> None:
        self._background = threading.Thread(target=self._attend, name="tensorsession-reader", daemon=True)
        self._background.start()

    def _attend(self) -> None:
        busy = False  # after one unattended call it reads on, as the next is likely, until a caller would do better
        _this_thread.relieve = self._start_background
        while True:
            while not self._background_wake.empty():
                self._background_wake.get()
            while self._callbacks:
                _finish(self._callbacks.popleft())
                if _this_thread.relieve is None:
                    return
                busy = True
            if (self._unattended or (busy and self._link)) and self._reading.acquire(blocking=False):
                try:
                    self._read()
                finally:
                    self._stop_reading()
            elif not self._callbacks:
                if self._closed and not self._calls:
                    with self._lock:
                        if not self._callbacks:
                            self._background = None
                            return
                    continue
                self._background_wake.get()
            busy = False


def _finish(call: Call) -> None:
    assert call.outcome is not None
    if call.callback is not None and not call.abandoned:
        call.callback(call.outcome)
    elif call.orphaned is not None and isinstance(call.outcome, Answer):
        call.orphaned(call.outcome.message)
    call.callback = call.outcome = None
