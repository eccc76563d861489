"""`tensorsession put` and `tensorsession get`."""

from __future__ import annotations

import contextlib
import itertools
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from tensorsession_server.cli.options import TIME
from tensorsession_server.cli.progress import progress
from tensorsession_server.cli.remote import Remote, calls_server, report

if TYPE_CHECKING:
    from tensorsession import Session
    from tensorsession._protocol.dtypes import Array

_LOOK_SECONDS = 0.25


def _where(command: Callable[..., None]) -> Callable[..., None]:
    for option in (
        click.option("--session", "session_id", metavar="ID", help="The session of the handles."),
        click.option("--timeout", type=TIME, help="How long to wait on the map.  [default: for ever]"),
        click.option("--key", type=int, help="The item's key."),
        click.option("--container", default="", metavar="NAME", help="The map's container."),
        click.option(
            "--map", "map_name", metavar="NAME", help="A shared staging map, by its name or as `ls` prints it."
        ),
        click.argument("file", type=click.Path(dir_okay=False, readable=False, path_type=Path)),
    ):
        command = option(command)
    return command


def _check_where(map_name: str | None, session_id: str | None, *for_map: object) -> None:
    if map_name is not None and (session_id is not None or not map_name):
        raise click.UsageError("--map needs a name, and does not go with --session")
    if map_name is None and any(value not in (None, "") for value in for_map):
        raise click.UsageError("--container, --key and --timeout go with --map")


@click.command()
@_where
@click.option("--replace", is_flag=True, help="Take the place of the item with this --key, if there is one.")
@calls_server
def put(
    remote: Remote,
    as_json: bool,
    file: Path,
    map_name: str | None,
    container: str,
    key: int | None,
    timeout: float | None,
    session_id: str | None,
    replace: bool,
) -> None:
    """Send an .npy, .npz or .safetensors file to the server.

    With --map, the file becomes one item, and the server chooses a key unless you do. Otherwise each tensor gets a
    handle, in the --session or in a new one, which stays until its lease passes.

    \b
      tensorsession put batch.npz --map rollouts
      tensorsession put weights.safetensors --json
    """
    from tensorsession._protocol.text import format_bytes
    from tensorsession_server.cli.lookup import Lookup
    from tensorsession_server.cli.tensor_files import read_tensors
    from tensorsession_server.monitoring.names import printable

    _check_where(map_name, session_id, container, key, timeout)
    if replace and key is None:
        raise click.UsageError("--replace needs --map and --key")
    tensors = read_tensors(file)
    size = sum(tensor.nbytes for tensor in tensors.values())
    if map_name is not None:
        for found in Lookup(remote.without_session(), map_name, container).find()[:1]:
            map_name, container = found.name, found.container
        with remote.connect() as session, progress(session, "Sending", size):
            staging = session.staging_map(shared_name=map_name, container=container)
            key = staging.put(key, _as_item(tensors), timeout=timeout, replace=replace)
        report(as_json, {"key": key, "bytes": size}, f"Put {format_bytes(size)} as item {key}")
        return
    session = remote.connect(session_id=session_id, close_on_exit=False)
    try:
        with progress(session, "Sending", size):
            handles = {name or file.stem: session.put(tensor) for name, tensor in tensors.items()}
    except BaseException:
        session.close()  # so that half of a file does not stay
        raise
    exported = {name: handle.export() for name, handle in handles.items()}
    lines = [f"Session: {session.id}", *(f"{printable(name)}: {handle}" for name, handle in exported.items())]
    report(as_json, {"session_id": session.id, "handles": exported, "bytes": size}, "\n".join(lines))


@click.command()
@_where
@click.option("--peek", is_flag=True, help="Leave the item in the map. It needs --key.")
@click.option("--newer-than", type=int, metavar="VERSION", help="Wait for a newer version, 0 for any. It needs --peek.")
@click.option("--handle", "handles", metavar="[NAME=]HANDLE", multiple=True, help="A tensor to get. Repeatable.")
@calls_server
def get(
    remote: Remote,
    as_json: bool,
    file: Path,
    map_name: str | None,
    container: str,
    key: int | None,
    timeout: float | None,
    session_id: str | None,
    peek: bool,
    newer_than: int | None,
    handles: tuple[str, ...],
) -> None:
    """Write a map's item, or tensors, to an .npy, .npz or .safetensors file.

    With --map, it waits for the next item, or for that of --key. The item leaves the map only when the file is whole
    and on disk. It never makes a map.

    \b
      tensorsession get batch.npz --map rollouts --timeout 30s
      tensorsession get w.npy --session ID --handle 'HANDLE'
    """
    from tensorsession._protocol.text import format_bytes
    from tensorsession_server.cli.tensor_files import check_output, described, write_tensors

    _check_where(map_name, session_id, container, key, timeout)
    if bool(handles) != (session_id is not None) or (map_name is None and not handles):
        raise click.UsageError("say what to get: --map NAME, or --session ID with --handle HANDLE")
    if peek and key is None:
        raise click.UsageError("--peek needs --key")
    if newer_than is not None and not peek:
        raise click.UsageError("--newer-than needs --peek")
    check_output(file)
    version = None
    if map_name is not None:
        map_name, container, timeout = _await_map(remote, map_name, container, timeout)
    with remote.connect(session_id=session_id) as session, contextlib.ExitStack() as taken:
        if map_name is None:
            tensors = _get_handles(session, handles)
        else:
            staging = session.staging_map(shared_name=map_name, container=container)
            stats = staging.stats()
            with progress(session, "Receiving", stats.held_bytes // max(1, stats.size + stats.taken)):
                if key is None:
                    ((key, item),) = taken.enter_context(staging.take(timeout=timeout))
                elif newer_than is not None:
                    latest = staging.peek_newer(key, newer_than, timeout=timeout)
                    item, version = latest.item, latest.version
                else:  # a take cannot name a key
                    item = staging.peek(key, timeout=timeout)[1]
                    if not peek:
                        taken.push(lambda failure, *_: None if failure else _remove(staging.pop, key))
            tensors = _as_tensors(item)
        write_tensors(file, tensors)
    size = file.stat().st_size
    result = {"key": key, "tensors": {name: described(tensor) for name, tensor in tensors.items()}}
    what = "" if key is None else f"item {key}, "
    if version is not None:
        result["version"], what = version, f"{what}version {version}, "
    report(as_json, result, f"Wrote {what}{format_bytes(size)}, to {file}")


def _await_map(remote: Remote, name: str, container: str, timeout: float | None) -> tuple[str, str, float | None]:
    """Its true name and container, and what is left of the timeout. A consumer may start before its producer."""
    from tensorsession.errors import DeadlineExceeded
    from tensorsession_server.cli.lookup import Lookup

    lookup, started = Lookup(remote.without_session(), name, container), time.monotonic()
    for attempt in itertools.count():
        found = lookup.find()
        left = timeout if timeout is None or not attempt else max(0.0, started + timeout - time.monotonic())
        if found and found[0].is_map:
            break
        if found:
            raise click.ClickException(f"no such map: {name!r} is a replay buffer, which `get` cannot read")
        if left == 0:
            raise DeadlineExceeded(f"the timeout passed, and there is {lookup.absence()}")
        if not attempt and timeout is None:
            if lookup.near_names():
                raise click.ClickException(f"{lookup.absence()} To wait until it is made, pass --timeout.")
            click.echo(f"There is no such map yet: {name!r}. Waiting until it is made.", err=True)
        time.sleep(min(_LOOK_SECONDS, left or _LOOK_SECONDS))
    return found[0].name, found[0].container, left


def _remove(pop: Callable[..., object], key: int | None) -> None:
    from tensorsession.errors import DeadlineExceeded, OutOfRange

    try:
        pop(key, timeout=0)
    except (DeadlineExceeded, OutOfRange):
        raise click.ClickException(f"the file is written, but another consumer has had item {key} too") from None


def _get_handles(session: Session, given: tuple[str, ...]) -> dict[str, Array]:
    parts = [each.rpartition("=") for each in given]
    handles = {name or f"arr_{number}": session.handle(text) for number, (name, _, text) in enumerate(parts)}
    if len(handles) < len(given):
        raise click.UsageError("two of --handle have the same name")
    size = sum(math.prod(handle.shape) * handle.dtype.itemsize for handle in handles.values())
    with progress(session, "Receiving", size):
        return {name: session.get(handle) for name, handle in handles.items()}


def _as_item(tensors: dict[str, Array]) -> object:
    """A "/" in a name is nesting."""
    if list(tensors) == [""]:
        return tensors[""]
    item: dict[str, Any] = {}
    for name, tensor in tensors.items():
        *parents, leaf = name.split("/")
        level = item
        for parent in parents:
            level = level.setdefault(parent, {}) if isinstance(level, dict) else level
        if not isinstance(level, dict) or leaf in level:
            raise click.UsageError(f"the name {name!r} is part of another, or another of it; an item cannot nest so")
        level[leaf] = tensor
    return item


def _as_tensors(item: object) -> dict[str, Array]:
    from tensorsession._protocol.nests import flatten

    layout, values = flatten(item, lambda _: None)
    tensors = {name or f"arr_{number}": values[number] for number, name in enumerate(layout.names)}
    if len(tensors) < len(values):
        raise click.ClickException("two of the item's fields would have the same name in a file; read it from Python")
    return tensors
