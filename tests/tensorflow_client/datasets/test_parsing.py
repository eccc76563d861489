"""The ops that parse records, beside TensorFlow's."""

import gzip
import zlib

import numpy as np
import pytest

tf = pytest.importorskip("tensorflow").compat.v1

from support.beside_tensorflow import hidden  # noqa: E402
from support.datasets import assert_same  # noqa: E402

io, train = tf.io, tf.train


def feature(values):
    if values is None:
        return train.Feature()
    if values.dtype.kind == "f":
        return train.Feature(float_list=train.FloatList(value=values))
    if values.dtype.kind == "i":
        return train.Feature(int64_list=train.Int64List(value=values))
    return train.Feature(bytes_list=train.BytesList(value=values.tolist()))


def features(**values):
    return train.Features(feature={k: feature(v if v is None else np.array(v)) for k, v in values.items()})


def example(**values):
    return train.Example(features=features(**values)).SerializeToString()


def sequence_example(context, **lists):
    steps = {key: train.FeatureList(feature=[feature(np.array(s)) for s in value]) for key, value in lists.items()}
    record = train.SequenceExample(context=context, feature_lists=train.FeatureLists(feature_list=steps))
    return record.SerializeToString()


EXAMPLES = [
    example(label=[-(2**62)], image=np.arange(100.0), ids=[1, 2, 3, 4], words=[b"a", b"bc"], name=[b"first"]),
    example(label=[7], image=np.ones(100), ids=np.zeros(0, int), words=None, name=None, weights=[0.5, 2.0]),
    example(label=[1], image=np.zeros(100), ids=np.arange(70)) + example(label=[2], words=[b"later"]),
]
FEATURES = {
    "label": io.FixedLenFeature([], tf.int64),
    "image": io.FixedLenFeature([10, 10], tf.float32),
    "name": io.FixedLenFeature([1], tf.string, ["none"]),
    "ids": io.FixedLenSequenceFeature([2], tf.int64, allow_missing=True, default_value=-1),
    "words": io.VarLenFeature(tf.string),
    "absent": io.VarLenFeature(tf.int64),
    "weights": io.RaggedFeature(tf.float32),
}


def test_examples(both):
    both.same(io.parse_example(EXAMPLES, FEATURES), io.parse_example(tf.constant([], tf.string), FEATURES))
    both.same([io.parse_single_example(record, FEATURES) for record in EXAMPLES])
    both.same(io.parse_example(EXAMPLES * 400, FEATURES))
    shared = {"sparse_types": [tf.string], "dense_defaults": [np.int64(0)], "dense_shapes": [[]]}
    keys = {"sparse_keys": ["words"], "dense_keys": ["label"]}
    both.same(tf.raw_ops.ParseExample(serialized=EXAMPLES, names=[], **keys, **shared))
    both.same(tf.raw_ops.ParseSingleExample(serialized=EXAMPLES[0], num_sparse=1, **keys, **shared))


def test_examples_in_a_dataset(remote):
    records = tf.data.Dataset.from_tensor_slices(EXAMPLES)
    fixed, padded = {key: FEATURES[key] for key in ("label", "image", "name")}, {"ids": FEATURES["ids"]}
    lines = tf.data.Dataset.from_tensor_slices(["1,2", "3,4", "5,6", "7,8", "9,", "x,1", "10,11"])
    assert_same(
        remote,
        records.map(lambda record: io.parse_single_example(record, FEATURES)),
        records.repeat(3).map(lambda record: io.parse_single_example(record, fixed)).batch(5),
        records.repeat(3).map(lambda record: io.parse_single_example(record, padded)).padded_batch(2),
        lines.map(lambda line: tf.stack(io.decode_csv(line, [[0], [7]]))).ignore_errors().batch(4),
        lines.map(lambda line: io.decode_raw(line, tf.uint8)).padded_batch(4),
        records.batch(2).map(lambda batch: io.parse_example(batch, FEATURES)),
        records.batch(2).apply(tf.data.experimental.parse_example_dataset(FEATURES)),
    )


def test_examples_that_do_not_fit_their_features(both):
    wrong = [
        (b"\n\x7f", {"label": FEATURES["label"]}),
        (example(), {"label": FEATURES["label"]}),
        (example(label=[1.0]), {"label": FEATURES["label"]}),
        (example(label=[1, 2]), {"label": FEATURES["label"]}),
        (example(name=np.zeros(0, bytes)), {"name": FEATURES["name"]}),
        (example(ids=[1, 2, 3]), {"ids": FEATURES["ids"]}),
        (example(words=[1]), {"words": FEATURES["words"]}),
    ]
    both.refused(*(io.parse_example(shaped, wanted) for record, wanted in wrong for shaped in (record, [record])))


def test_sequence_examples(both, remote):
    records = [
        sequence_example(features(id=[1], tags=[b"x"]), frames=[[1.0, 2.0], [3.0, 4.0]], tokens=[[1], [2, 3], [4]]),
        sequence_example(features(id=[2]), frames=[[5.0, 6.0]], names=[[b"a"], [b"b"]], spans=[[1, 2], [3]]),
    ]
    context = {"id": io.FixedLenFeature([], tf.int64), "tags": io.VarLenFeature(tf.string)}
    context["ragged"] = io.RaggedFeature(tf.string, "other")
    lists = {
        "frames": io.FixedLenSequenceFeature([2], tf.float32),
        "names": io.FixedLenSequenceFeature([], tf.string, allow_missing=True),
        "tokens": io.VarLenFeature(tf.int64),
        "spans": io.RaggedFeature(tf.int64),
    }
    both.same(io.parse_sequence_example(records, context, lists))
    both.same([io.parse_single_sequence_example(record, context, lists) for record in records])
    both.refused(
        io.parse_sequence_example(records, None, {"names": io.FixedLenSequenceFeature([], tf.string)}),
        io.parse_sequence_example(records[:1], None, {"tokens": io.FixedLenSequenceFeature([], tf.int64)}),
    )
    older = {
        "context_sparse_keys": ["tags"],
        "context_sparse_types": [tf.string],
        "context_dense_keys": ["id"],
        "context_dense_defaults": [np.int64(0)],
        "context_dense_shapes": [[]],
        "feature_list_sparse_keys": ["tokens"],
        "feature_list_sparse_types": [tf.int64],
        "feature_list_dense_keys": ["names"],
        "feature_list_dense_types": [tf.string],
        "feature_list_dense_shapes": [[]],
        "feature_list_dense_missing_assumed_empty": ["names"],
    }
    counts = dict.fromkeys(["Ncontext_sparse", "Ncontext_dense", "Nfeature_list_sparse", "Nfeature_list_dense"], 1)
    both.same(tf.raw_ops.ParseSequenceExample(serialized=records, debug_name=[], **older, **counts))
    both.same([tf.raw_ops.ParseSingleSequenceExample(serialized=each, debug_name="", **older) for each in records])
    dataset = tf.data.Dataset.from_tensor_slices(records)
    assert_same(remote, dataset.map(lambda record: io.parse_single_sequence_example(record, context, lists)))


def test_csv(both):
    defaults = [[0], [1.5], ["none"], tf.constant([], tf.int64), tf.constant(2.0, tf.float64)]
    lines = [["1,2.5,abc,4,1e300", ',,"a,""b""\nc", -9 ,'], ['"7",-inf,,9007199254740993, .5', "+3,1e99, x ,007,0x1p3"]]
    both.same(io.decode_csv(lines, defaults), io.decode_csv(tf.constant([], tf.string), defaults))
    both.same(io.decode_csv(['a"b|?|3|x'], [[""], [8], [0]], "|", False, na_value="?", select_cols=[0, 1, 2]))
    both.same(io.decode_csv(["1,2,3,4"] * 5000, [[0], [0.0]], select_cols=[1, 3]))
    wrong = ["1", "1,2,3", "", ",", "x,1", "1.5,1", "1_0,1", "2147483648,1", "1,1e", '1,"2', '1,"2"x', '1,2"', "1,2\n"]
    both.refused(*(io.decode_csv([line], [tf.constant([], tf.int32), [0.0]]) for line in wrong))


def test_raw_bytes(both):
    data = np.random.default_rng(0).integers(0, 100, (2, 3, 16), np.uint8)
    strings = [[row.tobytes() for row in rows] for rows in data]
    for dtype in (tf.uint8, tf.int16, tf.int64, tf.half, tf.float32, tf.complex64):
        both.same(io.decode_raw(strings, dtype), io.decode_raw(strings[0][0], dtype, little_endian=False))
    both.same(io.decode_raw([b"", b""], tf.int32), io.decode_raw(b"\0\1", tf.bool))
    both.same(
        [
            tf.compat.v2.io.decode_raw([b"abcdefg", b"a", b""], tf.uint16, order, fixed_length=4)
            for order in (True, False)
        ]
    )
    both.refused(io.decode_raw([b"ab", b"a"], tf.uint8), io.decode_raw(b"abc", tf.int16))
    both.same(io.decode_compressed([gzip.compress(b"abc" * 10**6)], "GZIP"))
    both.same(io.decode_compressed(zlib.compress(b"abc"), "ZLIB"))
    both.refused(io.decode_compressed(b"not compressed", "ZLIB"))


def test_serialized_tensors(both):
    for value in (np.float32(2), np.arange(6).reshape(2, 3), [True, False], [[b"a", b""]], np.zeros((0, 2))):
        tensor = tf.constant(value)
        serialized = io.serialize_tensor(tensor)
        both.same(serialized, io.parse_tensor(serialized, tensor.dtype))
    both.same(io.parse_tensor(tf.make_tensor_proto(3, shape=[2, 2]).SerializeToString(), tf.int32))
    both.refused(io.parse_tensor(b"\xff", tf.int32), io.parse_tensor(io.serialize_tensor(1.0), tf.int32))
    both.refused(io.parse_tensor(hidden([b"", b""]), tf.int32))
