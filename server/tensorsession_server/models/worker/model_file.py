"""Checks an ONNX file, and changes what would keep it from being served."""

from __future__ import annotations

import mmap
import os
from collections.abc import Iterator
from typing import Any

from onnx import ModelProto, NodeProto, TensorProto, helper

from tensorsession_server.models.worker.wire import FileState

_DOMAINS = ("", "ai.onnx", "ai.onnx.ml", "com.microsoft")
# A model may define functions in a domain of its own. One in these could be a way to reach a provider's private ops.
_VENDORS = ("com.microsoft", "com.ms.", "org.pytorch", "ai.onnx.", "trt.")
# These hold a compiled program, or name its file.
_FOREIGN_CODE = ("EPContext", "Snpe")
# Shape inference reads small constants, such as a Reshape's shape, before ONNX Runtime takes in external data.
_SMALL_BYTES = 4096


def parse(descriptor: int) -> Any:
    model = ModelProto()
    model.ParseFromString(_mapped(descriptor)[:])
    return model


def _mapped(descriptor: int) -> Any:
    return mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ) if os.fstat(descriptor).st_size else b""


def _messages(root: Any) -> Iterator[Any]:
    """Every message within `root`, by reflection, so that no place where a tensor or a node can be is missed."""
    stack = [root]
    while stack:
        yield (message := stack.pop())
        if not isinstance(message, TensorProto):  # listing its fields would copy its elements
            for field, value in message.ListFields():
                if field.message_type is not None:
                    stack += [value] if hasattr(value, "ListFields") else value


def objections(model: Any) -> Iterator[str]:
    """Why a client may not send this model."""
    own = {(each.domain, each.name) for each in model.functions if not each.domain.startswith(_VENDORS)}
    for message in _messages(model):
        if isinstance(message, TensorProto):
            if message.data_location != TensorProto.DEFAULT or message.external_data:
                yield (
                    f"its tensor {message.name[:80]!r} is external data, which is another file (Python's load_model "
                    "sends that too, if it is given a path and has the package onnx)"
                )
        elif isinstance(message, NodeProto):
            if message.op_type in _FOREIGN_CODE:
                yield f"its op {message.op_type} loads compiled code"
            if message.domain not in _DOMAINS and (message.domain, message.op_type) not in own:
                yield f"its op {message.op_type[:80]!r} is of the domain {message.domain[:80]!r}, which is not allowed"


def count_nodes(model: Any) -> int:
    return sum(isinstance(message, NodeProto) for message in _messages(model))


def ranked(model: Any) -> set[str]:
    """The inputs and outputs that state their rank. ONNX Runtime describes the others as scalars."""
    return {each.name for each in (*model.graph.input, *model.graph.output) if each.type.tensor_type.HasField("shape")}


def unzip_maps(model: Any) -> bool:
    """Has each output of a ZipMap, a dict for each row, be the scores that it is made of. True if there was one."""
    graph, changed = model.graph, False
    makers = {name: node for node in graph.node for name in node.output}
    for output in graph.output:
        names = [output.name]
        while names[-1] in makers and makers[names[-1]].op_type == "Identity" and len(names) <= len(makers):
            names.append(makers[names[-1]].input[0])
        node = makers.get(names[-1])
        if node is None or (node.domain, node.op_type) != ("ai.onnx.ml", "ZipMap"):
            continue
        classes = sum(len(attribute.ints) + len(attribute.strings) for attribute in node.attribute)
        node.CopyFrom(helper.make_node("Identity", list(node.input), list(node.output), node.name))
        for described in (*graph.value_info, *graph.output):
            if described.name in names:
                described.type.CopyFrom(helper.make_tensor_type_proto(TensorProto.FLOAT, [None, classes]))
        changed = True
    if changed and not any(each.domain in ("", "ai.onnx") for each in model.opset_import):
        model.opset_import.append(helper.make_opsetid("", 13))
    return changed


class ExternalData:
    """Takes a model's external data away from ONNX Runtime, which would map the files, and follow their changes.

    `files` is for ONNX Runtime to copy the main graph's large weights from. All else has been put into the model.
    """

    def __init__(self, model: Any, folder: str, descriptors: dict[str, int]) -> None:
        self.states: dict[str, FileState] = {}
        self.files: dict[str, Any] = {}
        self._folder = folder
        self._descriptors = descriptors
        self._mappings: dict[str, Any] = {}
        weights = list(model.graph.initializer)
        is_weight = set(map(id, weights))
        for tensor in _messages(model):
            if isinstance(tensor, TensorProto) and tensor.data_location == TensorProto.EXTERNAL:
                self._take(tensor, id(tensor) in is_weight)

    def _take(self, tensor: Any, is_weight: bool) -> None:
        place = {entry.key: entry.value for entry in tensor.external_data}
        location, start = place.get("location", ""), int(place.get("offset", 0))
        content = self._content(location)
        end = start + int(place.get("length", len(content) - start))
        if not 0 <= start <= end <= len(content):
            raise ValueError(f"its tensor {tensor.name!r} ends at byte {end} of {location}, which has {len(content)}")
        if is_weight and end - start > _SMALL_BYTES:
            self.files[location] = content
        else:
            tensor.raw_data, tensor.data_location = content[start:end], TensorProto.DEFAULT
            del tensor.external_data[:]

    def _content(self, location: str) -> Any:
        if location not in self._mappings:
            descriptor = self._descriptors.pop(location, None) or self._open(location)
            self.states[location], self._mappings[location] = FileState.of(os.fstat(descriptor)), _mapped(descriptor)
            os.close(descriptor)
        return self._mappings[location]

    def _open(self, location: str) -> int:
        path = os.path.realpath(os.path.join(self._folder, location))
        if os.path.commonpath([path, self._folder]) != self._folder or not os.path.isfile(path):
            raise ValueError(f"its external data {location!r} is no file within the model's folder")
        return os.open(path, os.O_RDONLY)
