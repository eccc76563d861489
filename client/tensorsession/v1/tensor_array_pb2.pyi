from tensorsession.v1 import call_pb2 as _call_pb2
from tensorsession.v1 import tensor_pb2 as _tensor_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class TensorArrayCreateRequest(_message.Message):
    __slots__ = ("session_id", "dtype", "size", "dynamic_size", "clear_after_read", "element_shape", "identical_element_shapes", "call_id")
    SESSION_ID_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    DYNAMIC_SIZE_FIELD_NUMBER: _ClassVar[int]
    CLEAR_AFTER_READ_FIELD_NUMBER: _ClassVar[int]
    ELEMENT_SHAPE_FIELD_NUMBER: _ClassVar[int]
    IDENTICAL_ELEMENT_SHAPES_FIELD_NUMBER: _ClassVar[int]
    CALL_ID_FIELD_NUMBER: _ClassVar[int]
    session_id: str
    dtype: _tensor_pb2.DataType
    size: int
    dynamic_size: bool
    clear_after_read: bool
    element_shape: _tensor_pb2.TensorShapeProto
    identical_element_shapes: bool
    call_id: _call_pb2.CallId
    def __init__(self, session_id: _Optional[str] = ..., dtype: _Optional[_Union[_tensor_pb2.DataType, str]] = ..., size: _Optional[int] = ..., dynamic_size: bool = ..., clear_after_read: bool = ..., element_shape: _Optional[_Union[_tensor_pb2.TensorShapeProto, _Mapping]] = ..., identical_element_shapes: bool = ..., call_id: _Optional[_Union[_call_pb2.CallId, _Mapping]] = ...) -> None: ...

class TensorArrayCreateResponse(_message.Message):
    __slots__ = ("tensor_array", "epoch")
    TENSOR_ARRAY_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    tensor_array: str
    epoch: int
    def __init__(self, tensor_array: _Optional[str] = ..., epoch: _Optional[int] = ...) -> None: ...

class TensorArrayWriteRequest(_message.Message):
    __slots__ = ("session_id", "tensor_array", "index", "value", "call_id")
    SESSION_ID_FIELD_NUMBER: _ClassVar[int]
    TENSOR_ARRAY_FIELD_NUMBER: _ClassVar[int]
    INDEX_FIELD_NUMBER: _ClassVar[int]
    VALUE_FIELD_NUMBER: _ClassVar[int]
    CALL_ID_FIELD_NUMBER: _ClassVar[int]
    session_id: str
    tensor_array: str
    index: int
    value: _tensor_pb2.TensorProto
    call_id: _call_pb2.CallId
    def __init__(self, session_id: _Optional[str] = ..., tensor_array: _Optional[str] = ..., index: _Optional[int] = ..., value: _Optional[_Union[_tensor_pb2.TensorProto, _Mapping]] = ..., call_id: _Optional[_Union[_call_pb2.CallId, _Mapping]] = ...) -> None: ...

class TensorArrayWriteResponse(_message.Message):
    __slots__ = ("epoch",)
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    epoch: int
    def __init__(self, epoch: _Optional[int] = ...) -> None: ...

class TensorArrayReadRequest(_message.Message):
    __slots__ = ("session_id", "tensor_array", "index", "call_id")
    SESSION_ID_FIELD_NUMBER: _ClassVar[int]
    TENSOR_ARRAY_FIELD_NUMBER: _ClassVar[int]
    INDEX_FIELD_NUMBER: _ClassVar[int]
    CALL_ID_FIELD_NUMBER: _ClassVar[int]
    session_id: str
    tensor_array: str
    index: int
    call_id: _call_pb2.CallId
    def __init__(self, session_id: _Optional[str] = ..., tensor_array: _Optional[str] = ..., index: _Optional[int] = ..., call_id: _Optional[_Union[_call_pb2.CallId, _Mapping]] = ...) -> None: ...

class TensorArrayReadResponse(_message.Message):
    __slots__ = ("value", "epoch")
    VALUE_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    value: _tensor_pb2.TensorProto
    epoch: int
    def __init__(self, value: _Optional[_Union[_tensor_pb2.TensorProto, _Mapping]] = ..., epoch: _Optional[int] = ...) -> None: ...

class TensorArraySizeRequest(_message.Message):
    __slots__ = ("session_id", "tensor_array")
    SESSION_ID_FIELD_NUMBER: _ClassVar[int]
    TENSOR_ARRAY_FIELD_NUMBER: _ClassVar[int]
    session_id: str
    tensor_array: str
    def __init__(self, session_id: _Optional[str] = ..., tensor_array: _Optional[str] = ...) -> None: ...

class TensorArraySizeResponse(_message.Message):
    __slots__ = ("size", "epoch")
    SIZE_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    size: int
    epoch: int
    def __init__(self, size: _Optional[int] = ..., epoch: _Optional[int] = ...) -> None: ...

class TensorArrayStackRequest(_message.Message):
    __slots__ = ("session_id", "tensor_array", "call_id")
    SESSION_ID_FIELD_NUMBER: _ClassVar[int]
    TENSOR_ARRAY_FIELD_NUMBER: _ClassVar[int]
    CALL_ID_FIELD_NUMBER: _ClassVar[int]
    session_id: str
    tensor_array: str
    call_id: _call_pb2.CallId
    def __init__(self, session_id: _Optional[str] = ..., tensor_array: _Optional[str] = ..., call_id: _Optional[_Union[_call_pb2.CallId, _Mapping]] = ...) -> None: ...

class TensorArrayStackResponse(_message.Message):
    __slots__ = ("value", "epoch")
    VALUE_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    value: _tensor_pb2.TensorProto
    epoch: int
    def __init__(self, value: _Optional[_Union[_tensor_pb2.TensorProto, _Mapping]] = ..., epoch: _Optional[int] = ...) -> None: ...

class TensorArrayGatherRequest(_message.Message):
    __slots__ = ("session_id", "tensor_array", "indices", "call_id")
    SESSION_ID_FIELD_NUMBER: _ClassVar[int]
    TENSOR_ARRAY_FIELD_NUMBER: _ClassVar[int]
    INDICES_FIELD_NUMBER: _ClassVar[int]
    CALL_ID_FIELD_NUMBER: _ClassVar[int]
    session_id: str
    tensor_array: str
    indices: _containers.RepeatedScalarFieldContainer[int]
    call_id: _call_pb2.CallId
    def __init__(self, session_id: _Optional[str] = ..., tensor_array: _Optional[str] = ..., indices: _Optional[_Iterable[int]] = ..., call_id: _Optional[_Union[_call_pb2.CallId, _Mapping]] = ...) -> None: ...

class TensorArrayGatherResponse(_message.Message):
    __slots__ = ("value", "epoch")
    VALUE_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    value: _tensor_pb2.TensorProto
    epoch: int
    def __init__(self, value: _Optional[_Union[_tensor_pb2.TensorProto, _Mapping]] = ..., epoch: _Optional[int] = ...) -> None: ...

class TensorArrayScatterRequest(_message.Message):
    __slots__ = ("session_id", "tensor_array", "indices", "value", "call_id")
    SESSION_ID_FIELD_NUMBER: _ClassVar[int]
    TENSOR_ARRAY_FIELD_NUMBER: _ClassVar[int]
    INDICES_FIELD_NUMBER: _ClassVar[int]
    VALUE_FIELD_NUMBER: _ClassVar[int]
    CALL_ID_FIELD_NUMBER: _ClassVar[int]
    session_id: str
    tensor_array: str
    indices: _containers.RepeatedScalarFieldContainer[int]
    value: _tensor_pb2.TensorProto
    call_id: _call_pb2.CallId
    def __init__(self, session_id: _Optional[str] = ..., tensor_array: _Optional[str] = ..., indices: _Optional[_Iterable[int]] = ..., value: _Optional[_Union[_tensor_pb2.TensorProto, _Mapping]] = ..., call_id: _Optional[_Union[_call_pb2.CallId, _Mapping]] = ...) -> None: ...

class TensorArrayScatterResponse(_message.Message):
    __slots__ = ("epoch",)
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    epoch: int
    def __init__(self, epoch: _Optional[int] = ...) -> None: ...

class TensorArrayConcatRequest(_message.Message):
    __slots__ = ("session_id", "tensor_array", "call_id")
    SESSION_ID_FIELD_NUMBER: _ClassVar[int]
    TENSOR_ARRAY_FIELD_NUMBER: _ClassVar[int]
    CALL_ID_FIELD_NUMBER: _ClassVar[int]
    session_id: str
    tensor_array: str
    call_id: _call_pb2.CallId
    def __init__(self, session_id: _Optional[str] = ..., tensor_array: _Optional[str] = ..., call_id: _Optional[_Union[_call_pb2.CallId, _Mapping]] = ...) -> None: ...

class TensorArrayConcatResponse(_message.Message):
    __slots__ = ("value", "lengths", "epoch")
    VALUE_FIELD_NUMBER: _ClassVar[int]
    LENGTHS_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    value: _tensor_pb2.TensorProto
    lengths: _containers.RepeatedScalarFieldContainer[int]
    epoch: int
    def __init__(self, value: _Optional[_Union[_tensor_pb2.TensorProto, _Mapping]] = ..., lengths: _Optional[_Iterable[int]] = ..., epoch: _Optional[int] = ...) -> None: ...

class TensorArraySplitRequest(_message.Message):
    __slots__ = ("session_id", "tensor_array", "lengths", "value", "call_id")
    SESSION_ID_FIELD_NUMBER: _ClassVar[int]
    TENSOR_ARRAY_FIELD_NUMBER: _ClassVar[int]
    LENGTHS_FIELD_NUMBER: _ClassVar[int]
    VALUE_FIELD_NUMBER: _ClassVar[int]
    CALL_ID_FIELD_NUMBER: _ClassVar[int]
    session_id: str
    tensor_array: str
    lengths: _containers.RepeatedScalarFieldContainer[int]
    value: _tensor_pb2.TensorProto
    call_id: _call_pb2.CallId
    def __init__(self, session_id: _Optional[str] = ..., tensor_array: _Optional[str] = ..., lengths: _Optional[_Iterable[int]] = ..., value: _Optional[_Union[_tensor_pb2.TensorProto, _Mapping]] = ..., call_id: _Optional[_Union[_call_pb2.CallId, _Mapping]] = ...) -> None: ...

class TensorArraySplitResponse(_message.Message):
    __slots__ = ("epoch",)
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    epoch: int
    def __init__(self, epoch: _Optional[int] = ...) -> None: ...

class TensorArrayGradientRequest(_message.Message):
    __slots__ = ("session_id", "tensor_array", "source")
    SESSION_ID_FIELD_NUMBER: _ClassVar[int]
    TENSOR_ARRAY_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    session_id: str
    tensor_array: str
    source: str
    def __init__(self, session_id: _Optional[str] = ..., tensor_array: _Optional[str] = ..., source: _Optional[str] = ...) -> None: ...

class TensorArrayGradientResponse(_message.Message):
    __slots__ = ("tensor_array", "epoch")
    TENSOR_ARRAY_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    tensor_array: str
    epoch: int
    def __init__(self, tensor_array: _Optional[str] = ..., epoch: _Optional[int] = ...) -> None: ...

class TensorArrayCloseRequest(_message.Message):
    __slots__ = ("session_id", "tensor_array", "call_id")
    SESSION_ID_FIELD_NUMBER: _ClassVar[int]
    TENSOR_ARRAY_FIELD_NUMBER: _ClassVar[int]
    CALL_ID_FIELD_NUMBER: _ClassVar[int]
    session_id: str
    tensor_array: str
    call_id: _call_pb2.CallId
    def __init__(self, session_id: _Optional[str] = ..., tensor_array: _Optional[str] = ..., call_id: _Optional[_Union[_call_pb2.CallId, _Mapping]] = ...) -> None: ...

class TensorArrayCloseResponse(_message.Message):
    __slots__ = ("epoch",)
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    epoch: int
    def __init__(self, epoch: _Optional[int] = ...) -> None: ...
