"""Folds constants, drops the steps that do nothing in a fixed order, and finds where a value can be dead."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterable
from dataclasses import replace

from tensorsession_server.engine.fast.blocks import Block, Loop
from tensorsession_server.engine.memory import CHARGED_BYTES
from tensorsession_server.engine.nodes import KERNEL_ERRORS, Kind
from tensorsession_server.engine.operations import KernelCall, Value
from tensorsession_server.engine.program import Step
from tensorsession_server.kernels.stateful.variables import ANONYMOUS
from tensorsession_server.kernels.work import TooLargeForLoop
from tensorsession_server.memory.values import size_of

_HAND_ON = (Kind.ENTER, Kind.EXIT, Kind.NEXT_ITERATION)
# A plan keeps its folded values, so they get only a share of what each of its steps is charged.
_FOLDED_BYTES_PER_STEP = 256


def simplify(block: Block, mortal_arguments: Iterable[int] = ()) -> Block:
    """`mortal_arguments` are those that may be dead."""
    return _Simplifier(block, mortal_arguments).simplified()


def _branches(block: Block) -> bool:
    return any(
        step.operation.kind is Kind.SWITCH
        or (isinstance(loop := step.operation, Loop) and (_branches(loop.condition) or _branches(loop.body)))
        for step in block.steps
    )


class _Simplifier:
    def __init__(self, block: Block, mortal_arguments: Iterable[int]) -> None:
        self._block = block
        self._mortal = set(mortal_arguments)
        self._constants: dict[int, Value] = {}
        self._aliases: dict[int, int] = {}
        self._room = _FOLDED_BYTES_PER_STEP * len(block.steps)

    def simplified(self) -> Block:
        steps = [kept for step in self._block.steps if (kept := self._simplify(step))]
        results = self._resolve(self._block.results)
        used = {*results, *(slot for step in steps for slot in step.inputs)}
        constants = {slot: value for slot, value in self._constants.items() if slot in used}
        return Block(self._block.arguments, steps, results, constants)

    def _resolve(self, slots: Collection[int]) -> tuple[int, ...]:
        return tuple([self._aliases.get(slot, slot) for slot in slots])

    def _simplify(self, step: Step) -> Step | None:
        """Returns it with its guards in `after`, or None if it need not run."""
        operation, inputs = step.operation, self._resolve(step.inputs)
        guards: tuple[int, ...] = ()
        if self._mortal:
            guards = tuple(slot for slot in dict.fromkeys(inputs + self._resolve(step.after)) if slot in self._mortal)
        if isinstance(operation, Loop):
            return self._loop(replace(step, inputs=inputs, after=()), operation, bool(guards))
        if operation.kind is Kind.MERGE:
            self._aliases[step.done] = step.outputs[1]
            if self._mortal.issuperset(inputs):
                self._mortal.update(step.outputs)
            return replace(step, inputs=inputs, after=())
        if operation.op == "ControlTrigger" or (operation.op == "NoOp" and not guards):
            self._constants[step.done] = True
            return None
        if operation.kind in _HAND_ON and not step.reads and guards in ((), inputs):
            self._aliases[step.outputs[0]] = self._aliases[step.done] = inputs[0]
            return None
        if guards:
            self._mortal.update([*step.outputs, step.done])
        else:
            self._constants[step.done] = True
            if operation.kind is Kind.SWITCH:
                self._mortal.update(step.outputs)
            elif isinstance(operation, KernelCall) and (folded := self._fold(operation, inputs)) is not None:
                self._constants.update(zip(step.outputs, folded, strict=True))
                return None
        return Step(step.node, operation, step.outputs, step.done, step.frame, inputs, guards, step.reads)

    def _loop(self, step: Step, loop: Loop, mortal_inputs: bool) -> Step:
        mortal = mortal_inputs or _branches(loop.condition) or _branches(loop.body)
        if mortal:
            self._mortal.update(step.outputs)
        self._constants[step.done] = True  # only a While has one, and it cannot be dead
        condition, body = (simplify(part, part.arguments if mortal else ()) for part in (loop.condition, loop.body))
        return replace(step, operation=loop.of(condition, body))

    def _fold(self, operation: KernelCall, inputs: tuple[int, ...]) -> list[Value] | None:
        if operation.op == "VarHandleOp" and operation.keywords.get("shared_name") != ANONYMOUS:
            with contextlib.suppress(*KERNEL_ERRORS):
                return [operation.function(None)]  # it only spells out a name, and so needs no context
        if operation.stateful or operation.contract.ref_inputs or any(slot not in self._constants for slot in inputs):
            return None
        arrays = [self._constants[slot] for slot in inputs]
        if sum(array.nbytes for array in arrays) >= CHARGED_BYTES and not operation.contract.kernel.constant_time:
            return None
        try:
            operation.check(tuple(array.dtype for array in arrays))
            outputs = operation.listed(operation.function(*arrays))
        except (*KERNEL_ERRORS, TooLargeForLoop):
            return None  # it fails, or goes to the pool, when it runs
        if operation.op != "Const":
            size = sum(size_of(output) for output in outputs if not any(output is array for array in arrays))
            if size > self._room:
                return None
            self._room -= size
        for output in outputs:
            output.flags.writeable = False
        return outputs
