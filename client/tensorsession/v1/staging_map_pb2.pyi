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

class MapRoute(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    MAP_ROUTE_UNSPECIFIED: _ClassVar[MapRoute]
    MAP_ROUTE_WHOLE: _ClassVar[MapRoute]
    MAP_ROUTE_PARTITION: _ClassVar[MapRoute]
    MAP_ROUTE_NEW_PARTITION: _ClassVar[MapRoute]

class ItemForm(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    ITEM_FORM_UNSPECIFIED: _ClassVar[ItemForm]
    ITEM_FORM_ARRAY: _ClassVar[ItemForm]
    ITEM_FORM_TUPLE: _ClassVar[ItemForm]
    ITEM_FORM_DICT: _ClassVar[ItemForm]
MAP_ROUTE_UNSPECIFIED: MapRoute
MAP_ROUTE_WHOLE: MapRoute
MAP_ROUTE_PARTITION: MapRoute
MAP_ROUTE_NEW_PARTITION: MapRoute
ITEM_FORM_UNSPECIFIED: ItemForm
ITEM_FORM_ARRAY: ItemForm
ITEM_FORM_TUPLE: ItemForm
ITEM_FORM_DICT: ItemForm

class MapRef(_message.Message):
    __slots__ = ("session_id", "shared_name", "container", "capacity", "memory_limit", "ordered", "durable", "partitioned", "route", "forwarded", "resizes", "spill", "consumer_groups", "max_attempts", "dead_letter", "expire_after")
    SESSION_ID_FIELD_NUMBER: _ClassVar[int]
    SHARED_NAME_FIELD_NUMBER: _ClassVar[int]
    CONTAINER_FIELD_NUMBER: _ClassVar[int]
    CAPACITY_FIELD_NUMBER: _ClassVar[int]
    MEMORY_LIMIT_FIELD_NUMBER: _ClassVar[int]
    ORDERED_FIELD_NUMBER: _ClassVar[int]
    DURABLE_FIELD_NUMBER: _ClassVar[int]
    PARTITIONED_FIELD_NUMBER: _ClassVar[int]
    ROUTE_FIELD_NUMBER: _ClassVar[int]
    FORWARDED_FIELD_NUMBER: _ClassVar[int]
    RESIZES_FIELD_NUMBER: _ClassVar[int]
    SPILL_FIELD_NUMBER: _ClassVar[int]
    CONSUMER_GROUPS_FIELD_NUMBER: _ClassVar[int]
    MAX_ATTEMPTS_FIELD_NUMBER: _ClassVar[int]
    DEAD_LETTER_FIELD_NUMBER: _ClassVar[int]
    EXPIRE_AFTER_FIELD_NUMBER: _ClassVar[int]
    session_id: str
    shared_name: str
    container: str
    capacity: int
    memory_limit: int
    ordered: bool
    durable: bool
    partitioned: bool
    route: MapRoute
    forwarded: bool
    resizes: int
    spill: bool
    consumer_groups: _containers.RepeatedScalarFieldContainer[str]
    max_attempts: int
    dead_letter: str
    expire_after: _duration_pb2.Duration
    def __init__(self, session_id: _Optional[str] = ..., shared_name: _Optional[str] = ..., container: _Optional[str] = ..., capacity: _Optional[int] = ..., memory_limit: _Optional[int] = ..., ordered: bool = ..., durable: bool = ..., partitioned: bool = ..., route: _Optional[_Union[MapRoute, str]] = ..., forwarded: bool = ..., resizes: _Optional[int] = ..., spill: bool = ..., consumer_groups: _Optional[_Iterable[str]] = ..., max_attempts: _Optional[int] = ..., dead_letter: _Optional[str] = ..., expire_after: _Optional[_Union[datetime.timedelta, _duration_pb2.Duration, _Mapping]] = ...) -> None: ...

class MapItem(_message.Message):
    __slots__ = ("key", "fields", "form", "structure")
    KEY_FIELD_NUMBER: _ClassVar[int]
    FIELDS_FIELD_NUMBER: _ClassVar[int]
    FORM_FIELD_NUMBER: _ClassVar[int]
    STRUCTURE_FIELD_NUMBER: _ClassVar[int]
    key: int
    fields: _containers.RepeatedCompositeFieldContainer[_tensor_pb2.NamedTensor]
    form: ItemForm
    structure: str
    def __init__(self, key: _Optional[int] = ..., fields: _Optional[_Iterable[_Union[_tensor_pb2.NamedTensor, _Mapping]]] = ..., form: _Optional[_Union[ItemForm, str]] = ..., structure: _Optional[str] = ...) -> None: ...

class MapItemStack(_message.Message):
    __slots__ = ("keys", "fields", "form", "structure", "lengths")
    KEYS_FIELD_NUMBER: _ClassVar[int]
    FIELDS_FIELD_NUMBER: _ClassVar[int]
    FORM_FIELD_NUMBER: _ClassVar[int]
    STRUCTURE_FIELD_NUMBER: _ClassVar[int]
    LENGTHS_FIELD_NUMBER: _ClassVar[int]
    keys: _containers.RepeatedScalarFieldContainer[int]
    fields: _containers.RepeatedCompositeFieldContainer[_tensor_pb2.NamedTensor]
    form: ItemForm
    structure: str
    lengths: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, keys: _Optional[_Iterable[int]] = ..., fields: _Optional[_Iterable[_Union[_tensor_pb2.NamedTensor, _Mapping]]] = ..., form: _Optional[_Union[ItemForm, str]] = ..., structure: _Optional[str] = ..., lengths: _Optional[_Iterable[int]] = ...) -> None: ...

class MapField(_message.Message):
    __slots__ = ("name", "dtype", "shape")
    NAME_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    name: str
    dtype: _tensor_pb2.DataType
    shape: _tensor_pb2.TensorShapeProto
    def __init__(self, name: _Optional[str] = ..., dtype: _Optional[_Union[_tensor_pb2.DataType, str]] = ..., shape: _Optional[_Union[_tensor_pb2.TensorShapeProto, _Mapping]] = ...) -> None: ...

class ConsumerGroupStats(_message.Message):
    __slots__ = ("name", "backlog", "taken", "waiting_consumers", "oldest_wait")
    NAME_FIELD_NUMBER: _ClassVar[int]
    BACKLOG_FIELD_NUMBER: _ClassVar[int]
    TAKEN_FIELD_NUMBER: _ClassVar[int]
    WAITING_CONSUMERS_FIELD_NUMBER: _ClassVar[int]
    OLDEST_WAIT_FIELD_NUMBER: _ClassVar[int]
    name: str
    backlog: int
    taken: int
    waiting_consumers: int
    oldest_wait: float
    def __init__(self, name: _Optional[str] = ..., backlog: _Optional[int] = ..., taken: _Optional[int] = ..., waiting_consumers: _Optional[int] = ..., oldest_wait: _Optional[float] = ...) -> None: ...

class MapStats(_message.Message):
    __slots__ = ("container", "shared_name", "capacity", "memory_limit", "ordered", "closed", "size", "incomplete_size", "taken", "held_bytes", "waiting_producers", "waiting_consumers", "total_put", "total_popped", "durable", "partitioned", "fields", "spill", "spilled_bytes", "consumer_groups", "max_attempts", "dead_letter", "expire_after", "total_expired", "total_dropped", "total_dead_lettered")
    CONTAINER_FIELD_NUMBER: _ClassVar[int]
    SHARED_NAME_FIELD_NUMBER: _ClassVar[int]
    CAPACITY_FIELD_NUMBER: _ClassVar[int]
    MEMORY_LIMIT_FIELD_NUMBER: _ClassVar[int]
    ORDERED_FIELD_NUMBER: _ClassVar[int]
    CLOSED_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    INCOMPLETE_SIZE_FIELD_NUMBER: _ClassVar[int]
    TAKEN_FIELD_NUMBER: _ClassVar[int]
    HELD_BYTES_FIELD_NUMBER: _ClassVar[int]
    WAITING_PRODUCERS_FIELD_NUMBER: _ClassVar[int]
    WAITING_CONSUMERS_FIELD_NUMBER: _ClassVar[int]
    TOTAL_PUT_FIELD_NUMBER: _ClassVar[int]
    TOTAL_POPPED_FIELD_NUMBER: _ClassVar[int]
    DURABLE_FIELD_NUMBER: _ClassVar[int]
    PARTITIONED_FIELD_NUMBER: _ClassVar[int]
    FIELDS_FIELD_NUMBER: _ClassVar[int]
    SPILL_FIELD_NUMBER: _ClassVar[int]
    SPILLED_BYTES_FIELD_NUMBER: _ClassVar[int]
    CONSUMER_GROUPS_FIELD_NUMBER: _ClassVar[int]
    MAX_ATTEMPTS_FIELD_NUMBER: _ClassVar[int]
    DEAD_LETTER_FIELD_NUMBER: _ClassVar[int]
    EXPIRE_AFTER_FIELD_NUMBER: _ClassVar[int]
    TOTAL_EXPIRED_FIELD_NUMBER: _ClassVar[int]
    TOTAL_DROPPED_FIELD_NUMBER: _ClassVar[int]
    TOTAL_DEAD_LETTERED_FIELD_NUMBER: _ClassVar[int]
    container: str
    shared_name: str
    capacity: int
    memory_limit: int
    ordered: bool
    closed: bool
    size: int
    incomplete_size: int
    taken: int
    held_bytes: int
    waiting_producers: int
    waiting_consumers: int
    total_put: int
    total_popped: int
    durable: bool
    partitioned: bool
    fields: _containers.RepeatedCompositeFieldContainer[MapField]
    spill: bool
    spilled_bytes: int
    consumer_groups: _containers.RepeatedCompositeFieldContainer[ConsumerGroupStats]
    max_attempts: int
    dead_letter: str
    expire_after: _duration_pb2.Duration
    total_expired: int
    total_dropped: int
    total_dead_lettered: int
    def __init__(self, container: _Optional[str] = ..., shared_name: _Optional[str] = ..., capacity: _Optional[int] = ..., memory_limit: _Optional[int] = ..., ordered: bool = ..., closed: bool = ..., size: _Optional[int] = ..., incomplete_size: _Optional[int] = ..., taken: _Optional[int] = ..., held_bytes: _Optional[int] = ..., waiting_producers: _Optional[int] = ..., waiting_consumers: _Optional[int] = ..., total_put: _Optional[int] = ..., total_popped: _Optional[int] = ..., durable: bool = ..., partitioned: bool = ..., fields: _Optional[_Iterable[_Union[MapField, _Mapping]]] = ..., spill: bool = ..., spilled_bytes: _Optional[int] = ..., consumer_groups: _Optional[_Iterable[_Union[ConsumerGroupStats, _Mapping]]] = ..., max_attempts: _Optional[int] = ..., dead_letter: _Optional[str] = ..., expire_after: _Optional[_Union[datetime.timedelta, _duration_pb2.Duration, _Mapping]] = ..., total_expired: _Optional[int] = ..., total_dropped: _Optional[int] = ..., total_dead_lettered: _Optional[int] = ...) -> None: ...

class MapPutRequest(_message.Message):
    __slots__ = ("map", "item", "all_fields", "replace", "timeout", "call_id")
    MAP_FIELD_NUMBER: _ClassVar[int]
    ITEM_FIELD_NUMBER: _ClassVar[int]
    ALL_FIELDS_FIELD_NUMBER: _ClassVar[int]
    REPLACE_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_FIELD_NUMBER: _ClassVar[int]
    CALL_ID_FIELD_NUMBER: _ClassVar[int]
    map: MapRef
    item: MapItem
    all_fields: _containers.RepeatedScalarFieldContainer[str]
    replace: bool
    timeout: _duration_pb2.Duration
    call_id: _call_pb2.CallId
    def __init__(self, map: _Optional[_Union[MapRef, _Mapping]] = ..., item: _Optional[_Union[MapItem, _Mapping]] = ..., all_fields: _Optional[_Iterable[str]] = ..., replace: bool = ..., timeout: _Optional[_Union[datetime.timedelta, _duration_pb2.Duration, _Mapping]] = ..., call_id: _Optional[_Union[_call_pb2.CallId, _Mapping]] = ...) -> None: ...

class MapPutResponse(_message.Message):
    __slots__ = ("key", "awaited", "epoch")
    KEY_FIELD_NUMBER: _ClassVar[int]
    AWAITED_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    key: int
    awaited: bool
    epoch: int
    def __init__(self, key: _Optional[int] = ..., awaited: bool = ..., epoch: _Optional[int] = ...) -> None: ...

class MapPutManyRequest(_message.Message):
    __slots__ = ("map", "items", "stack", "replace", "put_back", "timeout", "call_id")
    MAP_FIELD_NUMBER: _ClassVar[int]
    ITEMS_FIELD_NUMBER: _ClassVar[int]
    STACK_FIELD_NUMBER: _ClassVar[int]
    REPLACE_FIELD_NUMBER: _ClassVar[int]
    PUT_BACK_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_FIELD_NUMBER: _ClassVar[int]
    CALL_ID_FIELD_NUMBER: _ClassVar[int]
    map: MapRef
    items: _containers.RepeatedCompositeFieldContainer[MapItem]
    stack: MapItemStack
    replace: bool
    put_back: bool
    timeout: _duration_pb2.Duration
    call_id: _call_pb2.CallId
    def __init__(self, map: _Optional[_Union[MapRef, _Mapping]] = ..., items: _Optional[_Iterable[_Union[MapItem, _Mapping]]] = ..., stack: _Optional[_Union[MapItemStack, _Mapping]] = ..., replace: bool = ..., put_back: bool = ..., timeout: _Optional[_Union[datetime.timedelta, _duration_pb2.Duration, _Mapping]] = ..., call_id: _Optional[_Union[_call_pb2.CallId, _Mapping]] = ...) -> None: ...

class MapPutManyResponse(_message.Message):
    __slots__ = ("keys", "awaited", "epoch")
    KEYS_FIELD_NUMBER: _ClassVar[int]
    AWAITED_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    keys: _containers.RepeatedScalarFieldContainer[int]
    awaited: bool
    epoch: int
    def __init__(self, keys: _Optional[_Iterable[int]] = ..., awaited: bool = ..., epoch: _Optional[int] = ...) -> None: ...

class MapPeekRequest(_message.Message):
    __slots__ = ("map", "key", "newer_than", "timeout")
    MAP_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    NEWER_THAN_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_FIELD_NUMBER: _ClassVar[int]
    map: MapRef
    key: int
    newer_than: int
    timeout: _duration_pb2.Duration
    def __init__(self, map: _Optional[_Union[MapRef, _Mapping]] = ..., key: _Optional[int] = ..., newer_than: _Optional[int] = ..., timeout: _Optional[_Union[datetime.timedelta, _duration_pb2.Duration, _Mapping]] = ...) -> None: ...

class MapPeekResponse(_message.Message):
    __slots__ = ("item", "version", "epoch")
    ITEM_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    item: MapItem
    version: int
    epoch: int
    def __init__(self, item: _Optional[_Union[MapItem, _Mapping]] = ..., version: _Optional[int] = ..., epoch: _Optional[int] = ...) -> None: ...

class MapPeekManyRequest(_message.Message):
    __slots__ = ("map", "keys", "accept_stack", "timeout")
    MAP_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    ACCEPT_STACK_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_FIELD_NUMBER: _ClassVar[int]
    map: MapRef
    keys: _containers.RepeatedScalarFieldContainer[int]
    accept_stack: bool
    timeout: _duration_pb2.Duration
    def __init__(self, map: _Optional[_Union[MapRef, _Mapping]] = ..., keys: _Optional[_Iterable[int]] = ..., accept_stack: bool = ..., timeout: _Optional[_Union[datetime.timedelta, _duration_pb2.Duration, _Mapping]] = ...) -> None: ...

class MapPeekManyResponse(_message.Message):
    __slots__ = ("items", "stack", "epoch")
    ITEMS_FIELD_NUMBER: _ClassVar[int]
    STACK_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    items: _containers.RepeatedCompositeFieldContainer[MapItem]
    stack: MapItemStack
    epoch: int
    def __init__(self, items: _Optional[_Iterable[_Union[MapItem, _Mapping]]] = ..., stack: _Optional[_Union[MapItemStack, _Mapping]] = ..., epoch: _Optional[int] = ...) -> None: ...

class MapKeysRequest(_message.Message):
    __slots__ = ("map", "among", "limit")
    MAP_FIELD_NUMBER: _ClassVar[int]
    AMONG_FIELD_NUMBER: _ClassVar[int]
    LIMIT_FIELD_NUMBER: _ClassVar[int]
    map: MapRef
    among: _containers.RepeatedScalarFieldContainer[int]
    limit: int
    def __init__(self, map: _Optional[_Union[MapRef, _Mapping]] = ..., among: _Optional[_Iterable[int]] = ..., limit: _Optional[int] = ...) -> None: ...

class MapKeysResponse(_message.Message):
    __slots__ = ("keys", "epoch")
    KEYS_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    keys: _containers.RepeatedScalarFieldContainer[int]
    epoch: int
    def __init__(self, keys: _Optional[_Iterable[int]] = ..., epoch: _Optional[int] = ...) -> None: ...

class MapPopRequest(_message.Message):
    __slots__ = ("map", "key", "max_reply_bytes", "timeout", "call_id")
    MAP_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    MAX_REPLY_BYTES_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_FIELD_NUMBER: _ClassVar[int]
    CALL_ID_FIELD_NUMBER: _ClassVar[int]
    map: MapRef
    key: int
    max_reply_bytes: int
    timeout: _duration_pb2.Duration
    call_id: _call_pb2.CallId
    def __init__(self, map: _Optional[_Union[MapRef, _Mapping]] = ..., key: _Optional[int] = ..., max_reply_bytes: _Optional[int] = ..., timeout: _Optional[_Union[datetime.timedelta, _duration_pb2.Duration, _Mapping]] = ..., call_id: _Optional[_Union[_call_pb2.CallId, _Mapping]] = ...) -> None: ...

class MapPopResponse(_message.Message):
    __slots__ = ("item", "epoch")
    ITEM_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    item: MapItem
    epoch: int
    def __init__(self, item: _Optional[_Union[MapItem, _Mapping]] = ..., epoch: _Optional[int] = ...) -> None: ...

class MapPopManyRequest(_message.Message):
    __slots__ = ("map", "count", "min_count", "accept_stack", "linger", "as_stack", "pad", "max_reply_bytes", "timeout", "call_id")
    MAP_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    MIN_COUNT_FIELD_NUMBER: _ClassVar[int]
    ACCEPT_STACK_FIELD_NUMBER: _ClassVar[int]
    LINGER_FIELD_NUMBER: _ClassVar[int]
    AS_STACK_FIELD_NUMBER: _ClassVar[int]
    PAD_FIELD_NUMBER: _ClassVar[int]
    MAX_REPLY_BYTES_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_FIELD_NUMBER: _ClassVar[int]
    CALL_ID_FIELD_NUMBER: _ClassVar[int]
    map: MapRef
    count: int
    min_count: int
    accept_stack: bool
    linger: _duration_pb2.Duration
    as_stack: bool
    pad: _tensor_pb2.TensorProto
    max_reply_bytes: int
    timeout: _duration_pb2.Duration
    call_id: _call_pb2.CallId
    def __init__(self, map: _Optional[_Union[MapRef, _Mapping]] = ..., count: _Optional[int] = ..., min_count: _Optional[int] = ..., accept_stack: bool = ..., linger: _Optional[_Union[datetime.timedelta, _duration_pb2.Duration, _Mapping]] = ..., as_stack: bool = ..., pad: _Optional[_Union[_tensor_pb2.TensorProto, _Mapping]] = ..., max_reply_bytes: _Optional[int] = ..., timeout: _Optional[_Union[datetime.timedelta, _duration_pb2.Duration, _Mapping]] = ..., call_id: _Optional[_Union[_call_pb2.CallId, _Mapping]] = ...) -> None: ...

class MapPopManyResponse(_message.Message):
    __slots__ = ("items", "stack", "epoch")
    ITEMS_FIELD_NUMBER: _ClassVar[int]
    STACK_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    items: _containers.RepeatedCompositeFieldContainer[MapItem]
    stack: MapItemStack
    epoch: int
    def __init__(self, items: _Optional[_Iterable[_Union[MapItem, _Mapping]]] = ..., stack: _Optional[_Union[MapItemStack, _Mapping]] = ..., epoch: _Optional[int] = ...) -> None: ...

class MapTakeRequest(_message.Message):
    __slots__ = ("map", "count", "min_count", "accept_stack", "give_back_after", "take_id", "client", "stream_lease", "linger", "as_stack", "pad", "max_reply_bytes", "timeout", "call_id", "consumer_group", "fields", "group_by", "group_size")
    MAP_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    MIN_COUNT_FIELD_NUMBER: _ClassVar[int]
    ACCEPT_STACK_FIELD_NUMBER: _ClassVar[int]
    GIVE_BACK_AFTER_FIELD_NUMBER: _ClassVar[int]
    TAKE_ID_FIELD_NUMBER: _ClassVar[int]
    CLIENT_FIELD_NUMBER: _ClassVar[int]
    STREAM_LEASE_FIELD_NUMBER: _ClassVar[int]
    LINGER_FIELD_NUMBER: _ClassVar[int]
    AS_STACK_FIELD_NUMBER: _ClassVar[int]
    PAD_FIELD_NUMBER: _ClassVar[int]
    MAX_REPLY_BYTES_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_FIELD_NUMBER: _ClassVar[int]
    CALL_ID_FIELD_NUMBER: _ClassVar[int]
    CONSUMER_GROUP_FIELD_NUMBER: _ClassVar[int]
    FIELDS_FIELD_NUMBER: _ClassVar[int]
    GROUP_BY_FIELD_NUMBER: _ClassVar[int]
    GROUP_SIZE_FIELD_NUMBER: _ClassVar[int]
    map: MapRef
    count: int
    min_count: int
    accept_stack: bool
    give_back_after: _duration_pb2.Duration
    take_id: str
    client: str
    stream_lease: _duration_pb2.Duration
    linger: _duration_pb2.Duration
    as_stack: bool
    pad: _tensor_pb2.TensorProto
    max_reply_bytes: int
    timeout: _duration_pb2.Duration
    call_id: _call_pb2.CallId
    consumer_group: str
    fields: _containers.RepeatedScalarFieldContainer[str]
    group_by: str
    group_size: int
    def __init__(self, map: _Optional[_Union[MapRef, _Mapping]] = ..., count: _Optional[int] = ..., min_count: _Optional[int] = ..., accept_stack: bool = ..., give_back_after: _Optional[_Union[datetime.timedelta, _duration_pb2.Duration, _Mapping]] = ..., take_id: _Optional[str] = ..., client: _Optional[str] = ..., stream_lease: _Optional[_Union[datetime.timedelta, _duration_pb2.Duration, _Mapping]] = ..., linger: _Optional[_Union[datetime.timedelta, _duration_pb2.Duration, _Mapping]] = ..., as_stack: bool = ..., pad: _Optional[_Union[_tensor_pb2.TensorProto, _Mapping]] = ..., max_reply_bytes: _Optional[int] = ..., timeout: _Optional[_Union[datetime.timedelta, _duration_pb2.Duration, _Mapping]] = ..., call_id: _Optional[_Union[_call_pb2.CallId, _Mapping]] = ..., consumer_group: _Optional[str] = ..., fields: _Optional[_Iterable[str]] = ..., group_by: _Optional[str] = ..., group_size: _Optional[int] = ...) -> None: ...

class MapTakeResponse(_message.Message):
    __slots__ = ("items", "stack", "take_id", "attempts", "epoch")
    ITEMS_FIELD_NUMBER: _ClassVar[int]
    STACK_FIELD_NUMBER: _ClassVar[int]
    TAKE_ID_FIELD_NUMBER: _ClassVar[int]
    ATTEMPTS_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    items: _containers.RepeatedCompositeFieldContainer[MapItem]
    stack: MapItemStack
    take_id: str
    attempts: _containers.RepeatedScalarFieldContainer[int]
    epoch: int
    def __init__(self, items: _Optional[_Iterable[_Union[MapItem, _Mapping]]] = ..., stack: _Optional[_Union[MapItemStack, _Mapping]] = ..., take_id: _Optional[str] = ..., attempts: _Optional[_Iterable[int]] = ..., epoch: _Optional[int] = ...) -> None: ...

class MapOutput(_message.Message):
    __slots__ = ("map", "items", "stack", "replace", "all_fields")
    MAP_FIELD_NUMBER: _ClassVar[int]
    ITEMS_FIELD_NUMBER: _ClassVar[int]
    STACK_FIELD_NUMBER: _ClassVar[int]
    REPLACE_FIELD_NUMBER: _ClassVar[int]
    ALL_FIELDS_FIELD_NUMBER: _ClassVar[int]
    map: MapRef
    items: _containers.RepeatedCompositeFieldContainer[MapItem]
    stack: MapItemStack
    replace: bool
    all_fields: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, map: _Optional[_Union[MapRef, _Mapping]] = ..., items: _Optional[_Iterable[_Union[MapItem, _Mapping]]] = ..., stack: _Optional[_Union[MapItemStack, _Mapping]] = ..., replace: bool = ..., all_fields: _Optional[_Iterable[str]] = ...) -> None: ...

class MapAddition(_message.Message):
    __slots__ = ("items", "stack")
    ITEMS_FIELD_NUMBER: _ClassVar[int]
    STACK_FIELD_NUMBER: _ClassVar[int]
    items: _containers.RepeatedCompositeFieldContainer[MapItem]
    stack: MapItemStack
    def __init__(self, items: _Optional[_Iterable[_Union[MapItem, _Mapping]]] = ..., stack: _Optional[_Union[MapItemStack, _Mapping]] = ...) -> None: ...

class MapCommitRequest(_message.Message):
    __slots__ = ("session_id", "take_id", "count", "outputs", "add_fields", "give_back", "errors", "timeout", "call_id")
    SESSION_ID_FIELD_NUMBER: _ClassVar[int]
    TAKE_ID_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    ADD_FIELDS_FIELD_NUMBER: _ClassVar[int]
    GIVE_BACK_FIELD_NUMBER: _ClassVar[int]
    ERRORS_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_FIELD_NUMBER: _ClassVar[int]
    CALL_ID_FIELD_NUMBER: _ClassVar[int]
    session_id: str
    take_id: str
    count: int
    outputs: _containers.RepeatedCompositeFieldContainer[MapOutput]
    add_fields: _containers.RepeatedCompositeFieldContainer[MapAddition]
    give_back: _containers.RepeatedScalarFieldContainer[int]
    errors: _containers.RepeatedScalarFieldContainer[str]
    timeout: _duration_pb2.Duration
    call_id: _call_pb2.CallId
    def __init__(self, session_id: _Optional[str] = ..., take_id: _Optional[str] = ..., count: _Optional[int] = ..., outputs: _Optional[_Iterable[_Union[MapOutput, _Mapping]]] = ..., add_fields: _Optional[_Iterable[_Union[MapAddition, _Mapping]]] = ..., give_back: _Optional[_Iterable[int]] = ..., errors: _Optional[_Iterable[str]] = ..., timeout: _Optional[_Union[datetime.timedelta, _duration_pb2.Duration, _Mapping]] = ..., call_id: _Optional[_Union[_call_pb2.CallId, _Mapping]] = ...) -> None: ...

class MapCommitResponse(_message.Message):
    __slots__ = ("epoch",)
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    epoch: int
    def __init__(self, epoch: _Optional[int] = ...) -> None: ...

class MapGiveBackRequest(_message.Message):
    __slots__ = ("session_id", "take_id", "error", "unused")
    SESSION_ID_FIELD_NUMBER: _ClassVar[int]
    TAKE_ID_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    UNUSED_FIELD_NUMBER: _ClassVar[int]
    session_id: str
    take_id: str
    error: str
    unused: bool
    def __init__(self, session_id: _Optional[str] = ..., take_id: _Optional[str] = ..., error: _Optional[str] = ..., unused: bool = ...) -> None: ...

class MapGiveBackResponse(_message.Message):
    __slots__ = ("epoch",)
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    epoch: int
    def __init__(self, epoch: _Optional[int] = ...) -> None: ...

class MapRenewTakeRequest(_message.Message):
    __slots__ = ("session_id", "take_id", "give_back_after")
    SESSION_ID_FIELD_NUMBER: _ClassVar[int]
    TAKE_ID_FIELD_NUMBER: _ClassVar[int]
    GIVE_BACK_AFTER_FIELD_NUMBER: _ClassVar[int]
    session_id: str
    take_id: str
    give_back_after: _duration_pb2.Duration
    def __init__(self, session_id: _Optional[str] = ..., take_id: _Optional[str] = ..., give_back_after: _Optional[_Union[datetime.timedelta, _duration_pb2.Duration, _Mapping]] = ...) -> None: ...

class MapRenewTakeResponse(_message.Message):
    __slots__ = ("epoch",)
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    epoch: int
    def __init__(self, epoch: _Optional[int] = ...) -> None: ...

class MapDropBelowRequest(_message.Message):
    __slots__ = ("map", "field", "value", "call_id")
    MAP_FIELD_NUMBER: _ClassVar[int]
    FIELD_FIELD_NUMBER: _ClassVar[int]
    VALUE_FIELD_NUMBER: _ClassVar[int]
    CALL_ID_FIELD_NUMBER: _ClassVar[int]
    map: MapRef
    field: str
    value: _tensor_pb2.TensorProto
    call_id: _call_pb2.CallId
    def __init__(self, map: _Optional[_Union[MapRef, _Mapping]] = ..., field: _Optional[str] = ..., value: _Optional[_Union[_tensor_pb2.TensorProto, _Mapping]] = ..., call_id: _Optional[_Union[_call_pb2.CallId, _Mapping]] = ...) -> None: ...

class MapDropBelowResponse(_message.Message):
    __slots__ = ("dropped_items", "epoch")
    DROPPED_ITEMS_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    dropped_items: int
    epoch: int
    def __init__(self, dropped_items: _Optional[int] = ..., epoch: _Optional[int] = ...) -> None: ...

class MapStatsRequest(_message.Message):
    __slots__ = ("map",)
    MAP_FIELD_NUMBER: _ClassVar[int]
    map: MapRef
    def __init__(self, map: _Optional[_Union[MapRef, _Mapping]] = ...) -> None: ...

class MapStatsResponse(_message.Message):
    __slots__ = ("stats", "epoch")
    STATS_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    stats: MapStats
    epoch: int
    def __init__(self, stats: _Optional[_Union[MapStats, _Mapping]] = ..., epoch: _Optional[int] = ...) -> None: ...

class MapClearRequest(_message.Message):
    __slots__ = ("map", "call_id")
    MAP_FIELD_NUMBER: _ClassVar[int]
    CALL_ID_FIELD_NUMBER: _ClassVar[int]
    map: MapRef
    call_id: _call_pb2.CallId
    def __init__(self, map: _Optional[_Union[MapRef, _Mapping]] = ..., call_id: _Optional[_Union[_call_pb2.CallId, _Mapping]] = ...) -> None: ...

class MapClearResponse(_message.Message):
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

class MapCloseRequest(_message.Message):
    __slots__ = ("map", "call_id")
    MAP_FIELD_NUMBER: _ClassVar[int]
    CALL_ID_FIELD_NUMBER: _ClassVar[int]
    map: MapRef
    call_id: _call_pb2.CallId
    def __init__(self, map: _Optional[_Union[MapRef, _Mapping]] = ..., call_id: _Optional[_Union[_call_pb2.CallId, _Mapping]] = ...) -> None: ...

class MapCloseResponse(_message.Message):
    __slots__ = ("epoch",)
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    epoch: int
    def __init__(self, epoch: _Optional[int] = ...) -> None: ...

class MapDeleteRequest(_message.Message):
    __slots__ = ("map", "call_id")
    MAP_FIELD_NUMBER: _ClassVar[int]
    CALL_ID_FIELD_NUMBER: _ClassVar[int]
    map: MapRef
    call_id: _call_pb2.CallId
    def __init__(self, map: _Optional[_Union[MapRef, _Mapping]] = ..., call_id: _Optional[_Union[_call_pb2.CallId, _Mapping]] = ...) -> None: ...

class MapDeleteResponse(_message.Message):
    __slots__ = ("found", "epoch")
    FOUND_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    found: bool
    epoch: int
    def __init__(self, found: bool = ..., epoch: _Optional[int] = ...) -> None: ...
