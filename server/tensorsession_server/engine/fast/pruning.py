"""Drops the variables of a While that nothing reads, and the steps that only those need, as TensorFlow does.

A loop's gradient has many: one for each tensor that the loop reads, and lists of values that only those would use.
"""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import cast

from tensorsession_server.engine.fast.blocks import Block
from tensorsession_server.engine.fast.while_loop import Pop, WhileLoop
from tensorsession_server.engine.nodes import KERNEL_ERRORS, Kind
from tensorsession_server.engine.operations import KernelCall, Value
from tensorsession_server.engine.program import Program, Step
from tensorsession_server.kernels.work import TooLargeForLoop

# Each While gets its own copy of its functions, so nested ones could multiply without end.
_MAX_COPIED_STEPS = 30_000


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

    def block(
        self, program: Program, arguments: Sequence[int], results: Sequence[int], taken: Collection[Step] = ()
    ) -> Block:
        """Without the steps that are `taken` out of it."""
        assert program.ordered
        if program.routes:
            return program.ordered
        slots, steps = {*results, *program.targets}, []
        loops = {slot: step for step in program.steps if step.operation.kind is Kind.WHILE for slot in step.outputs}
        for step in reversed(program.ordered.steps):
            if step in taken:
                slots.update(step.after)
            elif step.operation.op == "Identity" and step.inputs[0] in loops and step.outputs[0] not in slots:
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
        return self._of_places(step, places, kept)

    def _of_places(self, step: Step, wanted: set[int], kept: set[int]) -> Step:
        condition, body = (function.program for function in step.operation.functions)
        chains = _Chains(body, kept)
        unread = sorted(kept - _needed(condition, condition.results))
        pushes = {at: chain for at in unread if at in wanted and (chain := chains.find(at, "TensorListPushBack"))}
        pops = {at: chain for at in unread if at not in wanted and (chain := chains.find(at, "TensorListPopBack"))}
        shapes = {place: chains.constant(chain[0].inputs[1]) for place, chain in pops.items()}
        pops = {place: chain for place, chain in pops.items() if shapes[place] is not None}
        others = sorted(kept.difference(pushes, pops))
        variables = [place for place in others if place in wanted or body.results[place] != place]
        given = variables + sorted(set(others).difference(variables))
        arguments = [*given, *pushes, *pops]
        inner = self.block(
            body,
            given + [chain[0].outputs[1] for chain in pops.values()],
            [body.results[place] for place in variables] + [chain[0].inputs[1] for chain in pushes.values()],
            {link for chain in (*pushes.values(), *pops.values()) for link in chain},
        )
        loop = WhileLoop(
            step.operation,
            arguments,
            self.block(condition, given, condition.results),
            inner,
            [cast(KernelCall, chain[0].operation) for chain in pushes.values()],
            [Pop(cast(KernelCall, chain[0].operation), shapes[place]) for place, chain in pops.items()],
        )
        return replace(
            step,
            operation=loop,
            inputs=tuple(step.inputs[place] for place in arguments),
            outputs=[step.outputs[place] for place in (*variables, *pushes)],
            reads=tuple(at for at, place in enumerate(arguments) if place in step.reads),
        )


class _Chains:
    """Finds the variables of a loop's body that pass through one op, and that nothing else reads."""

    def __init__(self, body: Program, kept: set[int]) -> None:
        self._results = body.results
        results = [body.results[place] for place in kept]
        self._needed = _needed(body, results)
        steps = [step for step in body.steps if _is_needed(step, self._needed)]
        self._uses = Counter([*results, *(slot for step in steps for slot in (*step.inputs, *step.after))])
        self._makers = {step.outputs[0]: step for step in steps if step.outputs}

    def find(self, place: int, op: str) -> list[Step] | None:
        """The step of that op, and each Identity after it."""
        chain: list[Step] = []
        slot = self._results[place]
        while self._uses[slot] == 1 and (step := self._makers.get(slot)) and step.done not in self._needed:
            chain.insert(0, step)
            if step.operation.kind is not Kind.KERNEL or step.operation.op not in (op, "Identity"):
                break
            slot = step.inputs[0]
            if step.operation.op == op:
                return chain if slot == place and self._uses[slot] == 1 else None
        return None

    def constant(self, slot: int) -> Value | None:
        step = self._makers.get(slot)
        if step and isinstance(step.operation, KernelCall) and step.operation.op == "Const":
            with contextlib.suppress(*KERNEL_ERRORS, TooLargeForLoop):
                return step.operation.function()
        return None
