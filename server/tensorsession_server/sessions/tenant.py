"""A tenant: the sessions and shared state that can see each other."""

from __future__ import annotations

import asyncio
import functools
import logging
import secrets
import time
from collections import OrderedDict
from collections.abc import Callable

from tensorsession._protocol.messages import CallId
from tensorsession._protocol.placement import session_prefix
from tensorsession._protocol.text import format_bytes
from tensorsession.errors import FailedPrecondition, InvalidArgument, NotFound, ResourceExhausted
from tensorsession.v1.graph_pb2 import GraphDef
from tensorsession_server.engine.saved_model import SavedModel
from tensorsession_server.kernels.io.files import Files
from tensorsession_server.limits import Limits
from tensorsession_server.memory.ledger import Account
from tensorsession_server.models.copies import Copies
from tensorsession_server.models.library import Library
from tensorsession_server.models.settings import ModelSettings
from tensorsession_server.resources.containers import Containers
from tensorsession_server.resources.waiting import calling_session
from tensorsession_server.sessions.durability import Storage
from tensorsession_server.sessions.replies import KeptReplies
from tensorsession_server.sessions.session import Session
from tensorsession_server.sessions.takes import Peer, Takes

log = logging.getLogger(__name__)

# A session whose client has missed this many promised renewals may be ended to free memory.
MISSED_RENEWALS = 10
_REMEMBERED_ENDINGS = 10_000


class Tenant:
    def __init__(
        self, name: str, epoch: int, limits: Limits, server_account: Account, models: ModelSettings, files: Files
    ) -> None:
        self.name = name
        self.epoch = epoch
        self.limits = limits
        self.account = Account("the tenant", limits.max_tenant_memory, "--max-tenant-memory", server_account)
        self.containers = Containers(self.account, limits)
        self.models = Library(self.account, limits, models, SavedModel.load)
        self.model_copies = Copies(self.models, self.containers)
        self.files = files
        self.replies = KeptReplies(self.account, limits.max_kept_replies)
        self.sessions: dict[str, Session] = {}
        self.peers: dict[str, Peer] = {}
        self.connections: dict[str, Callable[[], None]] = {}  # what ends each, by the client that its hello named
        self.takes = Takes()  # those whose sessions are on other shards
        self.storage: Storage | None = None
        self._lease_timers: dict[str, asyncio.TimerHandle] = {}
        self._endings: OrderedDict[str, tuple[str, str]] = OrderedDict()

    def use_storage(self, storage: Storage | None) -> None:
        self.storage = storage
        self.containers.make_durable = functools.partial(storage.make_durable, self) if storage else None
        self.models.keeps_content = storage is not None

    def require_storage(self, what: str) -> Storage:
        if self.storage is None:
            raise FailedPrecondition(f"{what} needs a server that was started with --state-dir", "NO_STATE_DIR")
        return self.storage

    def acknowledge(self, call_id: CallId) -> None:
        self.replies.acknowledge(call_id)
        if self.storage is not None:
            self.storage.acknowledge(self, call_id)

    async def create_session(
        self,
        graph: GraphDef | None = None,
        lease: float | None = None,
        renew_interval: float | None = None,
        *,
        isolated: bool = False,
    ) -> Session:
        if lease is not None and lease <= 0:
            raise InvalidArgument("lease must be more than 0; leave it out to get the server's")
        if len(self.sessions) >= self.limits.max_sessions:
            raise ResourceExhausted(
                f"{len(self.sessions)} sessions are open already; close some, or raise --max-sessions", "SESSION_LIMIT"
            )
        prefix = session_prefix(self.containers.shard.index) if self.containers.shard else ""
        session = Session(
            f"{prefix}{self.epoch:x}-{secrets.token_hex(16)}",  # the epoch tells a restart from any other end
            Containers(self.account, self.limits) if isolated else self.containers,
            self.files,
            self.limits,
            lease or self.limits.idle_session_timeout,
            renew_interval or None,
        )
        try:
            if graph is not None:
                await session.runner.extend(graph)
        except BaseException:
            session.close()
            raise
        self.add_session(session)
        return session

    def add_session(self, session: Session) -> None:
        self.sessions[session.id] = session
        self._check_lease(session)

    def session(self, session_id: str) -> Session:
        """Finds a session, and renews its lease."""
        session = self.sessions.get(session_id)
        if session is not None:
            session.last_used = time.monotonic()
            return session
        if not session_id:
            raise InvalidArgument("this call needs a session_id; CreateSession gives one")
        if session_id in self._endings:
            cause, reason = self._endings[session_id]
            raise NotFound(f"the session has ended: {cause}", reason)
        epoch, _, rest = session_id.rpartition(".")[2].partition("-")
        if len(rest) == 32 and epoch != f"{self.epoch:x}":
            if self.storage is not None:
                raise NotFound(
                    "the session is not here: it ended before the server restarted, or was made by TensorFlow's "
                    "client, or on another server; connect again",
                    "SERVER_RESTARTED",
                )
            raise NotFound(
                "the session is not here: the server has restarted since it was made, or is another server; connect "
                "again, and start the server with --state-dir to keep sessions",
                "SERVER_RESTARTED",
            )
        raise NotFound("there is no session with this id; connect without one to start a new one", "UNKNOWN_SESSION")

    def close_session(self, session: Session, cause: str = "it was closed", reason: str = "SESSION_CLOSED") -> None:
        del self.sessions[session.id]
        if self.storage is not None:
            self.storage.session_ended(session)
        self._lease_timers.pop(session.id).cancel()
        self._endings[session.id] = cause, reason
        if len(self._endings) > _REMEMBERED_ENDINGS:
            self._endings.popitem(last=False)
        session.close()
        if session.state.containers is not self.containers:
            for container in {container for container, _, _ in session.state.containers}:
                session.state.containers.reset(container)

    def abandoned_sessions(self) -> list[Session]:
        now = time.monotonic()
        return [
            session
            for session in self.sessions.values()
            if session.renew_interval
            and not session.calls
            and session.id != calling_session.get()  # it would be closed under its own call
            and now - session.last_used > MISSED_RENEWALS * session.renew_interval
        ]

    def evict(self, session: Session) -> None:
        cause = f"memory ran short, and its client had not renewed it for {time.monotonic() - session.last_used:.0f} s"
        self._end(session, cause, "SESSION_EVICTED")

    def _check_lease(self, session: Session) -> None:
        left = session.lease if session.calls else session.last_used + session.lease - time.monotonic()
        loop = asyncio.get_running_loop()
        if left > 0 or session.id not in self._lease_timers:
            self._lease_timers[session.id] = loop.call_later(left, self._check_lease, session)
        else:
            self._end(session, f"its lease of {session.lease:g} s passed with no call", "LEASE_EXPIRED")

    def _end(self, session: Session, cause: str, reason: str) -> None:
        log.warning(
            "ended a session that held %s: %s",
            format_bytes(session.account.held),
            cause,
            extra={"tenant": self.name, "session": session.label, "reason": reason},
        )
        self.close_session(session, cause, reason)
