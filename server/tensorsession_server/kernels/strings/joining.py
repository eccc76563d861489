"""Ops that make one string of several."""

from __future__ import annotations

import itertools
import math

import numpy as np

from tensorsession.errors import InvalidArgument, OutOfRange
from tensorsession_server.kernels.arrays import (
    per_axis,
    require_min_rank,
    require_rank,
    reserve_result,
    scalar_int,
)
from tensorsession_server.kernels.registry import AnyArray, Array, Index, kernel
from tensorsession_server.kernels.strings.texts import STRING_OVERHEAD, STRINGS, Meter, strings_of, texts_of
from tensorsession_server.kernels.work import reserve_bytes


@kernel("StringJoin", dtypes=STRINGS)
def string_join(first: Array, *rest: Array, separator: bytes = b"") -> Array:
    inputs = (first, *rest)
    shape = next((tensor.shape for tensor in inputs if tensor.ndim), ())
    for tensor in inputs:
        if tensor.ndim and tensor.shape != shape:
            raise InvalidArgument(f"the inputs must be scalars or of one shape, but have {shape} and {tensor.shape}")
    reserve_bytes(math.prod(shape) * len(inputs) * (STRING_OVERHEAD + len(separator)))
    columns = [texts_of(np.broadcast_to(tensor, shape), 0) for tensor in inputs]
    reserve_bytes(sum(map(len, itertools.chain.from_iterable(columns))))
    return strings_of(map(separator.join, zip(*columns, strict=True)), shape)


@kernel("ReduceJoin", dtypes=STRINGS)
def reduce_join(inputs: Array, reduction_indices: Index, *, keep_dims: bool = False, separator: bytes = b"") -> Array:
    axes = per_axis(reduction_indices.reshape(-1), "reduction_indices")
    if not all(-inputs.ndim <= axis < inputs.ndim for axis in axes):
        raise OutOfRange(f"reduction_indices is {axes}, but the input has rank {inputs.ndim}")  # TensorFlow's status
    axes = [axis % inputs.ndim for axis in axes]
    if len(set(axes)) != len(axes):
        raise InvalidArgument(f"reduction_indices names an axis twice: {axes}")
    kept = [axis for axis in range(inputs.ndim) if axis not in axes]
    shape = [1 if axis in axes else size for axis, size in enumerate(inputs.shape) if keep_dims or axis not in axes]
    count, width = math.prod(shape), math.prod(inputs.shape[axis] for axis in axes)
    reserve_bytes(count * STRING_OVERHEAD + inputs.size * len(separator))
    texts = texts_of(inputs.transpose(kept + axes[::-1]))  # the axis that is named first varies fastest
    return strings_of((separator.join(texts[row * width : (row + 1) * width]) for row in range(count)), shape)


@kernel("UnsortedSegmentJoin", dtypes=STRINGS)
def unsorted_segment_join(inputs: Array, segment_ids: Index, num_segments: Index, *, separator: bytes = b"") -> Array:
    count = scalar_int(num_segments, "num_segments")
    require_min_rank(segment_ids, 1, "segment_ids")
    if inputs.shape[: segment_ids.ndim] != segment_ids.shape:
        raise InvalidArgument(f"inputs has shape {inputs.shape}, which does not start with {segment_ids.shape}")
    shape = (count, *inputs.shape[segment_ids.ndim :])
    reserve_result(shape, inputs.dtype)
    if segment_ids.size and not 0 <= segment_ids.min() <= segment_ids.max() < count:
        raise InvalidArgument(f"segment_ids must be in [0, {count})")
    width = math.prod(shape[1:])
    reserve_bytes(count * width * STRING_OVERHEAD + inputs.size * len(separator))
    groups: list[list[bytes]] = [[] for _ in range(count * width)]
    ids = segment_ids.reshape(-1).tolist()
    for position, text in enumerate(texts_of(inputs)):
        row, column = divmod(position, width)
        group = groups[ids[row] * width + column]
        if group or text:  # as in TensorFlow, no separator follows an empty start
            group.append(text)
    return strings_of(map(separator.join, groups), shape)


@kernel("ShardedFilename", dtypes=STRINGS)
def sharded_filename(basename: Array, shard: Index, num_shards: Index) -> Array:
    require_rank(basename, 0, "basename")
    numbers = scalar_int(shard, "shard"), scalar_int(num_shards, "num_shards")
    return strings_of([texts_of(basename)[0] + b"-%05d-of-%05d" % numbers], ())


@kernel("ShardedFilespec", dtypes=STRINGS)
def sharded_filespec(basename: Array, num_shards: Index) -> Array:
    require_rank(basename, 0, "basename")
    return strings_of([texts_of(basename)[0] + b"-?????-of-%05d" % scalar_int(num_shards, "num_shards")], ())


@kernel("StringNGrams", dtypes=STRINGS, output_names=("ngrams", "ngrams_splits"))
def string_ngrams(
    data: Array,
    data_splits: Index,
    *,
    separator: bytes,
    ngram_widths: tuple[int, ...],
    left_pad: bytes,
    right_pad: bytes,
    pad_width: int,
    preserve_short_sequences: bool,
) -> tuple[Array, AnyArray]:
    if min(ngram_widths, default=1) < 1:
        raise InvalidArgument(f"ngram_widths must be positive, but one is {min(ngram_widths)}")
    reserve_bytes(data_splits.size * STRING_OVERHEAD * (1 + len(ngram_widths)))
    tokens, splits = texts_of(data), data_splits.reshape(-1).tolist()
    if not tokens or not splits:
        return strings_of([]), np.zeros_like(data_splits)
    if splits[0] != 0 or splits[-1] != len(tokens) or splits != sorted(splits):
        raise InvalidArgument(f"data_splits must rise from 0 to the number of strings, which is {len(tokens)}")
    meter = Meter()
    ngrams: list[bytes] = []

    def add_ngrams(row: list[bytes], width: int, pads: int) -> None:
        meter.add(16 * (len(row) + 2 * pads))
        padded = [left_pad] * pads + row + [right_pad] * pads
        for start in range(len(padded) - width + 1):
            parts = padded[start : start + width]
            meter.add(STRING_OVERHEAD + width * (8 + len(separator)) + sum(map(len, parts)))
            ngrams.append(separator.join(parts))

    ends = [0]
    for start, stop in itertools.pairwise(splits):
        row = tokens[start:stop]
        for width in ngram_widths:
            add_ngrams(row, width, width - 1 if pad_width < 0 else min(pad_width, width - 1))
        if preserve_short_sequences and row and len(ngrams) == ends[-1]:
            if pad_width < 0:
                raise InvalidArgument("pad_width may not be negative if short sequences are to be preserved")
            add_ngrams(row, len(row) + 2 * pad_width, pad_width)
        ends.append(len(ngrams))
    return strings_of(ngrams), np.array(ends, data_splits.dtype).reshape(data_splits.shape)
