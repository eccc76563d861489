import datetime

from google.protobuf import duration_pb2 as _duration_pb2
from tensorsession.v1 import call_pb2 as _call_pb2
from tensorsession.v1 import tensor_pb2 as _tensor_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ModelAction(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    MODEL_ACTION_UNSPECIFIED: _ClassVar[ModelAction]
    MODEL_ACTION_FETCH: _ClassVar[ModelAction]
    MODEL_ACTION_PREPARE: _ClassVar[ModelAction]
    MODEL_ACTION_COMMIT: _ClassVar[ModelAction]
    MODEL_ACTION_DISCARD: _ClassVar[ModelAction]
MODEL_ACTION_UNSPECIFIED: ModelAction
MODEL_ACTION_FETCH: ModelAction
MODEL_ACTION_PREPARE: ModelAction
MODEL_ACTION_COMMIT: ModelAction
MODEL_ACTION_DISCARD: ModelAction

class LoadModelRequest(_message.Message):
    __slots__ = ("session_id", "content", "name", "signature", "shared_name", "max_batch", "max_delay", "timeout", "call_id")
    SESSION_ID_FIELD_NUMBER: _ClassVar[int]
    CONTENT_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    SIGNATURE_FIELD_NUMBER: _ClassVar[int]
    SHARED_NAME_FIELD_NUMBER: _ClassVar[int]
    MAX_BATCH_FIELD_NUMBER: _ClassVar[int]
    MAX_DELAY_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_FIELD_NUMBER: _ClassVar[int]
    CALL_ID_FIELD_NUMBER: _ClassVar[int]
    session_id: str
    content: _tensor_pb2.TensorProto
    name: str
    signature: str
    shared_name: str
    max_batch: int
    max_delay: _duration_pb2.Duration
    timeout: _duration_pb2.Duration
    call_id: _call_pb2.CallId
    def __init__(self, session_id: _Optional[str] = ..., content: _Optional[_Union[_tensor_pb2.TensorProto, _Mapping]] = ..., name: _Optional[str] = ..., signature: _Optional[str] = ..., shared_name: _Optional[str] = ..., max_batch: _Optional[int] = ..., max_delay: _Optional[_Union[datetime.timedelta, _duration_pb2.Duration, _Mapping]] = ..., timeout: _Optional[_Union[datetime.timedelta, _duration_pb2.Duration, _Mapping]] = ..., call_id: _Optional[_Union[_call_pb2.CallId, _Mapping]] = ...) -> None: ...

class ModelTensor(_message.Message):
    __slots__ = ("name", "dtype", "shape")
    NAME_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    name: str
    dtype: _tensor_pb2.DataType
    shape: _tensor_pb2.TensorShapeProto
    def __init__(self, name: _Optional[str] = ..., dtype: _Optional[_Union[_tensor_pb2.DataType, str]] = ..., shape: _Optional[_Union[_tensor_pb2.TensorShapeProto, _Mapping]] = ...) -> None: ...

class LoadModelResponse(_message.Message):
    __slots__ = ("model", "inputs", "outputs", "epoch")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    model: str
    inputs: _containers.RepeatedCompositeFieldContainer[ModelTensor]
    outputs: _containers.RepeatedCompositeFieldContainer[ModelTensor]
    epoch: int
    def __init__(self, model: _Optional[str] = ..., inputs: _Optional[_Iterable[_Union[ModelTensor, _Mapping]]] = ..., outputs: _Optional[_Iterable[_Union[ModelTensor, _Mapping]]] = ..., epoch: _Optional[int] = ...) -> None: ...

class UnloadModelRequest(_message.Message):
    __slots__ = ("session_id", "model", "call_id")
    SESSION_ID_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    CALL_ID_FIELD_NUMBER: _ClassVar[int]
    session_id: str
    model: str
    call_id: _call_pb2.CallId
    def __init__(self, session_id: _Optional[str] = ..., model: _Optional[str] = ..., call_id: _Optional[_Union[_call_pb2.CallId, _Mapping]] = ...) -> None: ...

class UnloadModelResponse(_message.Message):
    __slots__ = ("epoch",)
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    epoch: int
    def __init__(self, epoch: _Optional[int] = ...) -> None: ...

class UpdateModelRequest(_message.Message):
    __slots__ = ("session_id", "model", "content", "name", "timeout", "call_id")
    SESSION_ID_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    CONTENT_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_FIELD_NUMBER: _ClassVar[int]
    CALL_ID_FIELD_NUMBER: _ClassVar[int]
    session_id: str
    model: str
    content: _tensor_pb2.TensorProto
    name: str
    timeout: _duration_pb2.Duration
    call_id: _call_pb2.CallId
    def __init__(self, session_id: _Optional[str] = ..., model: _Optional[str] = ..., content: _Optional[_Union[_tensor_pb2.TensorProto, _Mapping]] = ..., name: _Optional[str] = ..., timeout: _Optional[_Union[datetime.timedelta, _duration_pb2.Duration, _Mapping]] = ..., call_id: _Optional[_Union[_call_pb2.CallId, _Mapping]] = ...) -> None: ...

class UpdateModelResponse(_message.Message):
    __slots__ = ("version", "epoch")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    version: int
    epoch: int
    def __init__(self, version: _Optional[int] = ..., epoch: _Optional[int] = ...) -> None: ...

class ModelStatsRequest(_message.Message):
    __slots__ = ("session_id", "model")
    SESSION_ID_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    session_id: str
    model: str
    def __init__(self, session_id: _Optional[str] = ..., model: _Optional[str] = ...) -> None: ...

class ModelStats(_message.Message):
    __slots__ = ("shared_name", "version", "max_batch", "max_delay", "waiting_calls", "total_calls", "total_batches", "total_rows", "queue_seconds", "run_seconds", "restarts")
    SHARED_NAME_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    MAX_BATCH_FIELD_NUMBER: _ClassVar[int]
    MAX_DELAY_FIELD_NUMBER: _ClassVar[int]
    WAITING_CALLS_FIELD_NUMBER: _ClassVar[int]
    TOTAL_CALLS_FIELD_NUMBER: _ClassVar[int]
    TOTAL_BATCHES_FIELD_NUMBER: _ClassVar[int]
    TOTAL_ROWS_FIELD_NUMBER: _ClassVar[int]
    QUEUE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    RUN_SECONDS_FIELD_NUMBER: _ClassVar[int]
    RESTARTS_FIELD_NUMBER: _ClassVar[int]
    shared_name: str
    version: int
    max_batch: int
    max_delay: _duration_pb2.Duration
    waiting_calls: int
    total_calls: int
    total_batches: int
    total_rows: int
    queue_seconds: float
    run_seconds: float
    restarts: int
    def __init__(self, shared_name: _Optional[str] = ..., version: _Optional[int] = ..., max_batch: _Optional[int] = ..., max_delay: _Optional[_Union[datetime.timedelta, _duration_pb2.Duration, _Mapping]] = ..., waiting_calls: _Optional[int] = ..., total_calls: _Optional[int] = ..., total_batches: _Optional[int] = ..., total_rows: _Optional[int] = ..., queue_seconds: _Optional[float] = ..., run_seconds: _Optional[float] = ..., restarts: _Optional[int] = ...) -> None: ...

class ModelStatsResponse(_message.Message):
    __slots__ = ("stats", "epoch")
    STATS_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    stats: ModelStats
    epoch: int
    def __init__(self, stats: _Optional[_Union[ModelStats, _Mapping]] = ..., epoch: _Optional[int] = ...) -> None: ...

class ModelStepRequest(_message.Message):
    __slots__ = ("action", "model", "update", "content", "name", "version", "call_id")
    ACTION_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    UPDATE_FIELD_NUMBER: _ClassVar[int]
    CONTENT_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    CALL_ID_FIELD_NUMBER: _ClassVar[int]
    action: ModelAction
    model: str
    update: str
    content: _tensor_pb2.TensorProto
    name: str
    version: int
    call_id: _call_pb2.CallId
    def __init__(self, action: _Optional[_Union[ModelAction, str]] = ..., model: _Optional[str] = ..., update: _Optional[str] = ..., content: _Optional[_Union[_tensor_pb2.TensorProto, _Mapping]] = ..., name: _Optional[str] = ..., version: _Optional[int] = ..., call_id: _Optional[_Union[_call_pb2.CallId, _Mapping]] = ...) -> None: ...

class ModelBatching(_message.Message):
    __slots__ = ("signature", "max_batch", "max_delay")
    SIGNATURE_FIELD_NUMBER: _ClassVar[int]
    MAX_BATCH_FIELD_NUMBER: _ClassVar[int]
    MAX_DELAY_FIELD_NUMBER: _ClassVar[int]
    signature: str
    max_batch: int
    max_delay: _duration_pb2.Duration
    def __init__(self, signature: _Optional[str] = ..., max_batch: _Optional[int] = ..., max_delay: _Optional[_Union[datetime.timedelta, _duration_pb2.Duration, _Mapping]] = ...) -> None: ...

class ModelStepResponse(_message.Message):
    __slots__ = ("stats", "content", "name", "batching", "epoch")
    STATS_FIELD_NUMBER: _ClassVar[int]
    CONTENT_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    BATCHING_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    stats: ModelStats
    content: _tensor_pb2.TensorProto
    name: str
    batching: _containers.RepeatedCompositeFieldContainer[ModelBatching]
    epoch: int
    def __init__(self, stats: _Optional[_Union[ModelStats, _Mapping]] = ..., content: _Optional[_Union[_tensor_pb2.TensorProto, _Mapping]] = ..., name: _Optional[str] = ..., batching: _Optional[_Iterable[_Union[ModelBatching, _Mapping]]] = ..., epoch: _Optional[int] = ...) -> None: ...
