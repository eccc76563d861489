"""Requests and responses as plain typed values.

Each has the fields of its message in `protos/`, under the same names, and `protobuf.py` converts by those names. What
any call may carry (its session, timeout and call id) is in the `Envelope` instead.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, TypeAlias

import numpy as np
from msgspec import Meta, Struct, structs

from tensorsession._protocol.dtypes import Array, DType
from tensorsession.errors import InvalidArgument
from tensorsession.v1.graph_pb2 import GraphDef

# The ranges that protobuf's types would enforce.
Int32: TypeAlias = Annotated[int, Meta(ge=-(2**31), le=2**31 - 1)]
Int64: TypeAlias = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
UInt32: TypeAlias = Annotated[int, Meta(ge=0, le=2**32 - 1)]
UInt64: TypeAlias = Annotated[int, Meta(ge=0)]
LONGEST_CLIENT_TEXT = 256
LONGEST_SECONDS = 315_576_000_000  # that a Duration may hold
Seconds: TypeAlias = Annotated[float, Meta(ge=0, le=LONGEST_SECONDS)]
# None is any rank, and a None within is any length.
Shape: TypeAlias = Annotated[tuple[Annotated[int, Meta(ge=0, le=2**63 - 1)] | None, ...], Meta(max_length=64)] | None

HANDLE, TENSOR_ARRAY, RESOURCE_HANDLE = "handle", "tensor_array", "resource"


class Reference:
    """Stands for a tensor that the session holds. In a response, a handle comes with its dtype and shape."""

    __slots__ = ("dtype", "kind", "name", "shape")

    def __init__(self, kind: str, name: str, dtype: DType | None = None, shape: tuple[int, ...] = ()) -> None:
        self.kind = kind
        self.name = name
        self.dtype = dtype
        self.shape = shape


if TYPE_CHECKING:
    Tensor: TypeAlias = Array | Reference
else:  # msgspec decodes one class of ours for a field, and not a union of them

    class _AnyTensor(type):
        def __instancecheck__(cls, value):
            return type(value) is np.ndarray or type(value) is Reference

    class Tensor(metaclass=_AnyTensor):
        pass


class Fields:
    """The tensors of an item, which travel together."""

    __slots__ = ("tensors",)

    def __init__(self, tensors: Sequence[Any]) -> None:
        self.tensors = tensors


class Message(Struct, array_like=True, gc=False, omit_defaults=True):
    pass


def int64s(packed: bytes) -> Array:
    """A repeated int64 field that is declared as bytes, so that a batch costs no Python object for each item."""
    if len(packed) % 8:
        raise InvalidArgument("a list of 64-bit numbers is cut short")
    return np.frombuffer(packed, np.int64)


def doubles(packed: bytes) -> Array:
    """Likewise for a repeated double."""
    return int64s(packed).view(np.float64)


def tensor_bytes(value: Any) -> int:
    """Of the arrays in a message, or in any nest of them."""
    if isinstance(value, MapItem) and value.fields is None:
        return len(value.row)
    if isinstance(value, Message):
        value = structs.astuple(value)
    elif hasattr(type(value), "__dataclass_fields__"):
        value = [getattr(value, name, None) for name in value.__dataclass_fields__]
    elif isinstance(value, Fields | Mapping):
        value = value.tensors if isinstance(value, Fields) else list(value.values())
    elif isinstance(value, bytes | str):
        return 0
    return sum(map(tensor_bytes, value)) if isinstance(value, list | tuple) else getattr(value, "nbytes", 0)


class CallId(Message):
    client: str = ""
    sequence: UInt64 = 0
    acknowledged_below: UInt64 = 0
    retry_of_epoch: UInt64 = 0
    withdraw: bool = False


class Envelope(Message):
    session_id: str = ""
    timeout: Seconds | None = None
    call_id: CallId | None = None
    payload_sizes: Sequence[UInt64] = ()


class CallError(Message):
    code: int
    message: str
    reason: str


class Done(Message):
    """The response of a call that has nothing to say."""


# The server and its sessions


class Hello(Message):
    client: str = ""
    group: str = ""
    direct: bool = False


class GetServerInfo(Message):
    direct: bool = False


class ClusterInfo(Message):
    id: str
    shard: int
    addresses: list[str]
    sizes: Sequence[int] = ()


class ServerInfo(Message):
    version: str
    max_message_bytes: int
    epoch: int
    cluster: ClusterInfo | None = None
    direct: bytes = b""
    window_bytes: int = 0


class ClientInfo(Message):
    name: str = ""
    host: str = ""
    pid: UInt32 = 0
    program: str = ""


class CreateSession(Message):
    graph: GraphDef | None = None
    lease: Seconds | None = None
    renew_interval: Seconds | None = None
    client: ClientInfo | None = None


class NewSession(Message):
    session_id: str
    lease: float


class RenewSession(Message):
    release: Sequence[str] = ()
    acknowledged: Sequence[CallId] = ()


class Lease(Message):
    lease: float | None = None


class CloseSession(Message):
    pass


class ExtendSession(Message):
    graph: GraphDef | None = None


class Feed(Message):
    name: str
    tensor: Tensor


class Run(Message):
    feeds: Sequence[Feed] = ()
    fetches: tuple[str, ...] = ()
    targets: tuple[str, ...] = ()
    keep: Sequence[UInt32] = ()
    trace: bool = False
    graph: GraphDef | None = None
    release: Sequence[str] = ()


class Outputs(Message):
    outputs: list[Tensor]
    metadata: bytes = b""
    released: bool = False


class PutTensor(Message):
    tensor: Tensor


class NewHandle(Message):
    handle: str


class AxisSlice(Message):
    start: Int64 | None = None
    stop: Int64 | None = None
    step: Int64 = 0
    index: Int64 | None = None


class GetTensor(Message):
    handle: str
    slices: Sequence[AxisSlice] = ()
    describe_only: bool = False


class StoredTensor(Message):
    tensor: Tensor


class DeleteSessionTensor(Message):
    handle: str


class Snapshot(Message):
    this_shard: bool = False


# Models

# As the last of CallModel's output_names, it asks for the number of the version that answered.
MODEL_VERSION = "@version"


class LoadModel(Message):
    content: Tensor | None = None
    name: str | None = None
    signature: str = ""
    shared_name: str = ""
    max_batch: UInt32 | None = None
    max_delay: Seconds | None = None


class ModelTensor(Message):
    name: str
    dtype: int
    shape: Shape


class LoadedModel(Message):
    model: str
    inputs: list[ModelTensor]
    outputs: list[ModelTensor]


class UpdateModel(Message):
    model: str
    content: Tensor | None = None
    name: str | None = None


class UpdatedModel(Message):
    version: int


class GetModelStats(Message):
    model: str


class ModelStats(Message):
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


class DescribedModel(Message):
    stats: ModelStats


class ModelStep(Message):
    action: Int32 = 0
    model: str = ""
    update: str = ""
    content: Tensor | None = None
    name: str | None = None
    version: UInt32 = 0


class ModelBatching(Message):
    signature: str
    max_batch: int | None
    max_delay: float | None


class ModelCopy(Message):
    stats: ModelStats | None = None
    content: Tensor | None = None
    name: str | None = None
    batching: list[ModelBatching] = []


class UnloadModel(Message):
    model: str


# TensorArrays


class TensorArrayCreate(Message):
    dtype: Int32
    size: Int32
    dynamic_size: bool
    clear_after_read: bool | None
    element_shape: Shape
    identical_element_shapes: bool


class NewTensorArray(Message):
    tensor_array: str


class OnTensorArray(Message):
    tensor_array: str


class TensorArrayWrite(OnTensorArray):
    index: Int32
    value: Tensor


class TensorArrayRead(OnTensorArray):
    index: Int32


class TensorArraySize(OnTensorArray):
    pass


class TensorArrayStack(OnTensorArray):
    pass


class TensorArrayGather(OnTensorArray):
    indices: list[Int32]


class TensorArrayScatter(OnTensorArray):
    indices: list[Int32]
    value: Tensor


class TensorArrayConcat(OnTensorArray):
    pass


class TensorArraySplit(OnTensorArray):
    lengths: list[Int64]
    value: Tensor


class TensorArrayGradient(OnTensorArray):
    source: str


class TensorArrayClose(OnTensorArray):
    pass


class Size(Message):
    size: int


class Elements(Message):
    value: Tensor


class JoinedElements(Elements):
    lengths: list[int]


# Staging maps


class MapRef(Struct, array_like=True, gc=False, frozen=True):
    shared_name: str = ""
    container: str = ""
    capacity: UInt64 | None = None
    memory_limit: UInt64 | None = None
    ordered: bool | None = None
    durable: bool | None = None
    partitioned: bool | None = None
    route: Int32 = 0
    resizes: UInt32 = 0
    forwarded: bool = False
    spill: bool | None = None
    consumer_groups: tuple[str, ...] = ()
    max_attempts: UInt32 | None = None
    dead_letter: str | None = None
    expire_after: Seconds | None = None


class MapItem(Message):
    """Its tensors are in `fields`, or else packed in `row`. `layouts.py` and `rows.py` read the encodings."""

    key: Int64 | None
    layout: bytes
    row_type: bytes
    row: bytearray
    fields: Fields | None = None


class MapItemStack(Message):
    keys: bytes
    layout: bytes
    fields: Fields
    lengths: bytes = b""


class OnMap(Message):
    map: MapRef


class MapPut(OnMap):
    item: MapItem
    replace: bool = False
    all_fields: tuple[str, ...] = ()


class Key(Message):
    key: int
    awaited: bool = False


class MapPutMany(OnMap):
    items: list[MapItem] = []
    stack: MapItemStack | None = None
    replace: bool = False
    put_back: bool = False


class Keys(Message):
    keys: bytes


class PutKeys(Keys):
    awaited: bool = False


class MapKeys(OnMap):
    among: bytes = b""
    limit: UInt64 = 0


class MapPeekMany(OnMap):
    keys: bytes
    accept_stack: bool = False


class MapPeek(OnMap):
    key: Int64 | None
    newer_than: UInt64 = 0


class Peeked(Message):
    item: MapItem
    version: int


class MapPop(OnMap):
    key: Int64 | None = None
    max_reply_bytes: UInt64 = 0


class Popped(Message):
    item: MapItem


class MapPopMany(OnMap):
    count: UInt32
    min_count: UInt32 = 0
    accept_stack: bool = False
    max_reply_bytes: UInt64 = 0
    linger: Seconds | None = None
    as_stack: bool = False
    pad: Tensor | None = None


class Items(Message):
    items: list[MapItem]
    stack: MapItemStack | None = None

    @property
    def count(self) -> int:
        return len(self.items) + (len(self.stack.keys) // 8 if self.stack else 0)


class MapTake(MapPopMany):
    give_back_after: Seconds | None = None
    take_id: str = ""
    client: str = ""
    stream_lease: Seconds | None = None
    consumer_group: str = ""
    fields: tuple[str, ...] = ()
    group_by: str = ""
    group_size: UInt32 = 0


class Taken(Items):
    take_id: str = ""
    attempts: bytes = b""


class MapOutput(Message):
    map: MapRef
    items: list[MapItem] = []
    stack: MapItemStack | None = None
    replace: bool = False
    all_fields: tuple[str, ...] = ()


class MapAddition(Message):
    items: list[MapItem] = []
    stack: MapItemStack | None = None


class MapCommit(Message):
    take_id: str
    count: UInt32 | None = None
    outputs: Sequence[MapOutput] = ()
    add_fields: Sequence[MapAddition] = ()
    give_back: bytes = b""
    errors: Sequence[str] = ()


def fields_in(request: Message) -> list[Fields]:
    """Those that may have references."""
    if isinstance(request, MapCommit):
        return [fields for each in (*request.outputs, *request.add_fields) for fields in fields_in(each)]
    given = [request.item] if isinstance(request, MapPut) else []
    items = [*request.items, request.stack] if isinstance(request, MapPutMany | MapOutput | MapAddition) else given
    return [item.fields for item in items if item is not None and item.fields is not None]


class MapGiveBack(Message):
    take_id: str
    error: str = ""
    unused: bool = False


class MapRenewTake(Message):
    take_id: str
    give_back_after: Seconds | None = None


class MapDropBelow(OnMap):
    field: str
    value: Tensor


class Dropped(Message):
    dropped_items: int


class GetMapStats(OnMap):
    pass


class MapField(Message):
    name: str
    dtype: int
    shape: Shape


class ConsumerGroupStats(Message):
    name: str
    backlog: int
    taken: int
    waiting_consumers: int
    oldest_wait: float


class MapStats(Message):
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
    fields: list[MapField]
    spill: bool
    spilled_bytes: int
    consumer_groups: list[ConsumerGroupStats] = []
    max_attempts: int | None = None
    dead_letter: str | None = None
    expire_after: float | None = None
    total_expired: int = 0
    total_dropped: int = 0
    total_dead_lettered: int = 0


class DescribedMap(Message):
    stats: MapStats


class MapClear(OnMap):
    pass


class Cleared(Message):
    found: bool
    dropped_items: int
    dropped_bytes: int


class MapClose(OnMap):
    pass


class MapDelete(OnMap):
    pass


class Deleted(Message):
    found: bool


class MapWatch(OnMap):
    size: UInt64 = 0
    phase: Int32 = 0
    pass_turn: bool = False


class PartitionState(Message):
    size: int = 0
    phase: int = 0
    watched: bool = False


class MapOp(OnMap):
    action: str
    ordered: bool
    capacity: UInt64
    memory_limit: UInt64
    dtypes: list[Int32]
    key: Int64 | None
    indices: Sequence[Int64]
    values: list[Tensor]
    take_id: str = ""


class MapOpResult(Message):
    number: int
    values: list[Tensor]
    take_id: str = ""
    durable: bool = False


class MoveResources(Message):
    attempt: UInt64
    sender: UInt32
    offset: UInt64 = 0
    piece: Tensor | None = None


# Replay buffers


class ReplayRef(Struct, array_like=True, gc=False, frozen=True):
    name: str = ""
    container: str = ""
    capacity: UInt64 | None = None
    memory_limit: UInt64 | None = None
    sampler: str | None = None
    evict: str | None = None
    priority_exponent: float | None = None
    max_times_sampled: UInt64 | None = None
    min_size: UInt64 | None = None
    samples_per_insert: float | None = None
    tolerance: float | None = None
    seed: UInt64 | None = None
    compression: str | None = None
    durable: bool | None = None
    spill: bool | None = None
    partitioned: bool | None = None
    route: Int32 = 0
    resizes: UInt32 = 0


class OnReplay(Message):
    buffer: ReplayRef


class ReplayAdd(OnReplay):
    stack: MapItemStack | None = None
    priorities: bytes = b""
    steps: bool = False
    after_key: Int64 | None = None
    episode_starts: bytes = b""


class Added(Keys):
    batch_hint: int = 0


class ReplaySample(OnReplay):
    count: UInt32
    window: UInt32 | None = None
    beta: float | None = None
    shuffle_pass: UInt64 = 0
    max_reply_bytes: UInt64 = 0


class Sampled(Message):
    stack: MapItemStack | None
    probabilities: bytes
    weights: bytes
    times_sampled: bytes
    least_probability: float


class ReplaySetPriorities(OnReplay):
    keys: bytes
    priorities: bytes


class GetReplayStats(OnReplay):
    pass


class ReplayStats(Message):
    buffer: ReplayRef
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
    fields: list[MapField]


class DescribedReplay(Message):
    stats: ReplayStats


class ReplayClear(OnReplay):
    pass


class ReplayClose(OnReplay):
    pass


class ReplayDelete(OnReplay):
    pass


class ReplayWeigh(OnReplay):
    window: UInt32
    seen_revision: UInt64 | None = None


class Weight(Message):
    size: int
    choices: int
    mass: float
    least_mass: float
    draws_left: int
    shuffle_pass: int
    undrawn: int
    closed: bool
    revision: int


class ReplayPace(OnReplay):
    inserts: Int64
    draws: Int64


# Stats and listings


class GetStats(Message):
    this_shard: bool = False


class SessionStats(Message):
    held_bytes: int
    handles: int
    tensor_arrays: int
    graph_nodes: int


class Stats(Message):
    held_bytes: int
    kept_reply_bytes: int
    used_bytes: int
    memory_limit: int
    sessions: int
    waiters: int
    maps: list[MapStats]
    session: SessionStats | None
    models: int
    model_bytes: int
    missing_shards: list[int]


class ListResources(Message):
    limit: UInt32 = 0
    tensors: bool = False
    this_shard: bool = False
    filter: str = ""
    blocked_first: bool = False


class ListedSession(Message):
    label: str
    held_bytes: int
    handles: int
    tensor_arrays: int
    graph_nodes: int
    calls: int
    taken_items: int
    age_seconds: float
    client: ClientInfo | None = None


class ListedHandle(Message):
    label: str
    session: str
    dtype: str
    shape: Sequence[int]
    held_bytes: int
    age_seconds: float


class ListedTensorArray(Message):
    label: str
    session: str
    dtype: str
    size: int
    held_bytes: int
    age_seconds: float


class ListedMap(Message):
    stats: MapStats
    session: str
    age_seconds: float


class ListedModel(Message):
    label: str
    name: str
    held_bytes: int
    sessions: int
    calls: int
    age_seconds: float
    stats: ModelStats | None = None


class ListedResource(Message):
    kind: str
    container: str
    name: str
    session: str
    size: int
    held_bytes: int


class ListedWait(Message):
    session: str
    producer: bool
    kind: str
    container: str
    name: str
    key: int | None
    age_seconds: float
    cause: str
    client: ClientInfo | None = None


class Listing(Message):
    tenant: str
    held_bytes: int
    used_bytes: int
    memory_limit: int
    sessions: list[ListedSession]
    session_count: int
    handles: list[ListedHandle]
    handle_count: int
    tensor_arrays: list[ListedTensorArray]
    tensor_array_count: int
    maps: list[ListedMap]
    map_count: int
    waits: list[ListedWait]
    wait_count: int
    models: list[ListedModel]
    model_count: int
    resources: list[ListedResource]
    resource_count: int
    missing_shards: list[int]
    epoch: int
    replay_buffers: list[ReplayStats] = []
    replay_buffer_count: int = 0
