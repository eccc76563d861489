"""What calls return. Later releases may add fields."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from typing import Any

from google.protobuf.message import DecodeError

from tensorsession._protocol.dtypes import Array, DType, dtype_from_wire
from tensorsession.errors import InvalidArgument
from tensorsession.v1 import run_metadata_pb2


@dataclass(frozen=True, kw_only=True, eq=False)
class RunResult:
    """`outputs` has an array for each fetch, in order, or a `Handle` for one marked by `ts.keep`. `metadata` is for
    `RunMetadata.parse`, and is empty unless the run was traced."""

    outputs: list[Any]
    metadata: bytes = field(repr=False)


@dataclass(frozen=True, kw_only=True)
class NodeStats:
    """One execution of a node. `held_bytes` is what the session held when it ended.

    Only a call of a model has the last three: the version that answered, the rows of the batch that the call was in,
    and how long it waited for that batch to begin.
    """

    name: str
    op: str
    start_ns: int
    duration_ns: int
    output_bytes: tuple[int, ...]
    held_bytes: int
    model_version: int | None = None
    batch_rows: int | None = None
    queue_ns: int | None = None


@dataclass(frozen=True, kw_only=True)
class RunMetadata:
    """The trace of a run: its nodes, in the order in which they ended."""

    nodes: tuple[NodeStats, ...]

    @classmethod
    def parse(cls, metadata: bytes) -> RunMetadata:
        try:
            proto = run_metadata_pb2.RunMetadata.FromString(metadata)
        except (DecodeError, TypeError):
            raise InvalidArgument("this is not a serialized RunMetadata; pass result.metadata") from None
        return cls(nodes=tuple(_node(node) for device in proto.step_stats.dev_stats for node in device.node_stats))

    def timeline(self) -> str:
        """The trace as JSON in the Trace Event format, which Perfetto opens."""
        origin = min((node.start_ns for node in self.nodes), default=0)
        events: list[dict[str, Any]] = []
        track_ends: list[int] = []  # nodes that overlap go on different tracks
        for node in sorted(self.nodes, key=lambda node: node.start_ns):
            start, end = node.start_ns - origin, node.start_ns - origin + node.duration_ns
            track = next((track for track, busy in enumerate(track_ends) if busy <= start), len(track_ends))
            track_ends[track : track + 1] = [end]
            details = {"op": node.op, "output_bytes": node.output_bytes}
            if node.model_version is not None:
                details |= {name: getattr(node, name) for name in ("model_version", "batch_rows", "queue_ns")}
            span = {"ts": start / 1000, "dur": node.duration_ns / 1000, "pid": 1, "tid": track + 1}
            events.append({"ph": "X", "name": node.name, "cat": node.op, **span, "args": details})
            events.append({"ph": "C", "name": "held", "ts": end / 1000, "pid": 1, "args": {"bytes": node.held_bytes}})
        return json.dumps({"traceEvents": events})


def _node(proto: run_metadata_pb2.NodeExecStats) -> NodeStats:
    is_model = proto.HasField("model_version")
    return NodeStats(
        name=proto.node_name,
        op=proto.timeline_label.partition(" = ")[2].partition("(")[0],
        start_ns=proto.all_start_nanos or 1000 * proto.all_start_micros,
        duration_ns=proto.all_end_rel_nanos or 1000 * proto.all_end_rel_micros,
        output_bytes=tuple(output.tensor_description.allocation_description.requested_bytes for output in proto.output),
        held_bytes=proto.held_bytes,
        model_version=proto.model_version if is_model else None,
        batch_rows=proto.batch_rows if is_model else None,
        queue_ns=proto.queue_nanos if is_model else None,
    )


@dataclass(frozen=True, kw_only=True)
class ConsumerGroupStats:
    """How far a consumer group has come. Its `backlog` is the items that it has neither committed nor `taken`, and
    `oldest_wait` the seconds since the first of those was put."""

    backlog: int
    taken: int
    waiting_consumers: int
    oldest_wait: float


@dataclass(frozen=True, kw_only=True)
class MapStats:
    """The state of a staging map. A limit is None while nobody has stated it, and 0 if it is unbounded.

    `fields` has the dtype and shape of each field, by its path, from a sample of the items. It has 64 at most.
    `spilled_bytes` is the part of `held_bytes` that is on disk alone. In a map with `consumer_groups`, `size` has
    every complete item, and each group counts its own `taken`.
    """

    container: str
    shared_name: str
    capacity: int | None
    memory_limit: int | None
    ordered: bool
    durable: bool
    partitioned: bool
    closed: bool
    size: int
    incomplete_size: int
    taken: int
    held_bytes: int
    waiting_producers: int
    waiting_consumers: int
    total_put: int
    total_popped: int
    fields: dict[str, TensorSpec] = field(default_factory=dict, hash=False)
    spill: bool = False
    spilled_bytes: int = 0
    consumer_groups: dict[str, ConsumerGroupStats] = field(default_factory=dict, hash=False)
    max_attempts: int | None = None
    dead_letter: str | None = None
    expire_after: float | None = None
    total_expired: int = 0
    total_dropped: int = 0
    total_dead_lettered: int = 0


@dataclass(frozen=True, kw_only=True, eq=False)
class Batch:
    """Items as columns. `data` is like one item, with a first axis in each field that has a row for each of `keys`.

    `lengths` is None without `pad`. With it, it is like `data` too: for each field, the true length of each item's
    first axis, or None for a field of scalars.
    """

    keys: Array
    data: Any
    lengths: Any

    def __len__(self) -> int:
        return len(self.keys)


@dataclass(frozen=True, kw_only=True, eq=False)
class Sample:
    """Draws from a replay buffer. `data` is like one item, with a first axis that has a row for each of `keys`.

    With a `window`, a second axis has the steps, and all else is said of the first step. `probabilities` are the
    chances that the draws had. `weights` are the importance weights, over the largest that any item could have got.
    `times_sampled` counts this draw too.
    """

    keys: Array
    data: Any
    probabilities: Array
    weights: Array
    times_sampled: Array

    def __len__(self) -> int:
        return len(self.keys)


@dataclass(frozen=True, kw_only=True)
class ReplayStats:
    """The state of a replay buffer. A setting is None while nobody has stated it.

    `waiting_for` says in words what the call that has been blocked longest waits for. `total_evicted` counts the items
    that left for a limit, and `total_retired` those that left for `max_times_sampled`.
    """

    name: str
    container: str
    capacity: int | None
    memory_limit: int | None
    sampler: str | None
    evict: str | None
    priority_exponent: float | None
    max_times_sampled: int | None
    min_size: int | None
    samples_per_insert: float | None
    tolerance: float | None
    seed: int | None
    compression: str | None
    durable: bool
    spill: bool
    partitioned: bool
    closed: bool
    size: int
    held_bytes: int
    spilled_bytes: int
    total_added: int
    total_sampled: int
    total_evicted: int
    total_retired: int
    waiting_inserters: int
    waiting_samplers: int
    waiting_for: str
    fields: dict[str, TensorSpec] = field(hash=False)


@dataclass(frozen=True, kw_only=True, eq=False)
class VersionedItem:
    """An item of a staging map. Each put of its key gives a higher `version`, though not the next number."""

    key: int
    item: Any
    version: int


@dataclass(frozen=True, kw_only=True)
class MapClearResult:
    """Whether there was such a map or replay buffer, and what it dropped."""

    found: bool
    dropped_items: int
    dropped_bytes: int


@dataclass(frozen=True, kw_only=True)
class TensorSpec:
    """A model's input or output, or a field of a map. None in `shape` is any length; as the whole, any shape."""

    dtype: DType
    shape: tuple[int | None, ...] | None


@dataclass(frozen=True, kw_only=True)
class ModelStats:
    """A model's settings, and what it has done for all its users since it was loaded or the server started.

    A setting is None while nobody has stated it. The totals count the calls that succeeded, and one that ran by itself
    is a batch too. So the mean batch has `total_rows / total_batches` rows, and the mean call waited for
    `queue_seconds / total_calls`. `restarts` counts the workers that were replaced after a crash or a hang.
    """

    shared_name: str
    version: int
    max_batch: int | None
    max_delay: float | None
    waiting_calls: int
    total_calls: int
    total_batches: int
    total_rows: int
    queue_seconds: float
    run_seconds: float
    restarts: int


@dataclass(frozen=True, kw_only=True)
class Stats:
    """What the server holds for this tenant, and then for this session.

    `held_bytes` is the tensors in all state, each counted once. `used_bytes`, which `memory_limit` bounds, adds kept
    replies, `model_bytes`, graphs, transfers, runs in progress and bookkeeping. In a cluster these are sums over the
    shards, less the `missing_shards`, which did not answer.
    """

    held_bytes: int
    kept_reply_bytes: int
    used_bytes: int
    memory_limit: int
    sessions: int
    waiters: int
    maps: tuple[MapStats, ...]
    models: int
    model_bytes: int
    missing_shards: tuple[int, ...]
    session_held_bytes: int
    handles: int
    tensor_arrays: int
    graph_nodes: int


def from_fields(kind: Any, message: Any, **others: object) -> Any:
    """A result whose fields, but for `others`, are those of `message`."""
    return kind(**others, **{name: getattr(message, name) for name in kind.__dataclass_fields__.keys() - others.keys()})


def specs_of(tensors: Any) -> dict[str, TensorSpec]:
    return {each.name: TensorSpec(dtype=dtype_from_wire(each.dtype), shape=each.shape) for each in tensors}


def map_stats(message: Any) -> MapStats:
    groups = {each.name: from_fields(ConsumerGroupStats, each) for each in message.consumer_groups}
    return from_fields(MapStats, message, fields=specs_of(message.fields), consumer_groups=groups)  # type: ignore[no-any-return]


def replay_stats(message: Any) -> ReplayStats:
    settings = {
        name: getattr(message.buffer, name)
        for name in message.buffer.__struct_fields__
        if name not in ("route", "resizes")
    }
    settings |= {name: bool(settings[name]) for name in ("durable", "spill", "partitioned")}
    return from_fields(ReplayStats, message, **settings, fields=specs_of(message.fields))  # type: ignore[no-any-return]
