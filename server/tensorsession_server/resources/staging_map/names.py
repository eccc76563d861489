"""Which shared staging map a name means.

Through the API a name is one map, whose order is a setting. To graph ops, as in TensorFlow, the ordered and the
unordered map of a name are two, so a name can have a second map, of the order that its first has not. In a cluster a
name has either those, on its owner, or a partition on each shard.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice
from typing import Any, TypeAlias, TypeVar

from tensorsession._protocol.dtypes import TO_WIRE
from tensorsession._protocol.messages import MapField, MapStats
from tensorsession._protocol.placement import NO_PARTITION, PARTITIONED
from tensorsession._protocol.stacks import MAX_LISTED_FIELDS, merged_fields
from tensorsession.errors import FailedPrecondition
from tensorsession_server.memory.chunks import ColumnChunk
from tensorsession_server.resources.containers import DEFAULT_CONTAINER, Containers, check_names
from tensorsession_server.resources.staging_map.blocks import READY, Span
from tensorsession_server.resources.staging_map.map import StagingMap, label_of
from tensorsession_server.resources.staging_map.partition import Partition
from tensorsession_server.resources.staging_map.store import Store

_SAMPLE = 32
_LONGEST_FIELD_NAME = 200
M = TypeVar("M", bound=StagingMap)
# Capacity, memory limit, ordered, durable and spill, as a call states them.
Settings: TypeAlias = tuple[int | None, int | None, bool | None, bool | None, bool | None]


class SecondMap(StagingMap, kind="second map", noun="map"):
    """A kind of its own, so that it can share a name with the first."""


def find_maps(containers: Containers, container: str, name: str) -> list[StagingMap]:
    kinds = StagingMap, SecondMap, Partition
    return [found for kind in kinds if (found := containers.find(kind, container, name))]


def is_whole_here(containers: Containers, container: str, name: str) -> bool:
    """Whether the map is, or would be, this server's alone."""
    shard = containers.shard
    if shard is None:
        return True
    return shard.owns(container, name) and containers.find(Partition, container, name) is None


def require_whole_here(containers: Containers, container: str, name: str) -> None:
    if not is_whole_here(containers, container, name):
        if containers.find(Partition, container, name):
            raise _partitioned(container, name)
        raise FailedPrecondition(f"another shard has {label_of(container, name)}; leave `route` out", "WRONG_SHARD")


def open_partition(containers: Containers, container: str, name: str, create: Settings | None = None) -> Partition:
    """With `create`, an empty whole map whose settings agree gives way, so that consumers may start first."""
    partition = containers.find(Partition, container, name)
    if partition is not None:
        return partition
    if create is None or containers.shard is None:
        raise FailedPrecondition(f"this server has no partition of {label_of(container, name)}", NO_PARTITION)
    wholes = find_maps(containers, container, name)
    if any(whole.store.size or whole.store.taken or whole.incomplete or whole.closed for whole in wholes):
        raise FailedPrecondition(
            f"{label_of(container, name)} is on one shard, and has items or is closed, so it cannot be partitioned "
            "now; state partitioned=True before the first put, or clear the map first",
            "MAP_SETTINGS_DIFFER",
        )
    if any(whole.consumer_groups or whole.max_attempts or whole.expire_after for whole in wholes):
        raise not_partitioned(label_of(container, name), "consumer_groups, max_attempts and expire_after")
    if wholes:
        wholes[0].state_settings(*create)
    partition = create_map(containers, Partition, container, name)
    for whole in wholes:
        for waiter in [wait.waiter for wait in whole.waits() if not wait.producing]:
            waiter.fail(_partitioned(container, name))
        containers.delete(type(whole), container, name)
    if wholes:
        partition.state_settings(
            wholes[0].capacity, wholes[0].memory_limit, wholes[0].ordered, wholes[0].durable, wholes[0].spill
        )
    return partition


def not_partitioned(label: str, what: str) -> FailedPrecondition:
    return FailedPrecondition(
        f"{what} need a map that is on one shard, so {label} cannot have them and be partitioned; use a map for each "
        "shard's worth of work",
        "NOT_ON_ONE_SHARD",
    )


def open_map(containers: Containers, container: str, name: str, ordered: bool | None) -> StagingMap:
    first = containers.find(StagingMap, container, name) or create_map(containers, StagingMap, container, name)
    if ordered is None or first.ordered in (None, ordered):
        return first
    return containers.find(SecondMap, container, name) or first


def open_map_for_op(
    containers: Containers, container: str, name: str, ordered: bool, capacity: int, memory_limit: int
) -> StagingMap:
    """The first op to use a map fixes its limits. Those of later ops are ignored."""
    found = containers.find(StagingMap, container, name)
    kind = StagingMap if found is None or found.ordered in (None, ordered) else SecondMap
    found = containers.find(kind, container, name)
    if found is None:
        found = create_map(containers, kind, container, name)
        found.state_settings(capacity, memory_limit, ordered)
    return settled_by_op(found, ordered, capacity, memory_limit)


def settled_by_op(staging: StagingMap, ordered: bool, capacity: int, memory_limit: int) -> StagingMap:
    if staging.ordered is None:  # made through the API, where it may yet be given limits
        staging.state_settings(
            (capacity or None) if staging.capacity is None else None,
            (memory_limit or None) if staging.memory_limit is None else None,
            ordered,
        )
    return staging


def create_map(containers: Containers, kind: type[M], container: str, name: str) -> M:
    check_names(container, name)
    return containers.find_or_create(kind, container, name, lambda: kind.named(containers, container, name))


def describe_map(staging: StagingMap, container: str, name: str, most_fields: int = MAX_LISTED_FIELDS) -> MapStats:
    producers, consumers = staging.count_waiters()
    return MapStats(
        container=(container or DEFAULT_CONTAINER) if name else "",
        shared_name=name,
        capacity=staging.capacity,
        memory_limit=staging.memory_limit,
        ordered=bool(staging.ordered),
        durable=bool(staging.durable),
        partitioned=isinstance(staging, Partition),
        closed=staging.closed,
        size=staging.store.size,
        incomplete_size=len(staging.incomplete),
        taken=staging.store.taken,
        held_bytes=staging.nbytes,
        waiting_producers=producers,
        waiting_consumers=consumers,
        total_put=staging.total_put,
        total_popped=staging.total_popped,
        spill=bool(staging.spill),
        spilled_bytes=staging.store.shelf.spilled_bytes if staging.store.shelf else 0,
        fields=merged_fields(_sampled_fields(staging.store, most_fields))[:most_fields],
        consumer_groups=staging.pipeline.describe() if staging.consumer_groups else [],
        max_attempts=staging.max_attempts,
        dead_letter=staging.dead_letter,
        expire_after=staging.expire_after,
        total_expired=staging.total_expired,
        total_dropped=staging.total_dropped,
        total_dead_lettered=staging.total_dead_lettered,
    )


def _sampled_fields(store: Store, most: int) -> Iterator[MapField]:
    """Of the singles and the chunks that came first."""
    kinds: dict[Any, None] = {}
    items = list(islice(store.singles.values(), _SAMPLE))
    for block in islice(store.blocks, _SAMPLE):
        if isinstance(chunk := block.chunk, ColumnChunk):
            kinds[(chunk.layout, *chunk.specs[:most])] = None
        elif chunk.arrays is not None and len(items) < 2 * _SAMPLE:
            rows = block.rows_in(READY)[:_SAMPLE]
            items += Span(block, rows, len(rows)).items()
    for item in items:
        if item.row_type is not None:
            kinds[(item.layout, *[(dtype, shape) for shape, dtype, _ in item.row_type.fields[:most]])] = None
        elif item.whole:
            kinds[(item.layout, *[(each.dtype, each.shape) for each in islice(item.tensors().values(), most)])] = None
    for layout, *specs in kinds:
        for position, (dtype, shape) in enumerate(specs):
            yield MapField(layout.path(position)[:_LONGEST_FIELD_NAME], TO_WIRE[dtype], shape)


def _partitioned(container: str, name: str) -> FailedPrecondition:
    return FailedPrecondition(f"{label_of(container, name)} is partitioned", PARTITIONED)
