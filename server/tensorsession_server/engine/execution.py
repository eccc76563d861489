"""Chooses how a program runs."""

from __future__ import annotations

from collections.abc import Coroutine
from typing import Any

from tensorsession_server.engine.dataflow import interpret
from tensorsession_server.engine.fast.optimize import optimized
from tensorsession_server.engine.operations import Value
from tensorsession_server.engine.program import Program
from tensorsession_server.engine.run import Run
from tensorsession_server.kernels import work

# Optimizing costs about as much as several runs, so a program with no loop must first show that it is used again.
WARM_RUNS = 2
# A program with more is optimized off the event loop.
_MANY_STEPS = 300


def execute(program: Program, run: Run, arguments: list[Value]) -> Coroutine[Any, Any, list[Value]]:
    """Runs `program`. This empties `arguments`, so that each can be freed after its last use."""
    if run.trace is None:
        block = program.block
        if block is None and (program.run_count >= WARM_RUNS or program.loops):
            if not program.was_optimized and _is_large(program):
                return _optimize_and_execute(program, run, arguments)
            block = optimized(program)
        if block is not None:
            return block.run(run, arguments)
        program.run_count += 1
    return interpret(program, run, arguments)


async def _optimize_and_execute(program: Program, run: Run, arguments: list[Value]) -> list[Value]:
    block = await work.off_loop(run.account, lambda: optimized(program))
    program.was_optimized = True
    return await (interpret(program, run, arguments) if block is None else block.run(run, arguments))


def _is_large(program: Program) -> bool:
    """With the functions that it calls."""
    programs, steps = [program], 0
    while programs and steps <= _MANY_STEPS:
        own = programs.pop().steps
        steps += len(own)
        programs += [function.program for step in own[:_MANY_STEPS] for function in step.operation.functions]
    return steps > _MANY_STEPS
