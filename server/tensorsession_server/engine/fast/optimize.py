"""Makes a Block of a Program: prunes and simplifies it, takes out its loops of arithmetic, and cuts it into parts."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from operator import attrgetter
from typing import Any

from tensorsession_server.engine.fast.arithmetic import UNCHANGED, compile_block
from tensorsession_server.engine.fast.blocks import NO_SLOT, Block, Loop
from tensorsession_server.engine.fast.pruning import prune
from tensorsession_server.engine.fast.simplify import simplify
from tensorsession_server.engine.nodes import Kind
from tensorsession_server.engine.operations import KernelCall, Operation, Started, Value
from tensorsession_server.engine.program import Function, Program, Step
from tensorsession_server.engine.run import Run

# Python's compiler lets no other thread run, for some tens of microseconds a step.
_MAX_PART_STEPS = 1000
_MAX_VERSIONS = 8
_type_of = attrgetter("dtype", "shape")


def optimized(program: Program) -> Block | None:
    """None if only the dataflow executor can run it."""
    if not program.was_optimized:
        program.was_optimized = True
        if program.ordered:
            program.plain = simplify(prune(program))
            _mark_arithmetic(program.plain, program.refs)
            program.block = _finished(program.plain, program.refs)
    return program.block


def _plain_block(function: Function) -> Block:
    assert function.program.plain
    return function.program.plain


def _refs_within(loop: Loop, refs: set[int]) -> set[int]:
    """A frame's slots are numbered with the program's. A While's are not, and hold no references."""
    return refs if loop.op == "LoopCond" else set()


def _mark_arithmetic(block: Block, refs: set[int]) -> None:
    for step in block.steps:
        if isinstance(loop := step.operation, Loop):
            _mark_arithmetic(loop.condition, _refs_within(loop, refs))
            _mark_arithmetic(loop.body, _refs_within(loop, refs))
    block.is_arithmetic = all(_is_arithmetic(step, refs) for step in block.steps)


def _is_arithmetic(step: Step, refs: set[int]) -> bool:
    operation = step.operation
    if step.after or operation.stateful or operation.kind is Kind.WHILE or not refs.isdisjoint(step.inputs):
        return False
    if isinstance(operation, KernelCall):
        return operation.op in UNCHANGED or bool(operation.contract.kernel.ufuncs)
    if isinstance(operation, Loop):
        return operation.condition.is_arithmetic and operation.body.is_arithmetic and not operation.has_lists
    return bool(operation.functions) and all(
        optimized(function.program) and _plain_block(function).is_arithmetic for function in operation.functions
    )


def _finished(block: Block, refs: set[int]) -> Block:
    steps = []
    for step in block.steps:
        if isinstance(loop := step.operation, Loop):
            inner = _refs_within(loop, refs)
            general = loop.of(_finished(loop.condition, inner), _finished(loop.body, inner))
            step = replace(step, operation=_ArithmeticLoop(step, general) if _is_arithmetic(step, refs) else general)
        steps.append(step)
    block = Block(block.arguments, steps, block.results, block.constants)
    return block if len(steps) <= _MAX_PART_STEPS else _in_parts(block)


def _in_parts(block: Block) -> Block:
    parts = []
    needed = set(block.results)
    for start in reversed(range(0, len(block.steps), _MAX_PART_STEPS)):
        steps = block.steps[start : start + _MAX_PART_STEPS]
        made = dict.fromkeys(slot for step in steps for slot in (*step.outputs, step.done))
        read = dict.fromkeys(slot for step in steps for slot in (*step.inputs, *step.after) if slot not in made)
        inputs = tuple(slot for slot in read if slot not in block.constants)
        outputs = [slot for slot in made if slot in needed]
        part = Block(inputs, steps, outputs, {slot: block.constants[slot] for slot in read if slot in block.constants})
        parts.append(Step(steps[0].node, _Part(part), outputs, NO_SLOT, steps[0].frame, inputs))
        needed.update(inputs)
    constants = {slot: block.constants[slot] for slot in block.results if slot in block.constants}
    return Block(block.arguments, parts[::-1], block.results, constants)


class _Part(Operation):
    def __init__(self, block: Block) -> None:
        first = block.steps[0].operation
        super().__init__(first.name, first.op, Kind.CALL, len(block.results))
        self._block = block

    def start(self, run: Run, inputs: list[Value]) -> Started:
        return self._block.run(run, inputs)


class _ArithmeticLoop(Operation):
    """It compiles the whole loop for each set of dtypes and shapes that it meets, or runs `general`."""

    def __init__(self, step: Step, general: Loop) -> None:
        super().__init__(general.name, general.op, Kind.FRAME, general.output_count)
        places = range(len(step.inputs) + len(step.outputs))
        inputs, outputs = tuple(places[: len(step.inputs)]), places[len(step.inputs) :]
        self._plain = Block(inputs, [replace(step, inputs=inputs, outputs=outputs)], outputs)
        self._general = general
        self._versions: dict[tuple[Any, ...], Callable[..., Any] | None] = {}

    def start(self, run: Run, inputs: list[Value]) -> Started:
        # An input of a frame may be dead.
        key = tuple([value is not None and _type_of(value) for value in inputs])
        compiled = self._versions.get(key)
        if compiled is None and key not in self._versions and len(self._versions) < _MAX_VERSIONS and all(key):
            compiled = self._versions[key] = compile_block(self._plain, inputs, _plain_block)
        return self._general.start(run, inputs) if compiled is None else compiled(run, *inputs)
