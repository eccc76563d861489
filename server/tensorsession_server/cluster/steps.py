"""Asks a shard's server for the steps of a resize, by its standard input and output."""

from __future__ import annotations

import itertools
import json
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Any

from tensorsession import errors


class Steps:
    """Those of one process. `tell` writes a line of JSON to it."""

    def __init__(self, tell: Callable[[object], None]) -> None:
        self._tell = tell
        self._numbers = itertools.count()
        self._waiting: dict[int, Future[dict[str, Any]]] = {}
        self._ended = False

    def ask(self, step: dict[str, Any], timeout: float | None = None) -> dict[str, Any]:
        number = next(self._numbers)
        answer = self._waiting[number] = Future()
        if self._ended:
            raise _ended()
        self._tell({"number": number, "step": step})
        return answer.result(timeout)

    def follow(self, output: Iterable[str]) -> None:
        """Returns when the process has ended."""
        for answer in map(json.loads, output):
            waiting = self._waiting.pop(answer["number"])
            if "error" in answer:
                waiting.set_exception(getattr(errors, answer["error"][0])(answer["error"][1]))
            else:
                waiting.set_result(answer["report"])
        self._ended = True
        while self._waiting:
            self._waiting.popitem()[1].set_exception(_ended())


def _ended() -> errors.Unavailable:
    return errors.Unavailable("its server ended")
