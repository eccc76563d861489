"""The ops that call functions of the graph's library."""

from __future__ import annotations

from collections.abc import Sequence
from time import perf_counter

from tensorsession._protocol.dtypes import dtype_name
from tensorsession._protocol.text import quote
from tensorsession.errors import InvalidArgument
from tensorsession_server.engine.batched import can_batch, run_batched
from tensorsession_server.engine.execution import execute
from tensorsession_server.engine.nodes import Kind
from tensorsession_server.engine.operations import DEAD, Operation, Value, dtype_of, truth
from tensorsession_server.engine.program import Function
from tensorsession_server.engine.run import Run
from tensorsession_server.kernels.context import SessionState
from tensorsession_server.kernels.registry import INDEX
from tensorsession_server.memory.values import Ref


async def _call(function: Function, run: Run, arguments: list[Value]) -> list[Value]:
    dtypes = tuple(map(dtype_of, arguments))
    if dtypes != function.argument_dtypes:
        function.check(dtypes)
    results = await execute(function.program, run, arguments)
    for place, result in enumerate(results):
        if result is DEAD:
            raise InvalidArgument(
                f"result {place} of function {quote(function.name)} is on a branch that was not taken"
            )
    if function.program.refs:
        return [result.read() if isinstance(result, Ref) else result for result in results]
    return results


class Callback:
    """The `GraphFunction` that a kernel is given."""

    def __init__(self, function: Function) -> None:
        self.function = function
        self.can_batch = can_batch(function)

    def batched(self, columns: Sequence[Value], captured: Sequence[Value]) -> list[Value] | None:
        return run_batched(self.function, columns, captured)

    async def __call__(self, session: SessionState, arguments: list[Value]) -> list[Value]:
        function = self.function
        if len(arguments) != function.program.argument_count:
            function.require_arity(len(arguments), len(function.program.results))
        run = Run(session)
        try:
            return await _call(function, run, arguments)
        finally:
            run.close()


class Invocation(Operation):
    """An op that runs `functions`."""

    def __init__(self, name: str, op: str, kind: Kind, output_count: int, functions: Sequence[Function]) -> None:
        super().__init__(name, op, kind, output_count)
        self.functions = functions
        self.stateful = any(function.program.stateful for function in functions)
        self.writes = any(function.program.writes for function in functions)
        self.blocks = any(function.program.blocks for function in functions)
        self.depth = 1 + max(function.program.depth for function in functions)
        self.loops = kind is Kind.WHILE or any(function.program.loops for function in functions)


class Call(Invocation):
    def __init__(self, name: str, op: str, function: Function, input_count: int) -> None:
        super().__init__(name, op, Kind.CALL, len(function.program.results), [function])
        function.require_arity(input_count, self.output_count)

    async def start(self, run: Run, inputs: list[Value]) -> list[Value]:
        if perf_counter() > run.turn_ends:
            await run.pause()
        return await _call(self.functions[0], run, inputs)


class Branch(Invocation):
    """If, whose functions are for true and false, or Case, whose last function is the default."""

    def __init__(
        self, name: str, op: str, functions: Sequence[Function], input_count: int, ports: Sequence[int] | None
    ) -> None:
        if not functions:
            raise InvalidArgument("attribute branches is empty", "BAD_ATTRIBUTE")
        super().__init__(name, op, Kind.BRANCH, len(functions[0].program.results), functions)
        self.ports = ports
        self.is_if = op.endswith("If")
        for function in functions:
            function.require_arity(input_count - 1, self.output_count)

    async def start(self, run: Run, inputs: list[Value]) -> list[Value]:
        if perf_counter() > run.turn_ends:
            await run.pause()
        return await _call(self.functions[self._choose(inputs.pop(0))], run, inputs)

    def _choose(self, selector: Value) -> int:
        if self.is_if:
            return 0 if truth(selector) else 1
        if selector.ndim or selector.dtype not in INDEX:
            raise InvalidArgument(
                f"branch_index must be an integer scalar, but is {dtype_name(selector.dtype)} of shape {selector.shape}"
            )
        return int(selector) if 0 <= int(selector) < len(self.functions) else -1


class While(Invocation):
    def __init__(self, name: str, op: str, condition: Function, body: Function, input_count: int) -> None:
        super().__init__(name, op, Kind.WHILE, input_count, [condition, body])
        condition.require_arity(input_count, 1)
        body.require_arity(input_count, input_count)

    async def start(self, run: Run, inputs: list[Value]) -> list[Value]:
        condition, body = self.functions
        while truth((await _call(condition, run, inputs.copy()))[0]):
            inputs = await _call(body, run, inputs)
            if perf_counter() > run.turn_ends:
                await run.pause()
        return inputs
