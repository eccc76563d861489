"""What a model takes and gives."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorsession._protocol.dtypes import STRING, Array, DType, dtype_name
from tensorsession._protocol.tensors import MAX_RANK
from tensorsession._protocol.text import quote, quote_all
from tensorsession.errors import InvalidArgument, NotFound
from tensorsession_server.resources.shapes import PartialShape, compatible

DEFAULT_SIGNATURE = "serving_default"
_SAME_NAME = "bool float16 int8 int16 int32 int64 uint8 uint16 uint32 uint64"
_DTYPES = {f"tensor({name})": np.dtype(name) for name in _SAME_NAME.split()}
_DTYPES |= {"tensor(float)": np.dtype("float32"), "tensor(double)": np.dtype("float64"), "tensor(string)": STRING}


class Spec(NamedTuple):
    dtype: DType
    shape: PartialShape

    def __str__(self) -> str:
        return f"{dtype_name(self.dtype)} of {'any shape' if self.shape is None else f'shape {self.shape}'}"

    def covers(self, other: Spec) -> bool:
        """Whether every tensor that fits `other` fits this."""
        if self.shape is None or other.shape is None:
            return self.dtype == other.dtype and self.shape is None
        sizes = zip(self.shape, other.shape, strict=False)
        alike = self.dtype == other.dtype and len(self.shape) == len(other.shape)
        return alike and all(mine in (None, theirs) for mine, theirs in sizes)


def read_signature(inputs: Iterable[Sequence[Any]], outputs: Sequence[Sequence[Any]]) -> Signature:
    """From ONNX Runtime's name, type and shape for each. Outputs of other types are left out, unless all are."""
    return Signature(_specs(inputs), _specs([each for each in outputs if each[1] in _DTYPES] or outputs))


def _specs(described: Iterable[Sequence[Any]]) -> dict[str, Spec]:
    specs = {}
    for name, kind, shape in described:
        if kind not in _DTYPES or len(shape or ()) > MAX_RANK:
            raise InvalidArgument(
                f"the model's {quote(name)} is {quote(kind)}, but inputs and outputs must be tensors of bool, "
                f"integers, float16 to float64 or strings, of rank {MAX_RANK} at most; export the model with those",
                "UNSUPPORTED_DTYPE",
            )
        sizes = None if shape is None else tuple(size if type(size) is int and size >= 0 else None for size in shape)
        specs[name] = Spec(_DTYPES[kind], sizes)
    return specs


def unknown_signature(name: str, known: Collection[str]) -> NotFound:
    return NotFound(f"the model has no signature {quote(name)}; it has {quote_all(known)}", "UNKNOWN_SIGNATURE")


class Signature(NamedTuple):
    inputs: dict[str, Spec]
    outputs: dict[str, Spec]

    def require_replaces(self, old: Signature) -> None:
        """Refuses a new version that callers of the old one could not call as they do."""
        faults = [f"it needs another input, {quote(name)}" for name in self.inputs if name not in old.inputs]
        for role, mine, theirs in (("input", self.inputs, old.inputs), ("output", self.outputs, old.outputs)):
            for name, was in theirs.items():
                if (now := mine.get(name)) is None:
                    faults.append(f"it has no {role} {quote(name)}")
                elif not (
                    now.covers(was) if role == "input" else now.dtype == was.dtype and compatible(now.shape, was.shape)
                ):
                    faults.append(f"its {role} {quote(name)} is {now}, and was {was}")
        if faults:
            raise InvalidArgument(
                f"the new version cannot replace the model, since {faults[0]}; load it as another model",
                "INCOMPATIBLE_MODEL",
            )

    def check(self, feeds: Mapping[str, Array], outputs: Sequence[str]) -> None:
        for role, names, known in (("input", feeds, self.inputs), ("output", outputs, self.outputs)):
            for name in names:
                if name not in known:
                    message = f"the model has no {role} {quote(name)}; it has {quote_all(known)}"
                    raise InvalidArgument(message, "UNKNOWN_MODEL_TENSOR")
        if missing := [name for name in self.inputs if name not in feeds]:
            raise InvalidArgument(f"the model also needs {quote_all(missing)}", "MISSING_FEED")
        for name, tensor in feeds.items():
            dtype, shape = self.inputs[name]
            if tensor.dtype != dtype:
                raise InvalidArgument(
                    f"input {quote(name)} is {dtype_name(tensor.dtype)}, but the model takes {dtype_name(dtype)}; "
                    "cast it",
                    "WRONG_DTYPE",
                )
            if not compatible(tensor.shape, shape):
                raise InvalidArgument(
                    f"input {quote(name)} has shape {tensor.shape}, but the model takes {shape}", "WRONG_SHAPE"
                )
