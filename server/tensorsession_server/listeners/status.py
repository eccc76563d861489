"""Errors as gRPC statuses."""

from __future__ import annotations

from typing import NoReturn, TypeAlias

import grpc

from tensorsession._protocol.methods import ERROR_DOMAIN
from tensorsession._protocol.text import shortened
from tensorsession.errors import Error

Context: TypeAlias = "grpc.aio.ServicerContext[bytes, bytes]"

_STATUS_CODES = {code.value[0]: code for code in grpc.StatusCode}


async def abort(context: Context, error: Error, epoch: int) -> NoReturn:
    from google.rpc import error_details_pb2, status_pb2  # only on an error, for a quick start

    status = status_pb2.Status(code=error.code, message=shortened(error.message))
    info = error_details_pb2.ErrorInfo(reason=error.reason, domain=ERROR_DOMAIN, metadata={"epoch": str(epoch)})
    status.details.add().Pack(info)
    details = (("grpc-status-details-bin", status.SerializeToString()),)
    await context.abort(_STATUS_CODES[error.code], status.message, details)
    raise AssertionError("abort returned")
