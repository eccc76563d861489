"""Reads a graph from a file, in any of the forms in which TensorFlow saves one."""

from __future__ import annotations

import codecs
import contextlib
import re
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import click
from google.protobuf import descriptor_pb2, descriptor_pool, json_format, message_factory, text_format
from google.protobuf.message import DecodeError

from tensorsession._protocol.text import quote
from tensorsession.v1 import graph_pb2, tensor_pb2

_FREEZE = "load it with TensorFlow and save its graph, as examples/tensorflow/frozen_keras.py does"
# By where a file's signature starts, and what it is.
_OTHER_FORMATS = {
    (0, b"\x89HDF"): f"an HDF5 file, such as a Keras model; {_FREEZE}",
    (0, b"PK\x03\x04"): f"a zip archive, such as a .keras model; {_FREEZE}",
    (0, b"\x1f\x8b"): "compressed with gzip; unpack it first",
    (4, b"TFL3"): "a TensorFlow Lite model, which holds no GraphDef",
    (0, b"version https://git-lfs"): "a Git LFS pointer; run `git lfs pull` to get the model",
}
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0e-\x1f]")


def read_graph(path: Path) -> graph_pb2.GraphDef:
    """A GraphDef, or that of a MetaGraphDef or SavedModel, as binary, text or JSON. Else raises a UsageError."""
    try:
        if path.is_dir():
            found = [file for file in (path / "saved_model.pb", path / "saved_model.pbtxt") if file.exists()]
            if not found:
                raise click.UsageError(f"{path} is a folder with no saved_model.pb; name the graph's file")
            path = found[0]
        data = path.read_bytes()
    except OSError as error:
        raise click.UsageError(f"cannot read {path}: {error.strerror}") from None
    for (start, signature), what in _OTHER_FORMATS.items():
        if data.startswith(signature, start):
            raise click.UsageError(f"{path} is {what}")

    parse = _parser(data)
    saved_model, meta_graph = _wrappers()
    # The bytes do not say which message they are, but only the right one has nodes with ops.
    wrapped = []
    with contextlib.suppress(ValueError):
        wrapped += parse(saved_model()).meta_graphs[:1]
    with contextlib.suppress(ValueError):
        wrapped.append(parse(meta_graph()))
    for candidate in wrapped:
        if any(node.op for node in candidate.graph_def.node):
            return graph_pb2.GraphDef.FromString(candidate.graph_def.SerializeToString())
    try:
        graph: graph_pb2.GraphDef = parse(graph_pb2.GraphDef())
    except ValueError as error:
        raise click.UsageError(f"{path} is not a GraphDef: {error}") from None
    if not graph.node:
        raise click.UsageError(f"{path} has no nodes: it is empty, or is no GraphDef, MetaGraphDef or SavedModel")
    return graph


def _parser(data: bytes) -> Callable[[Any], Any]:
    """Fills a message from `data`, or raises ValueError. Our messages lack the fields that the server ignores."""
    text = _as_text(data)

    def parse(message: Any) -> Any:
        try:
            if text is None:
                message.ParseFromString(data)
            elif text.lstrip().startswith("{"):
                json_format.Parse(text, message, ignore_unknown_fields=True)
            else:
                text_format.Parse(text, message, allow_unknown_field=True)
        except DecodeError:
            raise ValueError("it is cut short, was copied as text, or is another kind of file") from None
        except (text_format.Error, json_format.Error, RecursionError) as error:
            raise ValueError(f"its text does not parse: {quote(str(error), 300)}") from None
        return message

    return parse


def _as_text(data: bytes) -> str | None:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    else:
        encoding = {0: "utf-16-be", 1: "utf-16-le"}.get(data.find(0, 0, 2), "utf-8-sig")
    text = data.decode(encoding, errors="replace")  # TensorFlow escapes all but ASCII, so this can spoil only a comment
    return None if _CONTROL_CHARACTER.search(text) else text


@cache
def _wrappers() -> tuple[Any, Any]:
    """SavedModel and MetaGraphDef, with only the fields that lead to the graph, in a pool of their own."""
    pool = descriptor_pool.DescriptorPool()
    for module in (tensor_pb2, graph_pb2):
        pool.AddSerializedFile(module.DESCRIPTOR.serialized_pb)
    file = descriptor_pb2.FileDescriptorProto(name="wrappers", syntax="proto3", dependency=[graph_pb2.DESCRIPTOR.name])
    field = descriptor_pb2.FieldDescriptorProto
    for name, field_name, label, holds in (
        ("SavedModel", "meta_graphs", field.LABEL_REPEATED, "MetaGraphDef"),
        ("MetaGraphDef", "graph_def", field.LABEL_OPTIONAL, graph_pb2.GraphDef.DESCRIPTOR.full_name),
    ):
        message = file.message_type.add(name=name)
        message.field.add(name=field_name, number=2, label=label, type=field.TYPE_MESSAGE, type_name=f".{holds}")
    pool.Add(file)
    saved_model, meta_graph = (pool.FindMessageTypeByName(message.name) for message in file.message_type)
    return message_factory.GetMessageClass(saved_model), message_factory.GetMessageClass(meta_graph)
