"""`Session.run`."""

import json

import numpy as np
import pytest

import tensorsession as ts
from support.graphs import const, graph, node

FLOAT = np.dtype("float32")


def test_outputs_come_in_fetch_order_and_kept_ones_stay(session):
    x = ts.placeholder("float32", (None, 2), name="x")
    y = x @ session.put(np.eye(2, dtype=np.float32) * 3)
    result = session.run([y, ts.keep(y), x, y + 1], {x: [[1, 2]]})
    value, kept, fed, more = result.outputs
    assert (value.tolist(), fed.tolist(), more.tolist(), result.metadata) == ([[3, 6]], [[1, 2]], [[4, 7]], b"")
    assert session.run([y], {"x:0": kept}).outputs[0].tolist() == [[9, 18]]


def test_only_what_is_needed_runs(session):
    session.extend(graph(node("unfed", "Placeholder", dtype=FLOAT), node("odd", "NoSuchOp"), const("two", 2.0)))
    assert session.run(["two:0"]).outputs[0] == 2
    with pytest.raises(ts.errors.InvalidArgument, match="unfed"):
        session.run(["unfed"])
    with pytest.raises(ts.errors.Unimplemented, match="NoSuchOp"):
        session.run([], targets=["odd"])
    with pytest.raises(ts.errors.NotFound, match="missing"):
        session.run(["missing:0"])


def test_an_expression_built_again_adds_no_nodes(session):
    weights, counts = session.put(np.zeros(100, np.float32)), []
    for step in range(4):
        x = ts.placeholder("float32")
        (weights,) = session.run([ts.keep(weights + x * 2 + np.full(100, float(step)))], {x: 1}).outputs
        counts.append(session.stats().graph_nodes)
    assert session.get(weights).tolist() == [14] * 100
    assert len(set(counts)) == 1 and session.stats().handles == 1


def test_a_feed_is_cast_within_its_kind_and_checked_for_shape(session):
    session.extend(graph(node("raw", "Placeholder", dtype=FLOAT)))
    x = ts.placeholder("int32", (2,), name="x")
    assert session.run(["raw"], {"raw": np.ones(1)}).outputs[0].dtype == np.float32
    assert session.run([x], {x: session.put(np.array([1, 2]))}).outputs[0].dtype == np.int32
    for bad, cause in ((np.ones(2), "float64"), ([1, 2**40], "does not fit"), ([1, 2, 3], "shape")):
        with pytest.raises(ts.errors.InvalidArgument, match=cause):
            session.run([x + 1], {x: bad})


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ([const("one", 5.0)], "one"),
        ([node("b", "Neg", "nowhere")], "nowhere"),
        ([node("b", "Neg", "c"), node("c", "Neg", "b")], "cycle"),
    ],
)
def test_an_invalid_graph_is_refused_whole(session, bad, cause):
    session.extend(graph(const("one", 1.0)))
    with pytest.raises(ts.errors.InvalidArgument, match=cause):
        session.extend(graph(const("fine", 2.0), *bad))
    assert session.stats().graph_nodes == 1
    session.extend(graph(const("fine", 3.0)))
    assert session.run(["one", "fine"]).outputs == [1, 3]


def test_a_trace_has_each_nodes_time_and_output_size(session):
    x = ts.placeholder("float32")
    y = ts.ops.identity(ts.ops.exp(x), name="y")
    result = session.run([y], {x: np.zeros((5, 2))}, trace=True)
    trace = ts.RunMetadata.parse(result.metadata)
    (exp,) = [each for each in trace.nodes if each.op == "Exp"]
    assert isinstance(result.metadata, bytes) and exp.output_bytes == (40,) and exp.duration_ns > 0
    spans = [event for event in json.loads(trace.timeline())["traceEvents"] if event["ph"] == "X"]
    assert [(span["name"], span["dur"]) for span in spans if span["cat"] == "Exp"] == [
        (exp.name, exp.duration_ns / 1000)
    ]
    assert session.run(["y:0"], {x: 0.0}).outputs[0] == 1


def test_a_run_that_passes_its_deadline_takes_nothing(session):
    pop = ts.ops.raw("MapUnstage", np.int64(1), np.int32([0]), attrs={"dtypes": [FLOAT], "shared_name": "late"})
    with pytest.raises(ts.errors.DeadlineExceeded):
        session.run([pop], timeout=0.05)
    session.staging_map(shared_name="late").put(1, np.float32(4))
    assert session.run([pop], timeout=30).outputs[0] == 4


def test_a_failed_run_makes_no_handle(session):
    x = ts.placeholder("int32")
    with pytest.raises(ts.errors.InvalidArgument):
        session.run([ts.keep(x + 1), x // 0], {x: 1})
    assert session.stats().handles == 0


def test_handle_ops_and_calls_act_on_the_same_handles(session):
    text, resource = (ts.ops.raw(op, np.arange(3.0)) for op in ("GetSessionHandle", "GetSessionHandleV2"))
    by_text, by_resource = session.run([text, resource]).outputs
    assert session.get(session.handle(by_text)).tolist() == session.get(by_resource).tolist() == [0, 1, 2]

    name = session.put([7]).export()
    assert session.run([ts.ops.raw("GetSessionTensor", name, attrs={"dtype": np.int64})]).outputs[0].tolist() == [7]
    session.run([], targets=[ts.ops.raw("DeleteSessionTensor", name)])
    assert session.stats().handles == 2


def test_threads_share_a_session(session, threads):
    x = ts.placeholder("int64", name="x")

    def work(thread):
        return [int(session.run([x * thread + 1], {x: step}).outputs[0]) for step in range(40)]

    assert list(threads.map(work, range(8))) == [[step * thread + 1 for step in range(40)] for thread in range(8)]
