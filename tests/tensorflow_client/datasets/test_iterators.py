"""The kinds of iterator, and what they promise about memory, cancellation and refusals."""

import numpy as np
import pytest
from click.testing import CliRunner

import tensorsession as ts
from tensorsession_server.cli import main

tf = pytest.importorskip("tensorflow").compat.v1

from support.datasets import outcomes  # noqa: E402

data, Dataset, errors = tf.data, tf.data.Dataset, tf.errors
MIB = 2**20
SOON = tf.RunOptions(timeout_in_ms=50)


def next_of(dataset):
    return data.make_one_shot_iterator(dataset).get_next()


def test_a_one_shot_iterator_belongs_to_its_session(address, remote):
    element = next_of(Dataset.range(3))
    assert [remote.run(element) for _ in range(2)] == [0, 1]
    with tf.Session(address) as second:
        assert second.run(element) == 0
    assert remote.run(element) == 2
    for _ in range(2):
        with pytest.raises(errors.OutOfRangeError, match="End of sequence"):
            remote.run(element)


def test_an_iterator_is_initialized_from_feeds_and_from_either_dataset(remote):
    fed = tf.placeholder(tf.int64, [None])
    iterator = data.Iterator.from_structure(tf.int64, [])
    element, from_feed = iterator.get_next(), iterator.make_initializer(Dataset.from_tensor_slices(fed))
    with pytest.raises(errors.FailedPreconditionError, match="run its initializer"):
        remote.run(element)
    for values in ([5, 6], [7, 8]):
        remote.run(from_feed, {fed: values})
        assert remote.run(element) == values[0]
    remote.run(iterator.make_initializer(Dataset.range(40, 50)))
    assert remote.run(element) == 40


def test_a_string_handle_chooses_the_iterator(remote):
    handle = tf.placeholder(tf.string, [])
    element = data.Iterator.from_string_handle(handle, tf.int64, []).get_next()
    datasets = Dataset.range(5), Dataset.range(10, 15), Dataset.from_tensors("text")
    train, test, text = remote.run([data.make_one_shot_iterator(each).string_handle() for each in datasets])
    assert [remote.run(element, {handle: each}) for each in (train, test, train, test)] == [0, 10, 1, 11]
    for wrong in (text, b"nonsense"):
        with pytest.raises(errors.InvalidArgumentError):
            remote.run(element, {handle: wrong})


def test_functions_and_loops_consume_datasets(remote):
    @tf.function
    def within_a_function():
        total = np.int64(0)
        iterator = iter(tf.compat.v2.data.Dataset.range(6).shuffle(6, seed=1).cache())
        for number in iterator:
            total = total * 10 + number
        return total, iterator.get_next_as_optional().has_value()

    iterator = data.make_one_shot_iterator(Dataset.range(100))
    fetches = [
        within_a_function(),
        tf.while_loop(lambda total: total < 20, lambda total: total + iterator.get_next(), [np.int64(0)]),
        data.make_one_shot_iterator(Dataset.range(5, 9)).get_next_as_optional().get_value(),
        Dataset.range(2000).reduce((np.int64(0), 0), lambda state, n: (state[0] + n, state[1] + 1)),
        Dataset.range(4).batch(9).get_single_element(),
    ]
    with tf.Session() as local:
        assert outcomes(remote, fetches, 4) == outcomes(local, fetches, 4)
    with pytest.raises(errors.InvalidArgumentError, match="one element"):
        remote.run(Dataset.range(2).get_single_element())


def test_a_mapped_function_reads_tables_and_variables(remote):
    pairs = Dataset.from_tensor_slices((["a", "b"], np.array([1, 2])))
    table = tf.lookup.StaticHashTable(data.experimental.DatasetInitializer(pairs), -1)
    scale = tf.get_variable("scale", initializer=np.int64(10), use_resource=True)
    words = Dataset.from_tensor_slices(["b", "c", "a"])
    iterator = data.make_initializable_iterator(words.map(lambda word: table.lookup(word) * scale).batch(3))
    remote.run([tf.tables_initializer(), scale.initializer, iterator.initializer])
    assert remote.run(iterator.get_next()).tolist() == [20, -10, 10]


def test_threads_share_an_iterator_and_each_element_arrives_once(remote, threads):
    element = next_of(Dataset.range(120).map(lambda n: tf.reduce_max(tf.fill([2**17], n))))
    batches = [threads.submit(lambda: [remote.run(element) for _ in range(30)]) for _ in range(4)]
    assert sorted(number for batch in batches for number in batch.result()) == list(range(120))


def test_a_cancelled_get_next_loses_nothing(remote):
    queue = tf.FIFOQueue(9, tf.int64, [[]])
    iterator = data.make_initializable_iterator(Dataset.range(9).map(lambda n: n + queue.dequeue()).batch(3))
    element, put = iterator.get_next(), queue.enqueue(np.int64(100))
    remote.run(iterator.initializer)
    for _ in range(3):
        with pytest.raises(errors.DeadlineExceededError):
            remote.run(element, options=SOON)
        remote.run(put)
    assert remote.run(element).tolist() == [100, 101, 102]

    with pytest.raises(errors.DeadlineExceededError):
        remote.run(element, options=SOON)
    remote.run(iterator.initializer)  # which withdraws the dequeue that was waiting
    for _ in range(3):
        remote.run(put)
    assert remote.run(element).tolist() == [100, 101, 102]


def test_endless_work_stops_with_its_run_and_lets_others_pass(remote, threads, session, wait_until):
    calls = tf.get_variable("calls", initializer=np.int64(0), use_resource=True)
    counting = data.make_initializable_iterator(Dataset.range(1).repeat().filter(lambda _: calls.assign_add(1) < 0))
    remote.run([calls.initializer, counting.initializer])
    endless = [
        counting.get_next(),
        next_of(Dataset.from_tensor_slices([1]).repeat().skip(2**62)),
        next_of(Dataset.range(1).repeat().flat_map(lambda _: Dataset.range(0))),
        next_of(Dataset.range(0).repeat(2**62)),
        next_of(Dataset.range(1).map(lambda n: tf.while_loop(lambda n: n >= 0, lambda n: n * 1, [n]))),
        next_of(Dataset.range(1).repeat().map(lambda n: n // 0).ignore_errors()),
        Dataset.range(1).repeat().reduce(0, lambda state, _: state),
    ]
    for fetch in endless:
        with pytest.raises(errors.DeadlineExceededError):
            remote.run(fetch, options=SOON)
    before = remote.run(calls)
    assert remote.run(calls) == before > 0

    running = threads.submit(remote.run, endless[0])
    wait_until(lambda: remote.run(calls) > before)
    remote.close()
    with pytest.raises((errors.CancelledError, errors.AbortedError)):
        running.result(timeout=30)


def test_buffers_are_on_the_ledger_until_their_iterator_or_session_ends(start_server, fresh_graph, wait_until):
    server = start_server("--max-session-memory", 32 * MIB)
    rows = Dataset.range(2**40).map(lambda n: tf.fill([MIB // 8], n))
    buffering = [
        rows.shuffle(11).map(tf.size),
        rows.take(10).cache().repeat().skip(15).map(tf.size),
        rows.window(6, 1).flat_map(lambda window: window).map(tf.size),  # five for the next, and the open one
        rows.batch(10).unbatch().map(tf.size),
        rows.interleave(lambda row: Dataset.from_tensors(row).repeat(), 10).skip(20).map(tf.size),
    ]
    too_large = [
        rows.shuffle(99),
        rows.batch(99),
        rows.cache().skip(99),
        Dataset.from_tensor_slices([1] * 4096).repeat().batch(2**40),
    ]
    iterator = data.Iterator.from_structure(tf.int32, [])
    element, emptied = iterator.get_next(), iterator.make_initializer(Dataset.from_tensors(0))
    with ts.connect(server.target) as observer:
        idle = observer.stats().used_bytes
        with tf.Session(f"grpc://{server.target}") as remote:
            for dataset in too_large:
                remote.run(iterator.make_initializer(dataset.map(tf.size)))
                with pytest.raises(errors.ResourceExhaustedError, match="--max-session-memory"):
                    remote.run(element)
                remote.run(emptied)
            for dataset in buffering:
                remote.run(emptied)
                assert observer.stats().used_bytes < 2 * MIB
                remote.run(iterator.make_initializer(dataset))
                assert remote.run(element) == MIB // 8
                assert 10 * MIB < observer.stats().used_bytes < 14 * MIB
        wait_until(lambda: abs(observer.stats().used_bytes - idle) < 1000)  # less than any one cursor


def test_bad_settings_are_refused(remote):
    numbers, zero = Dataset.range(5), tf.placeholder_with_default(np.int64(0), [])
    wrong = [
        numbers.batch(zero),
        numbers.shuffle(zero),
        numbers.shard(2, zero + 2),
        numbers.window(zero).flat_map(lambda window: window),
        numbers.interleave(Dataset.range, zero),
        Dataset.range(0, 5, zero),
        Dataset.from_tensor_slices((tf.zeros(tf.placeholder_with_default([2], [1])), [1, 2, 3])),
    ]
    for dataset in wrong:
        iterator = data.make_initializable_iterator(dataset)
        with pytest.raises(errors.InvalidArgumentError):
            remote.run(iterator.initializer)
            remote.run(iterator.get_next())


def test_a_pipeline_may_be_long_but_not_boundless(remote):
    def chain(length):
        dataset = Dataset.range(9)
        for _ in range(length):
            dataset = dataset.take(5)
        iterator = data.make_initializable_iterator(dataset)
        remote.run(iterator.initializer)
        return remote.run(iterator.get_next())

    assert chain(190) == 0
    with pytest.raises(errors.ResourceExhaustedError, match="transformations"):
        chain(210)


def test_a_refusal_names_the_ops_within_dataset_functions(remote, fresh_graph, tmp_path):
    def unsupported(number):
        return tf.raw_ops.TPUOrdinalSelector(), number

    generated = Dataset.from_generator(lambda: [1], tf.int64)
    nested = Dataset.range(3).flat_map(lambda n: Dataset.range(n).map(unsupported))
    element = next_of(Dataset.zip((generated, nested)))
    with pytest.raises(errors.UnimplementedError) as refusal:
        remote.run(element)
    (tmp_path / "graph.pb").write_bytes(fresh_graph.as_graph_def().SerializeToString())
    checked = CliRunner().invoke(main, ["check", str(tmp_path / "graph.pb")])
    assert checked.exit_code == 1
    for op in ("TPUOrdinalSelector", "PyFunc"):
        assert op in refusal.value.message and op in checked.output
