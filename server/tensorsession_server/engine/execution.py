"""Chooses how a program runs."""

from __future__ import annotations

from collections.abc import Coroutine
from typing import Any

from tensorsession_server.engine.dataflow import interpret
from tensorsession_server.engine.fast.optimize import optimized
from tensorsession_server.engine.operations import Value
from tensorsession_server.engine.program import Program
from tensorsession_server.engine.run import Run

# Optimizing costs about as much as several runs, so a program with no loop must first show that it is used again.
WARM_RUNS = 2


def execute(program: Program, run: Run, arguments: list[Value]) -> Coroutine[Any, Any, list[Value]]:
    """Runs `program`. This empties `arguments`, so that each can be freed after its last use."""
    if run.trace is None:
        block = program.block
        if block is None and (program.run_count >= WARM_RUNS or program.loops):
            block = optimized(program)
        if block is not None:
            return block.run(run, arguments)
        program.run_count += 1
    return interpret(program, run, arguments)
