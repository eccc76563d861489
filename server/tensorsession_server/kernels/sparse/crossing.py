"""Feature crosses: for each row of a batch, every way to choose one feature from each column."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tensorsession._protocol.dtypes import STRING, dtype_name
from tensorsession._protocol.text import quote
from tensorsession.errors import InvalidArgument
from tensorsession_server.kernels.array.gathering import check_indices
from tensorsession_server.kernels.arrays import INT64, per_axis, require_integers, require_rank, scalar_int, sole_int
from tensorsession_server.kernels.ragged.rows import check_splits, coordinates, narrowed, splits_of
from tensorsession_server.kernels.registry import AnyArray, DType, kernel
from tensorsession_server.kernels.sparse.entries import OUTPUTS, Sparse, SparseOutputs, sparse
from tensorsession_server.kernels.strings.hashing import Hash, combined, fingerprint, hashes_of, keyed_hash
from tensorsession_server.kernels.strings.joining import string_join
from tensorsession_server.kernels.strings.numbers import as_string
from tensorsession_server.kernels.strings.texts import STRING_OVERHEAD, scalar_text, strings_of
from tensorsession_server.kernels.work import reserve, reserve_bytes

_SEPARATOR = b"_X_"


class _Column(NamedTuple):
    features: AnyArray
    # How many of them each row has.
    lengths: AnyArray
    is_dense: bool = False


def _sparse_column(indices: AnyArray, values: AnyArray, dense_shape: AnyArray) -> _Column:
    indices, values, shape = sparse(indices, values, dense_shape, bounded=False)
    if len(shape) != 2:
        raise InvalidArgument(f"a sparse column needs rank 2, but has shape {shape}")
    rows = indices[:, 0]
    check_indices(rows, shape[0], "the row of indices")
    reserve(shape[:1], INT64)
    return _Column(values[np.argsort(rows, kind="stable")], np.bincount(rows, minlength=shape[0]))


def _dense_column(matrix: AnyArray) -> _Column:
    require_rank(matrix, 2, "a dense column")
    reserve(matrix.shape[:1], INT64)
    return _Column(matrix.reshape(-1), np.full(len(matrix), matrix.shape[1]), is_dense=True)


def _ragged_column(values: AnyArray, splits: AnyArray) -> _Column:
    require_rank(values, 1, "a ragged column's values")
    check_splits(splits, len(values))
    return _Column(values, np.diff(splits).astype(np.int64))


def _columns(inputs: Sequence[AnyArray], sparse_count: int) -> list[_Column]:
    """From the indices, the values and the shapes of the sparse columns, and then the dense columns."""
    if not 0 <= 3 * sparse_count <= len(inputs):
        raise InvalidArgument(f"{len(inputs)} inputs are too few for {sparse_count} sparse columns")
    triples, dense = inputs[: 3 * sparse_count], inputs[3 * sparse_count :]
    return [*(_sparse_column(*triples[at::sparse_count]) for at in range(sparse_count)), *map(_dense_column, dense)]


class _Crosses:
    def __init__(self, columns: list[_Column]) -> None:
        if len({len(column.lengths) for column in columns}) != 1:
            raise InvalidArgument("a cross needs one column or more, all with the same number of rows")
        for column in columns:
            if column.features.dtype not in (STRING, INT64):
                raise InvalidArgument(f"features are strings or int64, not {dtype_name(column.features.dtype)}")
        counts = np.prod([column.lengths for column in columns], 0, np.float64)
        if not counts.sum() < 2**53:
            raise InvalidArgument("the columns have too many crosses to count")
        reserve((int(counts.sum()), len(columns) + 2), INT64)
        self._columns = columns
        self.lengths = counts.astype(np.int64)
        self._rows, self._places = coordinates(self.lengths)
        # For each column, which of its features each cross has. The last column varies fastest.
        self._choices: list[AnyArray] = []
        rest = self._places
        for column in reversed(columns):
            rest, choice = np.divmod(rest, column.lengths[self._rows])
            self._choices.insert(0, splits_of(column.lengths)[self._rows] + choice)

    def joined(self, separator: bytes) -> AnyArray:
        parts = (
            as_string(column.features)[choice] for column, choice in zip(self._columns, self._choices, strict=True)
        )
        return string_join(*parts, separator=separator)

    def hashed(self, num_buckets: int, *, key: int | None, function: Hash = fingerprint) -> AnyArray:
        """With a key, integers stand for themselves. With none, TensorFlow hashes four bytes of a sparse one."""
        state = None if key is None else np.full(len(self._rows), key % 2**64, np.uint64)
        for (features, _, is_dense), choice in zip(self._columns, self._choices, strict=True):
            if features.dtype != STRING and key is None and not (is_dense and function is fingerprint):
                reserve_bytes(features.size * STRING_OVERHEAD)
                features = strings_of(features.astype("<i4").view("V4").tolist())
            words = (hashes_of(function, features) if features.dtype == STRING else features.astype(np.uint64))[choice]
            state = words if state is None else combined(state, words)
        assert state is not None
        return (state % np.uint64(num_buckets if num_buckets > 0 else 2**63 - 1)).astype(np.int64)

    def as_sparse(self, values: AnyArray) -> SparseOutputs:
        shape = len(self.lengths), int(self.lengths.max(initial=0))
        return Sparse(np.stack((self._rows, self._places), 1), values, shape).outputs()


@kernel("SparseCross", output_names=OUTPUTS)
def cross(*inputs: AnyArray, N: int, hashed_output: bool, num_buckets: int, hash_key: int) -> SparseOutputs:
    crosses = _Crosses(_columns(inputs, N))
    return crosses.as_sparse(crosses.hashed(num_buckets, key=hash_key) if hashed_output else crosses.joined(_SEPARATOR))


@kernel("SparseCrossV2", output_names=OUTPUTS)
def cross_with_separator(first: AnyArray, *rest: AnyArray, N: int) -> SparseOutputs:
    *inputs, separator = first, *rest
    crosses = _Crosses(_columns(inputs, N))
    return crosses.as_sparse(crosses.joined(scalar_text(separator, "sep")))


@kernel("SparseCrossHashed", output_names=OUTPUTS)
def cross_hashed(first: AnyArray, second: AnyArray, third: AnyArray, *rest: AnyArray, N: int) -> SparseOutputs:
    *inputs, num_buckets, strong_hash, salt = first, second, third, *rest
    require_integers(num_buckets, "num_buckets")
    require_integers(salt, "salt")
    if strong_hash.dtype.kind != "b":
        raise InvalidArgument(f"strong_hash must be a bool, not {dtype_name(strong_hash.dtype)}")
    strong = keyed_hash(tuple(per_axis(salt.astype(np.int64), "salt")))
    function = strong if sole_int(strong_hash, "strong_hash") else fingerprint
    crosses = _Crosses(_columns(inputs, N))
    buckets = scalar_int(num_buckets, "num_buckets")
    return crosses.as_sparse(crosses.hashed(buckets, key=None, function=function))


@kernel("RaggedCross", output_names=("output_values", "output_row_splits"))
def ragged_cross(
    *inputs: AnyArray,
    input_order: str,
    hashed_output: bool,
    num_buckets: int,
    hash_key: int,
    out_row_splits_type: DType,
) -> tuple[AnyArray, AnyArray]:
    ragged_count, sparse_count, dense_count = map(input_order.count, "RSD")
    if set(input_order) - set("RSD") or len(inputs) != 2 * ragged_count + 3 * sparse_count + dense_count:
        raise InvalidArgument(f"input_order {quote(input_order)} does not describe {len(inputs)} inputs")
    others = _columns(inputs[2 * ragged_count :], sparse_count)
    kinds = {
        "R": map(_ragged_column, inputs[:ragged_count], inputs[ragged_count:]),
        "S": iter(others[:sparse_count]),
        "D": iter(others[sparse_count:]),
    }
    crosses = _Crosses([next(kinds[letter]) for letter in input_order])
    values = crosses.hashed(num_buckets, key=hash_key) if hashed_output else crosses.joined(_SEPARATOR)
    return values, narrowed(splits_of(crosses.lengths), out_row_splits_type)
