"""The ops that parse Examples and SequenceExamples. They differ in whether the keys are inputs or attributes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice
from typing import Any

from tensorsession._protocol.dtypes import STRING, VARIANT, dtype_name
from tensorsession.errors import InvalidArgument
from tensorsession_server.kernels import work
from tensorsession_server.kernels.arrays import require_rank
from tensorsession_server.kernels.data.dataset import Cursor, Dataset, Item, derived, elements_in, variant_of
from tensorsession_server.kernels.data.examples import Feature, Wanted, parse
from tensorsession_server.kernels.ragged.variants import to_variant
from tensorsession_server.kernels.registry import AnyArray, DType, Index, Mask, Shape, kernel
from tensorsession_server.kernels.sparse.batching import serialize

_SPARSE_AND_DENSE = ("sparse_indices", "sparse_values", "sparse_shapes", "dense_values")
_NOTHING = Wanted()


def _keys(*tensors: AnyArray) -> list[bytes]:
    for tensor in tensors:
        if tensor.dtype != STRING:
            raise InvalidArgument(f"keys must be strings, not {dtype_name(tensor.dtype)}", "WRONG_DTYPE")
    return [key for tensor in tensors for key in tensor.flat]


def _features(keys: Sequence[bytes], **properties: Sequence[Any]) -> list[Feature]:
    for name, values in properties.items():
        if len(values) != len(keys):
            raise InvalidArgument(f"there are {len(keys)} keys of one kind, but {len(values)} have a {name}")
    return [
        Feature(key.decode(errors="replace"), **dict(zip(properties, values, strict=True)))
        for key, *values in zip(keys, *properties.values(), strict=True)
    ]


def _dense(keys: Sequence[bytes], shapes: Sequence[Shape], defaults: Sequence[AnyArray]) -> list[Feature]:
    return _features(keys, dtype=[default.dtype for default in defaults], shape=shapes, default=defaults)


@kernel("ParseExample", outputs=("Nsparse", "sparse_types", "Nsparse", "Tdense"), output_names=_SPARSE_AND_DENSE)
def parse_example(
    serialized: AnyArray,
    names: AnyArray,
    *operands: AnyArray,
    sparse_types: tuple[DType, ...],
    dense_shapes: tuple[Shape, ...],
) -> list[AnyArray]:
    require_rank(serialized, 1, "serialized")
    first, last = len(sparse_types), len(sparse_types) + len(dense_shapes)
    wanted = Wanted(
        _features(_keys(*operands[:first]), dtype=sparse_types),
        _dense(_keys(*operands[first:last]), dense_shapes, operands[last:]),
    )
    return parse(serialized, wanted, _NOTHING)[0].flat()


@kernel(
    "ParseSingleExample", outputs=("num_sparse", "sparse_types", "num_sparse", "Tdense"), output_names=_SPARSE_AND_DENSE
)
def parse_single_example(
    serialized: AnyArray,
    *dense_defaults: AnyArray,
    sparse_keys: tuple[bytes, ...],
    dense_keys: tuple[bytes, ...],
    sparse_types: tuple[DType, ...],
    dense_shapes: tuple[Shape, ...],
) -> list[AnyArray]:
    require_rank(serialized, 0, "serialized")
    wanted = Wanted(_features(sparse_keys, dtype=sparse_types), _dense(dense_keys, dense_shapes, dense_defaults))
    return parse(serialized, wanted, _NOTHING)[0].flat()


@kernel(
    "ParseExampleV2",
    outputs=("num_sparse", "sparse_types", "num_sparse", "Tdense", "ragged_value_types", "ragged_split_types"),
    output_names=(*_SPARSE_AND_DENSE, "ragged_values", "ragged_row_splits"),
)
def parse_example_v2(
    serialized: AnyArray,
    names: AnyArray,
    sparse_keys: AnyArray,
    dense_keys: AnyArray,
    ragged_keys: AnyArray,
    *dense_defaults: AnyArray,
    sparse_types: tuple[DType, ...],
    ragged_value_types: tuple[DType, ...],
    ragged_split_types: tuple[DType, ...],
    dense_shapes: tuple[Shape, ...],
) -> list[AnyArray]:
    wanted = Wanted(
        _features(_keys(sparse_keys), dtype=sparse_types),
        _dense(_keys(dense_keys), dense_shapes, dense_defaults),
        _features(_keys(ragged_keys), dtype=ragged_value_types, split_dtype=ragged_split_types),
    )
    return parse(serialized, wanted, _NOTHING)[0].flat()


class _Parsing(Cursor):
    def __init__(self, source: Dataset, components: Callable[[AnyArray], list[AnyArray]], parent: Cursor) -> None:
        super().__init__(parent)
        self._source = source.open(self)
        self._components = components

    async def _take(self, most: int) -> list[Item]:
        if not (items := await self._source.take(1)):
            return []
        if len(items[0]) != 1:
            raise InvalidArgument("the elements to parse must have one component")
        return [tuple(await work.compute(self.account, items[0][0].nbytes, partial(self._components, *items[0])))]


@kernel("ParseExampleDataset", "ParseExampleDatasetV2", "ExperimentalParseExampleDataset")
def parse_example_dataset(
    input_dataset: AnyArray,
    num_parallel_calls: Index,
    *dense_defaults: AnyArray,
    sparse_keys: tuple[bytes, ...],
    dense_keys: tuple[bytes, ...],
    sparse_types: tuple[DType, ...],
    dense_shapes: tuple[Shape, ...],
    ragged_keys: tuple[bytes, ...] = (),
    ragged_value_types: tuple[DType, ...] = (),
    ragged_split_types: tuple[DType, ...] = (),
) -> AnyArray:
    wanted = Wanted(
        _features(sparse_keys, dtype=sparse_types),
        _dense(dense_keys, dense_shapes, dense_defaults),
        _features(ragged_keys, dtype=ragged_value_types, split_dtype=ragged_split_types),
    )
    keys = [*sparse_keys, *dense_keys, *ragged_keys]
    if len(set(keys)) < len(keys):
        raise InvalidArgument("two features have one key")
    order = sorted(range(len(keys)), key=keys.__getitem__)

    def components(serialized: AnyArray) -> list[AnyArray]:
        parsed = parse(serialized.reshape(-1), wanted, _NOTHING)[0]
        sparse = map(partial(serialize, out_type=VARIANT), parsed.indices, parsed.sparse_values, parsed.shapes)
        ragged = map(partial(to_variant, batched_input=False), parsed.splits, parsed.ragged_values)
        tensors = [*sparse, *parsed.dense, *ragged]
        return [tensors[place] for place in order]

    source = elements_in(input_dataset)
    return variant_of(derived(partial(_Parsing, source, components), source.cardinality, [source], dense_defaults))


def _named(prefix: str, *names: str) -> tuple[str, ...]:
    return tuple(f"{prefix}_{name}" for name in (*_SPARSE_AND_DENSE, *names))


_CONTEXT_COUNTS = ("context_sparse_types",) * 3 + ("Tcontext_dense",)
_LIST_COUNTS = ("feature_list_sparse_types",) * 3 + ("feature_list_dense_types",)


@kernel(
    "ParseSequenceExampleV2",
    outputs=(
        *_CONTEXT_COUNTS,
        *("context_ragged_value_types",) * 2,
        *_LIST_COUNTS,
        "feature_list_dense_types",
        *("feature_list_ragged_value_types",) * 3,
    ),
    output_names=(
        *_named("context", "ragged_values", "ragged_row_splits"),
        *_named("feature_list", "dense_lengths", "ragged_values", "ragged_outer_splits", "ragged_inner_splits"),
    ),
)
def parse_sequence_example_v2(
    serialized: AnyArray,
    debug_name: AnyArray,
    context_sparse_keys: AnyArray,
    context_dense_keys: AnyArray,
    context_ragged_keys: AnyArray,
    feature_list_sparse_keys: AnyArray,
    feature_list_dense_keys: AnyArray,
    feature_list_ragged_keys: AnyArray,
    feature_list_dense_missing_assumed_empty: Mask,
    *context_dense_defaults: AnyArray,
    Tcontext_dense: tuple[DType, ...] = (),
    context_sparse_types: tuple[DType, ...] = (),
    context_ragged_value_types: tuple[DType, ...] = (),
    context_ragged_split_types: tuple[DType, ...] = (),
    context_dense_shapes: tuple[Shape, ...] = (),
    feature_list_dense_types: tuple[DType, ...] = (),
    feature_list_sparse_types: tuple[DType, ...] = (),
    feature_list_ragged_value_types: tuple[DType, ...] = (),
    feature_list_ragged_split_types: tuple[DType, ...] = (),
    feature_list_dense_shapes: tuple[Shape, ...] = (),
) -> list[AnyArray]:
    context = Wanted(
        _features(_keys(context_sparse_keys), dtype=context_sparse_types),
        _dense(_keys(context_dense_keys), context_dense_shapes, context_dense_defaults),
        _features(_keys(context_ragged_keys), dtype=context_ragged_value_types, split_dtype=context_ragged_split_types),
    )
    lists = Wanted(
        _features(_keys(feature_list_sparse_keys), dtype=feature_list_sparse_types),
        _features(
            _keys(feature_list_dense_keys),
            dtype=feature_list_dense_types,
            shape=feature_list_dense_shapes,
            may_be_missing=feature_list_dense_missing_assumed_empty.reshape(-1).tolist(),
        ),
        _features(
            _keys(feature_list_ragged_keys),
            dtype=feature_list_ragged_value_types,
            split_dtype=feature_list_ragged_split_types,
        ),
    )
    return [tensor for parsed in parse(serialized, context, lists) for tensor in parsed.flat()]


@kernel(
    "ParseSequenceExample",
    outputs=(*_CONTEXT_COUNTS, *_LIST_COUNTS, "feature_list_dense_types"),
    output_names=(*_named("context"), *_named("feature_list", "dense_lengths")),
)
def parse_sequence_example(
    serialized: AnyArray,
    debug_name: AnyArray,
    *context_dense_defaults: AnyArray,
    feature_list_dense_missing_assumed_empty: tuple[bytes, ...],
    context_sparse_keys: tuple[bytes, ...],
    context_dense_keys: tuple[bytes, ...],
    feature_list_sparse_keys: tuple[bytes, ...],
    feature_list_dense_keys: tuple[bytes, ...],
    Tcontext_dense: tuple[DType, ...] = (),
    context_sparse_types: tuple[DType, ...] = (),
    context_dense_shapes: tuple[Shape, ...] = (),
    feature_list_dense_types: tuple[DType, ...] = (),
    feature_list_sparse_types: tuple[DType, ...] = (),
    feature_list_dense_shapes: tuple[Shape, ...] = (),
) -> list[AnyArray]:
    context = Wanted(
        _features(context_sparse_keys, dtype=context_sparse_types),
        _dense(context_dense_keys, context_dense_shapes, context_dense_defaults),
    )
    lists = Wanted(
        _features(feature_list_sparse_keys, dtype=feature_list_sparse_types),
        _features(
            feature_list_dense_keys,
            dtype=feature_list_dense_types,
            shape=feature_list_dense_shapes,
            may_be_missing=[key in feature_list_dense_missing_assumed_empty for key in feature_list_dense_keys],
        ),
    )
    return [tensor for parsed in parse(serialized, context, lists) for tensor in parsed.flat()]


@kernel(
    "ParseSingleSequenceExample",
    outputs=(*_CONTEXT_COUNTS, *_LIST_COUNTS),
    output_names=(*_named("context"), *_named("feature_list")),
)
def parse_single_sequence_example(
    serialized: AnyArray,
    may_be_missing: AnyArray,
    *operands: AnyArray,
    Tcontext_dense: tuple[DType, ...] = (),
    context_sparse_types: tuple[DType, ...] = (),
    context_dense_shapes: tuple[Shape, ...] = (),
    feature_list_dense_types: tuple[DType, ...] = (),
    feature_list_sparse_types: tuple[DType, ...] = (),
    feature_list_dense_shapes: tuple[Shape, ...] = (),
) -> list[AnyArray]:
    require_rank(serialized, 0, "serialized")
    inputs = iter(operands)
    kinds = (context_sparse_types, Tcontext_dense, feature_list_sparse_types, feature_list_dense_types)
    sparse, dense, sparse_lists, dense_lists = [_keys(*islice(inputs, len(dtypes))) for dtypes in kinds]
    context = Wanted(
        _features(sparse, dtype=context_sparse_types),
        _dense(dense, context_dense_shapes, list(islice(inputs, len(dense)))),
    )
    optional = set(_keys(may_be_missing))
    lists = Wanted(
        _features(sparse_lists, dtype=feature_list_sparse_types),
        _features(
            dense_lists,
            dtype=feature_list_dense_types,
            shape=feature_list_dense_shapes,
            may_be_missing=[key in optional for key in dense_lists],
        ),
    )
    features, sequences = parse(serialized, context, lists)
    sequences.lengths = []
    return features.flat() + sequences.flat()
