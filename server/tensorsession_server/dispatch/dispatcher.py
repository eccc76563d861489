"""Runs a call, whichever listener it came by, and at most once if it has a call id."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable
from time import perf_counter
from types import CoroutineType
from typing import Any, TypeAlias, TypeVar

from tensorsession._protocol.methods import DRAINING
from tensorsession.errors import Aborted, Cancelled, Error, Internal, InvalidArgument, ResourceExhausted, Unavailable
from tensorsession_server import jobs
from tensorsession_server.dispatch.call import Call
from tensorsession_server.sessions.replies import Caller, Reply

log = logging.getLogger(__name__)

# Each gives the response, or a coroutine for it if it may have to wait.
Handler: TypeAlias = Callable[[Call, Any], Any]
Serve: TypeAlias = Callable[[Call], Any]
H = TypeVar("H", bound=Handler)

_handlers: dict[type, Handler] = {}


def handles(request_type: type) -> Callable[[H], H]:
    def register(handler: H) -> H:
        _handlers[request_type] = handler
        return handler

    return register


def handle(call: Call) -> Any:
    return _handlers[call.method.request](call, call.request)


async def response_of(served: Any) -> Any:
    return await served if type(served) is CoroutineType else served


def stopping() -> Unavailable:
    return Unavailable("the server is stopping; try again when it is back", DRAINING)


def server_restarted() -> Aborted:
    return Aborted(
        "the server restarted while this call was under way, so it may or may not have run; it was not run again",
        "SERVER_RESTARTED",
    )


def cancelled() -> Cancelled:
    return Cancelled("the call was cancelled")


class Dispatcher:
    """`serve` is `handle`, or what a state directory and a cluster have put before it."""

    def __init__(self, serve: Serve = handle) -> None:
        self.draining = False
        # Told of each call that has run: its outcome, and when it began.
        self.observe: Callable[[Call, Reply | Error, float], None] | None = None
        self._serve = serve

    def dispatch(self, call: Call) -> None:
        """Runs the call up to its first real wait, if it has one. Then it has `listeners`, or has `joined` another."""
        caller = None
        if (call_id := call.call_id) is not None:
            tenant = call.tenant
            try:
                # A state directory may know what came of it.
                if call_id.retry_of_epoch and call_id.retry_of_epoch != tenant.epoch and tenant.storage is None:
                    raise server_restarted()
                caller = tenant.replies.caller(call_id)
            except Error as error:
                call.respond(call, _detached(error))
                return
            if (earlier := caller.calls.get(call_id.sequence)) is not None:
                self._repeat(call, earlier)
                return
        coroutine = self._run(call, caller)
        try:
            awaited = coroutine.send(None)
        except StopIteration:
            return
        call.job, call.listeners = jobs.Job(coroutine, awaited), [call]
        if caller is not None and call_id is not None:
            caller.calls[call_id.sequence] = call
        if call.session is not None:
            call.session.calls.add(call)

    def _repeat(self, call: Call, earlier: Any) -> None:
        assert call.call_id is not None
        if not isinstance(earlier, Error) and earlier.method is not call.method:
            error = InvalidArgument(f"call_id is that of an earlier {earlier.method.name} call; use the next sequence")
            call.respond(call, error)
        elif not isinstance(earlier, Call):
            call.respond(call, earlier)
        elif earlier.listeners or call.call_id.withdraw:
            assert earlier.listeners is not None
            call.joined = earlier
            earlier.listeners.append(call)
            if call.call_id.withdraw:
                earlier.cancel()
        else:  # it is being cancelled, and what comes of that decides whether the retry runs
            assert earlier.job is not None
            call.listeners = [call]
            earlier.job.add_done_callback(lambda _: self._resume(call))

    def _resume(self, call: Call) -> None:
        if call.listeners:
            call.listeners = None
            self.dispatch(call)

    async def _run(self, call: Call, caller: Caller | None) -> None:
        method, call_id, started = call.method, call.call_id, perf_counter()
        outcome: Reply | Error
        to_keep: Reply | Error | None
        try:
            if call_id is not None and call_id.withdraw and call_id.retry_of_epoch in (0, call.tenant.epoch):
                raise cancelled()  # which is kept, so that a first attempt that is still on its way never runs
            if self.draining and not method.ends_work:
                raise stopping()
            if isinstance(call.request, Error) and not (call_id and call_id.withdraw):
                raise call.request
            response = self._serve(call)
            if type(response) is CoroutineType:
                response = await response
            outcome = to_keep = Reply(method, response, call.reply_bytes, call.reply_tensors, call.reply_parts)
        except Error as error:
            outcome = to_keep = _detached(error)
            if error.reason == DRAINING and not call.atomic:
                message = "the server is stopping, so this run was ended; some of it may have had effect"
                outcome = to_keep = Unavailable(message, "CALL_INTERRUPTED")
        except asyncio.CancelledError:
            outcome, to_keep = _cancellation(call)
        except MemoryError:
            outcome = to_keep = ResourceExhausted("the server's machine is out of memory; lower --max-memory")
        except Exception:
            log.exception("%s failed", method.name)
            outcome = to_keep = Internal(f"{method.name} met a fault in the server; its log has the details")
        listeners, call.listeners, call.job, call.request = call.listeners, None, None, None
        # The caller reads its reply while the books are brought up to date. No other call runs before they are.
        if listeners is None:
            call.respond(call, outcome)
        else:
            if call.session is not None:
                call.session.end_call(call)
            for listener in listeners:
                listener.respond(listener, outcome)
        if caller is not None and call_id is not None:
            if to_keep is None or call.repeatable:
                caller.calls.pop(call_id.sequence, None)
            else:  # only this reply can give its items back, should its caller be interrupted as it reads them
                needed = call.peer is not None and method.undo is not None and bool(call.maps)
                call.tenant.replies.keep(caller, call_id.sequence, to_keep, needed)
        if self.observe is not None:
            self.observe(call, outcome, started)


def _cancellation(call: Call) -> tuple[Error, Error | None]:
    """What the caller is told, and what a retry is. With None, the retry runs."""
    outcome = cancelled()
    if call.session is not None and call.session.closed:
        outcome = Cancelled("the session ended while this call was in progress", "SESSION_CLOSED")
    message = "the connection broke while this call ran; some of it may have had effect, so it was not run again"
    return outcome, None if call.atomic else Aborted(message, "CALL_INTERRUPTED")


def _detached(error: Error) -> Error:
    """A copy with no traceback, whose frames would keep tensors alive."""
    error.__traceback__ = None
    return type(error)(error.message, error.reason)
