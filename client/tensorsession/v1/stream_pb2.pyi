from tensorsession.v1 import cluster_pb2 as _cluster_pb2
from tensorsession.v1 import listing_pb2 as _listing_pb2
from tensorsession.v1 import model_pb2 as _model_pb2
from tensorsession.v1 import replay_pb2 as _replay_pb2
from tensorsession.v1 import session_pb2 as _session_pb2
from tensorsession.v1 import staging_map_pb2 as _staging_map_pb2
from tensorsession.v1 import tensor_array_pb2 as _tensor_array_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Hello(_message.Message):
    __slots__ = ("client", "follows_pace", "group", "direct")
    CLIENT_FIELD_NUMBER: _ClassVar[int]
    FOLLOWS_PACE_FIELD_NUMBER: _ClassVar[int]
    GROUP_FIELD_NUMBER: _ClassVar[int]
    DIRECT_FIELD_NUMBER: _ClassVar[int]
    client: str
    follows_pace: bool
    group: str
    direct: bool
    def __init__(self, client: _Optional[str] = ..., follows_pace: bool = ..., group: _Optional[str] = ..., direct: bool = ...) -> None: ...

class Pace(_message.Message):
    __slots__ = ("on", "read_bytes")
    ON_FIELD_NUMBER: _ClassVar[int]
    READ_BYTES_FIELD_NUMBER: _ClassVar[int]
    on: bool
    read_bytes: int
    def __init__(self, on: bool = ..., read_bytes: _Optional[int] = ...) -> None: ...

class CallError(_message.Message):
    __slots__ = ("code", "message", "reason", "epoch")
    CODE_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    code: int
    message: str
    reason: str
    epoch: int
    def __init__(self, code: _Optional[int] = ..., message: _Optional[str] = ..., reason: _Optional[str] = ..., epoch: _Optional[int] = ...) -> None: ...

class StreamRequest(_message.Message):
    __slots__ = ("id", "payload_sizes", "chunk", "cancel", "hello", "express", "pace", "get_server_info", "create_session", "renew_session", "close_session", "extend_session", "run", "put_tensor", "get_tensor", "delete_session_tensor", "get_stats", "tensor_array_create", "tensor_array_write", "tensor_array_read", "tensor_array_size", "tensor_array_stack", "tensor_array_gather", "tensor_array_scatter", "tensor_array_concat", "tensor_array_split", "tensor_array_gradient", "tensor_array_close", "map_put", "map_put_many", "map_peek", "map_pop", "map_pop_many", "map_take", "map_commit", "map_give_back", "map_stats", "map_clear", "map_close", "map_delete", "map_watch", "map_op", "list_resources", "snapshot", "load_model", "unload_model", "map_peek_many", "map_keys", "replay_add", "replay_sample", "replay_set_priorities", "replay_stats", "replay_clear", "replay_close", "replay_delete", "replay_weigh", "replay_pace")
    ID_FIELD_NUMBER: _ClassVar[int]
    PAYLOAD_SIZES_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    CANCEL_FIELD_NUMBER: _ClassVar[int]
    HELLO_FIELD_NUMBER: _ClassVar[int]
    EXPRESS_FIELD_NUMBER: _ClassVar[int]
    PACE_FIELD_NUMBER: _ClassVar[int]
    GET_SERVER_INFO_FIELD_NUMBER: _ClassVar[int]
    CREATE_SESSION_FIELD_NUMBER: _ClassVar[int]
    RENEW_SESSION_FIELD_NUMBER: _ClassVar[int]
    CLOSE_SESSION_FIELD_NUMBER: _ClassVar[int]
    EXTEND_SESSION_FIELD_NUMBER: _ClassVar[int]
    RUN_FIELD_NUMBER: _ClassVar[int]
    PUT_TENSOR_FIELD_NUMBER: _ClassVar[int]
    GET_TENSOR_FIELD_NUMBER: _ClassVar[int]
    DELETE_SESSION_TENSOR_FIELD_NUMBER: _ClassVar[int]
    GET_STATS_FIELD_NUMBER: _ClassVar[int]
    TENSOR_ARRAY_CREATE_FIELD_NUMBER: _ClassVar[int]
    TENSOR_ARRAY_WRITE_FIELD_NUMBER: _ClassVar[int]
    TENSOR_ARRAY_READ_FIELD_NUMBER: _ClassVar[int]
    TENSOR_ARRAY_SIZE_FIELD_NUMBER: _ClassVar[int]
    TENSOR_ARRAY_STACK_FIELD_NUMBER: _ClassVar[int]
    TENSOR_ARRAY_GATHER_FIELD_NUMBER: _ClassVar[int]
    TENSOR_ARRAY_SCATTER_FIELD_NUMBER: _ClassVar[int]
    TENSOR_ARRAY_CONCAT_FIELD_NUMBER: _ClassVar[int]
    TENSOR_ARRAY_SPLIT_FIELD_NUMBER: _ClassVar[int]
    TENSOR_ARRAY_GRADIENT_FIELD_NUMBER: _ClassVar[int]
    TENSOR_ARRAY_CLOSE_FIELD_NUMBER: _ClassVar[int]
    MAP_PUT_FIELD_NUMBER: _ClassVar[int]
    MAP_PUT_MANY_FIELD_NUMBER: _ClassVar[int]
    MAP_PEEK_FIELD_NUMBER: _ClassVar[int]
    MAP_POP_FIELD_NUMBER: _ClassVar[int]
    MAP_POP_MANY_FIELD_NUMBER: _ClassVar[int]
    MAP_TAKE_FIELD_NUMBER: _ClassVar[int]
    MAP_COMMIT_FIELD_NUMBER: _ClassVar[int]
    MAP_GIVE_BACK_FIELD_NUMBER: _ClassVar[int]
    MAP_STATS_FIELD_NUMBER: _ClassVar[int]
    MAP_CLEAR_FIELD_NUMBER: _ClassVar[int]
    MAP_CLOSE_FIELD_NUMBER: _ClassVar[int]
    MAP_DELETE_FIELD_NUMBER: _ClassVar[int]
    MAP_WATCH_FIELD_NUMBER: _ClassVar[int]
    MAP_OP_FIELD_NUMBER: _ClassVar[int]
    LIST_RESOURCES_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOT_FIELD_NUMBER: _ClassVar[int]
    LOAD_MODEL_FIELD_NUMBER: _ClassVar[int]
    UNLOAD_MODEL_FIELD_NUMBER: _ClassVar[int]
    MAP_PEEK_MANY_FIELD_NUMBER: _ClassVar[int]
    MAP_KEYS_FIELD_NUMBER: _ClassVar[int]
    REPLAY_ADD_FIELD_NUMBER: _ClassVar[int]
    REPLAY_SAMPLE_FIELD_NUMBER: _ClassVar[int]
    REPLAY_SET_PRIORITIES_FIELD_NUMBER: _ClassVar[int]
    REPLAY_STATS_FIELD_NUMBER: _ClassVar[int]
    REPLAY_CLEAR_FIELD_NUMBER: _ClassVar[int]
    REPLAY_CLOSE_FIELD_NUMBER: _ClassVar[int]
    REPLAY_DELETE_FIELD_NUMBER: _ClassVar[int]
    REPLAY_WEIGH_FIELD_NUMBER: _ClassVar[int]
    REPLAY_PACE_FIELD_NUMBER: _ClassVar[int]
    id: int
    payload_sizes: _containers.RepeatedScalarFieldContainer[int]
    chunk: bytes
    cancel: bool
    hello: Hello
    express: bytes
    pace: Pace
    get_server_info: _session_pb2.GetServerInfoRequest
    create_session: _session_pb2.CreateSessionRequest
    renew_session: _session_pb2.RenewSessionRequest
    close_session: _session_pb2.CloseSessionRequest
    extend_session: _session_pb2.ExtendSessionRequest
    run: _session_pb2.RunRequest
    put_tensor: _session_pb2.PutTensorRequest
    get_tensor: _session_pb2.GetTensorRequest
    delete_session_tensor: _session_pb2.DeleteSessionTensorRequest
    get_stats: _session_pb2.GetStatsRequest
    tensor_array_create: _tensor_array_pb2.TensorArrayCreateRequest
    tensor_array_write: _tensor_array_pb2.TensorArrayWriteRequest
    tensor_array_read: _tensor_array_pb2.TensorArrayReadRequest
    tensor_array_size: _tensor_array_pb2.TensorArraySizeRequest
    tensor_array_stack: _tensor_array_pb2.TensorArrayStackRequest
    tensor_array_gather: _tensor_array_pb2.TensorArrayGatherRequest
    tensor_array_scatter: _tensor_array_pb2.TensorArrayScatterRequest
    tensor_array_concat: _tensor_array_pb2.TensorArrayConcatRequest
    tensor_array_split: _tensor_array_pb2.TensorArraySplitRequest
    tensor_array_gradient: _tensor_array_pb2.TensorArrayGradientRequest
    tensor_array_close: _tensor_array_pb2.TensorArrayCloseRequest
    map_put: _staging_map_pb2.MapPutRequest
    map_put_many: _staging_map_pb2.MapPutManyRequest
    map_peek: _staging_map_pb2.MapPeekRequest
    map_pop: _staging_map_pb2.MapPopRequest
    map_pop_many: _staging_map_pb2.MapPopManyRequest
    map_take: _staging_map_pb2.MapTakeRequest
    map_commit: _staging_map_pb2.MapCommitRequest
    map_give_back: _staging_map_pb2.MapGiveBackRequest
    map_stats: _staging_map_pb2.MapStatsRequest
    map_clear: _staging_map_pb2.MapClearRequest
    map_close: _staging_map_pb2.MapCloseRequest
    map_delete: _staging_map_pb2.MapDeleteRequest
    map_watch: _cluster_pb2.MapWatchRequest
    map_op: _cluster_pb2.MapOpRequest
    list_resources: _listing_pb2.ListResourcesRequest
    snapshot: _session_pb2.SnapshotRequest
    load_model: _model_pb2.LoadModelRequest
    unload_model: _model_pb2.UnloadModelRequest
    map_peek_many: _staging_map_pb2.MapPeekManyRequest
    map_keys: _staging_map_pb2.MapKeysRequest
    replay_add: _replay_pb2.ReplayAddRequest
    replay_sample: _replay_pb2.ReplaySampleRequest
    replay_set_priorities: _replay_pb2.ReplaySetPrioritiesRequest
    replay_stats: _replay_pb2.ReplayStatsRequest
    replay_clear: _replay_pb2.ReplayClearRequest
    replay_close: _replay_pb2.ReplayCloseRequest
    replay_delete: _replay_pb2.ReplayDeleteRequest
    replay_weigh: _replay_pb2.ReplayWeighRequest
    replay_pace: _replay_pb2.ReplayPaceRequest
    def __init__(self, id: _Optional[int] = ..., payload_sizes: _Optional[_Iterable[int]] = ..., chunk: _Optional[bytes] = ..., cancel: bool = ..., hello: _Optional[_Union[Hello, _Mapping]] = ..., express: _Optional[bytes] = ..., pace: _Optional[_Union[Pace, _Mapping]] = ..., get_server_info: _Optional[_Union[_session_pb2.GetServerInfoRequest, _Mapping]] = ..., create_session: _Optional[_Union[_session_pb2.CreateSessionRequest, _Mapping]] = ..., renew_session: _Optional[_Union[_session_pb2.RenewSessionRequest, _Mapping]] = ..., close_session: _Optional[_Union[_session_pb2.CloseSessionRequest, _Mapping]] = ..., extend_session: _Optional[_Union[_session_pb2.ExtendSessionRequest, _Mapping]] = ..., run: _Optional[_Union[_session_pb2.RunRequest, _Mapping]] = ..., put_tensor: _Optional[_Union[_session_pb2.PutTensorRequest, _Mapping]] = ..., get_tensor: _Optional[_Union[_session_pb2.GetTensorRequest, _Mapping]] = ..., delete_session_tensor: _Optional[_Union[_session_pb2.DeleteSessionTensorRequest, _Mapping]] = ..., get_stats: _Optional[_Union[_session_pb2.GetStatsRequest, _Mapping]] = ..., tensor_array_create: _Optional[_Union[_tensor_array_pb2.TensorArrayCreateRequest, _Mapping]] = ..., tensor_array_write: _Optional[_Union[_tensor_array_pb2.TensorArrayWriteRequest, _Mapping]] = ..., tensor_array_read: _Optional[_Union[_tensor_array_pb2.TensorArrayReadRequest, _Mapping]] = ..., tensor_array_size: _Optional[_Union[_tensor_array_pb2.TensorArraySizeRequest, _Mapping]] = ..., tensor_array_stack: _Optional[_Union[_tensor_array_pb2.TensorArrayStackRequest, _Mapping]] = ..., tensor_array_gather: _Optional[_Union[_tensor_array_pb2.TensorArrayGatherRequest, _Mapping]] = ..., tensor_array_scatter: _Optional[_Union[_tensor_array_pb2.TensorArrayScatterRequest, _Mapping]] = ..., tensor_array_concat: _Optional[_Union[_tensor_array_pb2.TensorArrayConcatRequest, _Mapping]] = ..., tensor_array_split: _Optional[_Union[_tensor_array_pb2.TensorArraySplitRequest, _Mapping]] = ..., tensor_array_gradient: _Optional[_Union[_tensor_array_pb2.TensorArrayGradientRequest, _Mapping]] = ..., tensor_array_close: _Optional[_Union[_tensor_array_pb2.TensorArrayCloseRequest, _Mapping]] = ..., map_put: _Optional[_Union[_staging_map_pb2.MapPutRequest, _Mapping]] = ..., map_put_many: _Optional[_Union[_staging_map_pb2.MapPutManyRequest, _Mapping]] = ..., map_peek: _Optional[_Union[_staging_map_pb2.MapPeekRequest, _Mapping]] = ..., map_pop: _Optional[_Union[_staging_map_pb2.MapPopRequest, _Mapping]] = ..., map_pop_many: _Optional[_Union[_staging_map_pb2.MapPopManyRequest, _Mapping]] = ..., map_take: _Optional[_Union[_staging_map_pb2.MapTakeRequest, _Mapping]] = ..., map_commit: _Optional[_Union[_staging_map_pb2.MapCommitRequest, _Mapping]] = ..., map_give_back: _Optional[_Union[_staging_map_pb2.MapGiveBackRequest, _Mapping]] = ..., map_stats: _Optional[_Union[_staging_map_pb2.MapStatsRequest, _Mapping]] = ..., map_clear: _Optional[_Union[_staging_map_pb2.MapClearRequest, _Mapping]] = ..., map_close: _Optional[_Union[_staging_map_pb2.MapCloseRequest, _Mapping]] = ..., map_delete: _Optional[_Union[_staging_map_pb2.MapDeleteRequest, _Mapping]] = ..., map_watch: _Optional[_Union[_cluster_pb2.MapWatchRequest, _Mapping]] = ..., map_op: _Optional[_Union[_cluster_pb2.MapOpRequest, _Mapping]] = ..., list_resources: _Optional[_Union[_listing_pb2.ListResourcesRequest, _Mapping]] = ..., snapshot: _Optional[_Union[_session_pb2.SnapshotRequest, _Mapping]] = ..., load_model: _Optional[_Union[_model_pb2.LoadModelRequest, _Mapping]] = ..., unload_model: _Optional[_Union[_model_pb2.UnloadModelRequest, _Mapping]] = ..., map_peek_many: _Optional[_Union[_staging_map_pb2.MapPeekManyRequest, _Mapping]] = ..., map_keys: _Optional[_Union[_staging_map_pb2.MapKeysRequest, _Mapping]] = ..., replay_add: _Optional[_Union[_replay_pb2.ReplayAddRequest, _Mapping]] = ..., replay_sample: _Optional[_Union[_replay_pb2.ReplaySampleRequest, _Mapping]] = ..., replay_set_priorities: _Optional[_Union[_replay_pb2.ReplaySetPrioritiesRequest, _Mapping]] = ..., replay_stats: _Optional[_Union[_replay_pb2.ReplayStatsRequest, _Mapping]] = ..., replay_clear: _Optional[_Union[_replay_pb2.ReplayClearRequest, _Mapping]] = ..., replay_close: _Optional[_Union[_replay_pb2.ReplayCloseRequest, _Mapping]] = ..., replay_delete: _Optional[_Union[_replay_pb2.ReplayDeleteRequest, _Mapping]] = ..., replay_weigh: _Optional[_Union[_replay_pb2.ReplayWeighRequest, _Mapping]] = ..., replay_pace: _Optional[_Union[_replay_pb2.ReplayPaceRequest, _Mapping]] = ...) -> None: ...

class StreamResponse(_message.Message):
    __slots__ = ("id", "payload_sizes", "chunk", "error", "express", "pace", "get_server_info", "create_session", "renew_session", "close_session", "extend_session", "run", "put_tensor", "get_tensor", "delete_session_tensor", "get_stats", "tensor_array_create", "tensor_array_write", "tensor_array_read", "tensor_array_size", "tensor_array_stack", "tensor_array_gather", "tensor_array_scatter", "tensor_array_concat", "tensor_array_split", "tensor_array_gradient", "tensor_array_close", "map_put", "map_put_many", "map_peek", "map_pop", "map_pop_many", "map_take", "map_commit", "map_give_back", "map_stats", "map_clear", "map_close", "map_delete", "map_watch", "map_op", "list_resources", "snapshot", "load_model", "unload_model", "map_peek_many", "map_keys", "replay_add", "replay_sample", "replay_set_priorities", "replay_stats", "replay_clear", "replay_close", "replay_delete", "replay_weigh", "replay_pace")
    ID_FIELD_NUMBER: _ClassVar[int]
    PAYLOAD_SIZES_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    EXPRESS_FIELD_NUMBER: _ClassVar[int]
    PACE_FIELD_NUMBER: _ClassVar[int]
    GET_SERVER_INFO_FIELD_NUMBER: _ClassVar[int]
    CREATE_SESSION_FIELD_NUMBER: _ClassVar[int]
    RENEW_SESSION_FIELD_NUMBER: _ClassVar[int]
    CLOSE_SESSION_FIELD_NUMBER: _ClassVar[int]
    EXTEND_SESSION_FIELD_NUMBER: _ClassVar[int]
    RUN_FIELD_NUMBER: _ClassVar[int]
    PUT_TENSOR_FIELD_NUMBER: _ClassVar[int]
    GET_TENSOR_FIELD_NUMBER: _ClassVar[int]
    DELETE_SESSION_TENSOR_FIELD_NUMBER: _ClassVar[int]
    GET_STATS_FIELD_NUMBER: _ClassVar[int]
    TENSOR_ARRAY_CREATE_FIELD_NUMBER: _ClassVar[int]
    TENSOR_ARRAY_WRITE_FIELD_NUMBER: _ClassVar[int]
    TENSOR_ARRAY_READ_FIELD_NUMBER: _ClassVar[int]
    TENSOR_ARRAY_SIZE_FIELD_NUMBER: _ClassVar[int]
    TENSOR_ARRAY_STACK_FIELD_NUMBER: _ClassVar[int]
    TENSOR_ARRAY_GATHER_FIELD_NUMBER: _ClassVar[int]
    TENSOR_ARRAY_SCATTER_FIELD_NUMBER: _ClassVar[int]
    TENSOR_ARRAY_CONCAT_FIELD_NUMBER: _ClassVar[int]
    TENSOR_ARRAY_SPLIT_FIELD_NUMBER: _ClassVar[int]
    TENSOR_ARRAY_GRADIENT_FIELD_NUMBER: _ClassVar[int]
    TENSOR_ARRAY_CLOSE_FIELD_NUMBER: _ClassVar[int]
    MAP_PUT_FIELD_NUMBER: _ClassVar[int]
    MAP_PUT_MANY_FIELD_NUMBER: _ClassVar[int]
    MAP_PEEK_FIELD_NUMBER: _ClassVar[int]
    MAP_POP_FIELD_NUMBER: _ClassVar[int]
    MAP_POP_MANY_FIELD_NUMBER: _ClassVar[int]
    MAP_TAKE_FIELD_NUMBER: _ClassVar[int]
    MAP_COMMIT_FIELD_NUMBER: _ClassVar[int]
    MAP_GIVE_BACK_FIELD_NUMBER: _ClassVar[int]
    MAP_STATS_FIELD_NUMBER: _ClassVar[int]
    MAP_CLEAR_FIELD_NUMBER: _ClassVar[int]
    MAP_CLOSE_FIELD_NUMBER: _ClassVar[int]
    MAP_DELETE_FIELD_NUMBER: _ClassVar[int]
    MAP_WATCH_FIELD_NUMBER: _ClassVar[int]
    MAP_OP_FIELD_NUMBER: _ClassVar[int]
    LIST_RESOURCES_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOT_FIELD_NUMBER: _ClassVar[int]
    LOAD_MODEL_FIELD_NUMBER: _ClassVar[int]
    UNLOAD_MODEL_FIELD_NUMBER: _ClassVar[int]
    MAP_PEEK_MANY_FIELD_NUMBER: _ClassVar[int]
    MAP_KEYS_FIELD_NUMBER: _ClassVar[int]
    REPLAY_ADD_FIELD_NUMBER: _ClassVar[int]
    REPLAY_SAMPLE_FIELD_NUMBER: _ClassVar[int]
    REPLAY_SET_PRIORITIES_FIELD_NUMBER: _ClassVar[int]
    REPLAY_STATS_FIELD_NUMBER: _ClassVar[int]
    REPLAY_CLEAR_FIELD_NUMBER: _ClassVar[int]
    REPLAY_CLOSE_FIELD_NUMBER: _ClassVar[int]
    REPLAY_DELETE_FIELD_NUMBER: _ClassVar[int]
    REPLAY_WEIGH_FIELD_NUMBER: _ClassVar[int]
    REPLAY_PACE_FIELD_NUMBER: _ClassVar[int]
    id: int
    payload_sizes: _containers.RepeatedScalarFieldContainer[int]
    chunk: bytes
    error: CallError
    express: bytes
    pace: Pace
    get_server_info: _session_pb2.GetServerInfoResponse
    create_session: _session_pb2.CreateSessionResponse
    renew_session: _session_pb2.RenewSessionResponse
    close_session: _session_pb2.CloseSessionResponse
    extend_session: _session_pb2.ExtendSessionResponse
    run: _session_pb2.RunResponse
    put_tensor: _session_pb2.PutTensorResponse
    get_tensor: _session_pb2.GetTensorResponse
    delete_session_tensor: _session_pb2.DeleteSessionTensorResponse
    get_stats: _session_pb2.GetStatsResponse
    tensor_array_create: _tensor_array_pb2.TensorArrayCreateResponse
    tensor_array_write: _tensor_array_pb2.TensorArrayWriteResponse
    tensor_array_read: _tensor_array_pb2.TensorArrayReadResponse
    tensor_array_size: _tensor_array_pb2.TensorArraySizeResponse
    tensor_array_stack: _tensor_array_pb2.TensorArrayStackResponse
    tensor_array_gather: _tensor_array_pb2.TensorArrayGatherResponse
    tensor_array_scatter: _tensor_array_pb2.TensorArrayScatterResponse
    tensor_array_concat: _tensor_array_pb2.TensorArrayConcatResponse
    tensor_array_split: _tensor_array_pb2.TensorArraySplitResponse
    tensor_array_gradient: _tensor_array_pb2.TensorArrayGradientResponse
    tensor_array_close: _tensor_array_pb2.TensorArrayCloseResponse
    map_put: _staging_map_pb2.MapPutResponse
    map_put_many: _staging_map_pb2.MapPutManyResponse
    map_peek: _staging_map_pb2.MapPeekResponse
    map_pop: _staging_map_pb2.MapPopResponse
    map_pop_many: _staging_map_pb2.MapPopManyResponse
    map_take: _staging_map_pb2.MapTakeResponse
    map_commit: _staging_map_pb2.MapCommitResponse
    map_give_back: _staging_map_pb2.MapGiveBackResponse
    map_stats: _staging_map_pb2.MapStatsResponse
    map_clear: _staging_map_pb2.MapClearResponse
    map_close: _staging_map_pb2.MapCloseResponse
    map_delete: _staging_map_pb2.MapDeleteResponse
    map_watch: _cluster_pb2.MapWatchResponse
    map_op: _cluster_pb2.MapOpResponse
    list_resources: _listing_pb2.ListResourcesResponse
    snapshot: _session_pb2.SnapshotResponse
    load_model: _model_pb2.LoadModelResponse
    unload_model: _model_pb2.UnloadModelResponse
    map_peek_many: _staging_map_pb2.MapPeekManyResponse
    map_keys: _staging_map_pb2.MapKeysResponse
    replay_add: _replay_pb2.ReplayAddResponse
    replay_sample: _replay_pb2.ReplaySampleResponse
    replay_set_priorities: _replay_pb2.ReplaySetPrioritiesResponse
    replay_stats: _replay_pb2.ReplayStatsResponse
    replay_clear: _replay_pb2.ReplayClearResponse
    replay_close: _replay_pb2.ReplayCloseResponse
    replay_delete: _replay_pb2.ReplayDeleteResponse
    replay_weigh: _replay_pb2.ReplayWeighResponse
    replay_pace: _replay_pb2.ReplayPaceResponse
    def __init__(self, id: _Optional[int] = ..., payload_sizes: _Optional[_Iterable[int]] = ..., chunk: _Optional[bytes] = ..., error: _Optional[_Union[CallError, _Mapping]] = ..., express: _Optional[bytes] = ..., pace: _Optional[_Union[Pace, _Mapping]] = ..., get_server_info: _Optional[_Union[_session_pb2.GetServerInfoResponse, _Mapping]] = ..., create_session: _Optional[_Union[_session_pb2.CreateSessionResponse, _Mapping]] = ..., renew_session: _Optional[_Union[_session_pb2.RenewSessionResponse, _Mapping]] = ..., close_session: _Optional[_Union[_session_pb2.CloseSessionResponse, _Mapping]] = ..., extend_session: _Optional[_Union[_session_pb2.ExtendSessionResponse, _Mapping]] = ..., run: _Optional[_Union[_session_pb2.RunResponse, _Mapping]] = ..., put_tensor: _Optional[_Union[_session_pb2.PutTensorResponse, _Mapping]] = ..., get_tensor: _Optional[_Union[_session_pb2.GetTensorResponse, _Mapping]] = ..., delete_session_tensor: _Optional[_Union[_session_pb2.DeleteSessionTensorResponse, _Mapping]] = ..., get_stats: _Optional[_Union[_session_pb2.GetStatsResponse, _Mapping]] = ..., tensor_array_create: _Optional[_Union[_tensor_array_pb2.TensorArrayCreateResponse, _Mapping]] = ..., tensor_array_write: _Optional[_Union[_tensor_array_pb2.TensorArrayWriteResponse, _Mapping]] = ..., tensor_array_read: _Optional[_Union[_tensor_array_pb2.TensorArrayReadResponse, _Mapping]] = ..., tensor_array_size: _Optional[_Union[_tensor_array_pb2.TensorArraySizeResponse, _Mapping]] = ..., tensor_array_stack: _Optional[_Union[_tensor_array_pb2.TensorArrayStackResponse, _Mapping]] = ..., tensor_array_gather: _Optional[_Union[_tensor_array_pb2.TensorArrayGatherResponse, _Mapping]] = ..., tensor_array_scatter: _Optional[_Union[_tensor_array_pb2.TensorArrayScatterResponse, _Mapping]] = ..., tensor_array_concat: _Optional[_Union[_tensor_array_pb2.TensorArrayConcatResponse, _Mapping]] = ..., tensor_array_split: _Optional[_Union[_tensor_array_pb2.TensorArraySplitResponse, _Mapping]] = ..., tensor_array_gradient: _Optional[_Union[_tensor_array_pb2.TensorArrayGradientResponse, _Mapping]] = ..., tensor_array_close: _Optional[_Union[_tensor_array_pb2.TensorArrayCloseResponse, _Mapping]] = ..., map_put: _Optional[_Union[_staging_map_pb2.MapPutResponse, _Mapping]] = ..., map_put_many: _Optional[_Union[_staging_map_pb2.MapPutManyResponse, _Mapping]] = ..., map_peek: _Optional[_Union[_staging_map_pb2.MapPeekResponse, _Mapping]] = ..., map_pop: _Optional[_Union[_staging_map_pb2.MapPopResponse, _Mapping]] = ..., map_pop_many: _Optional[_Union[_staging_map_pb2.MapPopManyResponse, _Mapping]] = ..., map_take: _Optional[_Union[_staging_map_pb2.MapTakeResponse, _Mapping]] = ..., map_commit: _Optional[_Union[_staging_map_pb2.MapCommitResponse, _Mapping]] = ..., map_give_back: _Optional[_Union[_staging_map_pb2.MapGiveBackResponse, _Mapping]] = ..., map_stats: _Optional[_Union[_staging_map_pb2.MapStatsResponse, _Mapping]] = ..., map_clear: _Optional[_Union[_staging_map_pb2.MapClearResponse, _Mapping]] = ..., map_close: _Optional[_Union[_staging_map_pb2.MapCloseResponse, _Mapping]] = ..., map_delete: _Optional[_Union[_staging_map_pb2.MapDeleteResponse, _Mapping]] = ..., map_watch: _Optional[_Union[_cluster_pb2.MapWatchResponse, _Mapping]] = ..., map_op: _Optional[_Union[_cluster_pb2.MapOpResponse, _Mapping]] = ..., list_resources: _Optional[_Union[_listing_pb2.ListResourcesResponse, _Mapping]] = ..., snapshot: _Optional[_Union[_session_pb2.SnapshotResponse, _Mapping]] = ..., load_model: _Optional[_Union[_model_pb2.LoadModelResponse, _Mapping]] = ..., unload_model: _Optional[_Union[_model_pb2.UnloadModelResponse, _Mapping]] = ..., map_peek_many: _Optional[_Union[_staging_map_pb2.MapPeekManyResponse, _Mapping]] = ..., map_keys: _Optional[_Union[_staging_map_pb2.MapKeysResponse, _Mapping]] = ..., replay_add: _Optional[_Union[_replay_pb2.ReplayAddResponse, _Mapping]] = ..., replay_sample: _Optional[_Union[_replay_pb2.ReplaySampleResponse, _Mapping]] = ..., replay_set_priorities: _Optional[_Union[_replay_pb2.ReplaySetPrioritiesResponse, _Mapping]] = ..., replay_stats: _Optional[_Union[_replay_pb2.ReplayStatsResponse, _Mapping]] = ..., replay_clear: _Optional[_Union[_replay_pb2.ReplayClearResponse, _Mapping]] = ..., replay_close: _Optional[_Union[_replay_pb2.ReplayCloseResponse, _Mapping]] = ..., replay_delete: _Optional[_Union[_replay_pb2.ReplayDeleteResponse, _Mapping]] = ..., replay_weigh: _Optional[_Union[_replay_pb2.ReplayWeighResponse, _Mapping]] = ..., replay_pace: _Optional[_Union[_replay_pb2.ReplayPaceResponse, _Mapping]] = ...) -> None: ...
