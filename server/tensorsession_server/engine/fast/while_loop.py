"""A While that has been taken apart. The lists that it only pushes to, or only pops from, are kept outside its body.

A loop pushes a few dozen values in each iteration for its gradient to pop. Here they move many at a time, and anything
unusual goes through the ops themselves.
"""

from __future__ import annotations

from collections.abc import Sequence
from time import perf_counter
from typing import Any, NamedTuple

from tensorsession_server.engine.fast.blocks import Block, Loop
from tensorsession_server.engine.nodes import KERNEL_ERRORS, blame
from tensorsession_server.engine.operations import KernelCall, Operation, Value, dtype_of, truth
from tensorsession_server.engine.run import Run
from tensorsession_server.kernels.stateful.tensor_lists import pop_run, push_run
from tensorsession_server.resources.persistent import WIDTH


class Pop(NamedTuple):
    operation: KernelCall
    element_shape: Value


class WhileLoop(Loop):
    """Its inputs are the variables, the constants, the lists to push to and those to pop from.

    `condition` takes the first two. `body` takes those and what is popped, and gives the variables and what to push.
    The outputs are the variables and the lists that were pushed to.
    """

    def __init__(
        self,
        whole: Operation,
        places: list[int],
        condition: Block,
        body: Block,
        pushes: Sequence[KernelCall],
        pops: Sequence[Pop],
    ) -> None:
        super().__init__(whole.name, whole.op, len(body.results), condition, body)
        self.has_lists = bool(pushes or pops)
        self._functions = whole.functions
        # Of its inputs, among those of the whole While.
        self._places = places
        self._pushes, self._pops = pushes, pops
        self._passed: dict[int, list[Any]] = {}

    def check(self, values: Sequence[Any]) -> None:
        dtypes = [*map(dtype_of, values)]
        if dtypes != self._passed.get(len(dtypes)):
            for function in self._functions:
                function.check(dtypes, self._places)
            self._passed[len(dtypes)] = dtypes

    async def start(self, run: Run, inputs: list[Value]) -> list[Value]:
        self.check(inputs)
        count, given = self.output_count - len(self._pushes), len(self.condition.arguments)
        variables, constants = inputs[:count], inputs[count:given]
        targets, sources = inputs[given : given + len(self._pushes)], inputs[given + len(self._pushes) :]
        inputs.clear()
        condition, tested = self.narrowed_condition
        # A row for each iteration, with a value for each list.
        to_push: list[list[Value]] = []
        popped: list[list[Value]] = [[] for _ in sources]
        while True:
            variables += constants
            if not truth((await condition.run(run, [*tested(variables)]))[0]):
                await self._push(run, targets, to_push)
                return variables[:count] + targets
            if sources:
                if not all(popped):
                    await self._pop(run, sources, popped)
                variables += map(list.pop, popped)
            variables = await self.body.run(run, variables)
            if targets:
                to_push.append(variables[count:])
                del variables[count:]
                if len(to_push) == WIDTH:
                    await self._push(run, targets, to_push)
            self.check(variables)
            if perf_counter() > run.turn_ends:
                await run.pause()

    async def _push(self, run: Run, lists: list[Value], rows: list[list[Value]]) -> None:
        for place, tensors in enumerate(zip(*rows, strict=True)):
            if (longer := push_run(lists[place], tensors)) is not None:
                lists[place] = longer
                continue
            for tensor in tensors:
                (lists[place],) = await _alone(run, self._pushes[place], [lists[place], tensor])
        rows.clear()

    async def _pop(self, run: Run, lists: list[Value], popped: list[list[Value]]) -> None:
        for place, (operation, element_shape) in enumerate(self._pops):
            if popped[place]:
                continue
            if taken := pop_run(lists[place], operation.keywords.get("element_dtype")):
                lists[place], popped[place] = taken
            else:
                lists[place], *popped[place] = await _alone(run, operation, [lists[place], element_shape])


async def _alone(run: Run, operation: KernelCall, inputs: list[Value]) -> list[Value]:
    if perf_counter() > run.turn_ends:
        await run.pause()
    try:
        started = operation.start(run, inputs)
        return started if isinstance(started, list) else await started
    except KERNEL_ERRORS as error:
        raise blame(error, operation.name, operation.op) from None
