"""Steps in a fixed order, and the executor that runs them one after another."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from operator import itemgetter
from time import perf_counter
from typing import Any, NamedTuple

from tensorsession_server.engine.nodes import KERNEL_ERRORS, Kind, blame
from tensorsession_server.engine.operations import DEAD, Operation, Value
from tensorsession_server.engine.program import Step
from tensorsession_server.engine.run import Run
from tensorsession_server.memory.values import Ref

# The `done` of a step that no control edge leaves.
NO_SLOT = -1


class _Instruction(NamedTuple):
    """A step, over the block's own list of values."""

    operation: Operation
    gather: Callable[[list[Value]], Any]
    # Its outputs. The place after them is its `done`.
    outputs: slice
    # If any of these is dead, so is the step.
    guards: tuple[int, ...]
    reads: tuple[int, ...]
    last_uses: list[int]
    unused: list[int]


def _gatherer(places: list[int]) -> Callable[[list[Value]], Any]:
    if len(places) > 1:
        return itemgetter(*places)
    return itemgetter(slice(places[0], places[0] + 1) if places else slice(0))


@dataclass(eq=False)
class Block:
    """Its slots are numbered as in the program that it came from. Once simplified, `after` holds only guards."""

    arguments: Sequence[int]
    steps: list[Step]
    results: Sequence[int]
    constants: dict[int, Value] = field(default_factory=dict)
    # Whether `arithmetic.py` can compile all of it.
    is_arithmetic: bool = False

    async def run(self, run: Run, arguments: list[Value]) -> list[Value]:
        """Empties `arguments`, so that each can be freed after its last use."""
        rest, instructions, results = self._code
        values = arguments + rest
        arguments.clear()
        try:
            for operation, gather, outputs, guards, reads, last_uses, unused in instructions:
                inputs = [*gather(values)]
                live = True
                for place in guards:
                    if values[place] is DEAD:
                        live = False
                for place in last_uses:
                    values[place] = DEAD
                if not live:
                    continue  # its outputs are dead already
                for place in reads:
                    if isinstance(inputs[place], Ref):
                        inputs[place] = inputs[place].read()
                started: Any = operation.start(run, inputs)
                values[outputs] = started if type(started) is list else await started
                started = None
                if guards:
                    values[outputs.stop] = True
                for place in unused:
                    values[place] = DEAD
                if perf_counter() > run.turn_ends:
                    await run.pause()
        except KERNEL_ERRORS as error:
            raise blame(error, operation.name, operation.op) from None
        return [*results(values)]

    @cached_property
    def _code(self) -> tuple[list[Value], list[_Instruction], Callable[[list[Value]], Any]]:
        places = {slot: place for place, slot in enumerate([*self.arguments, *self.constants])}
        count = len(self.arguments) + len(self.constants)
        instructions = []
        last_user: dict[int, list[int]] = {}  # by place, the list that will free it
        for step in self.steps:
            inputs, guards = [places[slot] for slot in step.inputs], tuple([places[slot] for slot in step.after])
            outputs = slice(count, count + len(step.outputs))
            instruction = _Instruction(step.operation, _gatherer(inputs), outputs, guards, step.reads, [], [])
            last_user.update(dict.fromkeys([*inputs, *guards], instruction.last_uses))
            last_user.update(dict.fromkeys(range(outputs.start, outputs.stop), instruction.unused))
            places.update(zip([*step.outputs, step.done], range(count, outputs.stop + 1), strict=True))
            count = outputs.stop + 1
            instructions.append(instruction)
        results = [places[slot] for slot in self.results]
        kept = {*results, *(places[slot] for slot in self.constants)}
        for place, freed in last_user.items():
            if place not in kept:
                freed.append(place)
        rest = list(self.constants.values())
        return rest + [DEAD] * (count - len(self.arguments) - len(rest)), instructions, _gatherer(results)


class FrameLoop(Operation):
    """A frame, run one iteration after another. Its inputs are the loop's variables, and then its constants.

    `condition` takes both. It gives the predicate, and then whatever of its values the body uses, which `body` takes
    after the variables and constants. Any value may be dead.
    """

    loops = True

    def __init__(self, name: str, variable_count: int, condition: Block, body: Block) -> None:
        super().__init__(name, "LoopCond", Kind.FRAME, variable_count)
        self.condition = condition
        self.body = body
        self.stateful = any(step.operation.stateful for step in (*condition.steps, *body.steps))

    async def start(self, run: Run, inputs: list[Value]) -> list[Value]:
        variables, constants = inputs[: self.output_count], inputs[self.output_count :]
        inputs.clear()
        while True:
            predicate, *carried = await self.condition.run(run, variables + constants)
            if predicate is DEAD:
                break
            if not predicate:
                return variables
            variables += constants + carried
            del carried
            variables = await self.body.run(run, variables)
            if variables[0] is DEAD and all(variable is DEAD for variable in variables):
                break
            if perf_counter() > run.turn_ends:
                await run.pause()
        return [DEAD] * self.output_count
