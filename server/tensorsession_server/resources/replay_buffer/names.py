"""Which replay buffer a name means. In a cluster it is whole on its owner, or has a partition on each shard."""

from __future__ import annotations

from tensorsession._protocol import messages as m
from tensorsession._protocol.dtypes import TO_WIRE
from tensorsession._protocol.placement import REPLAY_KEY_BITS
from tensorsession._protocol.stacks import MAX_LISTED_FIELDS
from tensorsession.errors import FailedPrecondition, InvalidArgument
from tensorsession.v1.staging_map_pb2 import MAP_ROUTE_PARTITION, MAP_ROUTE_WHOLE
from tensorsession_server.resources.containers import DEFAULT_CONTAINER, Containers, check_may_partition, check_names
from tensorsession_server.resources.replay_buffer.buffer import ReplayBuffer
from tensorsession_server.resources.replay_buffer.settings import in_force, stated_in

_LONGEST_FIELD_NAME = 200


def find_buffer(containers: Containers, ref: m.ReplayRef) -> ReplayBuffer | None:
    if not ref.name:
        raise InvalidArgument("a replay buffer needs a name", "INVALID_NAME")
    check_names(ref.container, ref.name)
    return containers.find(ReplayBuffer, ref.container, ref.name)


def open_buffer(containers: Containers, ref: m.ReplayRef) -> tuple[ReplayBuffer, bool]:
    """Also whether that made it, or fixed any of its settings."""
    buffer, stated, shard = find_buffer(containers, ref), stated_in(ref), containers.shard
    is_new, spiller = buffer is None, containers.account.root.spiller
    if ref.partitioned:
        check_may_partition(ref.container)
    if ref.spill and not (ref.durable or (buffer and buffer.stated.get("durable")) or (spiller and spiller.files)):
        raise FailedPrecondition(
            "spill=True needs a server that was started with --spill-dir, or a buffer that is durable", "NO_SPILL_DIR"
        )
    if buffer is None:
        in_force(stated)  # so that settings which are refused make no buffer
        if shard is not None and not (ref.partitioned or shard.owns(ref.container, ref.name)):
            raise FailedPrecondition("another shard has this replay buffer; leave `route` out", "WRONG_SHARD")
        buffer = containers.find_or_create(
            ReplayBuffer, ref.container, ref.name, lambda: ReplayBuffer(containers, ref.container, ref.name)
        )
    if ref.partitioned and "partitioned" not in buffer.stated:
        number_partition(containers, buffer, ref.container, ref.name)
    changed = buffer.state_settings(stated)
    outdated = ref.route == MAP_ROUTE_WHOLE or (ref.route == MAP_ROUTE_PARTITION and len(stated) < len(buffer.stated))
    if outdated and shard is not None and buffer.contents.settings.partitioned:
        raise buffer.rerouted()
    return buffer, is_new or changed


def number_partition(containers: Containers, buffer: ReplayBuffer, container: str, name: str) -> None:
    """Makes its keys say which shard has them. They skip those of any earlier shard that had the same number."""
    shard, counts = containers.shard, buffer.contents.counts
    if shard is not None and (number := shard.placement.partition_on(shard.index, container, name)):
        if counts.added:
            raise FailedPrecondition(
                f"{buffer.label} has had items, so it cannot be partitioned in a cluster that has been resized; state "
                "partitioned=True before the first add, or delete the buffer first",
                "REPLAY_SETTINGS_DIFFER",
            )
        counts.next_key = number << REPLAY_KEY_BITS | shard.placement.resizes % 256 << REPLAY_KEY_BITS - 8


def describe_buffer(
    buffer: ReplayBuffer, container: str, name: str, most_fields: int = MAX_LISTED_FIELDS
) -> m.ReplayStats:
    contents, waits = buffer.contents, list(buffer.waits())
    counts, schema, inserters = contents.counts, contents.schema, sum([wait.producing for wait in waits])
    return m.ReplayStats(
        buffer=m.ReplayRef(name, container or DEFAULT_CONTAINER, **buffer.stated),
        closed=counts.closed,
        size=contents.table.size,
        held_bytes=contents.pages.nbytes,
        spilled_bytes=contents.pages.shelf.spilled_bytes if contents.pages.shelf else 0,
        total_added=counts.added,
        total_sampled=counts.sampled,
        total_evicted=counts.evicted,
        total_retired=counts.retired,
        waiting_inserters=inserters,
        waiting_samplers=len(waits) - inserters,
        waiting_for=buffer.cause_of(min(waits, key=lambda wait: wait.waiter.since)) if waits else "",
        fields=[
            m.MapField(schema.layout.path(position)[:_LONGEST_FIELD_NAME], TO_WIRE[dtype], shape)
            for position, (dtype, shape) in enumerate(schema.specs[:most_fields])
        ]
        if schema
        else [],
    )
