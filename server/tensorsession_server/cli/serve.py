"""`tensorsession serve`."""

from __future__ import annotations

import dataclasses
from typing import Any

import click

from tensorsession_server.cli.options import ADDRESS, SIZE, TIME, setting
from tensorsession_server.limits import Limits


def _shown(default: int, unit: str) -> str:
    if unit == "bytes" and default:
        return f"{default >> 30}GiB" if default % 2**30 == 0 else f"{default >> 20}MiB"
    return f"{default // 3600}h" if unit == "seconds" and default else str(default)


def _limit_flags(command: Any) -> Any:
    types = {"bytes": SIZE, "seconds": TIME, "count": click.IntRange(min=1)}
    for limit in reversed(dataclasses.fields(Limits)):
        unit = limit.metadata["unit"]
        command = setting(
            "--" + limit.name.replace("_", "-"),
            type=types[unit],
            metavar="COUNT" if unit == "count" else None,
            default=_shown(limit.default, unit),
            show_default=True,
            help=limit.metadata["help"],
        )(command)
    return command


@click.command()
@setting("--listen", type=ADDRESS, default="127.0.0.1:8470", show_default=True, help="Port 0 picks a free port.")
@setting("--allow-unauthenticated", is_flag=True, help="Listen beyond loopback, for anyone who can reach the port.")
@setting("--no-local-lane", is_flag=True, help="Have clients on this host use gRPC, and not shared memory.")
@click.option("--json", "as_json", is_flag=True, help='When ready, print {"listening": "HOST:PORT"}.')
@_limit_flags
def serve(listen: Any, allow_unauthenticated: bool, no_local_lane: bool, as_json: bool, **limits: Any) -> None:
    """Start a server.

    Each flag can be set in the environment too: --max-memory is TENSORSESSION_MAX_MEMORY. A SIZE is like 4GiB or
    500MB, and a TIME like 30s or 24h.
    """
    if not listen.is_loopback and not allow_unauthenticated:
        raise click.UsageError(
            f"anyone who can reach {listen} could use this server; listen on 127.0.0.1, or pass --allow-unauthenticated"
        )
    for name in ("idle_session_timeout", "max_message_size", "max_graph_size"):
        if not limits[name]:
            raise click.UsageError(f"--{name.replace('_', '-')} must be more than 0")
    from tensorsession_server.cli.process import Settings, run_server

    run_server(Settings(listen, Limits(**limits), local_lane=not no_local_lane, announce_as_json=as_json))


@click.command(hidden=True)
def embedded() -> None:
    """The server of ts.connect(), which ends when its standard input does."""
    from tensorsession._address import Address
    from tensorsession_server.cli.process import Settings, run_server

    run_server(Settings(Address("127.0.0.1", 0), Limits(), announce_as_json=True, end_with_input=True))
