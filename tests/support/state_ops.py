"""Runs stateful ops one at a time, each as a new node."""

from __future__ import annotations

import uuid

import numpy as np

from support.control_flow import const
from support.graphs import graph, node

FLOAT, INT32, INT64, STRING = map(np.dtype, ("float32", "int32", "int64", object))


def unique_name() -> str:
    return f"n{uuid.uuid4().hex}"


def add(session, op, *inputs, **attributes) -> str:
    """Adds a node, and returns its name. An input is a node's name, or else a constant."""
    name = unique_name()
    constants = {f"{name}/{place}": value for place, value in enumerate(inputs) if not isinstance(value, str)}
    sources = [value if isinstance(value, str) else f"{name}/{place}" for place, value in enumerate(inputs)]
    made = node(name, op, *sources, **attributes)
    session.extend(graph(*(const(key, value) for key, value in constants.items()), made))
    return name


def do(session, op, *inputs, timeout=None, **attributes) -> None:
    session.run([], targets=[add(session, op, *inputs, **attributes)], timeout=timeout)


def fetch(session, op, *inputs, timeout=None, **attributes):
    """The op's first output, as lists."""
    return session.run([f"{add(session, op, *inputs, **attributes)}:0"], timeout=timeout).outputs[0].tolist()


def variable(session, value, shared_name=None) -> str:
    handle = add(session, "VarHandleOp", shared_name=shared_name or unique_name())
    do(session, "AssignVariableOp", handle, value)
    return handle


def read(session, handle):
    return session.run([f"{add(session, 'ReadVariableOp', handle)}:0"]).outputs[0]
