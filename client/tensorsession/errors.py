"""The errors that calls raise: one class for each gRPC status."""

from __future__ import annotations

from typing import ClassVar

__all__ = [
    "Aborted",
    "AlreadyExists",
    "Cancelled",
    "DataLoss",
    "DeadlineExceeded",
    "Error",
    "FailedPrecondition",
    "Internal",
    "InvalidArgument",
    "NotFound",
    "OutOfRange",
    "PermissionDenied",
    "ResourceExhausted",
    "SessionRestored",
    "Unauthenticated",
    "Unavailable",
    "Unimplemented",
    "Unknown",
]


class Error(Exception):
    """A call failed.

    `message` is for people, and may be reworded. `reason` is for programs, and stays the same: a name such as
    `"UNKNOWN_HANDLE"`, or else the name of the status. `code` is the number of the gRPC status.
    """

    code: ClassVar[int] = 2
    _status: ClassVar[str] = "UNKNOWN"

    def __init__(self, message: str = "", reason: str = "") -> None:
        super().__init__(message)
        self.reason = reason or self._status

    @property
    def message(self) -> str:
        return str(self.args[0])


class Cancelled(Error):
    """The call was cancelled, or its session was closed under it."""

    code, _status = 1, "CANCELLED"


class Unknown(Error):
    """Something between the client and the server failed without saying how."""


class InvalidArgument(Error):
    """The request is wrong, and would be wrong again."""

    code, _status = 3, "INVALID_ARGUMENT"


class DeadlineExceeded(Error):
    """The timeout passed."""

    code, _status = 4, "DEADLINE_EXCEEDED"


class NotFound(Error):
    """The session, node or resource does not exist."""

    code, _status = 5, "NOT_FOUND"


class AlreadyExists(Error):
    """The key is in the map already."""

    code, _status = 6, "ALREADY_EXISTS"


class PermissionDenied(Error):
    """The server does not allow this."""

    code, _status = 7, "PERMISSION_DENIED"


class ResourceExhausted(Error):
    """A limit would be passed."""

    code, _status = 8, "RESOURCE_EXHAUSTED"


class FailedPrecondition(Error):
    """The state that the call acts on does not allow it now."""

    code, _status = 9, "FAILED_PRECONDITION"


class Aborted(Error):
    """The call was overtaken by events, such as a restart. `reason` says which."""

    code, _status = 10, "ABORTED"


class OutOfRange(Error):
    """There is nothing more: a closed map or queue is empty."""

    code, _status = 11, "OUT_OF_RANGE"


class Unimplemented(Error):
    """The server lacks the op or the call."""

    code, _status = 12, "UNIMPLEMENTED"


class Internal(Error):
    """A fault in the server, or a status that TensorFlow gives for the same graph."""

    code, _status = 13, "INTERNAL"


class Unavailable(Error):
    """The server cannot be reached."""

    code, _status = 14, "UNAVAILABLE"


class DataLoss(Error):
    """Stored data is damaged."""

    code, _status = 15, "DATA_LOSS"


class Unauthenticated(Error):
    """The server does not know the caller."""

    code, _status = 16, "UNAUTHENTICATED"


class SessionRestored(Aborted):
    """The server restarted, and the session went back to its last snapshot. The call did not run; the next will."""

    _status = "SESSION_RESTORED"


_BY_CODE = {kind.code: kind for kind in Error.__subclasses__()}


def _from_status(code: int, message: str, reason: str) -> Error:
    kind = SessionRestored if reason == SessionRestored._status else _BY_CODE.get(code, Unknown)
    return kind(message, reason)
