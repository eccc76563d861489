from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Optional as _Optional

DESCRIPTOR: _descriptor.FileDescriptor

class CallId(_message.Message):
    __slots__ = ("client", "sequence", "acknowledged_below", "retry_of_epoch", "withdraw")
    CLIENT_FIELD_NUMBER: _ClassVar[int]
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    ACKNOWLEDGED_BELOW_FIELD_NUMBER: _ClassVar[int]
    RETRY_OF_EPOCH_FIELD_NUMBER: _ClassVar[int]
    WITHDRAW_FIELD_NUMBER: _ClassVar[int]
    client: str
    sequence: int
    acknowledged_below: int
    retry_of_epoch: int
    withdraw: bool
    def __init__(self, client: _Optional[str] = ..., sequence: _Optional[int] = ..., acknowledged_below: _Optional[int] = ..., retry_of_epoch: _Optional[int] = ..., withdraw: bool = ...) -> None: ...
