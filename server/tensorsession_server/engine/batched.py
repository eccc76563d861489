"""Runs a function that was written for one element on many at once, as a dataset's `map` would like to.

A value that differs between the elements has them along a new first axis. Each op's own kernel does the work.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tensorsession._protocol.dtypes import Array
from tensorsession_server.engine.nodes import KERNEL_ERRORS
from tensorsession_server.engine.operations import KernelCall
from tensorsession_server.engine.program import Function
from tensorsession_server.kernels import work

# Its values are all kept until it ends, and it does not pause.
_MAX_STEPS = 200


class _Value(NamedTuple):
    tensor: Array
    varies: bool

    def first(self) -> Array:
        return self.tensor[0, ...] if self.varies else self.tensor


class _Unsuited(Exception):
    """These inputs must go one element at a time."""


_Rule: TypeAlias = Callable[[KernelCall, list[_Value], int], list[_Value]]


def _run(operation: KernelCall, tensors: Sequence[Array], *, varies: bool) -> list[_Value]:
    return [_Value(tensor, varies) for tensor in operation.listed(operation.function(*tensors))]


def _require_fixed(values: Sequence[_Value]) -> None:
    if any(value.varies for value in values):
        raise _Unsuited


def _elementwise(operation: KernelCall, inputs: list[_Value], count: int) -> list[_Value]:
    rank = max(value.tensor.ndim - value.varies for value in inputs)
    tensors = [
        tensor.reshape(count, *(1,) * (rank + 1 - tensor.ndim), *tensor.shape[1:]) if varies else tensor
        for tensor, varies in inputs
    ]
    outputs = _run(operation, tensors, varies=True)
    if outputs[0].tensor.ndim != rank + 1:  # as from an Equal that tolerates shapes which do not broadcast
        raise _Unsuited
    return outputs


def _any_rank(operation: KernelCall, inputs: list[_Value], count: int) -> list[_Value]:
    """The outputs' shapes begin with that of the first input."""
    _require_fixed(inputs[1:])
    return _run(operation, [value.tensor for value in inputs], varies=True)


def _one_hot(operation: KernelCall, inputs: list[_Value], count: int) -> list[_Value]:
    if _keyword(operation, "axis") not in (None, -1):
        raise _Unsuited
    return _any_rank(operation, inputs, count)


def _parse_example(operation: KernelCall, inputs: list[_Value], count: int) -> list[_Value]:
    shapes = _keyword(operation, "dense_shapes")
    if operation.output_count != len(shapes) or any(shape is None or None in shape for shape in shapes):
        raise _Unsuited  # the records' lengths would differ
    return _any_rank(operation, inputs, count)


def _keyword(operation: KernelCall, name: str) -> Any:
    return getattr(operation.function, "keywords", {}).get(name)


def _of_shape(operation: KernelCall, inputs: list[_Value], count: int) -> list[_Value]:
    return _run(operation, [inputs[0].first()], varies=False)


def _reshaping(operation: KernelCall, inputs: list[_Value], count: int) -> list[_Value]:
    _require_fixed(inputs[1:])
    (sample,) = _run(operation, [value.first() for value in inputs], varies=False)
    return [_Value(inputs[0].tensor.reshape(count, *sample.tensor.shape), True)]


def _rearranging(data: slice, operation: KernelCall, inputs: list[_Value], count: int) -> list[_Value]:
    """The op only moves numbers about. Run on their positions, it tells where each of its results comes from."""
    places = range(len(inputs))[data]
    _require_fixed([value for place, value in enumerate(inputs) if place not in places])
    size, dtype = sum(inputs[place].first().size for place in places), inputs[places[0]].tensor.dtype
    work.reserve((size,), np.dtype(np.int64))
    work.reserve((count, size), dtype)
    operands, rows, start = [value.tensor for value in inputs], np.empty((count, size), dtype), 0
    for place in places:
        sample, (tensor, varies) = inputs[place].first(), inputs[place]
        operands[place] = np.arange(start, start + sample.size).reshape(sample.shape)
        rows[:, start : start + sample.size] = tensor.reshape(count if varies else 1, sample.size)
        start += sample.size
    outputs = []
    for positions, _ in _run(operation, operands, varies=False):
        work.reserve((count, *positions.shape), dtype)
        outputs.append(_Value(rows.take(positions, 1), True))
    return outputs


_FAMILIES: dict[str, _Rule] = {
    """
    Abs Add AddV2 BitwiseAnd BitwiseOr BitwiseXor Cast Ceil Cos Div DivNoNan Equal Exp Expm1 Floor FloorDiv FloorMod
    Greater GreaterEqual Identity IsFinite IsInf IsNan Less LessEqual Log Log1p LogicalAnd LogicalNot LogicalOr
    Maximum Minimum Mul Neg NotEqual Pow RealDiv Reciprocal Relu Round Rsqrt SelectV2 Sigmoid Sign Sin Sqrt Square
    SquaredDifference StopGradient Sub Tanh
    """: _elementwise,
    "Bucketize DecodeCSV DecodePaddedRaw DecodeRaw StringToHashBucketFast StringToNumber": _any_rank,
    "OneHot": _one_hot,
    "ParseExampleV2": _parse_example,
    "Rank Shape Size": _of_shape,
    "EnsureShape ExpandDims Reshape Squeeze": _reshaping,
    "GatherV2 ReverseV2 Slice SplitV StridedSlice Tile Transpose Unpack": partial(_rearranging, slice(1)),
    "Split": partial(_rearranging, slice(1, 2)),
    "Pack": partial(_rearranging, slice(None)),
    "ConcatV2": partial(_rearranging, slice(-1)),
}
_RULES = {op: rule for ops, rule in _FAMILIES.items() for op in ops.split()}


def can_batch(function: Function) -> bool:
    """Whether `run_batched` is worth a try."""
    steps = function.program.steps
    return len(steps) <= _MAX_STEPS and {step.operation.op for step in steps} <= {*_RULES, "Const", "NoOp"}


def run_batched(function: Function, columns: Sequence[Array], captured: Sequence[Array]) -> list[Array] | None:
    """The results' columns. None if the elements must go one at a time, which is also how any error is reported."""
    program, count = function.program, len(columns[0])
    arguments = [*(_Value(column, True) for column in columns), *(_Value(tensor, False) for tensor in captured)]
    values = dict(enumerate(arguments))
    try:
        function.check([argument.tensor.dtype for argument in arguments])
        for step in program.steps:
            operation, inputs = step.operation, [values[slot] for slot in step.inputs]
            assert isinstance(operation, KernelCall)
            operation.check(tuple([value.tensor.dtype for value in inputs]))
            if any(value.varies for value in inputs):
                outputs = _RULES[operation.op](operation, inputs, count)
            else:
                outputs = _run(operation, [value.tensor for value in inputs], varies=False)
            if inputs:  # a constant is the graph's
                work.reserve_bytes(sum(output.tensor.nbytes for output in outputs))
            values.update(zip(step.outputs, outputs, strict=True))
    except (_Unsuited, *KERNEL_ERRORS):
        return None
    results = [values[slot] for slot in program.results]
    return [tensor if varies else np.broadcast_to(tensor, (count, *tensor.shape)) for tensor, varies in results]
