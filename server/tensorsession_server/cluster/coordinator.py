"""Changes the number of shards. It keeps no state, so it can be killed at any point and run again.

The shards stop serving what is to move, and copy it to its new shards, which save it. Then shard 0 takes the new size,
and that decides the resize. Only after that does any shard drop what it has copied. Each attempt begins by settling
every shard at the newest size that any has, which finishes a resize that was decided and calls off one that was not.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, Protocol

from tensorsession.errors import Aborted, Cancelled, Error, Unavailable

_ATTEMPTS = 5
_AT_ONCE = 32


class Members(Protocol):
    """The running shards, which are numbered from 0 with no gaps."""

    def count(self) -> int: ...

    def ask(self, shard: int, **step: Any) -> dict[str, Any]:
        """Waits for a shard that is down. Unavailable: it ended during the step."""

    def grow(self, count: int, sizes: Sequence[int]) -> None:
        """Starts shards that have no slots, and returns once all know each other."""

    def remove_last(self) -> None: ...

    def note(self, sizes: Sequence[int]) -> None:
        """For a shard that restarts with no state directory."""


class Resized(NamedTuple):
    before: int
    # The shards that have no slots and still run, and why the last of them does.
    leaving: list[int]
    cause: str | None


def resize(
    members: Members,
    count: int,
    *,
    take_timeout: float,
    force: bool = False,
    say: Callable[[str], None] = lambda line: None,
) -> Resized:
    before, failures = None, 0
    while True:
        try:
            attempt, sizes = _settle(members)
            before = before or sizes[-1]
            if sizes[-1] == count:
                return Resized(before, *_retire(members, attempt, count, force))
            _move(members, attempt, sizes, count, take_timeout, say)
        except (Aborted, Unavailable) as error:
            if (failures := failures + 1) == _ATTEMPTS:
                raise type(error)(
                    f"{error.message}; run the resize again, as calls on moving maps wait for it"
                ) from None
            say(f"Trying again: {error.message}")
        except Cancelled:  # by a later resize
            raise
        except Error:
            _call_off(members)
            raise


def _settle(members: Members) -> tuple[int, list[int]]:
    attempt = members.ask(0, step="begin")["attempt"]
    sizes = max([report["sizes"] for report in _ask_all(members, step="report")], key=len)
    members.note(sizes)
    _ask_all(members, step="settle", attempt=attempt, sizes=sizes)
    return attempt, sizes


def _move(
    members: Members, attempt: int, sizes: list[int], count: int, take_timeout: float, say: Callable[[str], None]
) -> None:
    if count > members.count():
        say("Starting the new shards")
    members.grow(max(count, members.count()), sizes)
    say("Waiting for takes to end")
    _ask_all(members, step="drain", attempt=attempt, count=count, seconds=take_timeout)
    say("Moving slots")
    _ask_all(members, step="pause", attempt=attempt, count=count)
    _ask_all(members, step="copy", attempt=attempt)
    members.ask(0, step="settle", attempt=attempt, sizes=[*sizes, count])


def _retire(members: Members, attempt: int, count: int, force: bool) -> tuple[list[int], str | None]:
    while (running := members.count()) > count:
        if cause := members.ask(running - 1, step="retire", attempt=attempt, force=force)["kept_by"]:
            return list(range(count, running)), cause
        members.remove_last()
    return [], None


def _call_off(members: Members) -> None:
    with contextlib.suppress(Error):
        attempt, sizes = _settle(members)
        _retire(members, attempt, sizes[-1], force=False)


def _ask_all(members: Members, **step: Any) -> Iterable[dict[str, Any]]:
    pool = ThreadPoolExecutor(_AT_ONCE)
    try:
        return list(pool.map(lambda shard: members.ask(shard, **step), range(members.count())))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
