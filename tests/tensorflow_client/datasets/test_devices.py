"""Datasets that are sent to other devices, or serialized."""

import numpy as np
import pytest

tf = pytest.importorskip("tensorflow").compat.v1
from tensorflow.python.data.ops.multi_device_iterator_ops import MultiDeviceIterator  # noqa: E402

from support.datasets import assert_same, outcomes  # noqa: E402

Dataset, errors = tf.data.Dataset, tf.errors
DEVICES = ["/cpu:0", "/cpu:1", "/cpu:2"]


@pytest.fixture
def local(fresh_graph):
    with tf.Session(config=tf.ConfigProto(device_count={"CPU": len(DEVICES)})) as session:
        yield session


def test_a_dataset_is_prefetched_to_a_device(remote):
    batches = Dataset.range(7).shuffle(7, seed=1, reshuffle_each_iteration=False).map(lambda n: (n, n * 2)).batch(2)
    assert_same(remote, batches.apply(tf.data.experimental.prefetch_to_device("/cpu:0")), passes=2)


def test_elements_are_dealt_to_devices_in_turn_and_charged_until_read(remote, session):
    iterator = MultiDeviceIterator(Dataset.range(8).map(lambda n: tf.fill([2**14], n)), DEVICES)
    firsts = [iterator.get_next(device)[0] for device in DEVICES]

    def read(device):
        return [remote.run(firsts[device]) for _ in range(device, 8, 3)]

    for _ in range(2):
        remote.run(iterator.initializer)
        assert read(2) == [2, 5]
        held = session.stats().used_bytes
        assert (read(0), read(1)) == ([0, 3, 6], [1, 4, 7])
        assert held - session.stats().used_bytes > 3 * 2**17
        assert outcomes(remote, firsts[1]) == [errors.OutOfRangeError]


@pytest.mark.parametrize("whole", [True, False], ids=["of a known size", "of any size"])
def test_a_mirrored_strategy_divides_its_batches(remote, local, whole):
    batches = (
        Dataset.from_tensor_slices(np.arange(20 if whole else 11))
        .batch(6 if whole else 4, whole)
        .map(tf.negative)
        .prefetch(1)
    )
    strategy = tf.distribute.MirroredStrategy(DEVICES)
    iterator = strategy.make_dataset_iterator(batches)
    pieces = strategy.experimental_local_results(iterator.get_next())
    ours, theirs = [(each.run(iterator.initializer), outcomes(each, pieces)) for each in (remote, local)]
    assert ours == theirs and len(ours[1]) == 4


def test_tensorflow_runs_the_graph_that_a_dataset_gives(remote, local):
    Dataset.range(3).map(lambda n: n + 1)  # which is no part of it
    dataset = Dataset.from_tensor_slices([3, 1, 2]).shuffle(3, seed=1).map(lambda n: n * 2)
    serialized = remote.run(dataset._as_serialized_graph())

    definition = tf.GraphDef.FromString(serialized)
    assert {"ShuffleDataset", "MapDataset"} <= {node.op.removesuffix("V3") for node in definition.node}
    assert len(definition.library.function) == 1
    text = tf.placeholder_with_default(serialized, [])
    copy = tf.data.experimental.from_variant(tf.raw_ops.DatasetFromGraph(graph_def=text), dataset.element_spec)
    total = copy.reduce(0, tf.add)
    assert local.run(total, {text: serialized}) == 12
    with pytest.raises(errors.UnimplementedError, match="same run"):
        remote.run(total)


def test_what_needs_several_workers_or_an_iterators_position_is_refused(remote):
    numbers = Dataset.range(4)
    variant, types = tf.data.experimental.to_variant(numbers), {"output_types": [tf.int64], "output_shapes": [[]]}
    with pytest.raises(errors.UnimplementedError, match="`shard`"):
        remote.run(tf.raw_ops.AutoShardDataset(input_dataset=variant, num_workers=2, index=0, **types).op)
    saver = tf.train.Saver([tf.data.experimental.make_saveable_from_iterator(tf.data.make_one_shot_iterator(numbers))])
    with pytest.raises(errors.UnimplementedError, match="`skip`"):
        saver.save(remote, "model")
