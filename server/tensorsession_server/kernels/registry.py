"""The table of ops. A kernel is one function, and its signature says all that the engine needs.

    @kernel("BiasAdd", dtypes=NUMERIC)
    def bias_add(value: Array, bias: Array, *, data_format: Literal["NHWC", "NCHW"] = "NHWC") -> Array: ...

Inputs are positional, and `*rest` takes any number. The engine checks each by its annotation:

    Array      all of a kernel's `Array` inputs have one dtype, which is in `dtypes`, and is attribute T if stated
    Index      int32 or int64
    Mask       bool
    AnyArray   not checked
    a `Ref`    (or a subclass) the reference itself; every other input gets a reference's current value

A kernel whose first parameter is a `Context` is stateful: it runs on the event loop, once each time that its node
runs. It may be `async` if it can wait. Any other kernel is pure: it may be folded, skipped, restarted by
`work.reserve`, or run on a thread. No kernel writes to an input, though it may return one, or a view of one.

Attributes are keyword-only, with TensorFlow's names and defaults. One that the kernel does not name is ignored.
Their annotations: int, float, bool, str, bytes, Literal[...], DType, Shape, Array, `tuple[X, ...]` of these, and
`X | None` for one that may be left out. A `GraphFunction` is a function of the graph's library, ready to call. The
keyword `node_name: str` gets the node's name, with the path of its call site if it is in a function, and
`graph_version: int` gets the graph's producer version, or 0. `definition` gets a function that serializes the nodes
behind the first input.

The return annotation gives the outputs: None, one value, a `tuple` of them, or a `list`, for which `outputs=` names
the attribute that holds their count, types or names. A tuple may end in such a list. An op with other lists among its
outputs returns one flat list, and `outputs=` is a tuple: for each of `output_names` such an attribute, or None for a
single tensor. A NumPy scalar will do for an array of rank 0. A `Ref` in the annotation makes a reference edge. Kernels
run with NumPy's warnings off, and the engine adds the node to any error.
"""

from __future__ import annotations

import importlib
import inspect
import pkgutil
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import TYPE_CHECKING, Annotated, Any, Protocol, TypeAlias, TypeVar, get_type_hints

import numpy as np
from numpy.typing import NDArray

from tensorsession._protocol.dtypes import BFLOAT16, STRING
from tensorsession._protocol.dtypes import DType as DType

if TYPE_CHECKING:
    from tensorsession_server.kernels.context import SessionState

Array: TypeAlias = Annotated[NDArray[Any], "data"]
Index: TypeAlias = Annotated[NDArray[Any], "index"]
Mask: TypeAlias = Annotated[NDArray[Any], "mask"]
AnyArray: TypeAlias = Annotated[NDArray[Any], "any"]
# None is any rank, and a None within is any length.
Shape: TypeAlias = Annotated[tuple[int | None, ...] | None, "shape"]

F = TypeVar("F", bound=Callable[..., Any])


class GraphFunction(Protocol):
    """It may be kept and called after the run that gave it has ended. Each call is a run of its own."""

    can_batch: bool

    def batched(self, columns: Sequence[NDArray[Any]], captured: Sequence[NDArray[Any]]) -> list[NDArray[Any]] | None:
        """If it `can_batch`: its results for each row of `columns`, or None. It is pure, like a kernel."""

    async def __call__(self, session: SessionState, arguments: list[NDArray[Any]]) -> list[NDArray[Any]]:
        """Empties `arguments`."""


def _dtypes(names: str) -> frozenset[DType]:
    return frozenset(map(np.dtype, names.split()))


BOOL = _dtypes("bool")
SIGNED = _dtypes("int8 int16 int32 int64")
UNSIGNED = _dtypes("uint8 uint16 uint32 uint64")
INTEGER = SIGNED | UNSIGNED
INDEX = _dtypes("int32 int64")
HALF = _dtypes("float16") | {BFLOAT16}
FLOAT = _dtypes("float32 float64") | HALF
COMPLEX = _dtypes("complex64 complex128")
REAL = INTEGER | FLOAT
INEXACT = FLOAT | COMPLEX
NUMERIC = REAL | COMPLEX
PLAIN = NUMERIC | BOOL | {STRING}


@dataclass(frozen=True)
class Kernel:
    op: str
    function: Callable[..., Any]
    # What its `Array` inputs may be. None is anything, resources and variants too.
    dtypes: Collection[DType] | None
    # For a kernel that returns a list: the attribute that holds the count, or the types, of its outputs.
    outputs: str | tuple[str | None, ...] | None
    # TensorFlow's names for the outputs, by which function bodies refer to them. Needed if there are several.
    output_names: tuple[str, ...]
    # The dtypes for which the kernel is exactly this ufunc, so that a plan may call that in its place.
    ufuncs: Mapping[DType, np.ufunc]
    # For an async kernel: whether it may wait for another op, as a dequeue does, and not just for the thread pool.
    blocks: bool
    # It looks only at shapes, or returns a view, so that even a large input is not worth a trip to the pool.
    constant_time: bool
    # For a stateful kernel: False if it only reads, so that a run which was cut off can simply be sent again.
    changes_state: bool

    @cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.function)

    @cached_property
    def annotations(self) -> dict[str, Any]:
        return get_type_hints(self.function, include_extras=True)


_KERNELS: dict[str, Kernel] = {}


def kernel(
    *ops: str,
    dtypes: Collection[DType] | None = None,
    outputs: str | tuple[str | None, ...] | None = None,
    output_names: tuple[str, ...] = (),
    ufuncs: Mapping[DType, np.ufunc] | None = None,
    blocks: bool = True,
    constant_time: bool = False,
    changes_state: bool = True,
) -> Callable[[F], F]:
    """Registers a function as the kernel of each of `ops`."""

    def register(function: F) -> F:
        for op in ops:
            assert op not in _KERNELS, f"{op} has two kernels"
            _KERNELS[op] = Kernel(
                op, function, dtypes, outputs, output_names, ufuncs or {}, blocks, constant_time, changes_state
            )
        return function

    return register


@cache
def kernels() -> Mapping[str, Kernel]:
    """Every kernel, by op. The families are imported on first use, which keeps the server's start short."""
    assert __package__
    for module in pkgutil.walk_packages(importlib.import_module(__package__).__path__, f"{__package__}."):
        importlib.import_module(module.name)
    return _KERNELS
