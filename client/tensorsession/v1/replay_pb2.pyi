import datetime

from google.protobuf import duration_pb2 as _duration_pb2
from tensorsession.v1 import call_pb2 as _call_pb2
from tensorsession.v1 import staging_map_pb2 as _staging_map_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ReplayRef(_message.Message):
    __slots__ = ("name", "container", "capacity", "memory_limit", "sampler", "evict", "priority_exponent", "max_times_sampled", "min_size", "samples_per_insert", "tolerance", "seed", "compression", "durable", "spill", "partitioned", "route", "resizes")
    NAME_FIELD_NUMBER: _ClassVar[int]
    CONTAINER_FIELD_NUMBER: _ClassVar[int]
    CAPACITY_FIELD_NUMBER: _ClassVar[int]
    MEMORY_LIMIT_FIELD_NUMBER: _ClassVar[int]
    SAMPLER_FIELD_NUMBER: _ClassVar[int]
    EVICT_FIELD_NUMBER: _ClassVar[int]
    PRIORITY_EXPONENT_FIELD_NUMBER: _ClassVar[int]
    MAX_TIMES_SAMPLED_FIELD_NUMBER: _ClassVar[int]
    MIN_SIZE_FIELD_NUMBER: _ClassVar[int]
    SAMPLES_PER_INSERT_FIELD_NUMBER: _ClassVar[int]
    TOLERANCE_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    COMPRESSION_FIELD_NUMBER: _ClassVar[int]
    DURABLE_FIELD_NUMBER: _ClassVar[int]
    SPILL_FIELD_NUMBER: _ClassVar[int]
    PARTITIONED_FIELD_NUMBER: _ClassVar[int]
    ROUTE_FIELD_NUMBER: _ClassVar[int]
    RESIZES_FIELD_NUMBER: _ClassVar[int]
    name: str
    container: str
    capacity: int
    memory_limit: int
    sampler: str
    evict: str
    priority_exponent: float
    max_times_sampled: int
    min_size: int
    samples_per_insert: float
    tolerance: float
    seed: int
    compression: str
    durable: bool
    spill: bool
    partitioned: bool
    route: _staging_map_pb2.MapRoute
    resizes: int
    def __init__(self, name: _Optional[str] = ..., container: _Optional[str] = ..., capacity: _Optional[int] = ..., memory_limit: _Optional[int] = ..., sampler: _Optional[str] = ..., evict: _Optional[str] = ..., priority_exponent: _Optional[float] = ..., max_times_sampled: _Optional[int] = ..., min_size: _Optional[int] = ..., samples_per_insert: _Optional[float] = ..., tolerance: _Optional[float] = ..., seed: _Optional[int] = ..., compression: _Optional[str] = ..., durable: bool = ..., spill: bool = ..., partitioned: bool = ..., route: _Optional[_Union[_staging_map_pb2.MapRoute, str]] = ..., resizes: _Optional[int] = ...) -> None: ...

class ReplayStats(_message.Message):
    __slots__ = ("buffer", "closed", "size", "held_bytes", "spilled_bytes", "total_added", "total_sampled", "total_evicted", "total_retired", "waiting_inserters", "waiting_samplers", "waiting_for", "fields")
    BUFFER_FIELD_NUMBER: _ClassVar[int]
    CLOSED_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    HELD_BYTES_FIELD_NUMBER: _ClassVar[int]
    SPILLED_BYTES_FIELD_NUMBER: _ClassVar[int]
    TOTAL_ADDED_FIELD_NUMBER: _ClassVar[int]
    TOTAL_SAMPLED_FIELD_NUMBER: _ClassVar[int]
    TOTAL_EVICTED_FIELD_NUMBER: _ClassVar[int]
    TOTAL_RETIRED_FIELD_NUMBER: _ClassVar[int]
    WAITING_INSERTERS_FIELD_NUMBER: _ClassVar[int]
    WAITING_SAMPLERS_FIELD_NUMBER: _ClassVar[int]
    WAITING_FOR_FIELD_NUMBER: _ClassVar[int]
    FIELDS_FIELD_NUMBER: _ClassVar[int]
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
    fields: _containers.RepeatedCompositeFieldContainer[_staging_map_pb2.MapField]
    def __init__(self, buffer: _Optional[_Union[ReplayRef, _Mapping]] = ..., closed: bool = ..., size: _Optional[int] = ..., held_bytes: _Optional[int] = ..., spilled_bytes: _Optional[int] = ..., total_added: _Optional[int] = ..., total_sampled: _Optional[int] = ..., total_evicted: _Optional[int] = ..., total_retired: _Optional[int] = ..., waiting_inserters: _Optional[int] = ..., waiting_samplers: _Optional[int] = ..., waiting_for: _Optional[str] = ..., fields: _Optional[_Iterable[_Union[_staging_map_pb2.MapField, _Mapping]]] = ...) -> None: ...

class ReplayAddRequest(_message.Message):
    __slots__ = ("buffer", "stack", "priorities", "steps", "after_key", "episode_starts", "session_id", "timeout", "call_id")
    BUFFER_FIELD_NUMBER: _ClassVar[int]
    STACK_FIELD_NUMBER: _ClassVar[int]
    PRIORITIES_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    AFTER_KEY_FIELD_NUMBER: _ClassVar[int]
    EPISODE_STARTS_FIELD_NUMBER: _ClassVar[int]
    SESSION_ID_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_FIELD_NUMBER: _ClassVar[int]
    CALL_ID_FIELD_NUMBER: _ClassVar[int]
    buffer: ReplayRef
    stack: _staging_map_pb2.MapItemStack
    priorities: _containers.RepeatedScalarFieldContainer[float]
    steps: bool
    after_key: int
    episode_starts: _containers.RepeatedScalarFieldContainer[int]
    session_id: str
    timeout: _duration_pb2.Duration
    call_id: _call_pb2.CallId
    def __init__(self, buffer: _Optional[_Union[ReplayRef, _Mapping]] = ..., stack: _Optional[_Union[_staging_map_pb2.MapItemStack, _Mapping]] = ..., priorities: _Optional[_Iterable[float]] = ..., steps: bool = ..., after_key: _Optional[int] = ..., episode_starts: _Optional[_Iterable[int]] = ..., session_id: _Optional[str] = ..., timeout: _Optional[_Union[datetime.timedelta, _duration_pb2.Duration, _Mapping]] = ..., call_id: _Optional[_Union[_call_pb2.CallId, _Mapping]] = ...) -> None: ...

class ReplayAddResponse(_message.Message):
    __slots__ = ("keys", "batch_hint", "epoch")
    KEYS_FIELD_NUMBER: _ClassVar[int]
    BATCH_HINT_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    keys: _containers.RepeatedScalarFieldContainer[int]
    batch_hint: int
    epoch: int
    def __init__(self, keys: _Optional[_Iterable[int]] = ..., batch_hint: _Optional[int] = ..., epoch: _Optional[int] = ...) -> None: ...

class ReplaySampleRequest(_message.Message):
    __slots__ = ("buffer", "count", "window", "beta", "shuffle_pass", "max_reply_bytes", "session_id", "timeout", "call_id")
    BUFFER_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    WINDOW_FIELD_NUMBER: _ClassVar[int]
    BETA_FIELD_NUMBER: _ClassVar[int]
    SHUFFLE_PASS_FIELD_NUMBER: _ClassVar[int]
    MAX_REPLY_BYTES_FIELD_NUMBER: _ClassVar[int]
    SESSION_ID_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_FIELD_NUMBER: _ClassVar[int]
    CALL_ID_FIELD_NUMBER: _ClassVar[int]
    buffer: ReplayRef
    count: int
    window: int
    beta: float
    shuffle_pass: int
    max_reply_bytes: int
    session_id: str
    timeout: _duration_pb2.Duration
    call_id: _call_pb2.CallId
    def __init__(self, buffer: _Optional[_Union[ReplayRef, _Mapping]] = ..., count: _Optional[int] = ..., window: _Optional[int] = ..., beta: _Optional[float] = ..., shuffle_pass: _Optional[int] = ..., max_reply_bytes: _Optional[int] = ..., session_id: _Optional[str] = ..., timeout: _Optional[_Union[datetime.timedelta, _duration_pb2.Duration, _Mapping]] = ..., call_id: _Optional[_Union[_call_pb2.CallId, _Mapping]] = ...) -> None: ...

class ReplaySampleResponse(_message.Message):
    __slots__ = ("stack", "probabilities", "weights", "times_sampled", "least_probability", "epoch")
    STACK_FIELD_NUMBER: _ClassVar[int]
    PROBABILITIES_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    TIMES_SAMPLED_FIELD_NUMBER: _ClassVar[int]
    LEAST_PROBABILITY_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    stack: _staging_map_pb2.MapItemStack
    probabilities: _containers.RepeatedScalarFieldContainer[float]
    weights: _containers.RepeatedScalarFieldContainer[float]
    times_sampled: _containers.RepeatedScalarFieldContainer[int]
    least_probability: float
    epoch: int
    def __init__(self, stack: _Optional[_Union[_staging_map_pb2.MapItemStack, _Mapping]] = ..., probabilities: _Optional[_Iterable[float]] = ..., weights: _Optional[_Iterable[float]] = ..., times_sampled: _Optional[_Iterable[int]] = ..., least_probability: _Optional[float] = ..., epoch: _Optional[int] = ...) -> None: ...

class ReplaySetPrioritiesRequest(_message.Message):
    __slots__ = ("buffer", "keys", "priorities", "call_id")
    BUFFER_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    PRIORITIES_FIELD_NUMBER: _ClassVar[int]
    CALL_ID_FIELD_NUMBER: _ClassVar[int]
    buffer: ReplayRef
    keys: _containers.RepeatedScalarFieldContainer[int]
    priorities: _containers.RepeatedScalarFieldContainer[float]
    call_id: _call_pb2.CallId
    def __init__(self, buffer: _Optional[_Union[ReplayRef, _Mapping]] = ..., keys: _Optional[_Iterable[int]] = ..., priorities: _Optional[_Iterable[float]] = ..., call_id: _Optional[_Union[_call_pb2.CallId, _Mapping]] = ...) -> None: ...

class ReplaySetPrioritiesResponse(_message.Message):
    __slots__ = ("epoch",)
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    epoch: int
    def __init__(self, epoch: _Optional[int] = ...) -> None: ...

class ReplayStatsRequest(_message.Message):
    __slots__ = ("buffer",)
    BUFFER_FIELD_NUMBER: _ClassVar[int]
    buffer: ReplayRef
    def __init__(self, buffer: _Optional[_Union[ReplayRef, _Mapping]] = ...) -> None: ...

class ReplayStatsResponse(_message.Message):
    __slots__ = ("stats", "epoch")
    STATS_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    stats: ReplayStats
    epoch: int
    def __init__(self, stats: _Optional[_Union[ReplayStats, _Mapping]] = ..., epoch: _Optional[int] = ...) -> None: ...

class ReplayClearRequest(_message.Message):
    __slots__ = ("buffer", "call_id")
    BUFFER_FIELD_NUMBER: _ClassVar[int]
    CALL_ID_FIELD_NUMBER: _ClassVar[int]
    buffer: ReplayRef
    call_id: _call_pb2.CallId
    def __init__(self, buffer: _Optional[_Union[ReplayRef, _Mapping]] = ..., call_id: _Optional[_Union[_call_pb2.CallId, _Mapping]] = ...) -> None: ...

class ReplayClearResponse(_message.Message):
    __slots__ = ("found", "dropped_items", "dropped_bytes", "epoch")
    FOUND_FIELD_NUMBER: _ClassVar[int]
    DROPPED_ITEMS_FIELD_NUMBER: _ClassVar[int]
    DROPPED_BYTES_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    found: bool
    dropped_items: int
    dropped_bytes: int
    epoch: int
    def __init__(self, found: bool = ..., dropped_items: _Optional[int] = ..., dropped_bytes: _Optional[int] = ..., epoch: _Optional[int] = ...) -> None: ...

class ReplayCloseRequest(_message.Message):
    __slots__ = ("buffer", "call_id")
    BUFFER_FIELD_NUMBER: _ClassVar[int]
    CALL_ID_FIELD_NUMBER: _ClassVar[int]
    buffer: ReplayRef
    call_id: _call_pb2.CallId
    def __init__(self, buffer: _Optional[_Union[ReplayRef, _Mapping]] = ..., call_id: _Optional[_Union[_call_pb2.CallId, _Mapping]] = ...) -> None: ...

class ReplayCloseResponse(_message.Message):
    __slots__ = ("epoch",)
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    epoch: int
    def __init__(self, epoch: _Optional[int] = ...) -> None: ...

class ReplayDeleteRequest(_message.Message):
    __slots__ = ("buffer", "call_id")
    BUFFER_FIELD_NUMBER: _ClassVar[int]
    CALL_ID_FIELD_NUMBER: _ClassVar[int]
    buffer: ReplayRef
    call_id: _call_pb2.CallId
    def __init__(self, buffer: _Optional[_Union[ReplayRef, _Mapping]] = ..., call_id: _Optional[_Union[_call_pb2.CallId, _Mapping]] = ...) -> None: ...

class ReplayDeleteResponse(_message.Message):
    __slots__ = ("found", "epoch")
    FOUND_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    found: bool
    epoch: int
    def __init__(self, found: bool = ..., epoch: _Optional[int] = ...) -> None: ...

class ReplayWeighRequest(_message.Message):
    __slots__ = ("buffer", "window", "seen_revision", "timeout")
    BUFFER_FIELD_NUMBER: _ClassVar[int]
    WINDOW_FIELD_NUMBER: _ClassVar[int]
    SEEN_REVISION_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_FIELD_NUMBER: _ClassVar[int]
    buffer: ReplayRef
    window: int
    seen_revision: int
    timeout: _duration_pb2.Duration
    def __init__(self, buffer: _Optional[_Union[ReplayRef, _Mapping]] = ..., window: _Optional[int] = ..., seen_revision: _Optional[int] = ..., timeout: _Optional[_Union[datetime.timedelta, _duration_pb2.Duration, _Mapping]] = ...) -> None: ...

class ReplayWeighResponse(_message.Message):
    __slots__ = ("size", "choices", "mass", "least_mass", "draws_left", "shuffle_pass", "undrawn", "closed", "revision", "epoch")
    SIZE_FIELD_NUMBER: _ClassVar[int]
    CHOICES_FIELD_NUMBER: _ClassVar[int]
    MASS_FIELD_NUMBER: _ClassVar[int]
    LEAST_MASS_FIELD_NUMBER: _ClassVar[int]
    DRAWS_LEFT_FIELD_NUMBER: _ClassVar[int]
    SHUFFLE_PASS_FIELD_NUMBER: _ClassVar[int]
    UNDRAWN_FIELD_NUMBER: _ClassVar[int]
    CLOSED_FIELD_NUMBER: _ClassVar[int]
    REVISION_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    size: int
    choices: int
    mass: float
    least_mass: float
    draws_left: int
    shuffle_pass: int
    undrawn: int
    closed: bool
    revision: int
    epoch: int
    def __init__(self, size: _Optional[int] = ..., choices: _Optional[int] = ..., mass: _Optional[float] = ..., least_mass: _Optional[float] = ..., draws_left: _Optional[int] = ..., shuffle_pass: _Optional[int] = ..., undrawn: _Optional[int] = ..., closed: bool = ..., revision: _Optional[int] = ..., epoch: _Optional[int] = ...) -> None: ...

class ReplayPaceRequest(_message.Message):
    __slots__ = ("buffer", "inserts", "draws", "timeout", "call_id")
    BUFFER_FIELD_NUMBER: _ClassVar[int]
    INSERTS_FIELD_NUMBER: _ClassVar[int]
    DRAWS_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_FIELD_NUMBER: _ClassVar[int]
    CALL_ID_FIELD_NUMBER: _ClassVar[int]
    buffer: ReplayRef
    inserts: int
    draws: int
    timeout: _duration_pb2.Duration
    call_id: _call_pb2.CallId
    def __init__(self, buffer: _Optional[_Union[ReplayRef, _Mapping]] = ..., inserts: _Optional[int] = ..., draws: _Optional[int] = ..., timeout: _Optional[_Union[datetime.timedelta, _duration_pb2.Duration, _Mapping]] = ..., call_id: _Optional[_Union[_call_pb2.CallId, _Mapping]] = ...) -> None: ...

class ReplayPaceResponse(_message.Message):
    __slots__ = ("epoch",)
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    epoch: int
    def __init__(self, epoch: _Optional[int] = ...) -> None: ...
