"""`tensorsession check`, on files that TensorFlow wrote."""

import json

import pytest
from click.testing import CliRunner
from google.protobuf import json_format

from support.control_flow import calling, function, library_graph
from support.graphs import const, graph, node
from support.servers import run_cli
from tensorsession_server.cli import main

tf = pytest.importorskip("tensorflow").compat.v1


@pytest.fixture
def check(tmp_path):
    """Gives the exit status and the output, for a file's content or its path."""

    def run(model, *flags):
        if isinstance(model, bytes):
            (tmp_path / "model").write_bytes(model)
            model = tmp_path / "model"
        result = CliRunner().invoke(main, ["check", str(model), *flags], catch_exceptions=False)
        return result.exit_code, result.output

    return run


@pytest.fixture
def model(fresh_graph):
    """It has variables, functions and a loop's gradient. Node `files` needs a file, a refused op and a missing one."""
    x = tf.placeholder(tf.float32, [None], name="x")
    weight = tf.Variable(2.0)
    y = tf.while_loop(lambda y: tf.reduce_sum(y) < 100, lambda y: y * weight, [x])[0]
    tf.identity(tf.gradients(y, weight)[0], name="slope")

    def outside():
        return tf.raw_ops.DecodeProtoV2(
            bytes=tf.read_file("é"), message_type="M", field_names=[], output_types=[]
        ).sizes

    tf.py_func(abs, [tf.function(outside)()], tf.int32, name="files")
    return fresh_graph.as_graph_def(add_shapes=True)


@pytest.mark.parametrize(
    "save",
    [
        lambda model: model.SerializeToString(),
        lambda model: str(model).encode(),
        lambda model: ("# é\n" + str(model)).replace("\n", "\r\n").encode("utf-8-sig"),
        lambda model: json_format.MessageToJson(model).encode(),
        lambda _: tf.train.export_meta_graph().SerializeToString(),
        lambda _: str(tf.train.export_meta_graph()).encode(),
    ],
    ids=["binary", "text", "bom-crlf", "json", "meta", "meta-text"],
)
def test_each_form_of_file_is_read(check, model, save):
    status, output = check(save(model), "--json")

    report = json.loads(output)
    assert (status, report["can_run"], report["faults"]) == (1, False, [])
    assert [(op["op"], op["refused"]) for op in report["unsupported_ops"]] == [
        ("DecodeProtoV2", False),
        ("PyFunc", True),
    ]
    assert [op["op"] for op in report["file_ops"]] == ["ReadFile"]


@pytest.mark.parametrize("as_text", [False, True])
def test_a_saved_model_is_read_and_fetch_leaves_its_saver_out(check, model, tmp_path, as_text):
    builder = tf.saved_model.Builder(str(tmp_path / "saved"))
    with tf.Session() as local:
        local.run(tf.global_variables_initializer())
        builder.add_meta_graph_and_variables(local, ["serve"])
    builder.save(as_text)

    status, output = check(tmp_path / "saved")
    assert status == 1
    assert "needs a server with --files-dir: RestoreV2 (node 'save/RestoreV2')" in output
    assert check(tmp_path / "saved", "--fetch", "slope:0") == (0, f"{tmp_path / 'saved'} can run\n")
    assert check(tmp_path / "saved", "--fetch", "slope", "--fetch", "files")[0] == 1
    assert check(tmp_path / "saved", "--fetch", "nowhere") == (
        2,
        "Error: --fetch: the graph has no node named 'nowhere'\n",
    )


def test_faults_and_ops_are_reported_together(tmp_path):
    recursive = function("again", ["x"], ["y:output:0"], calling("y", "PartitionedCall", "x", f="again"))
    nodes = [const("a", 1), const("a", 2), node("dangling", "Neg", "nowhere"), node("short", "AddV2", "a")]
    nodes += [node("attribute", "BiasAdd", "a", "a", data_format="WHCN"), node("odd", "Odd\x1b[2J")]
    nodes += [calling("call", "PartitionedCall", "a", f="again"), node("code", "PyFunc")]
    (tmp_path / "bad.pb").write_bytes(library_graph([recursive], *nodes))

    ran = run_cli("check", tmp_path / "bad.pb")

    assert (ran.returncode, ran.stderr) == (1, "")
    for words in ("name already", "'nowhere'", "must be 2", "WHCN", "recursive", r"missing: Odd\x1b", "client's code"):
        assert ran.stdout.count(words) == 1, ran.stdout


def test_a_cycle_is_a_fault(check):
    status, output = check(graph(node("a", "Neg", "b"), node("b", "Neg", "a")))

    assert status == 1
    assert "cycle" in output


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "no nodes"),
        (b'model_checkpoint_path: "model.ckpt"\n', "no nodes"),
        (graph(const("a", 1))[:-3], "cut short"),
        (b'node {\n  name: "a"\n  op: 3\n}', "3:7"),
        (b"node { attr { value { func { " * 2000, "does not parse"),
        (b"{ nodes", "does not parse"),
        (b"\x89HDF\r\n\x1a\n", "Keras"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
    ids=range(8),
)
def test_a_file_that_is_no_graph_gets_one_line(check, content, words):
    status, output = check(content)

    assert (status, output.count("\n")) == (2, 1)
    assert words in output


def test_a_wrong_path_gets_one_line(check, tmp_path):
    assert check(tmp_path / "absent") == (2, f"Error: cannot read {tmp_path / 'absent'}: No such file or directory\n")
    assert "no saved_model.pb" in check(tmp_path)[1]
