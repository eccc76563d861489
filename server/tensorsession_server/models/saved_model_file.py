"""What a saved_model.pb says: its graph, how to set that up, and how to call it."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from google.protobuf import text_format
from google.protobuf.message import DecodeError

from tensorsession._protocol.dtypes import FROM_WIRE, RESOURCE, VARIANT
from tensorsession._protocol.tensors import decode_partial_shape
from tensorsession._protocol.text import quote
from tensorsession.errors import InvalidArgument
from tensorsession.v1.saved_model_pb2 import AssetFileDef, MetaGraphDef, SavedModel, TensorInfo
from tensorsession_server.models.signature import Signature, Spec, unknown_signature

FILE_NAMES = "saved_model.pb", "saved_model.pbtxt"
CHECKPOINT = "variables/variables"
_INIT_SIGNATURE = "__saved_model_init_op"
_INIT_COLLECTIONS = "saved_model_main_op", "legacy_init_op"
_VARIABLE_OPS = "Variable", "VariableV2", "VarHandleOp"
# TensorFlow adds this to the number of a dtype, for the output of a reference variable.
_REFERENCE = 100


class Endpoint(NamedTuple):
    """A signature, with the graph's tensor for each of its names."""

    signature: Signature
    feeds: dict[str, str]
    fetches: dict[str, str]


class Step(NamedTuple):
    """A run that sets the model up. It feeds paths within the model's folder."""

    target: str
    paths: dict[str, str]


def graph_file_in(folder: Path) -> Path | None:
    return next((folder / name for name in FILE_NAMES if os.path.isfile(folder / name)), None)


def malformed(cause: str) -> InvalidArgument:
    return InvalidArgument(f"this is no SavedModel that the server can run: {cause}", "MALFORMED_MODEL")


def parse(content: bytes, *, as_text: bool) -> MetaGraphDef:
    try:
        if as_text:
            return graph_to_serve(text_format.Parse(content.decode(), SavedModel(), allow_unknown_field=True))
        return graph_to_serve(SavedModel.FromString(content))
    except (DecodeError, text_format.Error, UnicodeDecodeError, RecursionError):
        raise malformed("its graph's file does not parse; it may be cut short") from None


def graph_to_serve(model: SavedModel) -> MetaGraphDef:
    """The one tagged "serve" alone, or else one with that tag among others, or else the first."""
    if not model.meta_graphs:
        raise malformed("it has no graph")
    return min(model.meta_graphs, key=lambda each: _rank(set(each.meta_info_def.tags)))


def _rank(tags: set[str]) -> int:
    return 0 if tags == {"serve"} else 1 if "serve" in tags else 2


class Manifest:
    """All of a MetaGraphDef but the graph, of which it keeps nothing."""

    def __init__(self, meta: MetaGraphDef, *, has_checkpoint: bool) -> None:
        self.assets = _assets(meta)
        self.steps: list[Step] = []
        saver = meta.saver_def
        # With no variables, the folder for them may be empty, and is easily lost.
        if saver.restore_op_name and (has_checkpoint or any(node.op in _VARIABLE_OPS for node in meta.graph_def.node)):
            self.steps.append(Step(saver.restore_op_name, {**self.assets, saver.filename_tensor_name: CHECKPOINT}))
        self.steps += [Step(name.partition(":")[0], self.assets) for name in _initializers(meta)]
        self._signatures = {
            name: type(each).FromString(each.SerializeToString())  # a part would keep the whole file in memory
            for name, each in sorted(meta.signature_def.items())
            if not name.startswith("__saved_model_")
        }

    @property
    def signature_names(self) -> list[str]:
        return list(self._signatures)

    def tensors(self) -> list[str]:
        """Those that any call may feed or fetch."""
        infos = (info for each in self._signatures.values() for info in (*each.inputs.values(), *each.outputs.values()))
        return [*self.assets, *(info.name for info in infos if info.name)]

    def endpoint(self, name: str) -> Endpoint:
        if name not in self._signatures:
            raise unknown_signature(name, self._signatures)
        inputs, outputs = self._signatures[name].inputs, self._signatures[name].outputs
        names = ({key: info.name for key, info in infos.items()} for infos in (inputs, outputs))
        return Endpoint(Signature(_specs(inputs), _specs(outputs)), *names)


def _specs(infos: Mapping[str, TensorInfo]) -> dict[str, Spec]:
    specs = {}
    for key, info in sorted(infos.items()):
        dtype = FROM_WIRE.get(info.dtype % _REFERENCE)
        if not info.name or dtype is None or dtype in (RESOURCE, VARIANT):
            raise InvalidArgument(
                f"the signature's {quote(key)} is no dense tensor of numbers, bools or strings; export a sparse or "
                "ragged tensor as its parts",
                "UNSUPPORTED_DTYPE",
            )
        specs[key] = Spec(dtype, decode_partial_shape(info.tensor_shape) if info.HasField("tensor_shape") else None)
    return specs


def _assets(meta: MetaGraphDef) -> dict[str, str]:
    assets = list(meta.asset_file_def)
    if not assets and "saved_model_assets" in meta.collection_def:
        try:
            assets = [
                AssetFileDef.FromString(each.value) for each in meta.collection_def["saved_model_assets"].any_list.value
            ]
        except DecodeError:
            raise malformed("its list of assets does not parse") from None
    return {asset.tensor_info.name: f"assets/{asset.filename}" for asset in assets}


def _initializers(meta: MetaGraphDef) -> list[str]:
    if _INIT_SIGNATURE in meta.signature_def:
        return [info.name for info in meta.signature_def[_INIT_SIGNATURE].outputs.values()]
    lists = (meta.collection_def[name].node_list.value for name in _INIT_COLLECTIONS if name in meta.collection_def)
    return list(next(lists, ()))
