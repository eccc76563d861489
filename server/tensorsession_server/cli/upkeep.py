"""`tensorsession clear`, `snapshot` and `completion`."""

from __future__ import annotations

import click

from tensorsession_server.cli.remote import Remote, calls_server, report


@click.command()
@click.argument("name")
@click.option("--container", default="", metavar="NAME", help="Its container.")
@calls_server
def clear(remote: Remote, as_json: bool, name: str, container: str) -> None:
    """Drop every item of the shared map NAME, or else of the replay buffer NAME.

    NAME may be written as `ls` prints it. Blocked puts go in, blocked pops wait on, and a closed map opens.
    If there is neither, it exits with 1.
    """
    from tensorsession._protocol.messages import MapClear, MapRef, ReplayClear, ReplayRef
    from tensorsession._protocol.text import format_bytes
    from tensorsession_server.cli.lookup import Found, Lookup

    if not name:
        raise click.UsageError("NAME is empty; `tensorsession ls` shows the maps")
    lookup = Lookup(call := remote.without_session(), name, container)
    found, *_ = lookup.find() or [Found(name, container)]  # a clear makes nothing, and a listing may be incomplete
    reply = call(MapClear(MapRef(*found[:2])) if found.is_map else ReplayClear(ReplayRef(*found[:2])))
    if reply.found or as_json:
        result = {"found": reply.found, "dropped_items": reply.dropped_items, "dropped_bytes": reply.dropped_bytes}
        plural = "s" * (reply.dropped_items != 1)
        report(as_json, result, f"Dropped {reply.dropped_items:,} item{plural}, {format_bytes(reply.dropped_bytes)}")
    if not reply.found:
        raise click.ClickException(lookup.absence("map or replay buffer"))


@click.command()
@calls_server
def snapshot(remote: Remote, as_json: bool) -> None:
    """Have the server write a snapshot now.

    It ends when the snapshot is on disk. The server needs --state-dir.
    """
    from tensorsession._protocol.messages import Snapshot

    remote.without_session()(Snapshot())
    report(as_json, {"saved": True}, "The snapshot is on disk")


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"], case_sensitive=False))
@click.pass_context
def completion(context: click.Context, shell: str) -> None:
    """Print a script that completes commands and options.

    \b
      eval "$(tensorsession completion bash)"    # in ~/.bashrc; likewise for zsh
      tensorsession completion fish | source
    """
    from click.shell_completion import shell_complete

    shell_complete(context.find_root().command, {}, "tensorsession", "_TENSORSESSION_COMPLETE", f"{shell}_source")
