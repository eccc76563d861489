"""Each call of tf.compat.v1.Session, with the stock client."""

import gc
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tensorsession as ts

tf = pytest.importorskip("tensorflow").compat.v1

DEVICE = "/job:localhost/replica:0/task:0/device:CPU:0"


@pytest.mark.parametrize("dtype", ["bool", "bfloat16", *(np.dtype(code).name for code in "bhiqBHIQefdFD")])
def test_a_feed_comes_back_bit_for_bit(remote, dtype):
    x = tf.placeholder(dtype)
    for shape in [(), (0, 3), (2, 3), (300, 200)]:
        value = np.random.default_rng(0).uniform(0, 100, shape).astype(x.dtype.as_numpy_dtype)

        got = np.asarray(remote.run(tf.transpose(tf.transpose(x)), {x: value}))

        assert (got.dtype, got.shape, got.tobytes()) == (value.dtype, shape, value.tobytes())


def test_strings_and_tensors_over_grpcs_default_limit_travel(remote):
    words, large = tf.placeholder(tf.string), tf.placeholder(tf.float32)
    texts = [[b"", b"a\0"], ["é".encode() * 200, b"\xff"]]
    values = np.arange(3_000_000, dtype=np.float32)

    got = remote.run({"words": tf.identity(words), "large": -large}, {words: np.array(texts, object), large: values})

    assert got["words"].tolist() == texts
    np.testing.assert_array_equal(got["large"], -values)


def test_the_graph_grows_between_runs(remote):
    total = tf.Variable(1)
    remote.run(total.initializer)
    for step in range(1, 4):
        add = tf.function(lambda x, step=step: x + step)
        remote.run(total.assign(add(total.read_value())))

    assert remote.run([total, total]) == [7, 7]


def test_an_error_names_its_node_and_the_session_goes_on(remote):
    x = tf.placeholder(tf.float32)
    product = tf.matmul(x, x, name="product")

    with pytest.raises(tf.errors.InvalidArgumentError, match="product"):
        remote.run(product, {x: np.ones((2, 3))})
    assert remote.run(product, {x: [[3.0]]}) == 9


def test_a_partial_run_takes_its_feeds_in_steps_and_runs_each_op_once(remote):
    count = tf.Variable(0)
    a, b = tf.placeholder(tf.int32), tf.placeholder(tf.int32)
    first = count.assign_add(a)
    second = first * b
    remote.run(count.initializer)
    handle = remote.partial_run_setup([first, second], [a, b])

    assert remote.partial_run(handle, first, {a: 3}) == 3
    assert remote.partial_run(handle, second, {b: 5}) == 15
    assert remote.run(count) == 3
    with pytest.raises(tf.errors.InvalidArgumentError, match="has ended"):
        remote.partial_run(handle, second, {b: 5})


def test_make_callable(remote):
    x = tf.placeholder(tf.int32)

    assert remote.make_callable(x + 1, [x])(4) == 5
    assert remote.make_callable(tf.constant(2) * 4)() == 8


def callable_for(remote, **options):
    from tensorflow.core.protobuf.config_pb2 import CallableOptions

    return remote._make_callable_from_options(CallableOptions(**options))


def test_a_callable_on_the_server_feeds_fetches_and_runs_targets(remote):
    count = tf.Variable(0)
    x, y = tf.placeholder(tf.int32), tf.placeholder(tf.string)
    fetches, target = [(-x).name, y.name], count.assign_add(x).op.name
    remote.run(count.initializer)
    call = callable_for(remote, feed=[x.name, y.name], fetch=fetches, target=[target])

    assert call(np.array(2, np.int32), np.array([b"a"], object)) == [-2, [b"a"]]
    assert call(np.array(3, np.int32), np.array([b"b"], object)) == [-3, [b"b"]]

    assert remote.run(count) == 5
    with pytest.raises(tf.errors.InvalidArgumentError, match="takes 2 feeds"):
        call(np.array(2, np.int32))


def test_a_callable_connects_an_iterator_to_a_placeholder_as_keras_does(remote):
    number = tf.data.make_one_shot_iterator(tf.data.Dataset.range(100)).get_next()
    x = tf.placeholder(tf.int64, [])
    y = x * 10 + 1

    def connected(source):
        connection = {"from_tensor": source, "to_tensor": x.name}
        return callable_for(remote, fetch=[y.name, number.name], tensor_connection=[connection])

    step = connected(number.name)
    assert [step() for _ in range(8)] == [[n * 10 + 1, n] for n in range(8)]
    assert remote.run([y, number], {x: 5}) == [51, 8]
    with pytest.raises(tf.errors.InvalidArgumentError, match="cycle"):
        connected(y.name)
    with pytest.raises(tf.errors.NotFoundError, match="from_tensor"):
        connected("absent:0")


def test_a_callable_is_checked_when_it_is_made(remote):
    tf.constant(1)
    with pytest.raises(tf.errors.NotFoundError, match="nowhere"):
        callable_for(remote, fetch=["nowhere:0"])


def test_list_devices(remote):
    (device,) = remote.list_devices()

    assert (device.name, device.device_type) == (DEVICE, "CPU")
    assert device.memory_limit_bytes > 0
    assert remote.run(tf.constant(1)) == 1


def test_sessions_share_variables_unless_one_is_isolated(address, remote):
    shared = tf.Variable(1)
    remote.run(shared.assign(5))

    with tf.Session(address) as second:
        assert second.run(shared) == 5
    with tf.Session(address, config=tf.ConfigProto(isolate_session_state=True)) as isolated:
        with pytest.raises(tf.errors.FailedPreconditionError):
            isolated.run(shared)
        isolated.run(shared.assign(9))
    assert remote.run(shared) == 5


def test_reset_empties_only_its_containers_and_ends_older_sessions(address, fresh_graph, session):
    plain = tf.Variable(1)
    with tf.container("box"):
        boxed = tf.Variable(2)
    ready = [tf.is_variable_initialized(variable) for variable in (plain, boxed)]
    older = tf.Session(address)
    older.run(tf.global_variables_initializer())
    handle = session.put(np.int32(7))

    tf.Session.reset(address, ["box"])

    with pytest.raises(tf.errors.AbortedError, match="reset"):
        older.run(ready)
    assert tf.Session(address).run(ready) == [True, False]
    tf.Session.reset(address)
    assert tf.Session(address).run(ready) == [False, False]
    assert session.get(handle) == 7


@pytest.mark.parametrize("where", ["options", "config"])
def test_a_run_that_times_out_swallows_no_item(address, fresh_graph, session, wait_until, where):
    queue = tf.FIFOQueue(1, tf.int32)
    config = tf.ConfigProto(operation_timeout_in_ms=200 if where == "config" else 0)
    options = tf.RunOptions(timeout_in_ms=200 if where == "options" else 0)
    dequeue, enqueue, patient = queue.dequeue(), queue.enqueue(4), tf.RunOptions(timeout_in_ms=30_000)
    with tf.Session(address, config=config) as remote:
        remote.run(queue.size(), options=patient)

        with pytest.raises(tf.errors.DeadlineExceededError):
            remote.run(dequeue, options=options)

        wait_until(lambda: session.stats().waiters == 0)
        remote.run(enqueue, options=patient)
        assert remote.run(dequeue, options=patient) == 4


def test_closing_a_session_cancels_its_blocked_run(remote, session, threads, wait_until):
    blocked = threads.submit(remote.run, tf.FIFOQueue(1, tf.int32).dequeue())
    wait_until(lambda: session.stats().waiters == 1)

    remote.close()

    with pytest.raises(tf.errors.CancelledError):
        blocked.result(timeout=30)


def test_timeline_renders_a_full_trace(remote):
    from tensorflow.python.client import timeline

    x = tf.placeholder(tf.float32)
    y = tf.nn.relu(tf.matmul(x, x, name="product"), name="rectified")
    metadata = tf.RunMetadata()

    remote.run(y, {x: np.ones((4, 4))}, tf.RunOptions(trace_level=tf.RunOptions.FULL_TRACE), metadata)

    trace = json.loads(timeline.Timeline(metadata.step_stats).generate_chrome_trace_format(show_memory=True))
    ops = {event["args"]["name"]: event["name"] for event in trace["traceEvents"] if event.get("cat") == "Op"}
    assert (ops["product"], ops["rectified"]) == (y.op.inputs[0].op.type, "Relu")


def test_a_handle_is_read_fed_and_deleted(remote):
    handle = remote.run(tf.get_session_handle(tf.range(3.0)))
    holder, tensor = tf.get_session_tensor(handle.handle, tf.float32)
    x = tf.placeholder(tf.float32)
    doomed, delete = tf.delete_session_tensor(handle.handle)

    assert handle.handle.endswith(";" + DEVICE)
    assert handle.eval().tolist() == [0, 1, 2]
    assert remote.run(tensor * 2, {holder: handle.handle}).tolist() == [0, 2, 4]
    assert remote.run(x + 1, {x: handle}).tolist() == [1, 2, 3]

    remote.run(delete, {doomed: handle.get_raw_handle()})

    for fetch, feeds in [(tensor, {holder: handle.handle}), (x + 1, {x: handle}), (delete, {doomed: handle.handle})]:
        with pytest.raises(tf.errors.InvalidArgumentError, match="names no tensor"):
            remote.run(fetch, feeds)


def test_handles_that_the_client_drops_are_freed(remote, session):
    x = tf.placeholder(tf.uint8)
    keep = tf.get_session_handle(x)
    handles = [remote.run(keep, {x: np.zeros(1000)}) for _ in range(10)]
    assert session.stats().held_bytes == 10_000

    handles.clear()
    gc.collect()

    assert session.stats().held_bytes == 0


def test_a_handle_is_worthless_in_another_session(address, remote, session):
    handle = remote.run(tf.get_session_handle(tf.constant(1)))
    x = tf.placeholder(tf.int32)

    with tf.Session(address) as second, pytest.raises(tf.errors.InvalidArgumentError, match="another session"):
        second.run(x + 1, {x: handle})
    with pytest.raises(ts.errors.InvalidArgument, match="another session"):
        session.handle(handle.get_raw_handle())


def staging_area(dtypes, **options):
    from tensorflow.python.ops.data_flow_ops import MapStagingArea

    return MapStagingArea(dtypes, shared_name="frames", **options)


def test_a_map_is_shared_with_our_own_client(remote, session, threads, wait_until):
    area = staging_area([tf.float32, tf.int64], names=["obs", "reward"])
    frames = session.staging_map(shared_name="frames")
    key = tf.placeholder(tf.int64, [])

    blocked = threads.submit(remote.run, area.get(key), {key: 1})
    wait_until(lambda: session.stats().waiters == 1)
    frames.put(1, {"reward": np.int64(5), "obs": session.put(np.float32([1, 2]))})
    _, item = blocked.result(timeout=30)
    assert (item["obs"].tolist(), item["reward"]) == ([1, 2], 5)

    put = area.put(key, {"obs": tf.constant([3.0]), "reward": tf.constant(6, tf.int64)})
    remote.run(put, {key: 2})
    number, (obs, reward) = frames.pop(timeout=0)
    assert (number, obs.tolist(), reward) == (2, [3], 6)


def test_either_client_clears_the_others_map(remote, session):
    area = staging_area([tf.int32])
    frames = session.staging_map(shared_name="frames")

    remote.run(area.put(tf.constant(1, tf.int64), [tf.constant(7)], [0]))
    session.map_clear(shared_name="frames")
    assert remote.run(area.size()) == 0

    frames.put(2, np.int32(8))
    remote.run(area.clear())
    assert frames.size() == 0


def test_a_monitored_session_recovers_when_the_server_is_killed_and_restarted(start_server, fresh_graph):
    first = start_server()
    step = tf.train.get_or_create_global_step()
    advance = step.assign_add(1)

    with tf.train.MonitoredTrainingSession(f"grpc://{first.target}") as monitored:
        assert [monitored.run(advance) for _ in range(3)] == [1, 2, 3]
        first.kill()
        start_server(listen=first.target)

        assert [monitored.run(advance) for _ in range(2)] == [1, 2]  # initialized again, as there is no checkpoint


@pytest.mark.parametrize("modules", ["tensorflow, tensorsession", "tensorsession, tensorflow"])
def test_both_clients_work_in_one_process(server, modules):
    program = f"""
import sys, {modules}
import tensorsession.v1.tensorflow_master_pb2
with tensorsession.connect(sys.argv[1]) as ours:
    ours.extend(tensorflow.compat.v1.GraphDef())
    print(ours.get(ours.put(20)))
with tensorflow.Graph().as_default(), tensorflow.compat.v1.Session("grpc://" + sys.argv[1]) as theirs:
    print(theirs.run(tensorflow.constant(22)))
"""
    ran = subprocess.run([sys.executable, "-c", program, server.target], capture_output=True, text=True, timeout=100)

    assert (ran.returncode, ran.stdout.split()) == (0, ["20", "22"]), ran.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_server_never_loads_tensorflow(server, remote):
    assert remote.run(tf.nn.softmax([0.0, 0.0])).tolist() == [0.5, 0.5]  # which loads every kernel

    assert "libtensorflow" in Path("/proc/self/maps").read_text()
    assert "libtensorflow" not in Path(f"/proc/{server.process.pid}/maps").read_text()
