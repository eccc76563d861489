import datetime

from google.protobuf import duration_pb2 as _duration_pb2
from tensorsession.v1 import call_pb2 as _call_pb2
from tensorsession.v1 import cluster_pb2 as _cluster_pb2
from tensorsession.v1 import graph_pb2 as _graph_pb2
from tensorsession.v1 import staging_map_pb2 as _staging_map_pb2
from tensorsession.v1 import tensor_pb2 as _tensor_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class GetServerInfoRequest(_message.Message):
    __slots__ = ("local_lane", "direct")
    LOCAL_LANE_FIELD_NUMBER: _ClassVar[int]
    DIRECT_FIELD_NUMBER: _ClassVar[int]
    local_lane: bool
    direct: bool
    def __init__(self, local_lane: bool = ..., direct: bool = ...) -> None: ...

class GetServerInfoResponse(_message.Message):
    __slots__ = ("version", "max_message_bytes", "local_lane", "express_version", "cluster", "direct", "window_bytes", "epoch")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    MAX_MESSAGE_BYTES_FIELD_NUMBER: _ClassVar[int]
    LOCAL_LANE_FIELD_NUMBER: _ClassVar[int]
    EXPRESS_VERSION_FIELD_NUMBER: _ClassVar[int]
    CLUSTER_FIELD_NUMBER: _ClassVar[int]
    DIRECT_FIELD_NUMBER: _ClassVar[int]
    WINDOW_BYTES_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    version: str
    max_message_bytes: int
    local_lane: bytes
    express_version: int
    cluster: _cluster_pb2.ClusterInfo
    direct: bytes
    window_bytes: int
    epoch: int
    def __init__(self, version: _Optional[str] = ..., max_message_bytes: _Optional[int] = ..., local_lane: _Optional[bytes] = ..., express_version: _Optional[int] = ..., cluster: _Optional[_Union[_cluster_pb2.ClusterInfo, _Mapping]] = ..., direct: _Optional[bytes] = ..., window_bytes: _Optional[int] = ..., epoch: _Optional[int] = ...) -> None: ...

class CreateSessionRequest(_message.Message):
    __slots__ = ("graph", "lease", "renew_interval", "client", "call_id")
    GRAPH_FIELD_NUMBER: _ClassVar[int]
    LEASE_FIELD_NUMBER: _ClassVar[int]
    RENEW_INTERVAL_FIELD_NUMBER: _ClassVar[int]
    CLIENT_FIELD_NUMBER: _ClassVar[int]
    CALL_ID_FIELD_NUMBER: _ClassVar[int]
    graph: _graph_pb2.GraphDef
    lease: _duration_pb2.Duration
    renew_interval: _duration_pb2.Duration
    client: ClientInfo
    call_id: _call_pb2.CallId
    def __init__(self, graph: _Optional[_Union[_graph_pb2.GraphDef, _Mapping]] = ..., lease: _Optional[_Union[datetime.timedelta, _duration_pb2.Duration, _Mapping]] = ..., renew_interval: _Optional[_Union[datetime.timedelta, _duration_pb2.Duration, _Mapping]] = ..., client: _Optional[_Union[ClientInfo, _Mapping]] = ..., call_id: _Optional[_Union[_call_pb2.CallId, _Mapping]] = ...) -> None: ...

class ClientInfo(_message.Message):
    __slots__ = ("name", "host", "pid", "program")
    NAME_FIELD_NUMBER: _ClassVar[int]
    HOST_FIELD_NUMBER: _ClassVar[int]
    PID_FIELD_NUMBER: _ClassVar[int]
    PROGRAM_FIELD_NUMBER: _ClassVar[int]
    name: str
    host: str
    pid: int
    program: str
    def __init__(self, name: _Optional[str] = ..., host: _Optional[str] = ..., pid: _Optional[int] = ..., program: _Optional[str] = ...) -> None: ...

class CreateSessionResponse(_message.Message):
    __slots__ = ("session_id", "lease", "epoch")
    SESSION_ID_FIELD_NUMBER: _ClassVar[int]
    LEASE_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    session_id: str
    lease: _duration_pb2.Duration
    epoch: int
    def __init__(self, session_id: _Optional[str] = ..., lease: _Optional[_Union[datetime.timedelta, _duration_pb2.Duration, _Mapping]] = ..., epoch: _Optional[int] = ...) -> None: ...

class RenewSessionRequest(_message.Message):
    __slots__ = ("session_id", "release", "acknowledged")
    SESSION_ID_FIELD_NUMBER: _ClassVar[int]
    RELEASE_FIELD_NUMBER: _ClassVar[int]
    ACKNOWLEDGED_FIELD_NUMBER: _ClassVar[int]
    session_id: str
    release: _containers.RepeatedScalarFieldContainer[str]
    acknowledged: _containers.RepeatedCompositeFieldContainer[_call_pb2.CallId]
    def __init__(self, session_id: _Optional[str] = ..., release: _Optional[_Iterable[str]] = ..., acknowledged: _Optional[_Iterable[_Union[_call_pb2.CallId, _Mapping]]] = ...) -> None: ...

class RenewSessionResponse(_message.Message):
    __slots__ = ("lease", "epoch")
    LEASE_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    lease: _duration_pb2.Duration
    epoch: int
    def __init__(self, lease: _Optional[_Union[datetime.timedelta, _duration_pb2.Duration, _Mapping]] = ..., epoch: _Optional[int] = ...) -> None: ...

class CloseSessionRequest(_message.Message):
    __slots__ = ("session_id", "call_id")
    SESSION_ID_FIELD_NUMBER: _ClassVar[int]
    CALL_ID_FIELD_NUMBER: _ClassVar[int]
    session_id: str
    call_id: _call_pb2.CallId
    def __init__(self, session_id: _Optional[str] = ..., call_id: _Optional[_Union[_call_pb2.CallId, _Mapping]] = ...) -> None: ...

class CloseSessionResponse(_message.Message):
    __slots__ = ("epoch",)
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    epoch: int
    def __init__(self, epoch: _Optional[int] = ...) -> None: ...

class ExtendSessionRequest(_message.Message):
    __slots__ = ("session_id", "graph", "call_id")
    SESSION_ID_FIELD_NUMBER: _ClassVar[int]
    GRAPH_FIELD_NUMBER: _ClassVar[int]
    CALL_ID_FIELD_NUMBER: _ClassVar[int]
    session_id: str
    graph: _graph_pb2.GraphDef
    call_id: _call_pb2.CallId
    def __init__(self, session_id: _Optional[str] = ..., graph: _Optional[_Union[_graph_pb2.GraphDef, _Mapping]] = ..., call_id: _Optional[_Union[_call_pb2.CallId, _Mapping]] = ...) -> None: ...

class ExtendSessionResponse(_message.Message):
    __slots__ = ("epoch",)
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    epoch: int
    def __init__(self, epoch: _Optional[int] = ...) -> None: ...

class RunRequest(_message.Message):
    __slots__ = ("session_id", "feeds", "fetches", "targets", "keep", "trace", "graph", "release", "timeout", "call_id")
    SESSION_ID_FIELD_NUMBER: _ClassVar[int]
    FEEDS_FIELD_NUMBER: _ClassVar[int]
    FETCHES_FIELD_NUMBER: _ClassVar[int]
    TARGETS_FIELD_NUMBER: _ClassVar[int]
    KEEP_FIELD_NUMBER: _ClassVar[int]
    TRACE_FIELD_NUMBER: _ClassVar[int]
    GRAPH_FIELD_NUMBER: _ClassVar[int]
    RELEASE_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_FIELD_NUMBER: _ClassVar[int]
    CALL_ID_FIELD_NUMBER: _ClassVar[int]
    session_id: str
    feeds: _containers.RepeatedCompositeFieldContainer[_tensor_pb2.NamedTensor]
    fetches: _containers.RepeatedScalarFieldContainer[str]
    targets: _containers.RepeatedScalarFieldContainer[str]
    keep: _containers.RepeatedScalarFieldContainer[int]
    trace: bool
    graph: _graph_pb2.GraphDef
    release: _containers.RepeatedScalarFieldContainer[str]
    timeout: _duration_pb2.Duration
    call_id: _call_pb2.CallId
    def __init__(self, session_id: _Optional[str] = ..., feeds: _Optional[_Iterable[_Union[_tensor_pb2.NamedTensor, _Mapping]]] = ..., fetches: _Optional[_Iterable[str]] = ..., targets: _Optional[_Iterable[str]] = ..., keep: _Optional[_Iterable[int]] = ..., trace: bool = ..., graph: _Optional[_Union[_graph_pb2.GraphDef, _Mapping]] = ..., release: _Optional[_Iterable[str]] = ..., timeout: _Optional[_Union[datetime.timedelta, _duration_pb2.Duration, _Mapping]] = ..., call_id: _Optional[_Union[_call_pb2.CallId, _Mapping]] = ...) -> None: ...

class RunResponse(_message.Message):
    __slots__ = ("outputs", "metadata", "released", "epoch")
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    METADATA_FIELD_NUMBER: _ClassVar[int]
    RELEASED_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    outputs: _containers.RepeatedCompositeFieldContainer[_tensor_pb2.TensorProto]
    metadata: bytes
    released: bool
    epoch: int
    def __init__(self, outputs: _Optional[_Iterable[_Union[_tensor_pb2.TensorProto, _Mapping]]] = ..., metadata: _Optional[bytes] = ..., released: bool = ..., epoch: _Optional[int] = ...) -> None: ...

class PutTensorRequest(_message.Message):
    __slots__ = ("session_id", "tensor", "call_id")
    SESSION_ID_FIELD_NUMBER: _ClassVar[int]
    TENSOR_FIELD_NUMBER: _ClassVar[int]
    CALL_ID_FIELD_NUMBER: _ClassVar[int]
    session_id: str
    tensor: _tensor_pb2.TensorProto
    call_id: _call_pb2.CallId
    def __init__(self, session_id: _Optional[str] = ..., tensor: _Optional[_Union[_tensor_pb2.TensorProto, _Mapping]] = ..., call_id: _Optional[_Union[_call_pb2.CallId, _Mapping]] = ...) -> None: ...

class PutTensorResponse(_message.Message):
    __slots__ = ("handle", "epoch")
    HANDLE_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    handle: str
    epoch: int
    def __init__(self, handle: _Optional[str] = ..., epoch: _Optional[int] = ...) -> None: ...

class AxisSlice(_message.Message):
    __slots__ = ("start", "stop", "step", "index")
    START_FIELD_NUMBER: _ClassVar[int]
    STOP_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    INDEX_FIELD_NUMBER: _ClassVar[int]
    start: int
    stop: int
    step: int
    index: int
    def __init__(self, start: _Optional[int] = ..., stop: _Optional[int] = ..., step: _Optional[int] = ..., index: _Optional[int] = ...) -> None: ...

class GetTensorRequest(_message.Message):
    __slots__ = ("session_id", "handle", "slices", "describe_only")
    SESSION_ID_FIELD_NUMBER: _ClassVar[int]
    HANDLE_FIELD_NUMBER: _ClassVar[int]
    SLICES_FIELD_NUMBER: _ClassVar[int]
    DESCRIBE_ONLY_FIELD_NUMBER: _ClassVar[int]
    session_id: str
    handle: str
    slices: _containers.RepeatedCompositeFieldContainer[AxisSlice]
    describe_only: bool
    def __init__(self, session_id: _Optional[str] = ..., handle: _Optional[str] = ..., slices: _Optional[_Iterable[_Union[AxisSlice, _Mapping]]] = ..., describe_only: bool = ...) -> None: ...

class GetTensorResponse(_message.Message):
    __slots__ = ("tensor", "epoch")
    TENSOR_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    tensor: _tensor_pb2.TensorProto
    epoch: int
    def __init__(self, tensor: _Optional[_Union[_tensor_pb2.TensorProto, _Mapping]] = ..., epoch: _Optional[int] = ...) -> None: ...

class DeleteSessionTensorRequest(_message.Message):
    __slots__ = ("session_id", "handle", "call_id")
    SESSION_ID_FIELD_NUMBER: _ClassVar[int]
    HANDLE_FIELD_NUMBER: _ClassVar[int]
    CALL_ID_FIELD_NUMBER: _ClassVar[int]
    session_id: str
    handle: str
    call_id: _call_pb2.CallId
    def __init__(self, session_id: _Optional[str] = ..., handle: _Optional[str] = ..., call_id: _Optional[_Union[_call_pb2.CallId, _Mapping]] = ...) -> None: ...

class DeleteSessionTensorResponse(_message.Message):
    __slots__ = ("epoch",)
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    epoch: int
    def __init__(self, epoch: _Optional[int] = ...) -> None: ...

class GetStatsRequest(_message.Message):
    __slots__ = ("session_id", "this_shard")
    SESSION_ID_FIELD_NUMBER: _ClassVar[int]
    THIS_SHARD_FIELD_NUMBER: _ClassVar[int]
    session_id: str
    this_shard: bool
    def __init__(self, session_id: _Optional[str] = ..., this_shard: bool = ...) -> None: ...

class SessionStats(_message.Message):
    __slots__ = ("held_bytes", "handles", "tensor_arrays", "graph_nodes")
    HELD_BYTES_FIELD_NUMBER: _ClassVar[int]
    HANDLES_FIELD_NUMBER: _ClassVar[int]
    TENSOR_ARRAYS_FIELD_NUMBER: _ClassVar[int]
    GRAPH_NODES_FIELD_NUMBER: _ClassVar[int]
    held_bytes: int
    handles: int
    tensor_arrays: int
    graph_nodes: int
    def __init__(self, held_bytes: _Optional[int] = ..., handles: _Optional[int] = ..., tensor_arrays: _Optional[int] = ..., graph_nodes: _Optional[int] = ...) -> None: ...

class GetStatsResponse(_message.Message):
    __slots__ = ("held_bytes", "kept_reply_bytes", "used_bytes", "memory_limit", "sessions", "waiters", "maps", "session", "models", "model_bytes", "missing_shards", "epoch")
    HELD_BYTES_FIELD_NUMBER: _ClassVar[int]
    KEPT_REPLY_BYTES_FIELD_NUMBER: _ClassVar[int]
    USED_BYTES_FIELD_NUMBER: _ClassVar[int]
    MEMORY_LIMIT_FIELD_NUMBER: _ClassVar[int]
    SESSIONS_FIELD_NUMBER: _ClassVar[int]
    WAITERS_FIELD_NUMBER: _ClassVar[int]
    MAPS_FIELD_NUMBER: _ClassVar[int]
    SESSION_FIELD_NUMBER: _ClassVar[int]
    MODELS_FIELD_NUMBER: _ClassVar[int]
    MODEL_BYTES_FIELD_NUMBER: _ClassVar[int]
    MISSING_SHARDS_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    held_bytes: int
    kept_reply_bytes: int
    used_bytes: int
    memory_limit: int
    sessions: int
    waiters: int
    maps: _containers.RepeatedCompositeFieldContainer[_staging_map_pb2.MapStats]
    session: SessionStats
    models: int
    model_bytes: int
    missing_shards: _containers.RepeatedScalarFieldContainer[int]
    epoch: int
    def __init__(self, held_bytes: _Optional[int] = ..., kept_reply_bytes: _Optional[int] = ..., used_bytes: _Optional[int] = ..., memory_limit: _Optional[int] = ..., sessions: _Optional[int] = ..., waiters: _Optional[int] = ..., maps: _Optional[_Iterable[_Union[_staging_map_pb2.MapStats, _Mapping]]] = ..., session: _Optional[_Union[SessionStats, _Mapping]] = ..., models: _Optional[int] = ..., model_bytes: _Optional[int] = ..., missing_shards: _Optional[_Iterable[int]] = ..., epoch: _Optional[int] = ...) -> None: ...

class SnapshotRequest(_message.Message):
    __slots__ = ("session_id", "this_shard")
    SESSION_ID_FIELD_NUMBER: _ClassVar[int]
    THIS_SHARD_FIELD_NUMBER: _ClassVar[int]
    session_id: str
    this_shard: bool
    def __init__(self, session_id: _Optional[str] = ..., this_shard: bool = ...) -> None: ...

class SnapshotResponse(_message.Message):
    __slots__ = ("epoch",)
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    epoch: int
    def __init__(self, epoch: _Optional[int] = ...) -> None: ...
