"""What one signature of feeds, fetches and targets needs, checked and laid out."""

from __future__ import annotations

import copy
from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from tensorsession._protocol.dtypes import VARIANT, Array, DType, cast_within_kind, dtype_name
from tensorsession._protocol.text import quote
from tensorsession.errors import Error, InvalidArgument, NotFound
from tensorsession_server.engine.attributes import SHAPE, TYPE
from tensorsession_server.engine.graph import Graph, output_count
from tensorsession_server.engine.nodes import PLACEHOLDERS, Node, Output, blame, parse_output
from tensorsession_server.engine.operations import DEAD, KernelCall, Value
from tensorsession_server.engine.planner import Planner
from tensorsession_server.engine.run import Run
from tensorsession_server.kernels.registry import Shape

# Pairs of a tensor, and another whose consumers are to read the first in its place.
Connections: TypeAlias = tuple[tuple[str, str], ...]

_STATE_THEIR_SHAPE = (*PLACEHOLDERS, "PlaceholderWithDefault")
_STATE_THEIR_DTYPE = (*_STATE_THEIR_SHAPE, "Const", "Variable", "VariableV2", "ReadVariableOp")


@dataclass(frozen=True, slots=True)
class Feed:
    """What a fed tensor must be like, as far as its node says."""

    name: str
    dtype: DType | None
    shape: Shape

    @staticmethod
    def of(name: str, node: Node) -> Feed:
        attributes = node.proto().attr if node.op in _STATE_THEIR_DTYPE else {}
        try:
            dtype = TYPE.read(attributes, "dtype") if "dtype" in attributes else None
            shape = SHAPE.read(attributes, "shape") if "shape" in attributes and node.op in _STATE_THEIR_SHAPE else None
        except Error as error:
            raise blame(error, node.name, node.op) from None
        return Feed(name, dtype, shape)

    def accept(self, array: Array, cast: bool) -> Array:
        if self.dtype is not None and array.dtype != self.dtype:
            if not cast:
                raise InvalidArgument(
                    f"feed {quote(self.name)} must be {dtype_name(self.dtype)}, but is {dtype_name(array.dtype)}",
                    "WRONG_DTYPE",
                )
            try:
                array = cast_within_kind(array, self.dtype)
            except InvalidArgument as error:
                raise InvalidArgument(f"feed {quote(self.name)}: {error.message}", "WRONG_DTYPE") from None
        if cast and self.shape is not None and array.shape != self.shape and not _fits(array.shape, self.shape):
            raise InvalidArgument(
                f"feed {quote(self.name)} has shape {array.shape}, but its placeholder's is {self.shape}", "WRONG_SHAPE"
            )
        return array


def _fits(shape: tuple[int, ...], pattern: tuple[int | None, ...]) -> bool:
    if len(shape) != len(pattern):
        return False
    for size, wanted in zip(shape, pattern, strict=False):  # noqa: SIM110 (`all` is slower, and this is in every run)
        if wanted is not None and size != wanted:
            return False
    return True


def _find(nodes: Mapping[str, Node], text: str, role: str) -> Output:
    name, port = parse_output(text)
    if name not in nodes:
        raise NotFound(f"{role} {quote(text)} names no node of the session's graph", "UNKNOWN_NODE")
    return name, port


def _connected(nodes: dict[str, Node], connections: Connections) -> Mapping[str, Node]:
    sources = {_find(nodes, to, "to_tensor"): _find(nodes, source, "from_tensor") for source, to in connections}
    rewired = {}
    for node in nodes.values() if sources else ():
        if not sources.keys().isdisjoint(node.inputs):
            rewired[node.name] = copy.copy(node)
            rewired[node.name].inputs = tuple(sources.get(each, each) for each in node.inputs)
    return ChainMap(rewired, nodes) if rewired else nodes


class Plan:
    def __init__(
        self,
        graph: Graph,
        planner: Planner,
        feeds: Sequence[str],
        fetches: Sequence[str],
        targets: Sequence[str],
        connections: Connections,
    ) -> None:
        nodes = _connected(graph.nodes, connections)
        self.fed = [_find(nodes, text, "feed") for text in feeds]
        self.fetched = [_find(nodes, text, "fetch") for text in fetches]
        target_names = [_find(nodes, text.removeprefix("^"), "target")[0] for text in targets]
        seen = set()
        for text, (name, port) in zip(feeds, self.fed, strict=True):
            count = output_count(nodes[name])
            if count is not None and port >= count:
                raise InvalidArgument(f"feed {quote(text)} names no tensor: its node's output count is {count}")
            if (name, port) in seen:
                raise InvalidArgument(f"tensor {quote(text)} is fed twice")
            seen.add((name, port))
        self.feeds = [Feed.of(text, nodes[name]) for text, (name, _) in zip(feeds, self.fed, strict=True)]
        self.program = planner.program(nodes, self.fed, self.fetched, target_names)
        self._refuse_missing_feeds()

    def _refuse_missing_feeds(self) -> None:
        # A placeholder with a control input may be on a branch that is not taken, so only running it can tell.
        for step in self.program.sources:
            operation = step.operation
            if operation.op in PLACEHOLDERS and isinstance(operation, KernelCall):
                try:
                    operation.function()
                except Error as error:
                    raise blame(error, operation.name, operation.op) from None


def deliver(run: Run, fetched: Sequence[Output], values: list[Value]) -> list[Array]:
    """Makes the fetched values into the run's outputs, and stores the handles among them."""
    for place, value in enumerate(values):
        if type(value) is not np.ndarray:
            name, port = fetched[place]
            if value is DEAD:
                raise InvalidArgument(
                    f"fetch {quote(f'{name}:{port}')} has no value: it is on a branch that was not taken", "DEAD_FETCH"
                )
            try:
                values[place] = value.read()
            except Error as error:
                raise blame(error, name, "fetched") from None
        elif value.dtype.hasobject and value.dtype == VARIANT:
            raise InvalidArgument(
                f"fetch {quote(fetched[place][0])} is a variant, which cannot leave its run; fetch its contents",
                "UNSUPPORTED_DTYPE",
            )
    if made := run.context.new_handles:
        handles = dict(made.pop(name) for name, _ in fetched if name in made)
        run.lend(handles.values())
        run.context.session.handles.add_all(handles)
    return values
