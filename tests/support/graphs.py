"""GraphDefs, written briefly."""

import itertools

import numpy as np

from tensorsession._graph.attributes import encode_attr, shape_attr
from tensorsession.v1.graph_pb2 import AttrValue, GraphDef, NodeDef

_numbers = itertools.count()

shape = shape_attr


def node(name, op, *inputs, **attrs):
    """An attribute is a Python value, a NumPy dtype or array, a `shape(...)`, a list of these, or an AttrValue."""
    definition = NodeDef(name=name, op=op, input=inputs)
    for key, value in attrs.items():
        if isinstance(value, AttrValue):
            definition.attr[key].CopyFrom(value)
        else:
            encode_attr(key, value, definition.attr[key])
    return definition


def const(name, value, dtype=None):
    array = np.asarray(value, object if isinstance(value, bytes) else dtype)
    return node(name, "Const", dtype=array.dtype, value=array)


def graph(*nodes):
    return GraphDef(node=nodes).SerializeToString()


def run_op(session, op, *arrays, outputs=1, **attrs):
    """Runs one op on fed arrays. Gives its output, or a list if `outputs` is not 1."""
    name = f"{op}_{next(_numbers)}"
    feeds = {f"{name}/input_{position}": np.asarray(array) for position, array in enumerate(arrays)}
    placeholders = [node(feed, "Placeholder", dtype=array.dtype) for feed, array in feeds.items()]
    session.extend(graph(*placeholders, node(name, op, *feeds, **attrs)))
    results = session.run([f"{name}:{output}" for output in range(outputs)], feeds, targets=[name]).outputs
    return results[0] if outputs == 1 else results
