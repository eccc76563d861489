"""Reads a request within the limits on memory and counts, and off the event loop if it is large."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from tensorsession._protocol.codec import Admit
from tensorsession._protocol.strings import STRING_OVERHEAD
from tensorsession.errors import ResourceExhausted
from tensorsession_server.kernels import work
from tensorsession_server.memory.ledger import Account
from tensorsession_server.resources.waiting import calling_session
from tensorsession_server.sessions.tenant import Tenant

T = TypeVar("T")


def admission(tenant: Tenant) -> Admit:
    """For one decoding. On the event loop it raises `TooLargeForLoop` once the request has grown large."""
    unreserved = string_count = 0

    def admit(size: int, strings: int = 0) -> None:
        nonlocal unreserved, string_count
        string_count += strings
        if string_count > (most := tenant.limits.max_strings):
            raise ResourceExhausted(
                f"the request has over {most} strings; send fewer at a time, or raise --max-strings", "COUNT_LIMIT"
            )
        unreserved += size + strings * (STRING_OVERHEAD + 8)
        if unreserved >= work.LARGE_BYTES:
            work.reserve_bytes(unreserved)
            unreserved = 0

    return admit


async def decoded(tenant: Tenant, session_id: str, decode: Callable[[Admit], T]) -> T:
    try:
        return decode(admission(tenant))
    except work.TooLargeForLoop:
        pass
    return await work.in_pool(account_for(tenant, session_id), lambda: decode(admission(tenant)))


def account_for(tenant: Tenant, session_id: str) -> Account:
    """That of a request on its way in. Its session counts as in use, so that it is not evicted to make the room."""
    if session_id not in tenant.sessions:
        return tenant.account
    calling_session.set(session_id)
    return tenant.session(session_id).account
