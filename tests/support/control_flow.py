"""Builds loops and functions as TensorFlow would write them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from support.graphs import node
from tensorsession.v1 import graph_pb2

NodeDef = graph_pb2.NodeDef


def const(name: str, value: object, *controls: str, dtype: str | None = None) -> NodeDef:
    """A Python int is int32, and a Python float is float32."""
    return node(name, "Const", *controls, value=np.asarray(value, dtype or {int: "i4", float: "f4"}.get(type(value))))


def placeholder(name: str, dtype: str = "float32", *controls: str) -> NodeDef:
    return node(name, "Placeholder", *controls, dtype=np.dtype(dtype))


def function(
    name: str, arguments: Sequence[str], results: Sequence[str], *nodes: NodeDef, effects: Sequence[str] = ()
) -> graph_pb2.FunctionDef:
    made = graph_pb2.FunctionDef(node_def=nodes, control_ret={effect: effect for effect in effects})
    made.signature.name = name
    for argument in arguments:
        made.signature.input_arg.add(name=argument)
    for place, result in enumerate(results):
        made.signature.output_arg.add(name=f"result{place}")
        made.ret[f"result{place}"] = result
    return made


def calling(name: str, op: str, *inputs: str, **functions: str | list[str]) -> NodeDef:
    """A node whose attributes name functions."""
    made = NodeDef(name=name, op=op, input=inputs)
    for attribute, named in functions.items():
        if isinstance(named, str):
            made.attr[attribute].func.name = named
        else:
            made.attr[attribute].list.func.extend(graph_pb2.NameAttrList(name=each) for each in named)
    return made


def library_graph(functions: Sequence[graph_pb2.FunctionDef], *nodes: NodeDef) -> bytes:
    return graph_pb2.GraphDef(node=nodes, library={"function": functions}).SerializeToString()


def frame(
    name: str, variables: Mapping[str, tuple[str, str]], predicate: str, constants: Mapping[str, str] | None = None
) -> list[NodeDef]:
    """The wiring of a loop. `variables` gives the first and the next value of each.

    The condition reads variable v as "name/v/merge", the body as "name/v", and what follows as "name/v/exit".
    Constant c is "name/c" in both condition and body.
    """
    nodes = [node(f"{name}/cond", "LoopCond", predicate)]
    for constant, source in (constants or {}).items():
        nodes.append(node(f"{name}/{constant}", "Enter", source, frame_name=name, is_constant=True))
    for variable, (first, following) in variables.items():
        scope = f"{name}/{variable}"
        nodes += [
            node(f"{scope}/enter", "Enter", first, frame_name=name),
            node(f"{scope}/merge", "Merge", f"{scope}/enter", f"{scope}/next"),
            node(f"{scope}/switch", "Switch", f"{scope}/merge", f"{name}/cond"),
            node(scope, "Identity", f"{scope}/switch:1"),
            node(f"{scope}/next", "NextIteration", following),
            node(f"{scope}/exit", "Exit", f"{scope}/switch"),
        ]
    return nodes


def counted_frame(
    name: str, limit: str, variables: Mapping[str, tuple[str, str]], constants: Mapping[str, str] | None = None
) -> list[NodeDef]:
    """A `frame` with one more variable, i, which counts from 0 up to `limit`."""
    counter = {"i": (f"{name}/zero", f"{name}/step")}
    return [
        const(f"{name}/zero", 0, f"^{limit}"),
        const(f"{name}/one", 1, f"^{name}/i"),
        node(f"{name}/step", "AddV2", f"{name}/i", f"{name}/one"),
        node(f"{name}/more", "Less", f"{name}/i/merge", f"{name}/limit"),
        *frame(name, {**counter, **variables}, f"{name}/more", {"limit": limit, **(constants or {})}),
    ]


def summing_while() -> bytes:
    """ "loop:1" is the sum of the integers below "n"."""
    arguments = ["i", "total", "n"]
    condition = function("more", arguments, ["less:z:0"], node("less", "Less", "i", "n"))
    body = function(
        "step",
        arguments,
        ["next:z:0", "sum:z:0", "n"],
        const("one", 1),
        node("next", "AddV2", "i", "one:output:0"),
        node("sum", "AddV2", "total", "i"),
    )
    loop = calling("loop", "While", "zero", "zero", "n", cond="more", body="step")
    return library_graph([condition, body], placeholder("n", "int32"), const("zero", 0), loop)


def summing_frame() -> list[NodeDef]:
    """ "loop/total/exit" is the sum of the integers below "n"."""
    return [
        placeholder("n", "int32"),
        const("zero", 0),
        node("sum", "AddV2", "loop/total", "loop/i"),
        *counted_frame("loop", "n", {"total": ("zero", "sum")}),
    ]
