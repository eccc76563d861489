"""Errors as gRPC statuses."""

from __future__ import annotations

from typing import NoReturn, TypeAlias

import grpc

from tensorsession._protocol.methods import ERROR_DOMAIN
from tensorsession._protocol.text import shortened
from tensorsession.errors import Error

Context: TypeAlias = "grpc.aio.ServicerContext[bytes, bytes]"


async def abort(context: Context, error: Error, epoch: int) -> NoReturn:
    from google.rpc import error_details_pb2, status_pb2  # only on an error, for a quick start
    from grpc_status import rpc_status

    status = status_pb2.Status(code=error.code, message=shortened(error.message))
    info = error_details_pb2.ErrorInfo(reason=error.reason, domain=ERROR_DOMAIN, metadata={"epoch": str(epoch)})
    status.details.add().Pack(info)
    sent = rpc_status.to_status(status)
    await context.abort(sent.code, sent.details, sent.trailing_metadata)
    raise AssertionError("abort returned")
