"""Runs a request's handler, whichever door it came by, and at most once if it has a call id."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable, Coroutine
from typing import Any, TypeAlias, TypeVar

from tensorsession._wire.methods import DRAINING, Method
from tensorsession.errors import Aborted, Cancelled, Error, Internal, InvalidArgument, ResourceExhausted, Unavailable
from tensorsession_server import jobs
from tensorsession_server.rpc.call import Call
from tensorsession_server.sessions.replies import Caller, Reply, Running
from tensorsession_server.sessions.tenant import Tenant

log = logging.getLogger(__name__)

# Fills in the response, or raises. It returns a coroutine if it may have to wait.
Handler: TypeAlias = Callable[[Call, Any, Any], Coroutine[Any, Any, None] | None]
H = TypeVar("H", bound=Handler)

# Told of each express call that was served: its name, its tenant, and when it began.
ExpressObserver: TypeAlias = Callable[[str, Tenant, float], None]

_handlers: dict[type, Handler] = {}
express_observers: list[ExpressObserver] | None = []


def handles(request_type: type) -> Callable[[H], H]:
    def register(handler: H) -> H:
        _handlers[request_type] = handler
        return handler

    return register


def intercept(replace: Callable[[str, Handler], Handler], on_express: ExpressObserver | None = None) -> None:
    """Gives `replace` each call's name and handler, for the handler to use from now on.

    Express calls have no handler, so from now on they are declined, unless `on_express` will do for them.
    """
    global express_observers
    express_observers = None if on_express is None or express_observers is None else [*express_observers, on_express]
    for request_type, handler in _handlers.items():
        _handlers[request_type] = replace(request_type.__name__.removesuffix("Request"), handler)


def server_restarted() -> Aborted:
    return Aborted(
        "the server restarted while this call was under way, so it may or may not have run; it was not run again",
        "SERVER_RESTARTED",
    )


def begin(method: Method, request: Any, call: Call) -> Reply | Error | Running:
    """The outcome, if there is no wait for it. The caller of a `Running` call leaves it if it stops listening."""
    caller, sequence = None, 0
    if method.takes_call_id and request.HasField("call_id"):
        call_id = request.call_id
        sequence = call_id.sequence
        try:
            # With a state directory, stored_calls.py decides.
            if call_id.retry_of_epoch not in (0, call.tenant.epoch) and call.tenant.storage is None:
                raise server_restarted()
            caller = call.tenant.replies.caller(call_id)
        except Error as error:
            return _detached(error)
        earlier = caller.calls.get(sequence)
        if earlier is not None and not isinstance(earlier, Error) and earlier.method not in ("", method.name):
            return InvalidArgument(f"call_id is that of an earlier {earlier.method} call; use the next sequence")
        if isinstance(earlier, Running):
            if not earlier.listeners:
                return Running(jobs.start(_begin_after(earlier, method, request, call)))
            earlier.listeners += 1
        if earlier is not None:
            return earlier
    coroutine = _answer(method, request, call, caller, sequence)
    try:
        running = Running(jobs.Job(coroutine, coroutine.send(None)), method.name)
    except StopIteration as finished:
        return finished.value  # type: ignore[no-any-return]
    if caller is not None:
        caller.calls[sequence] = running
    if call.session is not None:
        call.session.track(running.job)
    return running


async def outcome_of(started: Reply | Error | Running) -> Reply | Error:
    if not isinstance(started, Running):
        return started
    try:
        return await asyncio.shield(started.job)
    except asyncio.CancelledError:
        started.leave()
        raise


async def _begin_after(cancelled: Running, method: Method, request: Any, call: Call) -> Reply | Error:
    """A retry that finds its first attempt being cancelled waits to learn what came of it."""
    try:
        await asyncio.shield(cancelled.job)
        return await outcome_of(begin(method, request, call))
    except asyncio.CancelledError:
        return Cancelled("the call was cancelled")


async def _answer(method: Method, request: Any, call: Call, caller: Caller | None, sequence: int) -> Reply | Error:
    outcome: Reply | Error
    to_keep: Reply | Error | None
    try:
        response = method.response()
        waiting = _handlers[method.request](call, request, response)
        if waiting is not None:
            await waiting
        if method.tag:
            response.epoch = call.tenant.epoch
        outcome = to_keep = Reply(response.SerializeToString(), call.reply_payloads, method.name)
    except Error as error:
        outcome = to_keep = _detached(error)
        if error.reason == DRAINING and not call.atomic:
            message = "the server is stopping, so this run was ended; some of it may have had effect"
            outcome = to_keep = Unavailable(message, "CALL_INTERRUPTED")
    except asyncio.CancelledError:
        if call.session is not None and call.session.closed:
            outcome = Cancelled("the session ended while this call was in progress", "SESSION_CLOSED")
        else:
            outcome = Cancelled("the call was cancelled")
        message = "the connection broke while this call ran; some of it may have had effect, so it was not run again"
        to_keep = None if call.atomic else Aborted(message, "CALL_INTERRUPTED")
    except MemoryError:
        outcome = to_keep = ResourceExhausted("the server's machine is out of memory; lower --max-memory")
    except Exception:
        log.exception("%s failed", method.name)
        outcome = to_keep = Internal(f"{method.name} met a fault in the server; its log has the details")
    if caller is not None:
        if to_keep is None or call.repeatable:
            caller.calls.pop(sequence, None)
        else:
            call.tenant.replies.keep(caller, sequence, to_keep)
    return outcome


def _detached(error: Error) -> Error:
    """A copy with no traceback, whose frames would keep tensors alive."""
    error.__traceback__ = None
    return type(error)(error.message, error.reason)
