"""Compiles a whole loop of small ufuncs, with its branches and calls, for arguments of known dtypes and shapes.

Every check that the kernels would make is made here, once. The source holds only names and numbers that this file
makes up: constants and ufuncs are passed in by reference, and nothing that a client wrote enters it.
"""

from __future__ import annotations

import contextlib
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from tensorsession._protocol.dtypes import Array, DType
from tensorsession.errors import Error
from tensorsession_server.engine.fast.blocks import Block, Loop
from tensorsession_server.engine.fast.source import scalar_operator
from tensorsession_server.engine.memory import CHARGED_BYTES
from tensorsession_server.engine.nodes import Kind
from tensorsession_server.engine.operations import KernelCall, Operation
from tensorsession_server.engine.program import Function
from tensorsession_server.kernels.registry import BOOL, INDEX, NUMERIC

# The ops that give their input back once its dtype has passed.
UNCHANGED = frozenset({"Identity", "Snapshot", "StopGradient", "PreventGradient", "LoopCond"})

_NUMBERS = NUMERIC | BOOL
_MAX_STEPS = 2000
_MAX_INDENT = 12  # Python refuses twenty loops within each other
# Work is counted in bytes, and a step costs this much at the least.
_STEP_WORK = 512
# A loop looks at the clock after this much work.
_FUEL = 512 * _STEP_WORK


class _Unsuitable(Exception):
    """These arguments need the kernels themselves, if only to be refused by them."""


class _Typed(NamedTuple):
    """A variable of the source. One of rank 0 holds a NumPy scalar."""

    name: str
    dtype: DType
    shape: tuple[int, ...]
    # For an argument or a constant of rank 0: the same as an array, which a ufunc takes more quickly.
    array: str | None = None


def compile_block(
    block: Block, arguments: Sequence[Array], block_of: Callable[[Function], Block]
) -> Callable[..., Any] | None:
    """An async function that takes the Run and the arguments, and gives a list of results."""
    try:
        return _Writer(block_of).compile(block, arguments)
    except (_Unsuitable, Error):
        return None


def _require(condition: object) -> None:
    if not condition:
        raise _Unsuitable


class _Writer:
    def __init__(self, block_of: Callable[[Function], Block]) -> None:
        self._block_of = block_of
        self._lines: list[str] = []
        self._indent = 1
        self._globals: dict[str, Any] = {"asarray": np.asarray, "clock": perf_counter}
        self._names = 0
        self._steps = 0
        self._work = 0

    def compile(self, block: Block, arrays: Sequence[Array]) -> Callable[..., Any]:
        parameters = [self._name() for _ in arrays]
        arguments = []
        for parameter, array in zip(parameters, arrays, strict=True):
            _require(array.dtype in _NUMBERS)
            if array.ndim:
                arguments.append(_Typed(parameter, array.dtype, array.shape))
            else:
                arguments.append(_Typed(self._assign(f"{parameter}[()]"), array.dtype, (), parameter))
        results = self._block(block, arguments)
        returned = [value.name if value.shape else value.array or f"asarray({value.name})" for value in results]
        self._write(f"return [{', '.join(returned)}]")
        header = f"async def compiled({', '.join(['run', *parameters])}):\n fuel = {_FUEL}"
        exec(compile("\n".join([header, *self._lines]), "<plan>", "exec"), self._globals)
        return self._globals.pop("compiled")  # type: ignore[no-any-return]

    def _name(self) -> str:
        self._names += 1
        return f"v{self._names}"

    def _write(self, line: str) -> None:
        self._lines.append(" " * self._indent + line)

    def _assign(self, expression: str) -> str:
        name = self._name()
        self._write(f"{name} = {expression}")
        return name

    def _assign_all(self, targets: Sequence[_Typed], values: Sequence[_Typed]) -> None:
        _require([(t.dtype, t.shape) for t in targets] == [(value.dtype, value.shape) for value in values])
        changed = [(target.name, value.name) for target, value in zip(targets, values, strict=True) if target != value]
        self._write(" = ".join(map(", ".join, zip(*changed, strict=True))) or "pass")

    def _like(self, values: Sequence[_Typed]) -> list[_Typed]:
        return [_Typed(self._name(), value.dtype, value.shape) for value in values]

    def _global(self, thing: object) -> str:
        name = self._name()
        self._globals[name] = thing
        return name

    def _constant(self, array: Array) -> _Typed:
        _require(isinstance(array, np.ndarray) and array.dtype in _NUMBERS)
        if array.ndim:
            return _Typed(self._global(array), array.dtype, array.shape)
        return _Typed(self._global(array[()]), array.dtype, (), self._global(array))

    @contextlib.contextmanager
    def _under(self, header: str) -> Iterator[None]:
        _require(self._indent < _MAX_INDENT)
        self._write(header)
        self._indent += 1
        yield
        self._indent -= 1

    def _block(self, block: Block, arguments: Sequence[_Typed]) -> list[_Typed]:
        self._steps += len(block.steps)
        _require(self._steps <= _MAX_STEPS)
        values = dict(zip(block.arguments, arguments, strict=True))
        values.update({slot: self._constant(array) for slot, array in block.constants.items()})
        uses = Counter([*block.results, *(slot for step in block.steps for slot in step.inputs)])
        spare: set[int] = set()  # new buffers with one reader, which may write its result over them
        for step in block.steps:
            operation, inputs = step.operation, [values[slot] for slot in step.inputs]
            if isinstance(operation, KernelCall) and operation.op not in UNCHANGED:
                outputs = [self._ufunc(operation, inputs, [values[slot] for slot in step.inputs if slot in spare])]
                if uses[step.outputs[0]] == 1:
                    spare.add(step.outputs[0])
            else:
                outputs = self._other(operation, inputs)
            values.update(zip(step.outputs, outputs, strict=True))
        return [values[slot] for slot in block.results]

    def _ufunc(self, operation: KernelCall, inputs: list[_Typed], spare: list[_Typed]) -> _Typed:
        dtypes = tuple([value.dtype for value in inputs])
        operation.check(dtypes)
        ufunc = operation.contract.kernel.ufuncs.get(dtypes[0])
        if ufunc is None:
            raise _Unsuitable
        try:
            dtype = ufunc.resolve_dtypes((*dtypes, None))[-1]
            shapes = {value.shape for value in inputs if value.shape}
            shape = shapes.pop() if len(shapes) == 1 else np.broadcast_shapes(*shapes)
        except (TypeError, ValueError, RuntimeError):
            raise _Unsuitable from None
        size = math.prod(shape) * dtype.itemsize
        self._work += _STEP_WORK + math.prod(shape) * dtypes[0].itemsize
        _require(size < CHARGED_BYTES)
        if not shape and (operator := scalar_operator(ufunc, dtypes)):
            return _Typed(self._assign(operator.format(*(value.name for value in inputs))), dtype, ())
        call = f"{self._global(ufunc)}({', '.join(value.array or value.name for value in inputs)}"
        # Writing over a single element is slower than making a new one.
        if size > dtype.itemsize:
            for value in spare:
                if (value.dtype, value.shape) == (dtype, shape):
                    self._write(f"{call}, {'out=' * (ufunc in (np.maximum, np.minimum))}{value.name})")
                    return value
        return _Typed(self._assign(f"{call})"), dtype, shape)

    def _other(self, operation: Operation, inputs: list[_Typed]) -> list[_Typed]:
        if isinstance(operation, KernelCall):
            operation.check((inputs[0].dtype,))
            _require(operation.op != "LoopCond" or not inputs[0].shape)
            return inputs
        if isinstance(operation, Loop):
            operation.check(inputs)
            constants = inputs[operation.output_count :]
            with self._loop(inputs[: operation.output_count]) as variables:
                predicate, *carried = self._block(operation.condition, variables + constants)
                _require(not predicate.shape)
                self._write(f"if not {predicate.name}: break")
                self._assign_all(variables, self._block(operation.body, variables + constants + carried))
            return variables
        if operation.kind is Kind.BRANCH:
            return self._branch(operation, inputs[0], inputs[1:])
        return self._call(operation.functions[0], inputs)

    def _call(self, function: Function, arguments: list[_Typed]) -> list[_Typed]:
        self._steps += 1
        function.check([argument.dtype for argument in arguments])
        return self._block(self._block_of(function), arguments)

    @contextlib.contextmanager
    def _loop(self, initial: list[_Typed]) -> Iterator[list[_Typed]]:
        variables = self._like(initial)
        self._assign_all(variables, initial)
        work_before = self._work
        with self._under("while True:"):
            yield variables
            self._write(f"fuel -= {_STEP_WORK + self._work - work_before}")
            with self._under("if fuel < 0:"):
                self._write(f"fuel = {_FUEL}")
                self._write("if clock() > run.turn_ends: await run.pause()")

    def _branch(self, operation: Operation, selector: _Typed, arguments: list[_Typed]) -> list[_Typed]:
        is_if, last = operation.op.endswith("If"), len(operation.functions) - 1
        _require(not selector.shape and (is_if or selector.dtype in INDEX) and 0 < last < 100)
        results: list[_Typed] = []
        for index, function in enumerate(operation.functions):
            test = selector.name if is_if else f"{selector.name} == {index}"
            with self._under("else:" if index == last else f"elif {test}:" if index else f"if {test}:"):
                values = self._call(function, arguments)
                results = results or self._like(values)
                self._assign_all(results, values)
        return results
