"""`tensorsession ls` and `tensorsession top`."""

from __future__ import annotations

import contextlib
import itertools
import json
import shutil
import sys
import time
from collections import deque
from collections.abc import Iterator

import click

from tensorsession_server.cli.options import TIME
from tensorsession_server.cli.remote import Remote, calls_server

_MOST_SAMPLES = 1000
_limit = click.option(
    "--limit", type=click.IntRange(1, 1000), default=100, show_default=True, help="The most rows of each kind."
)
_filter = click.argument("text", default="", metavar="[FILTER]")


@click.command()
@_filter
@_limit
@calls_server
def ls(remote: Remote, as_json: bool, text: str, limit: int) -> None:
    """List maps, replay buffers, sessions, handles, TensorArrays, models and blocked calls.

    It shows what your tenant holds: what is blocked, and then the largest. FILTER keeps what has that text in its name.
    """
    from tensorsession._protocol import arguments
    from tensorsession._protocol.messages import ListResources
    from tensorsession_server.cli import tables

    listing = remote.without_session()(
        ListResources(limit, True, filter=arguments.text(text, "FILTER"), blocked_first=not as_json)
    )
    click.echo(json.dumps(tables.as_json(listing)) if as_json else "\n".join(tables.lines(listing)))


@click.command()
@_filter
@click.option("--interval", type=TIME, default="1s", show_default=True, help="Time between updates.")
@click.option("--count", type=click.IntRange(min=1), help="Stop after this many updates.")
@_limit
@calls_server
def top(remote: Remote, as_json: bool, text: str, interval: float, count: int | None, limit: int) -> None:
    """Watch memory, throughput and blocked calls, until Ctrl-C.

    FILTER keeps what has that text in its name. With --json, it prints one line for each update.
    """
    from tensorsession._protocol import arguments
    from tensorsession._protocol.messages import ListResources
    from tensorsession_server.cli import tables
    from tensorsession_server.monitoring.readings import HISTORY_SECONDS, Sample, sample_of

    if not 0 < interval <= 86400:
        raise click.UsageError("--interval must be more than 0, and a day at most")
    live = sys.stdout.isatty() and not as_json and count is None
    samples: deque[Sample] = deque(maxlen=min(_MOST_SAMPLES, 2 + int(HISTORY_SECONDS / interval)))
    request = ListResources(limit, filter=arguments.text(text, "FILTER"), blocked_first=not as_json)
    call = remote.without_session()
    screen = _whole_screen() if live else contextlib.nullcontext()
    with contextlib.suppress(KeyboardInterrupt), screen:
        for update in itertools.islice(itertools.count(), count):
            time.sleep(interval if update else 0)
            listing = call(request)
            samples.append(sample_of(listing))
            if as_json:
                click.echo(json.dumps(tables.as_json(listing)))
            elif live:
                columns, rows = shutil.get_terminal_size()
                shown = [line[: columns - 1] for line in tables.lines(listing, samples, rows)[:rows]]
                click.echo("\x1b[H" + "\x1b[K\n".join(shown) + "\x1b[J", nl=False)
            else:
                click.echo("\n".join(tables.lines(listing, samples)) + "\n")


@contextlib.contextmanager
def _whole_screen() -> Iterator[None]:
    click.echo("\x1b[?1049h\x1b[?25l", nl=False)  # the second screen, with no cursor
    try:
        yield
    finally:
        click.echo("\x1b[?25h\x1b[?1049l", nl=False)
