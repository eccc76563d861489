"""Reads the features of serialized Examples and SequenceExamples as dense, sparse and ragged tensors."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np
from google.protobuf.message import DecodeError

from tensorsession._protocol.dtypes import STRING, Array, DType, dtype_name
from tensorsession._protocol.text import quote
from tensorsession.errors import InvalidArgument
from tensorsession.v1.example_pb2 import ExampleRecord
from tensorsession_server.kernels.arrays import FLOAT32, INT64, empty, full, require_index_dtype, zeros
from tensorsession_server.kernels.strings.texts import Meter
from tensorsession_server.kernels.work import reserve, reserve_bytes
from tensorsession_server.memory.values import size_of
from tensorsession_server.resources.shapes import PartialShape, describe, is_known

# A feature's values in each record, or at each step. None is missing.
_Rows: TypeAlias = list[Array | None]

_KINDS = {"strings": STRING, "floats": FLOAT32, "integers": INT64}
# What Python spends on one feature of one record, and on a value while it is parsed.
_FEATURE_BYTES, _VALUE_BYTES = 256, 32


@dataclass(frozen=True, slots=True)
class Feature:
    key: str
    dtype: DType
    # For a dense one. A first size of None is any number of rows, which are padded with `default`.
    shape: PartialShape = ()
    # For a dense one. If it is empty, the feature is required.
    default: Array | None = None
    # For a dense feature list.
    may_be_missing: bool = False
    # For a ragged one.
    split_dtype: DType = INT64

    def __post_init__(self) -> None:
        if self.dtype not in _KINDS.values():
            raise self.fault(f"it must be float32, int64 or string, not {dtype_name(self.dtype)}")
        require_index_dtype(self.split_dtype, "a ragged feature's row splits")
        if self.shape is None or not is_known(self.shape if self.default is None else self.shape[1:]):
            raise self.fault(f"too little of its shape is known: {describe(self.shape)}")
        if self.default is None:
            return
        if not is_known(self.shape) and self.default.size != 1:
            raise self.fault(f"its padding must be one value, but has shape {self.default.shape}")
        if is_known(self.shape) and self.default.size and self.default.shape != self.shape:
            raise self.fault(f"its default has shape {self.default.shape}, and not {self.shape}")

    def fault(self, problem: str) -> InvalidArgument:
        return InvalidArgument(f"feature {quote(self.key)}: {problem}")

    def values_in(self, feature: ExampleRecord.Feature | None, meter: Meter) -> Array | None:
        kind = None if feature is None else feature.WhichOneof("kind")
        if kind is None:
            return None
        if _KINDS[kind] != self.dtype:
            raise self.fault(f"it holds {dtype_name(_KINDS[kind])}, but {dtype_name(self.dtype)} is asked for")
        values = getattr(feature, kind).value
        count = len(values)
        meter.add(count * _VALUE_BYTES)
        # NumPy reads a long field in bulk, but is slow to find out how.
        return np.array(values[:] if count < 64 or kind == "strings" else values, self.dtype)


@dataclass(frozen=True)
class Wanted:
    sparse: Sequence[Feature] = ()
    dense: Sequence[Feature] = ()
    ragged: Sequence[Feature] = ()

    def all(self) -> list[Feature]:
        return [*self.sparse, *self.dense, *self.ragged]


@dataclass
class Parsed:
    """Each list has a tensor for each feature of its kind."""

    indices: list[Array] = field(default_factory=list)
    sparse_values: list[Array] = field(default_factory=list)
    shapes: list[Array] = field(default_factory=list)
    dense: list[Array] = field(default_factory=list)
    lengths: list[Array] = field(default_factory=list)
    ragged_values: list[Array] = field(default_factory=list)
    splits: list[Array] = field(default_factory=list)
    inner_splits: list[Array] = field(default_factory=list)

    def flat(self) -> list[Array]:
        """In the order of the ops' outputs."""
        return [tensor for tensors in vars(self).values() for tensor in tensors]

    def drop_batch_axis(self) -> None:
        self.indices = [np.ascontiguousarray(indices[:, 1:]) for indices in self.indices]
        self.shapes = [shape[1:] for shape in self.shapes]
        self.dense = [tensor[0, ...] for tensor in self.dense]
        self.lengths = [lengths[0, ...] for lengths in self.lengths]


def parse(serialized: Array, features: Wanted, lists: Wanted) -> tuple[Parsed, Parsed]:
    """The features, and the feature lists. One record, as a scalar, gives tensors with no batch axis."""
    if serialized.dtype != STRING or serialized.ndim > 1:
        raise InvalidArgument(
            f"serialized must be a string or a vector of them, not {dtype_name(serialized.dtype)} of shape "
            f"{serialized.shape}"
        )
    plain, listed = features.all(), lists.all()
    reserve_bytes(3 * size_of(serialized) + serialized.size * (1 + len(plain) + len(listed)) * _FEATURE_BYTES)
    rows: list[_Rows] = [[] for _ in plain]
    steps: list[list[_Rows | None]] = [[] for _ in listed]
    meter = Meter()
    for place, data in enumerate(serialized.flat):
        try:
            record = ExampleRecord.FromString(data)
        except DecodeError:
            raise InvalidArgument(f"record {place} is not a serialized Example: {quote(data)}") from None
        by_key = record.features.by_key
        for feature, found in zip(plain, rows, strict=True):
            found.append(feature.values_in(by_key.get(feature.key), meter))
        for feature, sequences in zip(listed, steps, strict=True):
            sequence = record.sequences.by_key.get(feature.key)
            meter.add(0 if sequence is None else len(sequence.steps) * _FEATURE_BYTES)
            sequences.append(None if sequence is None else [feature.values_in(step, meter) for step in sequence.steps])
    results = _features(features, iter(rows)), _lists(lists, iter(steps))
    if not serialized.ndim:
        for result in results:
            result.drop_batch_axis()
    return results


def _features(wanted: Wanted, found: Iterator[_Rows]) -> Parsed:
    parsed = Parsed()
    for feature in wanted.sparse:
        values, counts = _joined(feature, next(found))
        parsed.indices.append(_positions(counts))
        parsed.sparse_values.append(values)
        parsed.shapes.append(np.array([len(counts), counts.max(initial=0)], INT64))
    parsed.dense = [_dense(feature, next(found)) for feature in wanted.dense]
    for feature in wanted.ragged:
        values, counts = _joined(feature, next(found))
        parsed.ragged_values.append(values)
        parsed.splits.append(_splits(counts, feature.split_dtype))
    return parsed


def _lists(wanted: Wanted, found: Iterator[list[_Rows | None]]) -> Parsed:
    parsed = Parsed()
    for feature in wanted.sparse:
        steps, lengths = _steps(next(found))
        values, counts = _joined(feature, steps)
        within = _positions(counts)
        parsed.indices.append(np.column_stack([_positions(lengths)[within[:, 0]], within[:, 1]]))
        parsed.sparse_values.append(values)
        parsed.shapes.append(np.array([len(lengths), lengths.max(initial=0), counts.max(initial=0)], INT64))
    for feature in wanted.dense:
        sequences = next(found)
        if not feature.may_be_missing and any(sequence is None for sequence in sequences):
            raise feature.fault("a record lacks this feature list; set allow_missing=True to read it as empty")
        steps, lengths = _steps(sequences)
        values, counts = _joined(feature, steps)
        assert is_known(feature.shape)
        if (wrong := counts[counts != math.prod(feature.shape)]).size:
            raise feature.fault(f"a step has {wrong[0]} values, but its shape is {feature.shape}")
        padded = zeros((len(lengths), lengths.max(initial=0), *feature.shape), feature.dtype)
        padded[tuple(_positions(lengths).T)] = values.reshape(len(steps), *feature.shape)
        parsed.dense.append(padded)
        parsed.lengths.append(lengths)
    for feature in wanted.ragged:
        steps, lengths = _steps(next(found))
        values, counts = _joined(feature, steps)
        parsed.ragged_values.append(values)
        parsed.splits.append(_splits(lengths, feature.split_dtype))
        parsed.inner_splits.append(_splits(counts, feature.split_dtype))
    return parsed


def _steps(sequences: list[_Rows | None]) -> tuple[_Rows, Array]:
    """The steps of all the records, and how many each has."""
    lengths = np.array([len(sequence or ()) for sequence in sequences], INT64)
    return [step for sequence in sequences for step in sequence or ()], lengths


def _joined(feature: Feature, rows: _Rows) -> tuple[Array, Array]:
    """The values of all the rows, and how many each has."""
    counts = np.array([0 if row is None else len(row) for row in rows], INT64)
    return np.concatenate([np.empty(0, feature.dtype), *(row for row in rows if row is not None)]), counts


def _splits(counts: Array, dtype: DType) -> Array:
    splits = np.zeros(len(counts) + 1, dtype)
    splits[1:] = counts.cumsum()
    return splits


def _positions(counts: Array) -> Array:
    """For each value, its row and its place in that row."""
    total = int(counts.sum())
    reserve((total, 6), INT64)
    positions = np.empty((total, 2), INT64)
    positions[:, 0] = np.arange(len(counts)).repeat(counts)
    positions[:, 1] = np.arange(total) - (counts.cumsum() - counts).repeat(counts)
    return positions


def _dense(feature: Feature, rows: _Rows) -> Array:
    shape, default = feature.shape, feature.default
    assert shape is not None and default is not None
    if is_known(shape):
        size = math.prod(shape)
        batch = empty((len(rows), size), feature.dtype)
        for place, row in enumerate(rows):
            if row is None and not default.size:
                raise feature.fault(f"it is required, but record {place} lacks it; give it a default_value")
            if row is not None and len(row) != size:
                raise feature.fault(f"record {place} has {len(row)} values, but its shape is {shape}")
            batch[place] = default.reshape(-1) if row is None else row
        return batch.reshape(len(rows), *shape)
    inner = [size or 0 for size in shape[1:]]
    stride, longest = math.prod(inner), max((len(row) for row in rows if row is not None), default=0)
    padded = full((len(rows), longest), default.reshape(()))
    for place, row in enumerate(rows):
        if row is not None and len(row):
            if not stride or len(row) % stride:
                raise feature.fault(f"record {place} has {len(row)} values, which are not whole rows of {shape[1:]}")
            padded[place, : len(row)] = row
    return padded.reshape(len(rows), longest // (stride or 1), *inner)
