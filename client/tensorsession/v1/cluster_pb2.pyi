import datetime

from google.protobuf import duration_pb2 as _duration_pb2
from tensorsession.v1 import call_pb2 as _call_pb2
from tensorsession.v1 import staging_map_pb2 as _staging_map_pb2
from tensorsession.v1 import tensor_pb2 as _tensor_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class PartitionPhase(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    PARTITION_PHASE_UNSPECIFIED: _ClassVar[PartitionPhase]
    PARTITION_PHASE_JAMMED: _ClassVar[PartitionPhase]
    PARTITION_PHASE_CLOSED: _ClassVar[PartitionPhase]
    PARTITION_PHASE_DRAINED: _ClassVar[PartitionPhase]
PARTITION_PHASE_UNSPECIFIED: PartitionPhase
PARTITION_PHASE_JAMMED: PartitionPhase
PARTITION_PHASE_CLOSED: PartitionPhase
PARTITION_PHASE_DRAINED: PartitionPhase

class ClusterInfo(_message.Message):
    __slots__ = ("id", "shard", "addresses", "sizes")
    ID_FIELD_NUMBER: _ClassVar[int]
    SHARD_FIELD_NUMBER: _ClassVar[int]
    ADDRESSES_FIELD_NUMBER: _ClassVar[int]
    SIZES_FIELD_NUMBER: _ClassVar[int]
    id: str
    shard: int
    addresses: _containers.RepeatedScalarFieldContainer[str]
    sizes: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, id: _Optional[str] = ..., shard: _Optional[int] = ..., addresses: _Optional[_Iterable[str]] = ..., sizes: _Optional[_Iterable[int]] = ...) -> None: ...

class MapWatchRequest(_message.Message):
    __slots__ = ("map", "size", "phase", "pass_turn", "timeout")
    MAP_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    PHASE_FIELD_NUMBER: _ClassVar[int]
    PASS_TURN_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_FIELD_NUMBER: _ClassVar[int]
    map: _staging_map_pb2.MapRef
    size: int
    phase: PartitionPhase
    pass_turn: bool
    timeout: _duration_pb2.Duration
    def __init__(self, map: _Optional[_Union[_staging_map_pb2.MapRef, _Mapping]] = ..., size: _Optional[int] = ..., phase: _Optional[_Union[PartitionPhase, str]] = ..., pass_turn: bool = ..., timeout: _Optional[_Union[datetime.timedelta, _duration_pb2.Duration, _Mapping]] = ...) -> None: ...

class MapWatchResponse(_message.Message):
    __slots__ = ("size", "phase", "watched", "epoch")
    SIZE_FIELD_NUMBER: _ClassVar[int]
    PHASE_FIELD_NUMBER: _ClassVar[int]
    WATCHED_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    size: int
    phase: PartitionPhase
    watched: bool
    epoch: int
    def __init__(self, size: _Optional[int] = ..., phase: _Optional[_Union[PartitionPhase, str]] = ..., watched: bool = ..., epoch: _Optional[int] = ...) -> None: ...

class MapOpRequest(_message.Message):
    __slots__ = ("map", "action", "ordered", "capacity", "memory_limit", "dtypes", "key", "indices", "values", "take_id", "call_id")
    MAP_FIELD_NUMBER: _ClassVar[int]
    ACTION_FIELD_NUMBER: _ClassVar[int]
    ORDERED_FIELD_NUMBER: _ClassVar[int]
    CAPACITY_FIELD_NUMBER: _ClassVar[int]
    MEMORY_LIMIT_FIELD_NUMBER: _ClassVar[int]
    DTYPES_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    INDICES_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    TAKE_ID_FIELD_NUMBER: _ClassVar[int]
    CALL_ID_FIELD_NUMBER: _ClassVar[int]
    map: _staging_map_pb2.MapRef
    action: str
    ordered: bool
    capacity: int
    memory_limit: int
    dtypes: _containers.RepeatedScalarFieldContainer[_tensor_pb2.DataType]
    key: int
    indices: _containers.RepeatedScalarFieldContainer[int]
    values: _containers.RepeatedCompositeFieldContainer[_tensor_pb2.TensorProto]
    take_id: str
    call_id: _call_pb2.CallId
    def __init__(self, map: _Optional[_Union[_staging_map_pb2.MapRef, _Mapping]] = ..., action: _Optional[str] = ..., ordered: bool = ..., capacity: _Optional[int] = ..., memory_limit: _Optional[int] = ..., dtypes: _Optional[_Iterable[_Union[_tensor_pb2.DataType, str]]] = ..., key: _Optional[int] = ..., indices: _Optional[_Iterable[int]] = ..., values: _Optional[_Iterable[_Union[_tensor_pb2.TensorProto, _Mapping]]] = ..., take_id: _Optional[str] = ..., call_id: _Optional[_Union[_call_pb2.CallId, _Mapping]] = ...) -> None: ...

class MapOpResponse(_message.Message):
    __slots__ = ("number", "values", "take_id", "durable", "epoch")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    TAKE_ID_FIELD_NUMBER: _ClassVar[int]
    DURABLE_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    number: int
    values: _containers.RepeatedCompositeFieldContainer[_tensor_pb2.TensorProto]
    take_id: str
    durable: bool
    epoch: int
    def __init__(self, number: _Optional[int] = ..., values: _Optional[_Iterable[_Union[_tensor_pb2.TensorProto, _Mapping]]] = ..., take_id: _Optional[str] = ..., durable: bool = ..., epoch: _Optional[int] = ...) -> None: ...

class MoveResourcesRequest(_message.Message):
    __slots__ = ("attempt", "sender", "offset", "piece", "call_id")
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    SENDER_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    PIECE_FIELD_NUMBER: _ClassVar[int]
    CALL_ID_FIELD_NUMBER: _ClassVar[int]
    attempt: int
    sender: int
    offset: int
    piece: _tensor_pb2.TensorProto
    call_id: _call_pb2.CallId
    def __init__(self, attempt: _Optional[int] = ..., sender: _Optional[int] = ..., offset: _Optional[int] = ..., piece: _Optional[_Union[_tensor_pb2.TensorProto, _Mapping]] = ..., call_id: _Optional[_Union[_call_pb2.CallId, _Mapping]] = ...) -> None: ...

class MoveResourcesResponse(_message.Message):
    __slots__ = ("epoch",)
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    epoch: int
    def __init__(self, epoch: _Optional[int] = ...) -> None: ...
