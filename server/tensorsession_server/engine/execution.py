"""Chooses how a program runs."""

from __future__ import annotations

from collections.abc import Coroutine
from typing import Any

from tensorsession_server.engine.dataflow import interpret
from tensorsession_server.engine.operations import Value
from tensorsession_server.engine.program import Program
from tensorsession_server.engine.run import Run


def execute(program: Program, run: Run, arguments: list[Value]) -> Coroutine[Any, Any, list[Value]]:
    """Runs `program`, which empties `arguments`, so that each can be freed after its last use."""
    return interpret(program, run, arguments)
