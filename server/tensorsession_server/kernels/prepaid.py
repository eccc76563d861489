"""Calls a kernel whose memory has been charged for already, on the thread that its caller has chosen."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from tensorsession_server.kernels.work import TooLargeForLoop, _worker

T = TypeVar("T")


def prepaid(most_bytes: int, function: Callable[..., T], *arguments: Any) -> T:
    """Within `function`, `work.reserve` grants up to `most_bytes` at a time, and raises TooLargeForLoop for more."""

    def grant(size: int) -> None:
        if size > most_bytes:
            raise TooLargeForLoop

    before, _worker.charge = _worker.charge, grant
    try:
        return function(*arguments)
    finally:
        _worker.charge = before
