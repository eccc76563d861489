"""`tensorsession serve`."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any

import click

from tensorsession_server.cli.options import ADDRESS, FILE, PORT, SIZE, TIME, setting
from tensorsession_server.limits import Limits

if TYPE_CHECKING:
    from tensorsession_server.app import Settings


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


def _choice(*values: str) -> Any:
    return click.Choice(values, case_sensitive=False)


def _gather(kind: Any, flags: dict[str, Any]) -> Any:
    """Moves the flags that are a dataclass's fields into one."""
    return kind(**{field.name: flags.pop(field.name) for field in dataclasses.fields(kind)})


@click.command()
@setting("--listen", type=ADDRESS, default="127.0.0.1:8470", show_default=True, help="Port 0 picks a free port.")
@setting("--direct-listen", type=PORT, help="The direct port. By default it is a free one, on the host of --listen.")
@setting("--no-direct", is_flag=True, help="Have no direct port, so that clients on other hosts use gRPC.")
@setting("--token-file", type=FILE, help='Admit the tokens in this file: a line is "TENANT TOKEN", or a token alone.')
@setting("--create-token-file", is_flag=True, help="Make the token file, with one new token, if it is missing.")
@setting("--tls-cert", type=FILE, help="Use TLS, with this PEM certificate chain.")
@setting("--tls-key", type=FILE, help="Its private key.")
@setting("--tls-client-ca", type=FILE, help="Require client certificates from this authority. Each names its tenant.")
@setting("--anonymous-tenant", metavar="NAME", help="The tenant of callers with no token, such as TensorFlow.")
@setting("--allow-unauthenticated", is_flag=True, help="Listen beyond loopback, for anyone who can reach the port.")
@setting("--metrics-listen", type=ADDRESS, help="Serve /metrics, /healthz and the status page here.")
@setting("--log-format", type=_choice("text", "json"), default="text", show_default=True, help="Of standard error.")
@setting(
    "--log-level",
    type=_choice("debug", "info", "warning", "error"),
    default="info",
    show_default=True,
    help="The least that is logged.",
)
@setting("--state-dir", metavar="DIR", help="Keep sessions, variables and maps here, across restarts.")
@setting(
    "--snapshot-interval",
    type=TIME,
    default="60s",
    show_default=True,
    help="Time between snapshots to --state-dir. 0: only on request and on SIGTERM.",
)
@setting("--spill-dir", metavar="DIR", help="Let maps with spill=True move items here when memory runs short.")
@setting("--files-dir", metavar="DIR", help="Let graphs read and write files here, such as checkpoints.")
@setting("--drain-timeout", type=TIME, default="8s", show_default=True, help="Time for calls to finish on SIGTERM.")
@setting("--no-local-lane", is_flag=True, help="Have clients on this host use TCP, and not shared memory.")
@setting("--model-dir", metavar="DIR", help="Let clients load the ONNX models and SavedModels in here, by name.")
@setting("--no-client-models", is_flag=True, help="Refuse models that clients send.")
@setting(
    "--model-provider",
    metavar="NAME",
    default="CPUExecutionProvider",
    show_default=True,
    help="What ONNX Runtime runs models on.",
)
@setting(
    "--model-threads",
    type=click.IntRange(0, 1024),
    metavar="COUNT",
    default="0",
    show_default=True,
    help="Threads of each model. 0: one for each processor.",
)
@setting(
    "--max-model-queue",
    type=click.IntRange(1),
    metavar="COUNT",
    default="4096",
    show_default=True,
    help="Calls that may wait for the batches of one model.",
)
@click.option("--json", "announce_as_json", is_flag=True, help='When ready, print {"listening": "HOST:PORT"}.')
@_limit_flags
def serve(**flags: Any) -> None:
    """Start a server.

    Each flag can be set in the environment too: --max-memory is TENSORSESSION_MAX_MEMORY. A SIZE is like 4GiB or
    500MB, and a TIME like 30s or 24h.
    """
    from tensorsession_server.app import run_server

    run_server(settings_from(flags))


def settings_from(flags: dict[str, Any]) -> Settings:
    for name in ("idle_session_timeout", "max_message_size", "max_graph_size"):
        if not flags[name]:
            raise click.UsageError(f"--{name.replace('_', '-')} must be more than 0")
    from tensorsession_server.app import Settings
    from tensorsession_server.listeners.access import Access
    from tensorsession_server.models.settings import ModelSettings

    flags = dict(flags)
    limits, access, models = (_gather(kind, flags) for kind in (Limits, Access, ModelSettings))
    return Settings(limits=limits, access=access, models=models, **flags)


@click.command(hidden=True)
def embedded() -> None:
    """The server of ts.connect(), which ends when its standard input does."""
    from tensorsession._protocol.address import Address
    from tensorsession_server.app import Settings, run_server

    run_server(Settings(Address("127.0.0.1", 0), Limits(), announce_as_json=True, end_with_input=True, owner_only=True))
