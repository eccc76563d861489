"""What a graph can do with --files-dir, and what it cannot."""

import os

import numpy as np
import pytest

import tensorsession as ts
from support.access import TOKENS, write_token_file

tf = pytest.importorskip("tensorflow").compat.v1
errors = tf.errors


def every_use_of(path):
    path = str(path)
    table = tf.lookup.StaticHashTable(tf.lookup.TextFileInitializer(path, tf.string, -2, tf.int64, -1), -1)
    names = {"tensor_names": ["w"], "shape_and_slices": [""]}
    return [
        tf.read_file(path),
        tf.write_file(path, "changed"),
        tf.matching_files(path),
        tf.raw_ops.SaveV2(prefix=os.path.dirname(path) + "/new", tensors=[1.0], **names),
        tf.raw_ops.RestoreV2(prefix=os.path.dirname(path) + "/new", dtypes=[tf.float32], **names),
        tf.data.make_one_shot_iterator(tf.data.TextLineDataset(path)).get_next(),
        table.initializer,
    ]


def test_without_the_flag_each_op_names_it(server, connect, tmp_path):
    with connect(server) as session:
        for fetch in every_use_of(tmp_path / "file"):
            with pytest.raises(errors.FailedPreconditionError, match="--files-dir"):
                session.run(fetch)
    assert not list(tmp_path.iterdir())


def test_files_are_written_and_read_by_relative_and_absolute_paths_and_links_within(remote, folder):
    remote.run(tf.write_file(f"{folder.name}/new/é.bin", b"\0\xff"))
    (folder / "link").symlink_to(folder / "new")

    paths = [f"{folder}/new/é.bin", f"{folder.name}/link/é.bin", f"file://{folder}/x/..//new/./é.bin"]
    assert remote.run([tf.read_file(path) for path in paths]) == [b"\0\xff"] * 3
    assert os.listdir(folder / "new") == ["é.bin"]


def test_no_path_leads_out_of_the_directory(files_server, remote, folder, tmp_path):
    (tmp_path / "private").write_text("kept")
    (folder / "link").symlink_to(tmp_path)
    (folder / "file link").symlink_to(tmp_path / "private")
    (folder / "dangling").symlink_to(tmp_path / "absent")
    relative = os.path.relpath(tmp_path / "private", files_server.directory)
    paths = [tmp_path / "private", tmp_path / "absent", relative, f"{files_server.directory}/{relative}"]
    paths += [folder / "link" / "private", f"{files_server.directory}-twin/file"]

    fetches = [fetch for path in paths for fetch in every_use_of(path)]
    fetches += [*every_use_of(folder / "file link")[:3], *every_use_of(folder / "dangling")[:3]]
    for fetch in fetches:
        with pytest.raises(errors.PermissionDeniedError, match="outside --files-dir"):
            remote.run(fetch)

    assert remote.run(tf.matching_files(f"{folder}/*/*")).tolist() == []
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("private", "kept")]


def test_a_folder_that_turns_into_a_link_meanwhile_is_not_followed(remote, folder, tmp_path, threads):
    (tmp_path / "file").write_text("outside")
    (folder / "real").mkdir()
    (folder / "real" / "file").write_text("inside")
    (folder / "link").symlink_to(tmp_path)
    read = tf.read_file(str(folder / "either" / "file"))

    def attempt():
        try:
            return remote.run(read)
        except (errors.PermissionDeniedError, errors.NotFoundError, errors.FailedPreconditionError):
            return None

    reads = threads.submit(lambda: {attempt() for _ in range(150)})
    while not reads.done():
        for name in ("real", "link"):
            os.rename(folder / name, folder / "either")
            os.rename(folder / "either", folder / name)
    assert reads.result() <= {b"inside", None}


def test_odd_files_and_names_get_errors(remote, folder):
    os.mkfifo(folder / "pipe")
    (folder / "loop").symlink_to(folder / "loop")
    expected = {
        errors.FailedPreconditionError: [folder, folder / "pipe", folder / "pipe" / "below"],
        errors.NotFoundError: [folder / "absent"],
        errors.PermissionDeniedError: [folder / "loop"],
        errors.InvalidArgumentError: ["", "a\0b", "x" * 300, "x/" * 3000, "scheme://bucket/file"],
    }
    for error, paths in expected.items():
        for path in paths:
            with pytest.raises(error):
                remote.run(tf.read_file(str(path)))
    with pytest.raises(errors.FailedPreconditionError):
        remote.run(tf.write_file(str(folder), ""))


def test_patterns_match_as_in_tensorflow(same, folder):
    for name in ["a/1.txt", "a/2.txt", "a/.3.txt", "a/deep/4.txt", "b/1.txt", "b/*.txt", "c"]:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    patterns = ["*", "*/*.txt", "a/?.txt", "[ab]/[!1].txt", "a/[^1].txt", "*/*/*", "c", "absent", "x/*", "*/1.txt"]
    patterns += [r"b/\*.txt", "a/[1"]

    found = same([tf.matching_files(f"{folder}/{pattern}") for pattern in patterns])

    assert [len(each) for each in found[:3]] == [3, 5, 2]
    assert len(same(tf.matching_files([f"{folder}/b/*", f"{folder}/*/1.txt"]))) == 4


def test_what_is_read_is_charged_first_and_refunded(files_server, remote, folder):
    for name, size in [("huge", 2**30), ("large", 60 * 2**20)]:
        with open(folder / name, "wb") as file:
            file.truncate(size)
    large = [tf.read_file(str(folder / "large")) for _ in range(5)]
    for fetch in (
        every_use_of(folder / "huge")[0],
        every_use_of(folder / "huge")[-1],
        tf.raw_ops.Size(input=tf.stack(large)),
    ):
        with pytest.raises(errors.ResourceExhaustedError, match="--max-memory"):
            remote.run(fetch)

    def read_one(count, total):
        return count + 1, total + tf.raw_ops.Size(input=tf.read_file(tf.gather([str(folder / "large")], count * 0)))

    assert remote.run(tf.while_loop(lambda count, _: count < 6, read_one, [0, 0]))[1] == 6


def test_each_of_several_tenants_has_a_folder(start_server, tmp_path):
    server = start_server("--files-dir", tmp_path / "files", "--token-file", write_token_file(tmp_path))
    path = tf.placeholder(tf.string, [], "path")
    tf.write_file(path, "of ada", name="write"), tf.read_file(path, name="read")

    def run(tenant, node, where):
        with ts.connect(server.target, token=TOKENS[tenant]) as session:
            session.extend(tf.get_default_graph().as_graph_def().SerializeToString())
            session.run([], {"path": np.array(str(where).encode(), object)}, targets=[node])

    run("ada", "write", "note")
    assert (tmp_path / "files" / "ada" / "note").read_text() == "of ada"
    run("ada", "read", tmp_path / "files" / "ada" / "note")
    with pytest.raises(ts.errors.NotFound):
        run("bob", "read", "note")
    for where in ("../ada/note", tmp_path / "files" / "ada" / "note"):
        with pytest.raises(ts.errors.PermissionDenied) as refusal:
            run("bob", "read", where)
        assert refusal.value.reason == "OUTSIDE_FILES_DIR"
