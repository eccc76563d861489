"""Nodes bound to what runs them."""

from __future__ import annotations

import asyncio
import functools
import re
import types
from collections.abc import Callable, Coroutine, Generator, Sequence
from operator import attrgetter
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from tensorsession._protocol.dtypes import STRING, Array, DType, dtype_name
from tensorsession.errors import InvalidArgument
from tensorsession_server.engine.attributes import BOOL, INT, TEXT, TYPE, Attributes
from tensorsession_server.engine.contracts import Contract
from tensorsession_server.engine.definitions import definition_of_input
from tensorsession_server.engine.graph import Graph
from tensorsession_server.engine.memory import CHARGED_BYTES
from tensorsession_server.engine.nodes import KINDS, Kind
from tensorsession_server.kernels import work
from tensorsession_server.kernels.array.basic import is_true
from tensorsession_server.kernels.registry import PLAIN

if TYPE_CHECKING:
    from tensorsession_server.engine.program import Function
    from tensorsession_server.engine.run import Run

# An array, a `Ref`, or DEAD.
Value: TypeAlias = Any
# An operation's outputs, or, if it must wait, a coroutine that gives them.
Started: TypeAlias = list[Value] | Coroutine[Any, Any, list[Value]]

# What flows along the branch that a Switch did not take.
DEAD: Any = None

dtype_of = attrgetter("dtype")

# In TensorFlow these share a reference variable's buffer, so what reads their output sees later updates.
_PASS_REFS = ("Identity", "RefIdentity")
_WRITES = re.compile(r"(Resource)?(Assign|Scatter|(Sparse)?Apply|StridedSliceAssign|CountUpTo)|DestroyResourceOp")


def truth(predicate: Value) -> bool:
    """Of the condition of an If or a While."""
    if predicate.dtype not in PLAIN:
        raise InvalidArgument(f"a {dtype_name(predicate.dtype)} tensor cannot be a condition", "WRONG_DTYPE")
    return is_true(predicate)


def _as_array(value: Any) -> Array:
    """Makes an array of what NumPy gives for one element."""
    if not isinstance(value, bytes):
        return np.asarray(value)
    array = np.empty((), STRING)
    array[()] = value
    return array


@types.coroutine
def _heeding_cancellation(run: Run, kernel: Coroutine[Any, Any, Any]) -> Generator[Any, None, Any]:
    """Awaits a kernel. One that is served and cancelled in the same moment may return, but the run must still end."""
    cancelled = False
    try:
        awaited = kernel.send(None)
        while True:
            try:
                yield awaited
            except BaseException as error:
                cancelled = cancelled or isinstance(error, asyncio.CancelledError)
                awaited = kernel.throw(error)
            else:
                run.begin_turn()  # or it would pause at once, where a deadline would lose what it has waited for
                awaited = kernel.send(None)
            if cancelled and awaited is not None:
                awaited.cancel()
    except StopIteration as finished:
        if cancelled:
            raise asyncio.CancelledError from None
        return finished.value


class Operation:
    """What a node does, apart from where its inputs come from."""

    # It reads or changes state, so it runs even if a function's results do not need it.
    stateful = False
    # If it is stateful: it may change that state, and not only read it.
    changes_state = True
    # It may change a variable, so it waits for the steps that may read one.
    writes = False
    # It may wait for another op, of this run or of another.
    blocks = False
    # It holds a loop, so that even one run of it may be long.
    loops = False
    # An output is a reference, whatever the inputs are.
    gives_refs = False
    # An input that is a reference goes out as one.
    passes_refs = False
    # The library functions that it runs.
    functions: Sequence[Function] = ()
    # How deep the functions and loops within it go.
    depth = 0
    # If it gives only some of its node's outputs: which.
    ports: Sequence[int] | None = None

    def __init__(self, name: str, op: str, kind: Kind, output_count: int) -> None:
        self.name = name
        self.op = op
        self.kind = kind
        self.output_count = output_count

    def reads_ref(self, place: int) -> bool:
        """Whether a reference at this input stands for its current value."""
        return True

    def start(self, run: Run, inputs: list[Value]) -> Started:
        raise NotImplementedError


class Routing(Operation):
    """Switch, Merge, Enter, Exit or NextIteration. The executors carry the values between iterations."""

    def __init__(self, name: str, op: str, attributes: Attributes) -> None:
        kind = KINDS[op]
        super().__init__(name, op, kind, 2 if kind in (Kind.SWITCH, Kind.MERGE) else 1)
        self.gives_refs = op.startswith("Ref")
        self.passes_refs = self.gives_refs or kind in (Kind.SWITCH, Kind.ENTER)
        self.frame_name: str = TEXT.read(attributes, "frame_name") if kind is Kind.ENTER else ""
        self.is_constant: bool = "is_constant" in attributes and BOOL.read(attributes, "is_constant")
        self.parallel_iterations = 10
        if "parallel_iterations" in attributes:
            self.parallel_iterations = max(1, INT.read(attributes, "parallel_iterations"))

    def reads_ref(self, place: int) -> bool:
        return not self.passes_refs or (self.kind is Kind.SWITCH and place == 1)

    def start(self, run: Run, inputs: list[Value]) -> Started:
        return self.route(inputs)

    def route(self, inputs: list[Value]) -> list[Value]:
        if self.kind is Kind.SWITCH:
            value, predicate = inputs
            if predicate.ndim or predicate.dtype.kind != "b":
                raise InvalidArgument(
                    f"the predicate must be a bool scalar, but is {dtype_name(predicate.dtype)} of shape "
                    f"{predicate.shape}"
                )
            return [DEAD, value] if predicate else [value, DEAD]
        if self.kind is Kind.MERGE:
            for place, value in enumerate(inputs):
                if value is not DEAD:
                    return [value, np.array(place, np.int32)]
            return [DEAD, DEAD]
        return inputs


class KernelCall(Operation):
    def __init__(self, name: str, contract: Contract, attributes: Attributes, input_count: int, graph: Graph) -> None:
        kernel = contract.kernel
        super().__init__(name, kernel.op, Kind.KERNEL, contract.output_count(attributes, input_count))
        self.contract = contract
        self.stateful = contract.stateful
        self.changes_state = kernel.changes_state
        self.writes = self.stateful and bool(_WRITES.match(kernel.op))
        self.blocks = contract.is_async and kernel.blocks
        self.gives_refs = contract.gives_refs
        self.passes_refs = kernel.op in _PASS_REFS
        self.stated_dtype: DType | None = None
        if contract.has_data_inputs and "T" in attributes and attributes["T"].WhichOneof("value") != "list":
            self.stated_dtype = TYPE.read(attributes, "T")
        self.keywords = keywords = {
            keyword: reader.read(attributes, keyword, graph.grow)
            for keyword, reader in contract.readers.items()
            if keyword in attributes or keyword not in contract.defaults
        }
        for keyword in contract.supplied:
            if keyword == "definition":
                keywords[keyword] = functools.partial(definition_of_input, graph, name)
            else:
                keywords[keyword] = name if keyword == "node_name" else graph.producer
        self.function: Callable[..., Any] = kernel.function
        if keywords:
            self.function = functools.partial(kernel.function, **keywords)
        # The inputs' dtypes that have passed the checks.
        self.accepted = contract.accepted(self.stated_dtype)

    def reads_ref(self, place: int) -> bool:
        return not self.passes_refs and place not in self.contract.ref_inputs

    def start(self, run: Run, inputs: list[Value]) -> Started:
        contract = self.contract
        if contract.ref_inputs:
            arrays = self._check_with_refs(inputs)
        elif self.passes_refs and not isinstance(inputs[0], np.ndarray):
            inputs[0].read()  # which fails if the variable has no value yet
            return inputs
        else:
            arrays = inputs
            if (dtypes := tuple(map(dtype_of, inputs))) not in self.accepted:
                self.check(dtypes)
        size = 0
        for array in arrays:
            size += array.nbytes
        if contract.is_async or (self.stateful and size >= CHARGED_BYTES):
            return self._change_state(run, inputs, arrays)
        if self.stateful:
            return self.charged(run, self.function(run.context, *inputs), arrays)
        if size < work.LARGE_BYTES or contract.kernel.constant_time:
            try:
                return self.charged(run, self.function(*inputs), arrays)
            except work.TooLargeForLoop:
                pass
        return self._in_pool(run, inputs)

    def check(self, dtypes: tuple[DType | None, ...]) -> None:
        if dtypes not in self.accepted:
            self.contract.check_dtypes(dtypes, self.stated_dtype)
            if len(self.accepted) > 256:
                self.accepted.clear()
            self.accepted.add(dtypes)

    def unpacked(self, returned: Any) -> list[Any]:
        if self.contract.returns_one:
            values = [returned]
        elif self.contract.returns_nested:
            values = [*returned[:-1], *returned[-1]]
        else:
            values = list(returned or ())
        if len(values) != self.output_count:
            raise InvalidArgument(f"its attributes promise {self.output_count} outputs, but it gave {len(values)}")
        return values

    def listed(self, returned: Any) -> list[Value]:
        """What the kernel returned, as a list of arrays and references."""
        values = self.unpacked(returned)
        if not self.gives_refs:
            for place, value in enumerate(values):
                if type(value) is not np.ndarray:
                    values[place] = _as_array(value)
        return values

    def charged(self, run: Run, returned: Any, inputs: Sequence[Array]) -> list[Value]:
        """`listed`, with the run charged for the large ones."""
        if type(returned) is tuple and len(returned) == self.output_count:
            for value in returned:
                if type(value) is not np.ndarray or value.nbytes >= CHARGED_BYTES:
                    break
            else:
                return [*returned]
        elif self.contract.returns_one:
            if type(returned) is np.ndarray and returned.nbytes < CHARGED_BYTES:
                return [returned]
            if isinstance(returned, np.number):
                return [np.asarray(returned)]
        values = self.listed(returned)
        for value in values:
            if type(value) is np.ndarray and value.nbytes >= CHARGED_BYTES and self.op != "Const":  # the graph's own
                run.intermediates.charge(value, inputs)
        return values

    def _check_with_refs(self, inputs: list[Value]) -> list[Array]:
        refs = self.contract.ref_inputs
        for place, kind in refs.items():
            if not isinstance(inputs[place], kind):
                raise InvalidArgument(f"input {place} must be a reference variable, not a tensor", "WRONG_DTYPE")
        self.check(tuple([None if place in refs else value.dtype for place, value in enumerate(inputs)]))
        return [value for place, value in enumerate(inputs) if place not in refs]

    async def _change_state(self, run: Run, inputs: list[Value], arrays: list[Array]) -> list[Value]:
        # State counts what it keeps, so the run must not count the same bytes meanwhile.
        lent = run.lend(arrays)
        returned = self.function(run.context, *inputs)
        if self.contract.is_async:
            returned = await _heeding_cancellation(run, returned)
        for array in lent:
            run.intermediates.charge(array, (), force=True)
        return self.charged(run, returned, arrays)

    async def _in_pool(self, run: Run, inputs: list[Value]) -> list[Value]:
        run.settle()
        returned = await work.in_pool(run.account, functools.partial(self.function, *inputs))
        outputs = self.charged(run, returned, inputs)
        for output in outputs:
            if output.dtype == STRING:  # even one string may be large
                run.intermediates.charge(output, inputs)
        return outputs
