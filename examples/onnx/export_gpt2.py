"""Writes GPT-2's published weights as an ONNX decoder with a key-value cache, with no need for PyTorch.

Its inputs and outputs are named as in Hugging Face's ONNX exports.
"""

import json
from pathlib import Path

import numpy as np
from huggingface_hub import cached_assets_path, hf_hub_download
from onnx import TensorProto, helper, numpy_helper
from safetensors.numpy import load_file


def export(repository):
    """The path of the model, which is kept in Hugging Face's cache."""
    path = cached_assets_path("tensorsession", repository) / "decoder.onnx"
    if path.exists():
        return path
    config = json.loads(Path(hf_hub_download(repository, "config.json")).read_text())
    stored = load_file(hf_hub_download(repository, "model.safetensors"))
    weights = {name.removeprefix("transformer."): array for name, array in stored.items()}
    heads, depth = config["n_head"], config["n_embd"] // config["n_head"]
    nodes, constants = [], []

    def op(kind, *inputs, name=None, **attributes):
        names = [each if isinstance(each, str) else constant(each) for each in inputs]
        nodes.append(helper.make_node(kind, names, [name or f"value{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    def constant(value):
        constants.append(numpy_helper.from_array(np.asarray(value), f"constant{len(constants)}"))
        return constants[-1].name

    def linear(x, name):
        return op("Add", op("MatMul", x, weights[f"{name}.weight"]), weights[f"{name}.bias"])

    def normalized(x, name):
        scale, bias = weights[f"{name}.weight"], weights[f"{name}.bias"]
        return op("LayerNormalization", x, scale, bias, epsilon=config["layer_norm_epsilon"])

    def described(name, *shape, element=TensorProto.FLOAT):
        return helper.make_tensor_value_info(name, element, shape)

    inputs = [described("input_ids", "batch", "new", element=TensorProto.INT64)]
    outputs = [described("logits", "batch", "new", config["vocab_size"])]
    past = op("Gather", op("Shape", "past_key_values.0.key"), 2)
    total = op("Add", past, op("Gather", op("Shape", "input_ids"), 1))
    positions = op("Range", past, total, 1)
    is_later = op("Greater", op("Range", 0, total, 1), op("Unsqueeze", positions, [1]))
    mask = op("Where", is_later, np.float32("-inf"), np.float32(0))
    embeddings = constant(weights["wte.weight"])
    x = op("Add", op("Gather", embeddings, "input_ids"), op("Gather", weights["wpe.weight"], positions))

    for layer in range(config["n_layer"]):
        projected = linear(normalized(x, f"h.{layer}.ln_1"), f"h.{layer}.attn.c_attn")
        by_head = op("Transpose", op("Reshape", projected, [0, 0, 3, heads, depth]), perm=[2, 0, 3, 1, 4])
        query, key, value = (op("Gather", by_head, part) for part in range(3))
        for kind, new in (("key", key), ("value", value)):
            inputs.append(described(f"past_key_values.{layer}.{kind}", "batch", heads, "past", depth))
            outputs.append(described(f"present.{layer}.{kind}", "batch", heads, "total", depth))
            op("Concat", inputs[-1].name, new, axis=2, name=outputs[-1].name)
        scores = op("MatMul", query, op("Transpose", f"present.{layer}.key", perm=[0, 1, 3, 2]))
        attention = op("Softmax", op("Add", op("Mul", scores, np.float32(depth**-0.5)), mask))
        mixed = op("Transpose", op("MatMul", attention, f"present.{layer}.value"), perm=[0, 2, 1, 3])
        x = op("Add", x, linear(op("Reshape", mixed, [0, 0, heads * depth]), f"h.{layer}.attn.c_proj"))
        hidden = op("Gelu", linear(normalized(x, f"h.{layer}.ln_2"), f"h.{layer}.mlp.c_fc"), approximate="tanh")
        x = op("Add", x, linear(hidden, f"h.{layer}.mlp.c_proj"))
    op("MatMul", normalized(x, "ln_f"), op("Transpose", embeddings), name="logits")

    graph = helper.make_graph(nodes, repository, inputs, outputs, constants)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=9)
    draft = path.with_suffix(".part")
    draft.write_bytes(model.SerializeToString())
    return draft.replace(path)
