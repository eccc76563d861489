"""Steps in a fixed order, and the executor that runs them one after another until it has compiled them."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from operator import attrgetter, itemgetter
from time import perf_counter
from typing import Any, NamedTuple

from tensorsession_server.engine.fast.profile import History, facts_of, merged
from tensorsession_server.engine.fast.source import Changed
from tensorsession_server.engine.fast.specialize import Compiled, specialize
from tensorsession_server.engine.memory import CHARGED_BYTES
from tensorsession_server.engine.nodes import KERNEL_ERRORS, Kind, blame
from tensorsession_server.engine.operations import DEAD, Operation, Value
from tensorsession_server.engine.program import Step
from tensorsession_server.engine.run import Run
from tensorsession_server.kernels import work
from tensorsession_server.memory.values import Ref

# The `done` of a step that no control edge leaves.
NO_SLOT = -1
# Compiling costs about as much as ten runs of small steps.
WATCHED_RUNS = 3
# Each set of the arguments' shapes has its own code, up to this many. All the others share one more.
_MAX_VERSIONS = 3
_MOST_COMPILED_ON_LOOP = 100
# What a check or a kernel may raise in compiled code.
_FAILURES = (Changed, AttributeError, work.TooLargeForLoop, *KERNEL_ERRORS)
_shape_of = attrgetter("shape")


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


class _Code(NamedTuple):
    # What follows the arguments in the list of values.
    rest: list[Value]
    instructions: list[_Instruction]
    results: Callable[[list[Value]], Any]
    # By slot.
    places: dict[int, int]


@dataclass(slots=True)
class _Version:
    histories: list[History]
    compiled: Compiled | None = None
    # The runs still to watch, and how many that will be when compiled code next proves wrong.
    runs_left: int = WATCHED_RUNS
    patience: int = WATCHED_RUNS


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
    _versions: dict[tuple[Any, ...] | None, _Version] = field(default_factory=dict, init=False)

    def run(self, run: Run, arguments: list[Value]) -> Coroutine[Any, Any, list[Value]]:
        """Empties `arguments`, so that each can be freed after its last use."""
        try:
            shapes = tuple(map(_shape_of, arguments))
        except AttributeError:  # of a reference, or a dead value
            shapes = tuple([getattr(argument, "shape", None) for argument in arguments])
        version = self._versions.get(shapes) or self._new_version(shapes)
        compiled = version.compiled
        if compiled is None:
            return self._watch(run, arguments, version)
        # Compiled code is charged for its peak throughout, so close to a limit the steps are charged one by one.
        if compiled.reserved and run.account.available() < 4 * compiled.reserved:
            return self._interpret(run, self._values(arguments), 0, None)
        return self._run_compiled(run, arguments, version, compiled)

    def _new_version(self, shapes: tuple[Any, ...]) -> _Version:
        key = shapes if len(self._versions) < _MAX_VERSIONS else None
        if key not in self._versions:
            self._versions[key] = _Version([History() for _ in self.steps])
        return self._versions[key]

    def _values(self, arguments: list[Value]) -> list[Value]:
        values = arguments + self._code.rest
        arguments.clear()
        return values

    async def _watch(self, run: Run, arguments: list[Value], version: _Version) -> list[Value]:
        if version.runs_left > 0:
            # When code has often proved wrong, most of the wait for the next is spent at full speed.
            histories = version.histories if version.runs_left <= 4 * WATCHED_RUNS else None
            results = await self._interpret(run, self._values(arguments), 0, histories)
            version.runs_left -= 1
            return results
        version.runs_left = version.patience  # for the runs that come meanwhile
        if len(self.steps) > _MOST_COMPILED_ON_LOOP or any(history.is_large for history in version.histories):
            # A copy, since other runs add to the histories.
            histories = [copy.copy(history) for history in version.histories]
            version.compiled = await work.in_pool(run.account, functools.partial(specialize, self, histories))
        else:
            version.compiled = specialize(self, version.histories)
        return await self.run(run, arguments)

    async def _run_compiled(
        self, run: Run, arguments: list[Value], version: _Version, compiled: Compiled
    ) -> list[Value]:
        if compiled.reserved:
            run.account.charge(compiled.reserved, force=True)
        try:
            return await compiled.source.function(run, arguments)  # type: ignore[no-any-return]
        except _FAILURES as error:
            failure = compiled.failure(error)
            if failure is None:
                raise
            start, can_resume, variables = failure
            if not can_resume:
                if not isinstance(error, KERNEL_ERRORS):
                    raise
                operation = self.steps[start].operation
                raise blame(error, operation.name, operation.op) from None
            if isinstance(error, work.TooLargeForLoop):
                version.histories[start].outgrew = True
        finally:
            if compiled.reserved:
                run.account.refund(compiled.reserved)
        if version.compiled is compiled:
            version.compiled, version.runs_left = None, version.patience
            version.patience *= 2
        values = self._recover(run, compiled, start, variables)
        variables.clear()
        return await self._interpret(run, values, start, version.histories)

    def _recover(self, run: Run, compiled: Compiled, start: int, variables: dict[str, Value]) -> list[Value]:
        """The list of values as it would be before the step at `start`."""
        values = [DEAD] * len(self.arguments) + self._code.rest
        needed = {*self.results, *(slot for step in self.steps[start:] for slot in (*step.inputs, *step.after))}
        made = [*self.arguments, *(slot for step in self.steps[:start] for slot in (*step.outputs, step.done))]
        for slot in needed.intersection(made):
            value = values[self._code.places[slot]] = compiled.value(slot, variables)
            if getattr(value, "nbytes", 0) >= CHARGED_BYTES and value.flags.writeable:
                run.intermediates.charge(value, (), force=True)
        return values

    async def _interpret(
        self, run: Run, values: list[Value], start: int, histories: list[History] | None
    ) -> list[Value]:
        history = None
        try:
            for index, instruction in enumerate(self._code.instructions[start:], start):
                operation, gather, outputs, guards, reads, last_uses, unused = instruction
                if histories:
                    history = histories[index]
                    if guards:
                        history.guards = merged(facts_of([values[place] for place in guards]), history.guards)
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
                if history:
                    facts, began = facts_of(inputs), perf_counter()
                started: Any = operation.start(run, inputs)
                values[outputs] = started if type(started) is list else await started
                if history:
                    history.add(facts, values[outputs], perf_counter() - began, type(started) is not list)
                started = None
                if guards:
                    values[outputs.stop] = True
                for place in unused:
                    values[place] = DEAD
                if perf_counter() > run.turn_ends:
                    await run.pause()
        except KERNEL_ERRORS as error:
            raise blame(error, operation.name, operation.op) from None
        return [*self._code.results(values)]

    @cached_property
    def _code(self) -> _Code:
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
        rest += [DEAD] * (count - len(self.arguments) - len(rest))
        return _Code(rest, instructions, _gatherer(results), places)


class Loop(Operation):
    """A frame or a While, run one iteration after another. Its inputs are the loop's variables, then its constants.

    `condition` takes both. It gives the predicate, and then whatever of its values the body uses, which `body` takes
    after the variables and constants. In a frame, any value may be dead.
    """

    loops = True
    # It pushes to lists, or pops from them, outside `body`.
    has_lists = False

    def __init__(self, name: str, op: str, variable_count: int, condition: Block, body: Block) -> None:
        super().__init__(name, op, Kind.FRAME, variable_count)
        self.condition = condition
        self.body = body
        operations = [step.operation for step in (*condition.steps, *body.steps)]
        self.stateful = any(operation.stateful for operation in operations)
        self.writes = any(operation.writes for operation in operations)

    def of(self, condition: Block, body: Block) -> Loop:
        """The same loop, made of these."""
        loop = copy.copy(self)
        loop.condition, loop.body = condition, body
        return loop

    def check(self, values: Sequence[Any]) -> None:
        """Refuses inputs, or variables for the next iteration, of the wrong dtypes."""

    @cached_property
    def narrowed_condition(self) -> tuple[Block, Callable[[list[Value]], Any]]:
        """The condition with only the arguments that it reads, and what picks those out."""
        block = self.condition
        read = {*block.results, *(slot for step in block.steps for slot in (*step.inputs, *step.after))}
        places = [place for place, slot in enumerate(block.arguments) if slot in read]
        arguments = [block.arguments[place] for place in places]
        return Block(arguments, block.steps, block.results, block.constants), _gatherer(places)

    async def start(self, run: Run, inputs: list[Value]) -> list[Value]:
        variables, constants = inputs[: self.output_count], inputs[self.output_count :]
        inputs.clear()
        condition, tested = self.narrowed_condition
        while True:
            predicate, *carried = await condition.run(run, [*tested(variables + constants)])
            if predicate is DEAD:
                break
            if not predicate:
                return variables
            variables += constants + carried
            del carried
            variables = await self.body.run(run, variables)
            if variables and variables[0] is DEAD and all(variable is DEAD for variable in variables):
                break
            if perf_counter() > run.turn_ends:
                await run.pause()
        return [DEAD] * self.output_count
