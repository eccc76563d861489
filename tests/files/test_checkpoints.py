"""Checkpoints, of which each side reads the other's."""

import itertools
import os
import resource

import ml_dtypes
import numpy as np
import pytest

from tensorsession._protocol.strings import read_varint, varint
from tensorsession_server.kernels.io import sorted_table
from tensorsession_server.kernels.io.checksums import checksum

tensorflow = pytest.importorskip("tensorflow")
tf = tensorflow.compat.v1
errors = tf.errors


def save(prefix, tensors, slices=None):
    slices = slices or [""] * len(tensors)
    names, values = zip(*(tensors.items() if isinstance(tensors, dict) else tensors), strict=True)
    values = [tf.convert_to_tensor(value) for value in values]
    return tf.raw_ops.SaveV2(prefix=str(prefix), tensor_names=names, shape_and_slices=slices, tensors=values)


def restore(prefix, name, dtype=tf.float32, spec=""):
    return tf.raw_ops.RestoreV2(prefix=str(prefix), tensor_names=[name], shape_and_slices=[spec], dtypes=[dtype])[0]


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.fixture(params=["from here", "from TensorFlow"])
def sides(request, local, remote):
    """The session that writes, and the one that reads."""
    return (remote, local) if request.param == "from here" else (local, remote)


def test_every_dtype_and_shape_is_saved_with_tensorflows_bytes(sides, folder):
    random = np.random.default_rng(0)
    dtypes = [*map(np.dtype, "?bhilBHILefdFD"), np.dtype(ml_dtypes.bfloat16)]
    shapes = [(), (0, 3), (5,), (2, 3, 4)]
    values = {f"{d}/{s}": np.asarray(random.uniform(0, 99, s)).astype(d) for d in dtypes for s in shapes}
    values |= {"large": random.normal(size=600_000), "é": np.array(b"x" * 300, object)}
    values |= {"text": np.array([[b"", b"a\0"], [b"\xff" * 200, b"z"]], object), "no text": np.empty((0,), object)}
    tensors = {name: tf.constant(value, tf.as_dtype(value.dtype)) for name, value in values.items()}
    tensors["strided"], values["strided"] = tf.transpose(tensors["float32/(2, 3, 4)"]), values["float32/(2, 3, 4)"].T
    writer, reader = sides

    writer.run(save(folder / "a", tensors))
    reader.run(save(folder / "b", tensors))
    read = reader.run({name: restore(folder / "a", name, tensor.dtype) for name, tensor in tensors.items()})

    for name, value in values.items():
        np.testing.assert_array_equal(np.asarray(read[name], value.dtype), value, name, strict=True)
    assert (folder / "a.data-00000-of-00001").read_bytes() == (folder / "b.data-00000-of-00001").read_bytes()


def test_an_index_of_many_blocks_is_searched(sides, folder):
    names = [f"{number * 7919 % 700:03}/{'layer' * 200}" for number in range(700)]
    writer, reader = sides
    writer.run(save(folder / "a", dict.fromkeys(names, tf.constant(3.0))))

    assert (folder / "a.index").stat().st_size > 512 * 1024
    read = tf.raw_ops.RestoreV2(
        prefix=str(folder / "a"), tensor_names=names, shape_and_slices=[""] * 700, dtypes=[tf.float32] * 700
    )
    assert reader.run(tf.add_n(read)) == 2100


@pytest.mark.parametrize("use_resource", [False, True])
def test_a_sharded_saver_restores_variables_that_are_partitioned_otherwise(sides, folder, use_resource):
    def variables(scope, parts, axis):
        with tf.variable_scope(scope, use_resource=use_resource):
            partitioner = tf.fixed_size_partitioner(parts, axis) if parts else None
            return tf.get_variable("w", [20_000, 5], partitioner=partitioner)

    written = variables("model", 4, 0)
    writer, reader = sides
    writer.run(tf.global_variables_initializer())
    expected = writer.run(tf.convert_to_tensor(written))
    path = tf.train.Saver(sharded=True).save(writer, str(folder / "model"), 7, write_meta_graph=False)

    assert names_in(folder) == ["checkpoint", "model-7.data-00000-of-00001", "model-7.index"]
    for parts, axis in [(4, 0), (3, 0), (2, 1), (0, 0)]:
        other = variables(f"other{parts}", parts, axis)
        tf.train.Saver({"model/w": other}).restore(reader, path)
        np.testing.assert_array_equal(reader.run(tf.convert_to_tensor(other)), expected)


def test_shards_with_slices_of_one_tensor_are_merged(sides, folder):
    name, rows = b"w\0\xff", np.arange(6, dtype=np.float32).reshape(3, 2)
    parts = [str(folder / "parts" / part) for part in "abc"]
    writer, reader = sides
    writer.run(save(parts[0], {name: rows[:1], "x": 1.0}, ["3 2 0,1:-", ""]))
    writer.run(save(parts[1], {name: rows[1:], "y": 2.0}, ["3 2 1,2:0,2", ""]))

    merged = str(folder / "all")
    merge = tf.raw_ops.MergeV2Checkpoints
    with pytest.raises(errors.InvalidArgumentError):
        writer.run(merge(checkpoint_prefixes=parts, destination_prefix=merged))
    writer.run(merge(checkpoint_prefixes=parts, destination_prefix=merged, allow_missing_files=True))

    assert names_in(folder) == ["all.data-00000-of-00002", "all.data-00001-of-00002", "all.index"]
    assert reader.run([restore(merged, "x"), restore(merged, "y")]) == [1, 2]
    assert reader.run(restore(merged, name)).tolist() == rows.tolist()
    assert reader.run(restore(merged, name, spec="3 2 0,2:1,1")).tolist() == [[1], [3]]


def test_wrong_requests_get_tensorflows_statuses(same, local, remote, folder):
    prefix = folder / "a"
    local.run(save(prefix, {"w": tf.ones([4, 2]), "half": tf.ones([2, 2])}, ["", "4 2 0,2:-"]))
    wrong = [restore(folder / "absent", "w"), restore(prefix, "absent"), restore(prefix, "w", tf.int32)]
    wrong += [restore(prefix, "w", spec="5 2 0,2:-"), restore(prefix, "half"), restore(f"{prefix}.index", "w")]
    wrong += [save(folder / "b", [("w", 1.0), ("w", 2.0)]), save(folder / "b", {"w": [1.0]}, ["4 0,2"])]
    for fetch in wrong:
        assert issubclass(same(fetch), errors.OpError)
    for spec in ("4", "4 4,1", "4 x", "4 4 0,1"):  # for one of which TensorFlow gives INTERNAL
        with pytest.raises(errors.InvalidArgumentError, match="a slice within it"):
            remote.run(save(folder / "b", {"w": [1.0]}, [spec]))
    assert same(restore(prefix, "half", spec="4 2 1,1:-")) == [[1, 1]]


def test_no_damage_to_a_checkpoint_changes_a_value_in_silence(remote, folder):
    prefix = folder / "a"
    remote.run(save(prefix, {"w": [1.0, 2.0], "s": [b"ab", b"c"]}))
    fetches = [restore(prefix, "w"), restore(prefix, "s", tf.string)]
    harmless = 0
    for path in folder.iterdir():
        good = path.read_bytes()
        flipped = (good[:place] + bytes([good[place] ^ 0x81]) + good[place + 1 :] for place in range(len(good)))
        for damaged in itertools.chain(flipped, (good[:size] for size in range(0, len(good), 3))):
            path.write_bytes(damaged)
            try:
                assert [each.tolist() for each in remote.run(fetches)] == [[1, 2], [b"ab", b"c"]]
                harmless += 1
            except errors.DataLossError as error:
                assert "is damaged" in error.message
        path.write_bytes(good)
    assert harmless < 55  # the footer's padding and the empty block of filters, which nothing reads


def test_an_index_that_lies_gets_data_loss_and_allocates_nothing(remote, folder):
    from tensorflow.core.protobuf.tensor_bundle_pb2 import BundleEntryProto

    remote.run(save(folder / "a", {"w": [1.0, 2.0]}))
    good = sorted_table.decode((folder / "a.index").read_bytes())
    lies = [{"size": 2**42, "shape": {"dim": [{"size": 2**40}]}}, {"shard_id": 5}, {"offset": -8}, {"size": 4}]
    lies += [{"shape": {"dim": [{"size": -2}]}}, {"slices": [{"extent": [{"start": 1, "length": 9}]}]}]
    lies += [{"slices": [{"extent": [{"start": 0, "length": 2}]}]}]
    for lie in lies:
        entry = BundleEntryProto(**{"dtype": "DT_FLOAT", "shape": {"dim": [{"size": 2}]}, "size": 8, **lie})
        (folder / "a.index").write_bytes(sorted_table.encode({**good, b"w": entry.SerializeToString()}))
        with pytest.raises(errors.DataLossError):
            remote.run(restore(folder / "a", "w"))


def test_an_index_that_snappy_compressed_is_read(same, local, folder):
    pyarrow = pytest.importorskip("pyarrow")
    values = {f"{number}/{'ab' * 90}{os.urandom(40).hex()}": float(number) for number in range(60)}
    local.run(save(folder / "a", values))
    plain = (folder / "a.index").read_bytes()
    first_block = plain[: read_varint(plain[-48:], 0)[0] - 5]

    def block(content, kind=b"\0"):
        return content + kind + checksum(content + kind)

    packed, restarts = pyarrow.compress(first_block, "snappy", asbytes=True), bytes([0, 0, 0, 0, 1, 0, 0, 0])
    place = varint(0) + varint(len(packed))
    blocks = [block(packed, b"\1"), block(restarts), block(bytes([0, 1, len(place)]) + b"z" + place + restarts)]
    places = [len(blocks[0]), 8, len(blocks[0]) + 13, len(blocks[2]) - 5]
    (folder / "a.index").write_bytes(b"".join(blocks) + b"".join(map(varint, places)).ljust(40, b"\0") + plain[-8:])

    assert len(packed) < len(first_block) / 2
    assert same({name: restore(folder / "a", name) for name in values}) == values


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="it limits the size of the server's files")
def test_a_save_that_fails_leaves_the_last_one_and_nothing_else(files_server, remote, folder):
    remote.run(save(folder / "a", {"w": 1.0}))
    before, pid = names_in(folder), files_server.process.pid
    limits = resource.prlimit(pid, resource.RLIMIT_FSIZE)
    resource.prlimit(pid, resource.RLIMIT_FSIZE, (2**20, limits[1]))
    try:
        with pytest.raises(errors.ResourceExhaustedError, match="cannot write"):
            remote.run(save(folder / "a", {"w": 2.0, "large": tf.fill([2**20], 1.0)}))
    finally:
        resource.prlimit(pid, resource.RLIMIT_FSIZE, limits)

    assert (names_in(folder), remote.run(restore(folder / "a", "w"))) == (before, 1)


COPY_AFTER_EACH_CHANGE = """
import itertools, os, shutil

def watch(name, change, numbers=itertools.count()):
    def watched(*arguments, **options):
        change(*arguments, **options)
        shutil.copytree({files!r}, os.path.join({copies!r}, f"{{next(numbers):03}}"))
    setattr(os, name, watched)

for name in ("replace", "link"):
    watch(name, getattr(os, name))
"""


def test_a_crash_while_a_checkpoint_is_replaced_leaves_the_old_one_or_the_new(start_server, connect, local, tmp_path):
    files, copies = tmp_path / "files", tmp_path / "copies"
    (tmp_path / "sitecustomize.py").write_text(COPY_AFTER_EACH_CHANGE.format(files=str(files), copies=str(copies)))
    path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    files.mkdir()
    local.run(save(files / "a", {"v": 0.0, "w": 0.0}))
    with connect(start_server("--files-dir", files, env=os.environ | {"PYTHONPATH": path})) as remote:
        remote.run(save("a", {"v": 1.0, "w": 1.0}))
        for number in (2.0, 3.0):
            remote.run([save(name, {name: number}) for name in "vw"])
            remote.run(tf.raw_ops.MergeV2Checkpoints(checkpoint_prefixes=["v", "w"], destination_prefix="a"))

    states = [local.run([restore(copy / "a", name) for name in "vw"]) for copy in sorted(copies.iterdir())]
    assert [state for state, _ in itertools.groupby(states)] == [[0, 0], [1, 1], [2, 2], [3, 3]]
    assert not [name for name in names_in(files) if "of-9" in name or "tmp" in name]


def test_a_restore_never_sees_half_of_a_save(remote, folder, threads):
    value = tf.placeholder(tf.float32, [])
    saving, reading = save(folder / "a", {"w": tf.fill([5000], value)}), restore(folder / "a", "w")
    remote.run(saving, {value: 0})
    saves = [threads.submit(remote.run, saving, {value: number}) for number in range(20)]

    while not all(each.done() for each in saves):
        assert len(set(remote.run(reading))) == 1
    assert [each.result() for each in saves] == [None] * 20 and len(names_in(folder)) == 2


def test_a_monitored_session_goes_on_from_its_checkpoint_dir(files_server, folder):
    step = tf.train.get_or_create_global_step()
    weight = tf.get_variable("weight", initializer=[1.0, -2.0])
    loss = tf.reduce_sum(weight**2)
    tf.summary.scalar("loss", loss)
    train = tf.train.AdamOptimizer(0.1).minimize(loss, step)

    def train_until(last, master, directory):
        hooks, config = [tf.train.StopAtStepHook(last_step=last)], tf.ConfigProto(isolate_session_state=True)
        tf.get_default_graph()._unsafe_unfinalize()
        with tf.train.MonitoredTrainingSession(
            master, checkpoint_dir=str(directory), hooks=hooks, config=config
        ) as run:
            while not run.should_stop():
                run.run(train)
        return tf.train.load_variable(str(directory), "weight")

    here = f"grpc://{files_server.target}"
    for last, master in [(3, here), (6, ""), (9, here)]:
        resumed = train_until(last, master, folder / "mixed")
    np.testing.assert_allclose(resumed, train_until(9, "", folder / "local"), rtol=1e-5)


def test_an_object_checkpoint_keeps_variables_and_a_table(sides, folder):
    weight, table = tf.Variable([1.0, 2.0]), tensorflow.lookup.experimental.MutableHashTable(tf.string, tf.int64, -1)
    checkpoint = tensorflow.train.Checkpoint(weight=weight, table=table)
    writer, reader = sides
    writer.run([weight.initializer, table.insert(["a"], tf.constant([4], tf.int64))])
    with writer.as_default():
        path = checkpoint.save(str(folder / "objects"))

    checkpoint.restore(path).assert_consumed().run_restore_ops(reader)

    assert [each.tolist() for each in reader.run([weight, table.lookup(["a", "b"])])] == [[1, 2], [4, -1]]
