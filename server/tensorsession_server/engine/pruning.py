"""The part of a GraphDef that some of its nodes need, found before a session has the graph."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from tensorsession._protocol.text import quote
from tensorsession.errors import NotFound
from tensorsession.v1.graph_pb2 import FunctionDef, GraphDef, NodeDef


def node_name(tensor: str) -> str:
    return tensor.removeprefix("^").partition(":")[0]


def needed_nodes(graph: GraphDef, fetches: Iterable[str], feeds: Iterable[str] = ()) -> list[NodeDef]:
    """A fed tensor needs nothing, not even its own node."""
    nodes = {node.name: node for node in graph.node}
    fed = {feed.removesuffix(":0") for feed in feeds}
    frontier, needed = list(fetches), set()
    for name in map(node_name, frontier):
        if name not in nodes:
            raise NotFound(f"the graph has no node named {quote(name)}", "UNKNOWN_NODE")
    while frontier:
        name = node_name(tensor := frontier.pop())
        if name in nodes and name not in needed and tensor.removesuffix(":0") not in fed:
            needed.add(name)
            frontier += nodes[name].input
    return [node for node in graph.node if node.name in needed]


def called_functions(graph: GraphDef, nodes: Iterable[NodeDef]) -> Iterator[FunctionDef]:
    """Each function that one of `nodes` may call, by however many steps."""
    uncalled = {function.signature.name: function for function in graph.library.function}
    bodies = [nodes]
    while bodies and uncalled:
        for node in bodies.pop():
            references = (each for value in node.attr.values() for each in (value.func, *value.list.func))
            for name in (node.op, *(reference.name for reference in references)):
                if name in uncalled:
                    bodies.append(uncalled[name].node_def)
                    yield uncalled.pop(name)


def pruned(graph: GraphDef, tensors: Iterable[str]) -> GraphDef:
    kept = GraphDef(node=needed_nodes(graph, tensors), versions=graph.versions)
    kept.library.function.extend(called_functions(graph, kept.node))
    return kept
