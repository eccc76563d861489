"""What is refused, when, and with which words."""

import numpy as np
import pytest

import tensorsession as ts
from support.control_flow import calling, const, function, library_graph, placeholder
from support.graphs import graph, node
from tensorsession_server.engine.support import REFUSED_OPS, supported_ops


@pytest.mark.parametrize(
    ("nodes", "words"),
    [
        ([const("a", 1), const("a", 2)], "'a'.*name already"),
        ([node("a", "Neg", "nowhere")], "'a'.*'nowhere' is not in the graph"),
        ([node("a", "Neg", "b"), node("b", "Neg", "a")], "cycle"),
        ([node("a", "NoOp", "^a")], "cycle"),
        ([node("a", "NextIteration", "b"), node("b", "Neg", "a")], "cycle"),
        ([node("a", "AddV2", "fine")], "'a'.*must be 2, but is 1"),
        ([node("a", "Neg", "fine:1")], "'a'.*output 1 of 'fine'"),
        ([node("a", "Neg", "fine:x")], "not a tensor's name"),
        ([node("a", "Neg", "^fine", "fine")], "must come last"),
        ([node("a:0", "NoOp")], "a name with no"),
    ],
)
def test_a_malformed_graph_is_refused_whole(session, nodes, words):
    with pytest.raises(ts.errors.InvalidArgument, match=words):
        session.extend(graph(const("fine", 1), *nodes))

    session.extend(graph(const("fine", 2)))
    assert session.run(["fine"]).outputs[0] == 2


@pytest.mark.parametrize(
    ("bad", "words"),
    [
        (node("bad", "AddV2", "float", "int"), "input 1.* is int32, but input 0.* is float32"),
        (node("bad", "Neg", "int", T=np.dtype("float32")), "is int32, but attribute T is float32"),
        (node("bad", "LogicalNot", "int"), "is int32, but the op takes bool"),
        (node("bad", "Reshape", "int", "float"), "is float32, but the op takes int32, int64"),
        (node("bad", "Assign", "int", "int"), "must be a reference variable"),
        (node("bad", "Const"), "attribute value is missing"),
        (node("bad", "Const", value=3), "must be a tensor, but is an integer"),
        (node("bad", "BiasAdd", "float", "float", data_format="WHCN"), "'WHCN' is not one of"),
        (node("bad", "Unpack", "int", num=2**40), "attribute num must be from 0"),
        (node("bad", "Switch", "int", "int"), "must be a bool scalar"),
        (node("bad", "Exit", "int"), "not in a loop"),
        (placeholder("bad"), "feed it a float32 tensor"),
    ],
)
def test_a_bad_node_fails_only_the_runs_that_need_it(session, bad, words):
    session.extend(graph(const("float", 1.0), const("int", 1), bad))

    for _ in range(4):  # the later runs are optimized
        with pytest.raises(ts.errors.InvalidArgument, match=f"node 'bad'.*{words}"):
            session.run(["bad"])
    assert session.run(["int"]).outputs[0] == 1


def test_missing_ops_are_listed_together_before_any_node_runs(session):
    inner = function("inner", ["x"], ["deep:output:0"], node("deep", "Frobnicate", "x"))
    nodes = [
        const("one", 1),
        node("count", "VariableV2", dtype=np.dtype("int32")),
        node("set", "Assign", "count", "one", validate_shape=False),
        node("is_set", "IsVariableInitialized", "count"),
        node("file", "ImmutableConst", "set"),
        calling("call", "PartitionedCall", "file", f="inner"),
    ]
    session.extend(library_graph([inner], *nodes))

    with pytest.raises(ts.errors.Unimplemented, match=r"Frobnicate \(node 'call/deep'\), ImmutableConst .*server's"):
        session.run(["call"])
    assert not session.run(["is_set"]).outputs[0]


def test_no_refused_op_has_a_kernel():
    assert {"While", "MatMul"} <= set(supported_ops())
    assert not set(REFUSED_OPS) & set(supported_ops())


def test_any_tensor_can_be_fed(session):
    session.extend(graph(placeholder("x"), node("y", "Neg", "x"), node("z", "Square", "y")))

    outputs = session.run(["z", "y:0"], {"y:0": np.float32(3)}).outputs

    assert [output.tolist() for output in outputs] == [9, 3]


def test_a_feed_is_cast_within_its_kind_and_must_fit_its_shape(session):
    rows = placeholder("rows")
    rows.attr["shape"].shape.dim.add(size=-1)
    rows.attr["shape"].shape.dim.add(size=2)
    session.extend(graph(rows))

    assert session.run(["rows"], {"rows": np.ones((3, 2))}).outputs[0].dtype == np.float32
    with pytest.raises(ts.errors.InvalidArgument, match=r"'rows.* has shape \(2, 3\)"):
        session.run(["rows"], {"rows": np.ones((2, 3))})
    with pytest.raises(ts.errors.InvalidArgument, match=r"'rows.*int64"):
        session.run(["rows"], {"rows": np.ones((3, 2), np.int64)})


def test_a_name_that_is_no_tensor_is_refused(session):
    session.extend(graph(const("one", 1), node("nothing", "NoOp")))

    with pytest.raises(ts.errors.NotFound, match="fetch 'two"):
        session.run(["two"])
    with pytest.raises(ts.errors.InvalidArgument, match="run it as a target"):
        session.run(["nothing"])
    with pytest.raises(ts.errors.InvalidArgument, match="feed 'one:1' names no tensor"):
        session.run(["one"], {"one:1": np.int32(1)})


def test_a_chain_far_longer_than_the_stack_runs(session):
    chain = [node(f"x{place + 1}", "Neg", f"x{place}") for place in range(20_001)]
    session.extend(graph(*reversed(chain), placeholder("x0")))

    assert session.run(["x20001"], {"x0": np.float32(2)}).outputs[0] == -2
