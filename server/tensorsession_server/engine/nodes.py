"""A node of a graph or of a function's body, and the checks on how nodes are wired."""

from __future__ import annotations

import enum
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import TypeAlias

from tensorsession._protocol.text import quote
from tensorsession.errors import Error, InvalidArgument, ResourceExhausted
from tensorsession.v1 import graph_pb2

# A node's name, and one of its outputs.
Output: TypeAlias = tuple[str, int]


class Kind(enum.Enum):
    """How the engine treats a node."""

    KERNEL = enum.auto()
    SWITCH = enum.auto()
    MERGE = enum.auto()
    ENTER = enum.auto()
    EXIT = enum.auto()
    NEXT_ITERATION = enum.auto()
    CALL = enum.auto()
    BRANCH = enum.auto()
    WHILE = enum.auto()
    FRAME = enum.auto()  # no node, but a whole loop of them

    __hash__ = object.__hash__  # Enum's is written in Python, and slow


KINDS = {
    op: kind
    for kind, ops in {
        Kind.SWITCH: "Switch RefSwitch",
        Kind.MERGE: "Merge RefMerge",
        Kind.ENTER: "Enter RefEnter",
        Kind.EXIT: "Exit RefExit",
        Kind.NEXT_ITERATION: "NextIteration RefNextIteration",
        Kind.CALL: "PartitionedCall StatefulPartitionedCall",
        Kind.BRANCH: "If StatelessIf Case StatelessCase",
        Kind.WHILE: "While StatelessWhile",
    }.items()
    for op in ops.split()
}
PLACEHOLDERS = ("Placeholder", "PlaceholderV2")
_MERGES = ("Merge", "RefMerge")
_NEXT_ITERATIONS = ("NextIteration", "RefNextIteration")

# What a kernel may raise when its inputs make no sense to it, or do not fit.
KERNEL_ERRORS = (Error, ValueError, IndexError, TypeError, ArithmeticError, MemoryError)

_NAME = re.compile(r"[^\x00-\x20:^][^\x00-\x20:]*")
_PORT = re.compile(r"[0-9]{1,9}")


def blame(error: BaseException, name: str, op: str) -> Error:
    """One of KERNEL_ERRORS as the client gets it, with the node named."""
    place = f"node {quote(name)} ({quote(op)[1:-1]})"
    if isinstance(error, Error):
        if error.message.startswith("node "):  # in a function, and named by its whole path already
            return error
        return type(error)(f"{place}: {error.message}", error.reason)
    if isinstance(error, MemoryError):
        return ResourceExhausted(f"{place}: the server has no memory for its result", "MEMORY_LIMIT")
    return InvalidArgument(f"{place}: its inputs or attributes are not valid: {quote(str(error), 300)}")


def parse_output(text: str) -> Output:
    """Reads "node" or "node:k"."""
    name, colon, port = text.partition(":")
    if not colon:
        return name, 0
    if not _PORT.fullmatch(port):
        raise InvalidArgument(f"{quote(text)} is not a tensor's name; write it like 'node' or 'node:0'")
    return name, int(port)


class Node:
    """It keeps its NodeDef as bytes, since a part of a parsed request would keep the whole request alive."""

    __slots__ = ("controls", "encoded", "inputs", "name", "op")

    def __init__(self, proto: graph_pb2.NodeDef, parse: Callable[[str], Output] = parse_output) -> None:
        self.name = proto.name
        self.op = proto.op
        self.encoded = proto.SerializeToString(deterministic=True)
        if not _NAME.fullmatch(self.name) or not self.op:
            raise malformed(self, "a node needs an op, and a name with no space, ':' or leading '^'")
        inputs: list[Output] = []
        controls: list[str] = []
        for text in proto.input[:]:
            if text.startswith("^"):
                controls.append(text[1:])
            elif controls:
                raise malformed(self, f"input {quote(text)} follows a control input, but those must come last")
            else:
                try:
                    inputs.append(parse(text))
                except Error as error:
                    raise malformed(self, error.message) from None
        self.inputs = tuple(inputs)
        self.controls = tuple(controls)

    def proto(self) -> graph_pb2.NodeDef:
        return graph_pb2.NodeDef.FromString(self.encoded)

    def sources(self) -> list[str]:
        return [name for name, _ in self.inputs] + list(self.controls)


def malformed(node: Node, problem: str) -> Error:
    return blame(InvalidArgument(problem, "MALFORMED_GRAPH"), node.name, node.op)


def check_wiring(nodes: Mapping[str, Node], earlier: Collection[str]) -> None:
    """Refuses an input that is among neither `nodes` nor `earlier`, and a cycle that is no loop."""
    for node in nodes.values():
        for source in node.sources():
            if source not in nodes and source not in earlier:
                raise malformed(node, f"its input {quote(source)} is not in the graph")
    in_order(nodes, lambda name: nodes[name].sources() if name in nodes else (), nodes)


def in_order(roots: Iterable[str], sources_of: Callable[[str], Iterable[str]], nodes: Mapping[str, Node]) -> list[str]:
    """`roots` and all that they need, each after its sources, but for the edges that lead back to a loop's start."""
    order: list[str] = []
    finished: dict[str, bool] = {}
    starts = list(roots)
    for start in starts:  # which grows
        if start in finished:
            continue
        finished[start] = False
        path = [(start, iter(sources_of(start)))]
        while path:
            name, sources = path[-1]
            for source in sources:
                if source in nodes and nodes[source].op in _NEXT_ITERATIONS and nodes[name].op in _MERGES:
                    starts.append(source)
                    continue
                state = finished.get(source)
                if state is None:
                    finished[source] = False
                    path.append((source, iter(sources_of(source))))
                    break
                if not state:
                    raise malformed(
                        nodes[source], "it is in a cycle, and only a loop, from NextIteration to Merge, may form one"
                    )
            else:
                path.pop()
                finished[name] = True
                order.append(name)
    return order
