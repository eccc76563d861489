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
