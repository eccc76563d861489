"""What sessions and calls need of a state directory."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

from tensorsession._protocol.dtypes import Array
from tensorsession._protocol.messages import CallId
from tensorsession.errors import Error
from tensorsession_server.resources.journaled import Journaled
from tensorsession_server.resources.staging_map.map import StagingMap
from tensorsession_server.resources.staging_map.store import Part
from tensorsession_server.sessions.session import Running, Session

if TYPE_CHECKING:
    from tensorsession_server.sessions.tenant import Tenant


class StoredReply(NamedTuple):
    """A serialized response and the payloads that it names, or else the items from which a pop's is made."""

    body: bytes = b""
    payloads: Sequence[Array] = ()
    popped: Sequence[Part] = ()


class Storage(Protocol):
    # Set by whatever may have changed the state since the last snapshot.
    changed: bool
    # The calls in progress. One that is not atomic may change more, and say nothing until it ends.
    running: set[Running]

    async def snapshot(self) -> None: ...

    def commit(self) -> asyncio.Future[Error | None] | None:
        """What becomes of the changes so far, or None if they are on disk. After an error they have been undone."""

    def session_began(self, tenant: Tenant, session: Session) -> None: ...

    def session_ended(self, session: Session) -> None: ...

    def make_durable(
        self, tenant: Tenant, container: str, name: str, resource: StagingMap | Journaled, *, moved: bool = False
    ) -> None:
        """One that was `moved` from another shard has had no call here, whatever it holds."""

    def keep_reply(self, tenant: Tenant, call_id: CallId, reply: StoredReply) -> None:
        """It commits with the changes that were made in this step of the event loop."""

    def acknowledge(self, tenant: Tenant, call_id: CallId) -> None: ...

    async def earlier_reply(self, tenant: Tenant, call_id: CallId) -> StoredReply | None:
        """For a retry from before a restart: None if it changed no durable map. Raises if that cannot be known."""

    def was_durable(self, resource: StagingMap | Journaled, epoch: int) -> bool:
        """Whether it is durable, and had no change in that epoch before it became so."""
