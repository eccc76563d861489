"""Drops the variables of a While that nothing reads, and the steps that only those need, as TensorFlow does.

A loop's gradient has many: one for each tensor that the loop reads, and lists of values that only those would use.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import Any

from tensorsession_server.engine.fast.blocks import Block, Loop
from tensorsession_server.engine.nodes import Kind
from tensorsession_server.engine.operations import Operation, Value, dtype_of, truth
from tensorsession_server.engine.program import Program, Step

# Each While gets its own copy of its functions, so nested ones could multiply without end.
_MAX_COPIED_STEPS = 30_000


class _While(Loop):
    def __init__(self, whole: Operation, places: list[int], variable_count: int, condition: Block, body: Block) -> None:
        super().__init__(whole.name, whole.op, variable_count, condition, body)
        self._functions = whole.functions
        # Of its inputs, among those of the whole While.
        self._places = places
        self._passed: dict[int, list[Any]] = {}

    def check(self, values: Sequence[Any]) -> None:
        dtypes = [*map(dtype_of, values)]
        if dtypes != self._passed.get(len(dtypes)):
            for function in self._functions:
                function.check(dtypes, self._places)
            self._passed[len(dtypes)] = dtypes

    def holds(self, predicate: Value) -> bool:
        return truth(predicate)


def prune(program: Program) -> Block:
    """The program's ordered steps, with each While that it can take apart as a `Loop`."""
    assert program.ordered
    return _Pruner().block(program, program.ordered.arguments, program.results) if program.loops else program.ordered


def _is_simple(program: Program) -> bool:
    """None of its values is dead, and none a reference."""
    return program.ordered is not None and not (program.refs or program.routes or program.blocks)


def _needed(program: Program, results: Iterable[int]) -> set[int]:
    """The slots that `results` and the program's effects need."""
    slots = {*results, *program.targets}
    for step in reversed(program.steps):
        if _is_needed(step, slots):
            slots.update(step.inputs, step.after)
    return slots


def _is_needed(step: Step, slots: set[int]) -> bool:
    return step.operation.stateful or step.done in slots or not slots.isdisjoint(step.outputs)


class _Pruner:
    def __init__(self) -> None:
        self._room = _MAX_COPIED_STEPS

    def block(self, program: Program, arguments: Sequence[int], results: Sequence[int]) -> Block:
        assert program.ordered
        if program.routes:
            return program.ordered
        slots, steps = {*results, *program.targets}, []
        loops = {slot: step for step in program.steps if step.operation.kind is Kind.WHILE for slot in step.outputs}
        for step in reversed(program.ordered.steps):
            if step.operation.op == "Identity" and step.inputs[0] in loops and step.outputs[0] not in slots:
                if step.done in slots:  # an optimizer waits for every gradient of a loop in this way
                    slots.update([loops[step.inputs[0]].done], step.after)
            elif _is_needed(step, slots):
                if step.operation.kind is Kind.WHILE:
                    step = self._loop(step, slots)
                slots.update(step.inputs, step.after)
                steps.append(step)
        return Block(arguments, steps[::-1], results)

    def _loop(self, step: Step, wanted: Collection[int]) -> Step:
        condition, body = (function.program for function in step.operation.functions)
        self._room -= len(condition.steps) + len(body.steps)
        if self._room < 0 or not (_is_simple(condition) and _is_simple(body)):
            return step
        count = len(step.inputs)  # and in each function, the slots below this are its arguments
        places = {place for place, slot in enumerate(step.outputs) if slot in wanted}
        kept = places.union(slot for slot in _needed(condition, condition.results) if slot < count)
        while True:
            self._room -= len(body.steps) // 10
            more = {slot for slot in _needed(body, [body.results[place] for place in kept]) if slot < count}
            if self._room < 0:
                return step
            if more <= kept:
                break
            kept |= more
        variables = [place for place in sorted(kept) if place in places or body.results[place] != place]
        arguments = variables + sorted(kept.difference(variables))
        loop = _While(
            step.operation,
            arguments,
            len(variables),
            self.block(condition, arguments, condition.results),
            self.block(body, arguments, [body.results[place] for place in variables]),
        )
        return replace(
            step,
            operation=loop,
            inputs=tuple(step.inputs[place] for place in arguments),
            outputs=[step.outputs[place] for place in variables],
            reads=tuple(at for at, place in enumerate(arguments) if place in step.reads),
        )
