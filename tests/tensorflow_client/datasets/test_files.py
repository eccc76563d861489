"""The datasets and readers of files."""

import gzip
import struct
import zlib

import numpy as np
import pytest

import tensorsession as ts
from support.servers import RunningServer

tf = pytest.importorskip("tensorflow").compat.v1

from support.datasets import assert_same, outcomes  # noqa: E402

data, errors = tf.data, tf.errors
RECORDS = [b"first", b"", b"\0\n" * 400_000, b"last"]
MIB = 2**20


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("files")


@pytest.fixture(scope="module")
def server(directory):
    running = RunningServer("--files-dir", directory, "--max-session-memory", 40 * MIB)
    yield running
    running.stop()


@pytest.fixture
def write(directory, request):
    def write(name, content):
        path = directory / request.node.name / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content)
        return str(path)

    return write


@pytest.fixture
def tf_records(tmp_path):
    def encode(records, compression=""):
        with tf.io.TFRecordWriter(str(tmp_path / "records"), compression) as writer:
            for record in records:
                writer.write(record)
        return (tmp_path / "records").read_bytes()

    return encode


def next_of(dataset):
    return data.make_one_shot_iterator(dataset).get_next()


def test_tf_records(remote, write, tf_records):
    plain, empty = write("plain", tf_records(RECORDS)), write("empty", b"")
    numbers = [write(f"part-{part}", tf_records(b"%d" % n for n in range(part, 6000, 3))) for part in range(3)]
    assert_same(
        remote,
        data.TFRecordDataset([plain, empty, plain]),
        *(data.TFRecordDataset(write(kind, tf_records(RECORDS, kind)), kind) for kind in ("GZIP", "ZLIB")),
        data.TFRecordDataset(numbers, num_parallel_reads=2).batch(1000),
        data.Dataset.list_files(numbers[0][:-1] + "*", seed=2).repeat(2).flat_map(data.TFRecordDataset).batch(1500),
    )


def test_a_damaged_record_is_data_loss_and_the_next_file_follows(remote, write, tf_records):
    whole, zipped = tf_records([b"one", b"two", b"three"]), tf_records([b"one", np.random.bytes(999)], "GZIP")
    good = write("good", whole)
    damaged = [whole[:-2], whole[:33], whole.replace(b"two", b"twO"), whole[:19] + b"\x04" + whole[20:], zipped]
    paths = [path for place, content in enumerate(damaged) for path in (write(str(place), content), good)]
    assert_same(remote, data.TFRecordDataset(paths).ignore_errors())
    assert assert_same(remote, data.TFRecordDataset(paths)).count(errors.DataLossError) == len(damaged)
    for content, compression in [(zipped[:-200], "GZIP"), (zipped[:-3], "GZIP"), (whole, "GZIP"), (whole[:25], "")]:
        results = outcomes(remote, next_of(data.TFRecordDataset(write("cut", content), compression)))
        assert results[-2:] == [errors.DataLossError, errors.OutOfRangeError]


def test_text_and_fixed_length_records(remote, write):
    text = b"one\r\n\ntw\ro\n" + b"x" * MIB + b"\n\xff last"
    fixed = b"HEAD" + bytes(range(30)) + b"END"
    assert_same(
        remote,
        data.TextLineDataset([write("text", text), write("ends", b"a\n"), write("empty", b"")]),
        data.TextLineDataset(write("gzip", gzip.compress(b"a\nb") + gzip.compress(b"c\nd\n")), "GZIP"),
        data.FixedLengthRecordDataset([write("fixed", fixed)] * 2, 5, 4, 3),
        data.FixedLengthRecordDataset(write("zlib", zlib.compress(fixed)), 5, 4, 3, compression_type="ZLIB"),
    )
    with pytest.raises(errors.InvalidArgumentError, match="not whole records of 7"):
        remote.run(next_of(data.FixedLengthRecordDataset(write("fixed", fixed), 7)))


def test_csv_files(remote, write):
    table = write("table", b'id,score,name\r\n1,0.5,"a,""b"""\n2,,"two\n\nlines"\r3,NA,\n4,1e3,last')
    simple = write("simple", b"id,score,name\n1,0.5,a\n2,,b\n3,1.5,c\n4,2,\n")
    faulty = write("faulty", b'1,2,a\nx,2,b\n1,2\n1,2,c"d\n\n5,6,g\n1,2,"open\n')
    defaults, csv = [tf.int32, [-1.0], ["none"]], tf.compat.v2.data.experimental.CsvDataset
    assert_same(
        remote,
        csv([table, table], defaults, header=True, na_value="NA"),
        csv(table, [tf.int64, ["?"]], header=True, select_cols=[0, 2]),
        csv(table, [tf.int64, ["?"]], header=True, exclude_cols=[1]),
        csv(write("gzip", gzip.compress(b'"a";1\n')), [tf.string, tf.float64], "GZIP", None, False, ";", False),
        csv(faulty, defaults),
        data.experimental.make_csv_dataset(simple, 3, label_name="id", num_epochs=2, shuffle_seed=1),
    )


def test_batched_features(remote, write, tf_records):
    def example(n):
        ids = tf.train.Feature(int64_list=tf.train.Int64List(value=range(n % 4)))
        return tf.train.Example(features=tf.train.Features(feature={"ids": ids})).SerializeToString()

    paths = [write(f"part-{part}", tf_records(map(example, range(part, 9)))) for part in range(2)]
    features = {"ids": tf.io.VarLenFeature(tf.int64)}
    assert_same(
        remote, data.experimental.make_batched_features_dataset(paths, 4, features, num_epochs=2, shuffle_seed=1)
    )


@pytest.mark.parametrize("compression", ["", "GZIP"])
def test_tensorflow_reads_the_records_that_the_server_writes(remote, write, compression):
    path = write("written", b"")
    remote.run(data.experimental.TFRecordWriter(path, compression).write(data.Dataset.from_tensor_slices(RECORDS)))
    assert list(tf.io.tf_record_iterator(path, tf.io.TFRecordOptions(compression))) == RECORDS


def test_a_cache_with_a_file_name_outlasts_its_iterator(remote, directory):
    counter = tf.get_variable("calls", initializer=np.int64(0), use_resource=True)
    iterator = data.make_initializable_iterator(data.Dataset.range(3).map(lambda _: counter.assign_add(1)).cache("c"))
    element = iterator.get_next()
    remote.run(counter.initializer)
    for _ in range(2):
        remote.run(iterator.initializer)
        assert outcomes(remote, element) == [*([f"int64[] {n}"] for n in (1, 2, 3)), errors.OutOfRangeError]


def test_a_file_that_is_missing_or_outside_is_refused(remote, tmp_path):
    (tmp_path / "private").write_text("text")
    with pytest.raises(errors.NotFoundError, match="absent"):
        remote.run(next_of(data.TextLineDataset("absent")))
    with pytest.raises(errors.PermissionDeniedError, match="--files-dir"):
        remote.run(next_of(data.TextLineDataset(str(tmp_path / "private")).ignore_errors()))


def test_a_server_with_no_directory_names_the_flag(_shared_server, fresh_graph):
    with tf.Session(f"grpc://{_shared_server.target}") as session, pytest.raises(tf.OpError, match="--files-dir"):
        session.run(next_of(data.TFRecordDataset("records").ignore_errors()))


def test_the_ledger_refuses_what_a_small_file_inflates_to(server, remote, write, tf_records, wait_until):
    zeros = gzip.compress(bytes(8 * MIB)) * 2000
    header = tf_records([bytes(64 * MIB)])[:12]
    assert struct.unpack("<Q", header[:8]) == (64 * MIB,)
    fetches = [
        next_of(data.TextLineDataset(write("line", zeros), "GZIP")),
        next_of(data.TFRecordDataset(write("record", gzip.compress(header) + zeros), "GZIP").ignore_errors()),
        next_of(data.experimental.CsvDataset(write("csv", zeros), [tf.string], "GZIP")),
        tf.io.decode_compressed(zeros[: len(zeros) // 10], "GZIP"),
    ]
    for fetch in fetches:
        with pytest.raises(errors.ResourceExhaustedError, match="--max-session-memory"):
            remote.run(fetch)
    with ts.connect(server.target) as observer:
        wait_until(lambda: observer.stats().used_bytes < 8 * MIB)


def test_readers(remote, write, tf_records):
    lines = [write("lines", b"head\na\r\nb\nc"), write("short", b"head"), write("more", b"head\nd\n")]
    fixed = [write("fixed", b"H" + bytes(range(11)) + b"F")] * 2
    options = tf.io.TFRecordOptions("GZIP")
    readers = [
        (tf.TextLineReader(skip_header_lines=1), lines),
        (tf.TFRecordReader(options=options), [write("records", tf_records([b"a", b"bc", b"d"], "GZIP"))] * 2),
        (tf.FixedLengthRecordReader(3, 1, 1), fixed),
        (tf.FixedLengthRecordReader(4, 1, 1, hop_bytes=2), fixed),
        (tf.WholeFileReader(), lines),
        (tf.IdentityReader(), lines),
    ]
    with tf.Session() as local:
        for reader, paths in readers:
            for most in (None, 2):
                queue = tf.FIFOQueue(9, tf.string)
                steps = [reader.reset(), queue.enqueue_many([paths]), queue.close()]
                read = reader.read_up_to(queue, most) if most else reader.read(queue)
                counts = [reader.num_records_produced(), reader.num_work_units_completed()]
                ours, theirs = [
                    ([session.run(step) for step in steps], outcomes(session, read), session.run(counts))
                    for session in (remote, local)
                ]
                assert ours == theirs


def test_a_queue_runner_program(address, fresh_graph, write):
    names = tf.train.string_input_producer([write("a", b"1,2\n3,4\n"), write("b", b"5,6\n")], 2, shuffle=False)
    batch = tf.train.batch(tf.io.decode_csv(tf.TextLineReader().read(names)[1], [[0], [0]]), 3)
    batches = []
    with tf.train.MonitoredTrainingSession(address) as session:
        while not session.should_stop():
            batches.append(np.array(session.run(batch)).tolist())
    assert batches == [[[1, 3, 5], [2, 4, 6]]] * 2
