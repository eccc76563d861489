"""Small ONNX models. Importing this skips the test where the onnx extra is missing."""

import os

import numpy as np
import pytest

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
onnxruntime = pytest.importorskip("onnxruntime", reason="needs the onnx extra")
onnx = pytest.importorskip("onnx", reason="needs the onnx extra")

helper, Type = onnx.helper, onnx.TensorProto
node = helper.make_node
WEIGHTS = np.arange(6, dtype=np.float32).reshape(3, 2)


def tensor(name, shape=None, element=Type.FLOAT):
    return helper.make_tensor_value_info(name, element, shape)


def graph(nodes, inputs, outputs, **constants):
    initializers = [onnx.numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items()]
    return helper.make_graph(nodes, "test", inputs, outputs, initializers)


def model_of(main, *domains, functions=()):
    opsets = [helper.make_opsetid("", 20), *(helper.make_opsetid(domain, 1) for domain in domains)]
    return helper.make_model(main, opset_imports=opsets, ir_version=9, functions=functions)


def accumulator(weights=WEIGHTS):
    """y = x @ weights, and state.out = state.in + y."""
    nodes = [node("MatMul", ["x", "weights"], ["y"]), node("Add", ["state.in", "y"], ["state.out"])]
    rows, columns = weights.shape
    inputs = [tensor("x", ["batch", rows]), tensor("state.in")]
    return model_of(graph(nodes, inputs, [tensor("y", ["batch", columns]), tensor("state.out")], weights=weights))


def counter():
    """Counts to `steps`, one node at a time."""
    step, going = tensor("step", [], Type.INT64), tensor("going", [], Type.BOOL)
    nodes = [node("Identity", ["going"], ["go_on"]), node("Add", ["so_far", "one"], ["next"])]
    body = graph(nodes, [step, going, tensor("so_far", [])], [tensor("go_on", [], Type.BOOL), tensor("next", [])])
    loop = node("Loop", ["steps", "", "zero"], ["count"], body=body)
    numbers = {"zero": np.float32(0), "one": np.float32(1)}
    return model_of(graph([loop], [tensor("steps", [], Type.INT64)], [tensor("count", [])], **numbers))


def filler():
    """`ones` has as many elements as the input `size` says, and `largest` is 1."""
    one = onnx.numpy_helper.from_array(np.ones(1, np.float32))
    nodes = [node("ConstantOfShape", ["size"], ["ones"], value=one), node("ReduceMax", ["ones"], ["largest"])]
    return model_of(graph(nodes, [tensor("size", [1], Type.INT64)], [tensor("ones"), tensor("largest")]))


def troublemaker():
    """y = a / b, a row at a time. If any `a` is 2**30 or more, it first loops for ever.

    Dividing by 0 is an error, and dividing the least int32 by -1 crashes ONNX Runtime on x86.
    """
    turns = [
        node("ReduceMax", ["a"], ["largest"], keepdims=0),
        node("Cast", ["largest"], ["wide"], to=Type.INT64),
        node("Div", ["wide", "threshold"], ["over"]),
        node("Mul", ["over", "very_many"], ["steps"]),
    ]
    counting = counter().graph
    result = [node("Cast", ["count"], ["whole"], to=Type.INT32), node("Add", ["a", "whole"], ["later"])]
    nodes = [*turns, *counting.node, *result, node("Div", ["later", "b"], ["y"])]
    inputs, outputs = [tensor(name, ["rows"], Type.INT32) for name in "ab"], [tensor("y", ["rows"], Type.INT32)]
    numbers = {"zero": np.float32(0), "one": np.float32(1), "threshold": 2**30, "very_many": 2**40}
    return model_of(graph(nodes, inputs, outputs, **numbers))


ENDLESS, FAILING, CRASHING = {"a": [2**30], "b": [1]}, {"a": [1], "b": [0]}, {"a": [-(2**31)], "b": [-1]}


def appender():
    """`longer` is `history` with `x` after it, as a key-value cache grows. `positive` has what is over 0 in `x`."""
    nodes = [
        node("Concat", ["history", "x"], ["longer"], axis=1),
        node("Greater", ["x", "zero"], ["wanted"]),
        node("Reshape", ["wanted", "flat"], ["mask"]),
        node("Compress", ["x", "mask"], ["positive"]),
    ]
    inputs = [tensor("history", ["rows", "past"]), tensor("x", ["rows", "new"])]
    outputs = [tensor("longer", ["rows", "total"]), tensor("positive", ["some"])]
    return model_of(graph(nodes, inputs, outputs, zero=np.float32(0), flat=[-1]))
