"""Reads a graph from a file, in any of the forms in which TensorFlow saves one."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import click
from google.protobuf import json_format, text_format
from google.protobuf.message import DecodeError

from tensorsession._protocol.text import quote
from tensorsession.errors import InvalidArgument
from tensorsession.v1 import graph_pb2
from tensorsession.v1.saved_model_pb2 import MetaGraphDef, SavedModel
from tensorsession_server.models.saved_model_file import CHECKPOINT, FILE_NAMES, Manifest, graph_file_in, graph_to_serve

_EXPORT = "load it with Keras, and write a SavedModel with its `export`"
# By where a file's signature starts, and what it is.
_OTHER_FORMATS = {
    (0, b"\x89HDF"): f"an HDF5 file, such as a Keras model; {_EXPORT}",
    (0, b"PK\x03\x04"): f"a zip archive, such as a .keras model; {_EXPORT}",
    (0, b"\x1f\x8b"): "compressed with gzip; unpack it first",
    (4, b"TFL3"): "a TensorFlow Lite model, which holds no GraphDef",
    (0, b"version https://git-lfs"): "a Git LFS pointer; run `git lfs pull` to get the model",
}
_TEXT_SUFFIXES = ".pbtxt", ".txtpb", ".txt", ".json"
_NOT_UTF_8 = "it is not UTF-8 text; save it as UTF-8, and not as UTF-16"
_NOT_BINARY = "it is cut short, was copied as text, or is another kind of file; a text graph must be UTF-8, not UTF-16"
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0e-\x1f]")


class GraphFile(NamedTuple):
    graph: graph_pb2.GraphDef
    # For a SavedModel that has signatures.
    manifest: Manifest | None
    folder: Path


def read_graph(path: Path) -> GraphFile:
    """A GraphDef, or that of a MetaGraphDef or SavedModel, as binary, text or JSON. Else raises a UsageError."""
    try:
        if path.is_dir():
            if (found := graph_file_in(path)) is None:
                raise click.UsageError(f"{path} is a folder with no saved_model.pb; name the graph's file")
            path = found
        data = path.read_bytes()
    except OSError as error:
        raise click.UsageError(f"cannot read {path}: {error.strerror}") from None
    for (start, signature), what in _OTHER_FORMATS.items():
        if data.startswith(signature, start):
            raise click.UsageError(f"{path} is {what}")

    parse, folder = _parser(data, path.suffix), path.parent
    # The bytes do not say which message they are, but only the right one has nodes with ops.
    with contextlib.suppress(ValueError, InvalidArgument):
        meta = graph_to_serve(parse(SavedModel()))
        if any(node.op for node in meta.graph_def.node):
            manifest = Manifest(meta, has_checkpoint=(folder / f"{CHECKPOINT}.index").exists())
            return GraphFile(
                meta.graph_def, manifest if path.name in FILE_NAMES and manifest.signature_names else None, folder
            )
    with contextlib.suppress(ValueError):
        meta = parse(MetaGraphDef())
        if any(node.op for node in meta.graph_def.node):
            return GraphFile(meta.graph_def, None, folder)
    try:
        graph: graph_pb2.GraphDef = parse(graph_pb2.GraphDef())
    except ValueError as error:
        raise click.UsageError(f"{path} is not a GraphDef: {error}") from None
    if not graph.node:
        raise click.UsageError(f"{path} has no nodes: it is empty, or is no GraphDef, MetaGraphDef or SavedModel")
    return GraphFile(graph, None, folder)


def _parser(data: bytes, suffix: str) -> Callable[[Any], Any]:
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
            raise ValueError(_NOT_UTF_8 if suffix.lower() in _TEXT_SUFFIXES else _NOT_BINARY) from None
        except (text_format.Error, json_format.Error, RecursionError) as error:
            raise ValueError(f"its text does not parse: {quote(str(error), 300)}") from None
        return message

    return parse


def _as_text(data: bytes) -> str | None:
    try:
        text = data.decode("utf-8-sig")
    except UnicodeError:
        return None
    return None if _CONTROL_CHARACTER.search(text) else text
