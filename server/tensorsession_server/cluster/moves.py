"""What a resize does to each kind of resource: which shard gets what, how it takes that in, and what is dropped.

A map or buffer that is whole goes whole. A map's partition gives up the items of the slots that move. A buffer's
partition stays, unless its shard leaves, and then it joins that of the shard's heir. Until the resize is decided, all
that arrives is a copy, which `tidy` can take out again.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np

from tensorsession._protocol.placement import ONE_SHARD, Placement
from tensorsession._protocol.text import quote
from tensorsession.errors import FailedPrecondition
from tensorsession_server.resources.journaled import Journaled
from tensorsession_server.resources.registry import KINDS, Document, Resource, Source
from tensorsession_server.resources.replay_buffer import moving as buffers
from tensorsession_server.resources.replay_buffer.buffer import ReplayBuffer
from tensorsession_server.resources.replay_buffer.names import number_partition
from tensorsession_server.resources.staging_map import moving as maps
from tensorsession_server.resources.staging_map.images import MapImage
from tensorsession_server.resources.staging_map.map import StagingMap, label_of
from tensorsession_server.resources.staging_map.partition import Partition
from tensorsession_server.sessions.tenant import Tenant

R = TypeVar("R", bound=Resource)
_Inherited = maps.Tally | buffers.ArrivingBuffer


def is_placed(resource: Resource) -> bool:
    """Whether it is the cluster's. Any other kind is its shard's, for the sessions there."""
    return isinstance(resource, StagingMap | ReplayBuffer)


def is_partition(resource: Resource) -> bool:
    return isinstance(resource, Partition) or (
        isinstance(resource, ReplayBuffer) and resource.contents.settings.partitioned
    )


def captured(container: str, name: str, resource: Resource) -> Document:
    """A durable one is captured as if it were not, and made durable again where it arrives.

    It is empty for a resource that has no state to keep.
    """
    journaled: Any = resource
    journal = journaled.journal if isinstance(resource, StagingMap | Journaled) else None
    if journal is not None:
        journaled.journal = None
    try:
        document = resource.capture() or {}
    finally:
        if journal is not None:
            journaled.journal = journal
    if journal is not None and isinstance(resource, StagingMap):
        document["map"] = document["map"]._replace(durable=None)
    naming = {"kind": resource.kind, "container": container, "name": name, "durable": journal is not None}
    return document and document | naming


def check_stays_whole(tenant: Tenant, after: Placement) -> None:
    """A map and its dead letters may be on one shard by chance alone."""
    for container, name, resource in tenant.containers:
        letters = resource.dead_letter if isinstance(resource, StagingMap) else None
        if letters and after.shard_of_map(container, letters) != after.shard_of_map(container, name):
            raise FailedPrecondition(
                f"the resize would part {label_of(container, name)} from its dead_letter map, so it was called off; "
                f"delete the map first. Next time, {ONE_SHARD}"
            )


def departures(tenant: Tenant, index: int, before: Placement, after: Placement) -> dict[int, list[Document]]:
    """By the shard that they go to."""
    found: defaultdict[int, list[Document]] = defaultdict(list)
    heir = index % after.count
    gainers = np.unique(after.slots[before.slots == index]).tolist()
    for container, name, resource in tenant.containers:
        if not is_placed(resource) or isinstance(resource, _Inherited):
            continue
        owner = after.shard_of_map(container, name)
        if isinstance(resource, Partition):
            whole = captured(container, name, resource)
            for shard in {*gainers, owner, heir} - {index}:
                share = maps.share_of(whole, lambda keys, shard=shard: after.shards_of_keys(keys) == shard)  # type: ignore[misc]
                found[shard].append(share | {"inherits": shard == heir})
        elif is_partition(resource):
            whole, was_owner = captured(container, name, resource), before.shard_of_map(container, name) == index
            for shard in {heir, owner if was_owner else heir} - {index}:
                share = whole if shard == heir else _without_items(whole)
                found[shard].append(share | {"inherits": shard == heir, "owns": was_owner and shard == owner})
        elif owner != index:
            found[owner].append(captured(container, name, resource))
    return found


def take_in(tenant: Tenant, document: Document, source: Source) -> None:
    kind, containers, where = KINDS[document["kind"]], tenant.containers, (source.container, source.name)
    if kind is Partition:
        _join_map(tenant, document, source)
    elif "owns" in document:
        _join_buffer(tenant, document, source)
    else:
        if issubclass(kind, StagingMap | ReplayBuffer):
            containers.delete(kind, *where)  # only a call that no router made can have put one here
        elif containers.find(kind, *where):
            raise FailedPrecondition(f"the shard that is to get {kind.noun} {quote(source.name)} has one of that name")
        _restore(tenant, kind, document, source)


def tidy(tenant: Tenant, index: int, placement: Placement, *, moved: bool) -> None:
    """Drops all that is not this shard's. If the resize has `moved` things, it keeps what it has inherited."""
    containers = tenant.containers
    for container, name, resource in containers:
        if isinstance(resource, _Inherited):
            if moved and isinstance(resource, maps.Tally) and (staging := containers.find(Partition, container, name)):
                maps.add_counts(staging, resource)
            if moved and isinstance(resource, ReplayBuffer) and (own := containers.find(ReplayBuffer, container, name)):
                buffers.join(own, resource)
            stays = False
        elif is_partition(resource):
            if (stays := index < placement.count) and isinstance(resource, Partition):
                maps.drop(resource, lambda keys: placement.shards_of_keys(keys) != index)
        else:
            stays = not is_placed(resource) or placement.shard_of_map(container, name) == index
        if not stays:
            containers.delete(type(resource), container, name)
    containers.opened.clear()


def _create(tenant: Tenant, kind: type[R], source: Source, create: Callable[[], R], *, durable: bool) -> R:
    """Unless there is one."""
    where = source.container, source.name
    resource = tenant.containers.find_or_create(kind, *where, create)
    if durable and isinstance(resource, StagingMap | ReplayBuffer) and resource.journal is None:
        if isinstance(resource, StagingMap):
            resource.state_settings(None, None, None, True)
        else:
            resource.state_settings({"durable": True})
        tenant.require_storage("a durable map or buffer").make_durable(tenant, *where, resource, moved=True)
    return resource


def _restore(tenant: Tenant, kind: type[R], document: Document, source: Source) -> R:
    return _create(tenant, kind, source, lambda: cast(R, kind.restore(document, source)), durable=document["durable"])


def _join_map(tenant: Tenant, document: Document, source: Source) -> None:
    empty = maps.emptied(document)
    maps.join(_restore(tenant, Partition, empty, source), document, source)
    if document["inherits"]:
        maps.add_counts(_restore(tenant, maps.Tally, empty, source), MapImage.read(document["map"]))


def _join_buffer(tenant: Tenant, document: Document, source: Source) -> None:
    in_memory = document["settings"] | {"spill": False}
    other = ReplayBuffer.restore(document | {"settings": in_memory}, source)

    def own(kind: type[ReplayBuffer], settings: dict[str, Any]) -> ReplayBuffer:
        def create() -> ReplayBuffer:
            buffer = kind.named(source.containers, source.container, source.name)
            number_partition(source.containers, buffer, source.container, source.name)
            buffer.state_settings(settings)
            buffer.contents.counts.closed = other.contents.counts.closed
            return buffer

        return _create(tenant, kind, source, create, durable=document["durable"])

    try:
        buffer = own(ReplayBuffer, document["settings"])
        if document["owns"]:
            buffers.take_pace(buffer, other)
        if document["inherits"]:
            buffers.check_alike(buffer, other)
            buffers.join(own(buffers.ArrivingBuffer, in_memory), other)
    finally:
        other.destroy()


def _without_items(buffer: Document) -> Document:
    return buffer | {"entries": [], "arrays": {name: column[:0] for name, column in buffer["arrays"].items()}}
