from tensorsession.v1 import model_pb2 as _model_pb2
from tensorsession.v1 import replay_pb2 as _replay_pb2
from tensorsession.v1 import session_pb2 as _session_pb2
from tensorsession.v1 import staging_map_pb2 as _staging_map_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ListResourcesRequest(_message.Message):
    __slots__ = ("limit", "tensors", "this_shard", "filter", "blocked_first")
    LIMIT_FIELD_NUMBER: _ClassVar[int]
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    THIS_SHARD_FIELD_NUMBER: _ClassVar[int]
    FILTER_FIELD_NUMBER: _ClassVar[int]
    BLOCKED_FIRST_FIELD_NUMBER: _ClassVar[int]
    limit: int
    tensors: bool
    this_shard: bool
    filter: str
    blocked_first: bool
    def __init__(self, limit: _Optional[int] = ..., tensors: bool = ..., this_shard: bool = ..., filter: _Optional[str] = ..., blocked_first: bool = ...) -> None: ...

class ListedSession(_message.Message):
    __slots__ = ("label", "held_bytes", "handles", "tensor_arrays", "graph_nodes", "calls", "taken_items", "age_seconds", "client")
    LABEL_FIELD_NUMBER: _ClassVar[int]
    HELD_BYTES_FIELD_NUMBER: _ClassVar[int]
    HANDLES_FIELD_NUMBER: _ClassVar[int]
    TENSOR_ARRAYS_FIELD_NUMBER: _ClassVar[int]
    GRAPH_NODES_FIELD_NUMBER: _ClassVar[int]
    CALLS_FIELD_NUMBER: _ClassVar[int]
    TAKEN_ITEMS_FIELD_NUMBER: _ClassVar[int]
    AGE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    CLIENT_FIELD_NUMBER: _ClassVar[int]
    label: str
    held_bytes: int
    handles: int
    tensor_arrays: int
    graph_nodes: int
    calls: int
    taken_items: int
    age_seconds: float
    client: _session_pb2.ClientInfo
    def __init__(self, label: _Optional[str] = ..., held_bytes: _Optional[int] = ..., handles: _Optional[int] = ..., tensor_arrays: _Optional[int] = ..., graph_nodes: _Optional[int] = ..., calls: _Optional[int] = ..., taken_items: _Optional[int] = ..., age_seconds: _Optional[float] = ..., client: _Optional[_Union[_session_pb2.ClientInfo, _Mapping]] = ...) -> None: ...

class ListedHandle(_message.Message):
    __slots__ = ("label", "session", "dtype", "shape", "held_bytes", "age_seconds")
    LABEL_FIELD_NUMBER: _ClassVar[int]
    SESSION_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    HELD_BYTES_FIELD_NUMBER: _ClassVar[int]
    AGE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    label: str
    session: str
    dtype: str
    shape: _containers.RepeatedScalarFieldContainer[int]
    held_bytes: int
    age_seconds: float
    def __init__(self, label: _Optional[str] = ..., session: _Optional[str] = ..., dtype: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ..., held_bytes: _Optional[int] = ..., age_seconds: _Optional[float] = ...) -> None: ...

class ListedTensorArray(_message.Message):
    __slots__ = ("label", "session", "dtype", "size", "held_bytes", "age_seconds")
    LABEL_FIELD_NUMBER: _ClassVar[int]
    SESSION_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    HELD_BYTES_FIELD_NUMBER: _ClassVar[int]
    AGE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    label: str
    session: str
    dtype: str
    size: int
    held_bytes: int
    age_seconds: float
    def __init__(self, label: _Optional[str] = ..., session: _Optional[str] = ..., dtype: _Optional[str] = ..., size: _Optional[int] = ..., held_bytes: _Optional[int] = ..., age_seconds: _Optional[float] = ...) -> None: ...

class ListedMap(_message.Message):
    __slots__ = ("stats", "session", "age_seconds")
    STATS_FIELD_NUMBER: _ClassVar[int]
    SESSION_FIELD_NUMBER: _ClassVar[int]
    AGE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    stats: _staging_map_pb2.MapStats
    session: str
    age_seconds: float
    def __init__(self, stats: _Optional[_Union[_staging_map_pb2.MapStats, _Mapping]] = ..., session: _Optional[str] = ..., age_seconds: _Optional[float] = ...) -> None: ...

class ListedModel(_message.Message):
    __slots__ = ("label", "name", "held_bytes", "sessions", "calls", "age_seconds", "stats")
    LABEL_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    HELD_BYTES_FIELD_NUMBER: _ClassVar[int]
    SESSIONS_FIELD_NUMBER: _ClassVar[int]
    CALLS_FIELD_NUMBER: _ClassVar[int]
    AGE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    STATS_FIELD_NUMBER: _ClassVar[int]
    label: str
    name: str
    held_bytes: int
    sessions: int
    calls: int
    age_seconds: float
    stats: _model_pb2.ModelStats
    def __init__(self, label: _Optional[str] = ..., name: _Optional[str] = ..., held_bytes: _Optional[int] = ..., sessions: _Optional[int] = ..., calls: _Optional[int] = ..., age_seconds: _Optional[float] = ..., stats: _Optional[_Union[_model_pb2.ModelStats, _Mapping]] = ...) -> None: ...

class ListedWait(_message.Message):
    __slots__ = ("session", "producer", "kind", "container", "name", "key", "age_seconds", "cause", "client")
    SESSION_FIELD_NUMBER: _ClassVar[int]
    PRODUCER_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    CONTAINER_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    AGE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    CAUSE_FIELD_NUMBER: _ClassVar[int]
    CLIENT_FIELD_NUMBER: _ClassVar[int]
    session: str
    producer: bool
    kind: str
    container: str
    name: str
    key: int
    age_seconds: float
    cause: str
    client: _session_pb2.ClientInfo
    def __init__(self, session: _Optional[str] = ..., producer: bool = ..., kind: _Optional[str] = ..., container: _Optional[str] = ..., name: _Optional[str] = ..., key: _Optional[int] = ..., age_seconds: _Optional[float] = ..., cause: _Optional[str] = ..., client: _Optional[_Union[_session_pb2.ClientInfo, _Mapping]] = ...) -> None: ...

class ListResourcesResponse(_message.Message):
    __slots__ = ("tenant", "held_bytes", "used_bytes", "memory_limit", "sessions", "session_count", "handles", "handle_count", "tensor_arrays", "tensor_array_count", "maps", "map_count", "waits", "wait_count", "models", "model_count", "missing_shards", "resources", "resource_count", "replay_buffers", "replay_buffer_count", "epoch")
    TENANT_FIELD_NUMBER: _ClassVar[int]
    HELD_BYTES_FIELD_NUMBER: _ClassVar[int]
    USED_BYTES_FIELD_NUMBER: _ClassVar[int]
    MEMORY_LIMIT_FIELD_NUMBER: _ClassVar[int]
    SESSIONS_FIELD_NUMBER: _ClassVar[int]
    SESSION_COUNT_FIELD_NUMBER: _ClassVar[int]
    HANDLES_FIELD_NUMBER: _ClassVar[int]
    HANDLE_COUNT_FIELD_NUMBER: _ClassVar[int]
    TENSOR_ARRAYS_FIELD_NUMBER: _ClassVar[int]
    TENSOR_ARRAY_COUNT_FIELD_NUMBER: _ClassVar[int]
    MAPS_FIELD_NUMBER: _ClassVar[int]
    MAP_COUNT_FIELD_NUMBER: _ClassVar[int]
    WAITS_FIELD_NUMBER: _ClassVar[int]
    WAIT_COUNT_FIELD_NUMBER: _ClassVar[int]
    MODELS_FIELD_NUMBER: _ClassVar[int]
    MODEL_COUNT_FIELD_NUMBER: _ClassVar[int]
    MISSING_SHARDS_FIELD_NUMBER: _ClassVar[int]
    RESOURCES_FIELD_NUMBER: _ClassVar[int]
    RESOURCE_COUNT_FIELD_NUMBER: _ClassVar[int]
    REPLAY_BUFFERS_FIELD_NUMBER: _ClassVar[int]
    REPLAY_BUFFER_COUNT_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    tenant: str
    held_bytes: int
    used_bytes: int
    memory_limit: int
    sessions: _containers.RepeatedCompositeFieldContainer[ListedSession]
    session_count: int
    handles: _containers.RepeatedCompositeFieldContainer[ListedHandle]
    handle_count: int
    tensor_arrays: _containers.RepeatedCompositeFieldContainer[ListedTensorArray]
    tensor_array_count: int
    maps: _containers.RepeatedCompositeFieldContainer[ListedMap]
    map_count: int
    waits: _containers.RepeatedCompositeFieldContainer[ListedWait]
    wait_count: int
    models: _containers.RepeatedCompositeFieldContainer[ListedModel]
    model_count: int
    missing_shards: _containers.RepeatedScalarFieldContainer[int]
    resources: _containers.RepeatedCompositeFieldContainer[ListedResource]
    resource_count: int
    replay_buffers: _containers.RepeatedCompositeFieldContainer[_replay_pb2.ReplayStats]
    replay_buffer_count: int
    epoch: int
    def __init__(self, tenant: _Optional[str] = ..., held_bytes: _Optional[int] = ..., used_bytes: _Optional[int] = ..., memory_limit: _Optional[int] = ..., sessions: _Optional[_Iterable[_Union[ListedSession, _Mapping]]] = ..., session_count: _Optional[int] = ..., handles: _Optional[_Iterable[_Union[ListedHandle, _Mapping]]] = ..., handle_count: _Optional[int] = ..., tensor_arrays: _Optional[_Iterable[_Union[ListedTensorArray, _Mapping]]] = ..., tensor_array_count: _Optional[int] = ..., maps: _Optional[_Iterable[_Union[ListedMap, _Mapping]]] = ..., map_count: _Optional[int] = ..., waits: _Optional[_Iterable[_Union[ListedWait, _Mapping]]] = ..., wait_count: _Optional[int] = ..., models: _Optional[_Iterable[_Union[ListedModel, _Mapping]]] = ..., model_count: _Optional[int] = ..., missing_shards: _Optional[_Iterable[int]] = ..., resources: _Optional[_Iterable[_Union[ListedResource, _Mapping]]] = ..., resource_count: _Optional[int] = ..., replay_buffers: _Optional[_Iterable[_Union[_replay_pb2.ReplayStats, _Mapping]]] = ..., replay_buffer_count: _Optional[int] = ..., epoch: _Optional[int] = ...) -> None: ...

class ListedResource(_message.Message):
    __slots__ = ("kind", "container", "name", "session", "size", "held_bytes")
    KIND_FIELD_NUMBER: _ClassVar[int]
    CONTAINER_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    SESSION_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    HELD_BYTES_FIELD_NUMBER: _ClassVar[int]
    kind: str
    container: str
    name: str
    session: str
    size: int
    held_bytes: int
    def __init__(self, kind: _Optional[str] = ..., container: _Optional[str] = ..., name: _Optional[str] = ..., session: _Optional[str] = ..., size: _Optional[int] = ..., held_bytes: _Optional[int] = ...) -> None: ...
