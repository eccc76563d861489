"""All that would keep a graph from running, found without running it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from tensorsession._protocol.text import quote
from tensorsession.errors import Error, NotFound, Unimplemented
from tensorsession.v1 import graph_pb2
from tensorsession_server.engine.graph import Graph, check_input_count
from tensorsession_server.engine.nodes import KERNEL_ERRORS, Node, blame, malformed
from tensorsession_server.engine.planner import Planner
from tensorsession_server.engine.support import is_supported
from tensorsession_server.limits import Limits
from tensorsession_server.memory.ledger import Account


@dataclass
class Review:
    faults: list[str] = field(default_factory=list)
    # By each op that the server lacks or refuses, its nodes.
    unsupported: dict[str, list[str]] = field(default_factory=dict)


def review(proto: graph_pb2.GraphDef, fetches: Sequence[str] = ()) -> Review:
    """Looks at the wiring of the whole graph, and at the ops and attributes that `fetches` need: by default, all."""
    found = Review(list(_wiring_faults(proto)))
    needed = _needed(proto, fetches)
    functions = {function.signature.name: function for function in proto.library.function}
    for name, op in _with_called_nodes(needed, functions):
        if op and not is_supported(op, functions):
            found.unsupported.setdefault(op, []).append(name)

    limits = Limits()
    graph = Graph(Account("the graph"), limits)
    try:
        # Attributes and functions can be judged even in a graph that is wired wrongly.
        graph.extend(graph_pb2.GraphDef(library=proto.library, versions=proto.versions), skip_identical=False)
        if not found.faults:
            graph.extend(graph_pb2.GraphDef(node=proto.node), skip_identical=False)
    except Error as error:
        found.faults.append(error.message)
    planner = Planner(graph, limits)
    for node in needed:
        if is_supported(node.op, graph.functions):
            try:
                with contextlib.suppress(Unimplemented):  # it calls a function with an op that is listed above
                    planner.bind_alone(Node(node))
            except KERNEL_ERRORS as error:
                found.faults.append(blame(error, node.name, node.op).message)
    found.faults = list(dict.fromkeys(found.faults))
    return found


def _wiring_faults(proto: graph_pb2.GraphDef) -> Iterator[str]:
    """The faults of single nodes, of which `Graph.extend` would name only the first."""
    names, seen = {node.name for node in proto.node}, set()
    for definition in proto.node:
        try:
            node = Node(definition)
            if node.name in seen:
                yield malformed(node, "the graph has a node of this name already").message
            seen.add(node.name)
            for source in node.sources():
                if source not in names:
                    yield malformed(node, f"its input {quote(source)} is not in the graph").message
            check_input_count(node)
        except Error as error:
            yield error.message


def _needed(proto: graph_pb2.GraphDef, fetches: Sequence[str]) -> list[graph_pb2.NodeDef]:
    if not fetches:
        return list(proto.node)
    nodes = {node.name: node for node in proto.node}
    frontier = list(map(_node_name, fetches))
    for name in frontier:
        if name not in nodes:
            raise NotFound(f"the graph has no node named {quote(name)}", "UNKNOWN_NODE")
    needed = set()
    while frontier:
        if (name := frontier.pop()) in nodes and name not in needed:
            needed.add(name)
            frontier += map(_node_name, nodes[name].input)
    return [node for node in proto.node if node.name in needed]


def _node_name(tensor: str) -> str:
    return tensor.removeprefix("^").partition(":")[0]


def _with_called_nodes(
    nodes: Iterable[graph_pb2.NodeDef], functions: dict[str, graph_pb2.FunctionDef]
) -> Iterator[tuple[str, str]]:
    """The name and op of each node, and of each in a function that one of them may call."""
    uncalled = dict(functions)
    bodies = [("", nodes)]
    for scope, body in bodies:  # which grows
        for node in body:
            yield scope + node.name, node.op
            references = (each for value in node.attr.values() for each in (value.func, *value.list.func))
            for name in (node.op, *(reference.name for reference in references)):
                if name in uncalled:
                    bodies.append((f"{name}/", uncalled.pop(name).node_def))
