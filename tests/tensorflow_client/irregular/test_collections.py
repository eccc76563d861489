"""Dense tables, priority queues, accumulators, barriers and the reference forms behave as TensorFlow's do."""

import numpy as np
import pytest

import tensorsession as ts
from support.restarts import StoringServer

tf = pytest.importorskip("tensorflow").compat.v1

from tensorflow.python.ops.data_flow_ops import Barrier  # noqa: E402

from support.beside_tensorflow import hidden  # noqa: E402

raw = tf.raw_ops


def keys_of(numbers, dtype, key_shape):
    keys = tf.constant(np.add.outer(numbers, np.zeros(key_shape, int)) * 16, tf.int64)  # so that many collide
    return tf.as_string(keys) if dtype == tf.string else keys


@pytest.mark.parametrize(
    ("dtype", "key_shape", "value_shape"),
    [(tf.int64, (), ()), (tf.string, (), (2,)), (tf.int64, (3,), (2,)), (tf.string, (2,), ())],
)
def test_dense_tables_and_their_exports(both, dtype, key_shape, value_shape):
    rng = np.random.default_rng(0)
    empty, deleted = (keys_of(number, dtype, key_shape) for number in (-1, -2))

    def new_table():
        default = np.full(value_shape, -1, np.float32)
        return tf.lookup.experimental.DenseHashTable(dtype, tf.float32, default, empty, deleted, 8)

    table, every_key = new_table(), keys_of(np.arange(60), dtype, key_shape)
    both.same(table.export(), table.lookup(every_key))
    # No key that is present is inserted after a removal, since TensorFlow may then hold it twice.
    for inserted, removed in [((0, 30), (50, 60)), ((0, 30), (0, 40)), ((30, 60), (0, 60))]:
        values = rng.normal(size=(20, *value_shape)).astype(np.float32)
        both.run(table.insert(keys_of(rng.integers(*inserted, 20), dtype, key_shape), values))
        both.run(table.remove(keys_of(rng.integers(*removed, 5), dtype, key_shape)))
        both.same(table.lookup(every_key), table.size())
    both.refused(table.lookup(empty[None]), table.remove(deleted[None]))

    copy = new_table()
    for writer, reader in [(both.local, both.remote), (both.remote, both.local)]:
        keys, values = writer.run(table.export())
        reader.run(raw.LookupTableImportV2(table_handle=copy.resource_handle, keys=hidden(keys), values=hidden(values)))
    both.same(copy.lookup(every_key), copy.size(), tf.equal(copy.lookup(every_key), table.lookup(every_key)))


def test_the_reference_forms_of_tables(both):
    types = {"key_dtype": tf.string, "value_dtype": tf.int64}
    keys, values, missing = tf.constant(["a", "b"]), tf.constant([1, 2], tf.int64), tf.constant(-1, tf.int64)
    fixed, mutable = raw.HashTable(**types, shared_name="fixed"), raw.MutableHashTable(**types)

    def find(table):
        return raw.LookupTableFind(table_handle=table, keys=["b", "z"], default_value=missing)

    both.refused(find(fixed))
    both.run(raw.InitializeTable(table_handle=fixed, keys=keys, values=values))
    both.run(raw.LookupTableImport(table_handle=mutable, keys=keys, values=values))
    both.run(raw.LookupTableInsert(table_handle=mutable, keys=["z"], values=values[:1]))
    both.same(find(fixed), find(mutable), raw.LookupTableSize(table_handle=mutable), tf.identity(fixed))
    exported = raw.LookupTableExport(table_handle=mutable, Tkeys=tf.string, Tvalues=tf.int64)
    both.same(tf.sort(exported.values))

    anonymous = raw.AnonymousMutableHashTable(**types)
    with tf.control_dependencies([raw.LookupTableInsertV2(table_handle=anonymous, keys=keys, values=values)]):
        both.same(raw.LookupTableFindV2(table_handle=anonymous, keys=keys, default_value=missing))


@pytest.mark.parametrize("op", ["FIFOQueue", "PaddingFIFOQueue", "RandomShuffleQueue"])
@pytest.mark.parametrize("control_flow", ["frames"], indirect=True)
def test_the_reference_forms_of_queues(both, control_flow, op):
    handle = getattr(raw, op)(component_types=[tf.int32], shapes=[()], capacity=9)
    queue = tf.QueueBase([tf.int32], [()], None, handle)
    both.run(queue.enqueue(7))
    both.same(queue.dequeue())
    both.run(raw.QueueEnqueueMany(handle=handle, components=[[1, 2, 3]]))
    both.same(queue.size(), raw.QueueIsClosed(handle=handle))
    both.same(tf.while_loop(lambda total: queue.size() > 0, lambda total: total + queue.dequeue(), [0], None, 1))
    both.run(raw.QueueEnqueueMany(handle=handle, components=[[4, 4, 4]]))
    both.same(raw.QueueDequeueMany(handle=handle, n=2, component_types=[tf.int32]))
    both.run(queue.close())
    both.same(raw.QueueDequeueUpTo(handle=handle, n=5, component_types=[tf.int32]))
    both.refused(queue.dequeue(), queue.enqueue(1))


def test_the_reference_form_of_a_stack(both):
    stack = raw.Stack(elem_type=tf.int32)
    with tf.control_dependencies([raw.StackPush(handle=stack, elem=raw.StackPush(handle=stack, elem=1) + 1)]):
        top = raw.StackPop(handle=stack, elem_type=tf.int32)
    with tf.control_dependencies([top]):
        both.same(top, raw.StackPop(handle=stack, elem_type=tf.int32))
    both.refused(raw.StackPop(handle=stack, elem_type=tf.int32))


def test_a_priority_queue(both):
    priorities = np.random.default_rng(0).permutation(120) - 50
    queue = tf.PriorityQueue(200, [tf.string], [()])
    given = tf.placeholder(tf.int64, [None])
    put, take = queue.enqueue_many([given, tf.as_string(given)]), queue.dequeue_many(3)
    for batch in np.split(priorities, [100, 101, 103]):
        both.run(put, {given: batch})
        both.same(take)
    both.same(queue.dequeue_many(108))
    both.refused(queue.enqueue([hidden([1, 2], tf.int64), "a"]))


@pytest.mark.parametrize("reduction", ["MEAN", "SUM"])
def test_accumulators(both, reduction):
    dense = tf.ConditionalAccumulator(tf.float32, [None], reduction_type=reduction)
    sparse = tf.SparseConditionalAccumulator(tf.float32, [5, 2], reduction_type=reduction)
    for step in (0, 1):
        for local_step, rows in [(0, [0, 3]), (1, [3, 4]), (1, [1, 3])]:
            both.run(dense.apply_grad([1.0 + step, rows[0]], local_step))
            both.run(sparse.apply_grad(rows, [[1.0, step], [rows[0], 2.0]], local_step=local_step))
        both.same(dense.num_accumulated(), sparse.num_accumulated())
        both.refused(dense.apply_grad([1.0], 9), sparse.apply_grad([7], [[1.0, 2.0]], local_step=9), dense.take_grad(0))
        both.same(dense.take_grad(2), sparse.take_grad(1))
    both.run(dense.set_global_step(9))
    both.run(dense.apply_grad([1.0], 8))
    both.same(dense.num_accumulated())


def test_taking_a_gradient_waits_for_enough(remote, threads):
    accumulator = tf.ConditionalAccumulator(tf.float32)
    take, applies = accumulator.take_grad(2), [accumulator.apply_grad(value) for value in (1.0, 2.0)]
    remote.run(applies[0])
    with pytest.raises(tf.errors.DeadlineExceededError):
        remote.run(take, options=tf.RunOptions(timeout_in_ms=50))
    taking = threads.submit(remote.run, take)
    remote.run(applies[1])
    assert taking.result(timeout=30) == 1.5


def test_synchronous_replicas_train(both):
    scale, table = tf.Variable([1.0, 2.0]), tf.Variable(tf.ones([4, 2]))
    optimizer = tf.train.SyncReplicasOptimizer(tf.train.GradientDescentOptimizer(0.1), 1, 1)
    loss = tf.reduce_sum(scale * tf.gather(table, [1, 3]))
    train = optimizer.minimize(loss, tf.train.get_or_create_global_step())
    both.run(tf.global_variables_initializer())
    both.same(optimizer.ready_for_local_init_op)
    both.run(optimizer.chief_init_op)
    for _ in range(2):
        both.run([train, optimizer.get_chief_queue_runner().enqueue_ops])
    assert both.same(scale.value(), table.value())[0][0] < 0.8


def test_a_barrier(both):
    barrier = Barrier([tf.int32, tf.string], [(2,), ()])
    sizes = barrier.ready_size(), barrier.incomplete_size()
    for number, key in enumerate("abcd"):
        both.run(barrier.insert_many(0, [key], [[number, 9]]))
    both.run(barrier.insert_many(1, ["c", "a"], ["C", "A"]))
    both.same(sizes)
    both.refused(barrier.insert_many(0, ["b"], [[0, 0]]))
    both.same(barrier.take_many(1))
    both.run(barrier.close())
    both.refused(barrier.insert_many(1, ["new"], ["N"]), barrier.take_many(4))
    both.run(barrier.insert_many(1, ["b"], ["B"]))
    both.same(barrier.take_many(4, allow_small_batch=True))
    both.run(barrier.close(cancel_pending_enqueues=True))
    both.same(sizes)
    both.refused(barrier.take_many(1))


def test_they_survive_a_restart_and_a_reset_frees_them(tmp_path, fresh_graph):
    table = tf.lookup.experimental.DenseHashTable(tf.int64, tf.int64, -1, [0, 0], [0, 1], 4, name="table")
    queue = tf.PriorityQueue(9, [tf.variant], [()], shared_name="queue")
    accumulator = tf.SparseConditionalAccumulator(tf.float32, shared_name="accumulator")
    barrier = Barrier([tf.int32, tf.int32], [(), ()], shared_name="barrier")
    ragged = tf.ragged.constant([[1], [], [2, 3]])
    fills = [
        table.insert([[3, 4]], [5]),
        queue.enqueue([2, ragged._to_variant()]),
        accumulator.apply_grad([4], [[6.0]]),
        barrier.insert_many(0, ["a", "b"], [1, 2]),
        barrier.insert_many(1, ["b"], [3]),
        raw.AddSparseToTensorsMap(sparse_indices=[[1]], sparse_values=[8], sparse_shape=[2], shared_name="sparse"),
    ]
    server = StoringServer(tmp_path)
    address = f"grpc://{server.target}"
    try:
        with tf.Session(address) as session:
            session.run(fills)
        server.restart()
        with tf.Session(address) as session:
            assert session.run(table.lookup([[3, 4], [4, 3]])).tolist() == [5, -1]
            assert session.run(table.export())[0].shape == (4, 2)
            session.run([queue.enqueue([1, ragged._to_variant()]), barrier.insert_many(1, ["a"], [4])])
            priorities, variants = queue.dequeue_many(2)
            priorities, restored = session.run([priorities, tf.RaggedTensor._from_variant(variants[1], tf.int32, 1)])
            assert (priorities.tolist(), restored.to_list()) == ([1, 2], [[1], [], [2, 3]])
            assert session.run(accumulator.take_grad(1)).values.tolist() == [[6.0]]
            assert sorted(session.run(barrier.take_many(2))[2][1]) == [3, 4]
            taken = raw.TakeManySparseFromTensorsMap(sparse_handles=[0], dtype=tf.int32, shared_name="sparse")
            assert session.run(taken).sparse_values.tolist() == [8]
            session.run(fills)
        tf.Session.reset(address)
        with ts.connect(server.target) as session:
            assert session.stats().held_bytes == 0
    finally:
        server.stop()
