"""All that one server holds."""

from __future__ import annotations

import secrets
from collections.abc import Callable, Iterable

from tensorsession_server.kernels.io.files import Files
from tensorsession_server.limits import Limits, default_max_memory
from tensorsession_server.memory.ledger import Account
from tensorsession_server.models.settings import ModelSettings
from tensorsession_server.resources.shard import Shard
from tensorsession_server.sessions.durability import Storage
from tensorsession_server.sessions.tenant import Tenant


class Host:
    def __init__(
        self,
        limits: Limits,
        models: ModelSettings | None = None,
        files: Files | None = None,
        *,
        several_tenants: bool = False,
    ) -> None:
        self.limits = limits
        self.epoch = 1 + secrets.randbits(52)  # exact as a JavaScript number
        self.account = Account("the server", limits.max_memory or default_max_memory(), "--max-memory")
        self.account.reclaim = lambda size: _reclaim(self.account, self.tenants.values(), size)
        self.tenants: dict[str, Tenant] = {}
        self._models = models or ModelSettings()
        self._files = files or Files()
        self._several_tenants = several_tenants
        # In a cluster: gives each tenant its way to the other shards. It is set before there is any tenant.
        self.join_cluster: Callable[[Tenant], Shard] | None = None
        self._storage: Storage | None = None

    def use_storage(self, storage: Storage) -> None:
        self._storage = storage
        for tenant in self.tenants.values():
            tenant.use_storage(storage)

    def tenant(self, name: str) -> Tenant:
        if name not in self.tenants:
            files = self._files.of_tenant(name) if self._several_tenants else self._files
            tenant = self.tenants[name] = Tenant(name, self.epoch, self.limits, self.account, self._models, files)
            tenant.use_storage(self._storage)
            tenant.containers.shard = self.join_cluster(tenant) if self.join_cluster else None
            tenant.account.reclaim = lambda size: _reclaim(tenant.account, [tenant], size)
        return self.tenants[name]


def _reclaim(account: Account, tenants: Iterable[Tenant], size: int) -> None:
    """Frees `size` bytes if it can: abandoned sessions first, the longest silent first, and then kept replies."""
    goal = account.used - size
    abandoned = [(session, tenant) for tenant in tenants for session in tenant.abandoned_sessions()]
    spare = sum(session.account.used for session, _ in abandoned) + sum(tenant.replies.nbytes for tenant in tenants)
    if spare < size:  # the request is refused either way, so nobody need lose anything
        return
    for session, tenant in sorted(abandoned, key=lambda pair: pair[0].last_used):
        if account.used > goal:
            tenant.evict(session)
    for tenant in sorted(tenants, key=lambda tenant: -tenant.replies.nbytes):
        tenant.replies.shed(lambda: account.used <= goal)
