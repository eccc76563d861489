"""`tensorsession health`."""

from __future__ import annotations

import json
from typing import Any

import click

from tensorsession_server.cli.options import TIME
from tensorsession_server.cli.remote import Remote, calls_server


@click.command()
@click.option("--timeout", type=TIME, default="3s", show_default=True, help="How long to wait for an answer.")
@calls_server
def health(remote: Remote, as_json: bool, timeout: float) -> None:
    """Exit with 0 if the server is serving, and else with 1.

    It needs no token, and prints nothing when all is well, so it suits a container's health check.
    """
    fault = _fault(remote, timeout)
    if as_json:
        click.echo(json.dumps({"serving": fault is None}))
    if fault is not None:
        raise click.ClickException(fault)


def _fault(remote: Remote, timeout: float) -> str | None:
    import grpc
    from grpc_health.v1 import health_pb2, health_pb2_grpc

    from tensorsession._protocol.channels import find_mismatch, open_channel
    from tensorsession._protocol.methods import SERVICE

    tls = remote.credentials(with_token=False).tls
    try:
        with open_channel(remote.address, tls) as channel:
            stub: Any = health_pb2_grpc.HealthStub(channel)
            reply = stub.Check(health_pb2.HealthCheckRequest(service=SERVICE), timeout)
    except grpc.RpcError as failure:
        unreached = failure.code() == grpc.StatusCode.UNAVAILABLE
        mismatch = find_mismatch(remote.address, tls, failure.details() or "") if unreached else None
        return mismatch.message if mismatch else f"no tensorsession server answers at {remote.address}"
    return None if reply.status == reply.SERVING else f"the server at {remote.address} is stopping"
