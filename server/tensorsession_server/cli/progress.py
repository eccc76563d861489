"""The progress bar of a transfer."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING

import click

if TYPE_CHECKING:
    from tensorsession import Session

_REDRAW_SECONDS = 0.1


@contextlib.contextmanager
def progress(session: Session, label: str, size: int) -> Iterator[None]:
    """A bar on a terminal, which follows the bytes that the connection carries."""
    if not sys.stderr.isatty():
        yield
        return
    endpoint, done, length = session._client.endpoint, threading.Event(), max(size, 1)
    start = endpoint.moved_bytes
    with click.progressbar(length=length, label=label, file=sys.stderr) as bar:

        def follow() -> None:
            while not done.wait(_REDRAW_SECONDS):
                bar.update(max(0, min(endpoint.moved_bytes - start, length - 1) - bar.pos))

        follower = threading.Thread(target=follow)
        follower.start()
        try:
            yield
        finally:
            done.set()
            follower.join()
        bar.update(length - bar.pos)
