"""The GraphDef that defines a dataset. Keras fetches it, to see whether the dataset is shuffled."""

from __future__ import annotations

from tensorsession._protocol.dtypes import TO_WIRE, VARIANT
from tensorsession.errors import Unimplemented
from tensorsession.v1.graph_pb2 import GraphDef
from tensorsession_server.engine.graph import Graph
from tensorsession_server.engine.nodes import in_order
from tensorsession_server.engine.pruning import called_functions
from tensorsession_server.kernels import work

# Parsed, serialized, and in the kernel's output.
_COPIES = 3


def definition_of_input(graph: Graph, name: str) -> bytes:
    """The nodes behind the first input of node `name` as the client sent them, and a `_Retval` that marks it."""
    nodes = graph.nodes
    if name not in nodes:
        raise Unimplemented("a dataset cannot be serialized within a function; do it outside", "UNSUPPORTED_OP")
    source, port = nodes[name].inputs[0]
    needed = [nodes[each].encoded for each in in_order([source], lambda each: nodes[each].sources(), nodes)]
    functions = list(graph.functions.values())
    work.reserve_bytes(_COPIES * sum(map(len, needed + functions)))
    definition, whole = GraphDef(versions={"producer": graph.producer}), GraphDef()
    for encoded in needed:
        definition.node.add().MergeFromString(encoded)
    for encoded in functions:
        whole.library.function.add().MergeFromString(encoded)
    definition.library.function.extend(called_functions(whole, definition.node))
    result = definition.node.add(name=name, op="_Retval", input=[f"{source}:{port}"])
    result.attr["T"].type, result.attr["index"].i = TO_WIRE[VARIANT], 0
    return definition.SerializeToString()
