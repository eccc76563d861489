"""Errors as gRPC statuses."""

from __future__ import annotations

from typing import Any, NoReturn

import grpc

from tensorsession._wire.methods import ERROR_DOMAIN
from tensorsession.errors import Error

# A status travels as metadata, twice over and percent-encoded, and gRPC loses one of over 8 KB.
_MAX_MESSAGE_BYTES = 1500
_STATUS_CODES = {code.value[0]: code for code in grpc.StatusCode}


def shortened(message: str) -> str:
    encoded = message.encode(errors="replace")
    if len(encoded) <= _MAX_MESSAGE_BYTES:
        return encoded.decode()
    half = _MAX_MESSAGE_BYTES // 2  # the way out is at the end
    return f"{encoded[:half].decode(errors='ignore')} ... {encoded[-half:].decode(errors='ignore')}"


async def abort(context: grpc.aio.ServicerContext[Any, Any], error: Error, epoch: int) -> NoReturn:
    from google.rpc import error_details_pb2, status_pb2  # only on an error, for a quick start

    status = status_pb2.Status(code=error.code, message=shortened(error.message))
    info = error_details_pb2.ErrorInfo(reason=error.reason, domain=ERROR_DOMAIN, metadata={"epoch": str(epoch)})
    status.details.add().Pack(info)
    details = (("grpc-status-details-bin", status.SerializeToString()),)
    await context.abort(_STATUS_CODES[error.code], status.message, details)
    raise AssertionError("abort returned")
