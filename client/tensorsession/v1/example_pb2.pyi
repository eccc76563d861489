from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ExampleRecord(_message.Message):
    __slots__ = ("features", "sequences")
    class Feature(_message.Message):
        __slots__ = ("strings", "floats", "integers")
        class Strings(_message.Message):
            __slots__ = ("value",)
            VALUE_FIELD_NUMBER: _ClassVar[int]
            value: _containers.RepeatedScalarFieldContainer[bytes]
            def __init__(self, value: _Optional[_Iterable[bytes]] = ...) -> None: ...
        class Floats(_message.Message):
            __slots__ = ("value",)
            VALUE_FIELD_NUMBER: _ClassVar[int]
            value: _containers.RepeatedScalarFieldContainer[float]
            def __init__(self, value: _Optional[_Iterable[float]] = ...) -> None: ...
        class Integers(_message.Message):
            __slots__ = ("value",)
            VALUE_FIELD_NUMBER: _ClassVar[int]
            value: _containers.RepeatedScalarFieldContainer[int]
            def __init__(self, value: _Optional[_Iterable[int]] = ...) -> None: ...
        STRINGS_FIELD_NUMBER: _ClassVar[int]
        FLOATS_FIELD_NUMBER: _ClassVar[int]
        INTEGERS_FIELD_NUMBER: _ClassVar[int]
        strings: ExampleRecord.Feature.Strings
        floats: ExampleRecord.Feature.Floats
        integers: ExampleRecord.Feature.Integers
        def __init__(self, strings: _Optional[_Union[ExampleRecord.Feature.Strings, _Mapping]] = ..., floats: _Optional[_Union[ExampleRecord.Feature.Floats, _Mapping]] = ..., integers: _Optional[_Union[ExampleRecord.Feature.Integers, _Mapping]] = ...) -> None: ...
    class Features(_message.Message):
        __slots__ = ("by_key",)
        class ByKeyEntry(_message.Message):
            __slots__ = ("key", "value")
            KEY_FIELD_NUMBER: _ClassVar[int]
            VALUE_FIELD_NUMBER: _ClassVar[int]
            key: str
            value: ExampleRecord.Feature
            def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[ExampleRecord.Feature, _Mapping]] = ...) -> None: ...
        BY_KEY_FIELD_NUMBER: _ClassVar[int]
        by_key: _containers.MessageMap[str, ExampleRecord.Feature]
        def __init__(self, by_key: _Optional[_Mapping[str, ExampleRecord.Feature]] = ...) -> None: ...
    class Sequence(_message.Message):
        __slots__ = ("steps",)
        STEPS_FIELD_NUMBER: _ClassVar[int]
        steps: _containers.RepeatedCompositeFieldContainer[ExampleRecord.Feature]
        def __init__(self, steps: _Optional[_Iterable[_Union[ExampleRecord.Feature, _Mapping]]] = ...) -> None: ...
    class Sequences(_message.Message):
        __slots__ = ("by_key",)
        class ByKeyEntry(_message.Message):
            __slots__ = ("key", "value")
            KEY_FIELD_NUMBER: _ClassVar[int]
            VALUE_FIELD_NUMBER: _ClassVar[int]
            key: str
            value: ExampleRecord.Sequence
            def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[ExampleRecord.Sequence, _Mapping]] = ...) -> None: ...
        BY_KEY_FIELD_NUMBER: _ClassVar[int]
        by_key: _containers.MessageMap[str, ExampleRecord.Sequence]
        def __init__(self, by_key: _Optional[_Mapping[str, ExampleRecord.Sequence]] = ...) -> None: ...
    FEATURES_FIELD_NUMBER: _ClassVar[int]
    SEQUENCES_FIELD_NUMBER: _ClassVar[int]
    features: ExampleRecord.Features
    sequences: ExampleRecord.Sequences
    def __init__(self, features: _Optional[_Union[ExampleRecord.Features, _Mapping]] = ..., sequences: _Optional[_Union[ExampleRecord.Sequences, _Mapping]] = ...) -> None: ...
