"""Branches, loops, functions, blocked ops and traces."""

import numpy as np
import pytest

import tensorsession as ts
from support.control_flow import (
    calling,
    const,
    counted_frame,
    frame,
    function,
    library_graph,
    placeholder,
    summing_frame,
    summing_while,
)
from support.graphs import graph, node
from tensorsession.v1 import run_metadata_pb2

INT32 = np.dtype("int32")
either_executor = pytest.mark.parametrize("trace", [False, True])


def node_stats(result):
    return run_metadata_pb2.RunMetadata.FromString(result.metadata).step_stats.dev_stats[0].node_stats


def queue():
    return node("queue", "FIFOQueueV2", component_types=[INT32])


def dequeue(name, *inputs):
    return node(name, "QueueDequeueV2", *inputs, component_types=[INT32])


@either_executor
def test_a_dead_or_in_loop_tensor_cannot_be_fetched(session, trace):
    session.extend(graph(*summing_frame(), const("yes", True), node("switch", "Switch", "zero", "yes")))

    assert session.run(["switch:1"], trace=trace).outputs[0] == 0
    with pytest.raises(ts.errors.InvalidArgument, match="'switch:0' has no value"):
        session.run(["switch:0"], trace=trace)
    with pytest.raises(ts.errors.InvalidArgument, match="'sum' is inside loop 'loop'"):
        session.run(["sum"], {"n": np.int32(3)}, trace=trace)


@either_executor
def test_nested_frames(session, trace):
    inner = counted_frame("inner", "outer/i", {"total": ("outer/total", "sum")})
    outer = counted_frame("outer", "n", {"total": ("zero", "inner/total/exit")})
    add = node("sum", "AddV2", "inner/total", "inner/i")
    session.extend(graph(placeholder("n", "int32"), const("zero", 0), add, *inner, *outer))

    for n in (0, 1, 30):
        total = session.run(["outer/total/exit"], {"n": np.int32(n)}, trace=trace).outputs[0]
        assert total == sum(j for i in range(n) for j in range(i))


@either_executor
def test_a_loop_on_a_branch_that_is_not_taken_does_not_run(session, trace):
    nodes = [
        placeholder("take", "bool"),
        const("five", 5),
        node("switch", "Switch", "five", "take"),
        node("limit", "Identity", "switch:1"),
        node("doubled", "AddV2", "loop/x", "loop/x"),
        *counted_frame("loop", "limit", {"x": ("limit", "doubled")}),
        node("merge", "Merge", "switch:0", "loop/x/exit"),
    ]
    session.extend(graph(*nodes))

    for take, expected in ((True, [160, 1]), (False, [5, 0])):
        outputs = session.run(["merge:0", "merge:1"], {"take": np.bool_(take)}, trace=trace).outputs
        assert [output.tolist() for output in outputs] == expected


@either_executor
@pytest.mark.parametrize("kind", ["frame", "While"])
def test_a_loop_that_never_ends_meets_its_deadline_and_others_go_on(session, kind, trace):
    if kind == "frame":
        wiring = frame("loop", {"x": ("yes", "loop/x")}, "loop/x/merge")
        session.extend(graph(const("yes", True), *wiring, node("end", "Identity", "loop/x/exit")))
    else:
        loop = calling("end", "While", "yes", cond="same", body="same")
        session.extend(library_graph([function("same", ["x"], ["x"])], const("yes", True), loop))

    with pytest.raises(ts.errors.DeadlineExceeded):
        session.run(["end"], trace=trace, timeout=0.1)
    assert session.run(["yes"], timeout=10).outputs[0]


def test_a_blocked_op_does_not_stop_the_op_that_releases_it(session):
    nodes = [queue(), dequeue("taken", "queue"), placeholder("x", "int32"), node("late", "Neg", "x")]
    session.extend(graph(*nodes, node("put", "QueueEnqueueV2", "queue", "late")))

    for x in range(5):
        assert session.run(["taken"], {"x": np.int32(x)}, targets=["put"], timeout=10).outputs[0] == -x


def test_a_blocked_iteration_does_not_stop_the_next(session):
    nodes = [
        queue(),
        const("two", 2),
        node("is_last", "Equal", "loop/i", "loop/one"),
        node("switch", "Switch", "loop/queue", "is_last"),
        dequeue("taken", "switch:0"),
        node("put", "QueueEnqueueV2", "switch:1", "loop/step"),
        node("nothing", "Sub", "loop/i", "loop/i", "^put"),
        node("term", "Merge", "taken", "nothing"),
        node("sum", "AddV2", "loop/total", "term"),
        *counted_frame("loop", "two", {"total": ("two", "sum")}, {"queue": "queue"}),
    ]
    session.extend(graph(*nodes))

    assert session.run(["loop/total/exit"], timeout=10).outputs[0] == 4


def test_a_run_that_fails_or_times_out_leaves_no_waiter(session):
    nodes = [queue(), dequeue("first", "queue"), dequeue("second", "queue"), const("no", False), const("seven", 7)]
    later = [node("late", "Identity", "no"), node("check", "Assert", "late", "seven")]
    session.extend(graph(*nodes, *later, node("put", "QueueEnqueueV2", "queue", "seven")))

    for _ in range(4):
        with pytest.raises(ts.errors.InvalidArgument, match=r"assertion failed: \[7\]"):
            session.run(["first"], targets=["check"], timeout=10)
        for fetches in (["first"], ["first", "second"]):
            with pytest.raises(ts.errors.DeadlineExceeded):
                session.run(fetches, timeout=0.02)

    session.run([], targets=["put"])
    assert session.run(["first"], timeout=10).outputs[0] == 7


def test_a_reference_is_read_when_its_consumer_runs(session):
    nodes = [
        node("v", "VariableV2", dtype=INT32),
        placeholder("x", "int32"),
        node("set", "Assign", "v", "x", validate_shape=False),
        node("after", "Neg", "v", "^set"),
    ]
    session.extend(graph(*nodes))

    assert [session.run(["after"], {"x": np.int32(x)}).outputs[0] for x in range(4)] == [0, -1, -2, -3]


def test_each_call_site_keeps_its_own_state(session):
    shape = const("shape", np.array([4], np.int32))
    random = node("random", "RandomUniform", "shape:output:0", dtype=np.dtype("float32"), seed=1, seed2=2)
    draw = function("draw", [], ["random:output:0"], shape, random)
    session.extend(library_graph([draw], node("a", "draw"), calling("b", "StatefulPartitionedCall", f="draw")))

    first, second = (session.run(["a"]).outputs[0].tolist() for _ in range(2))

    assert first != second
    assert session.run(["b"]).outputs[0].tolist() == first


def test_a_function_gets_its_callers_attributes(session):
    cast = node("cast", "Cast", "x")
    cast.attr["DstT"].placeholder = "to"
    convert = function("convert", ["x"], ["cast:y:0"], cast)
    session.extend(library_graph([convert], const("x", 2.5), node("y", "convert", "x", to=INT32)))

    (y,) = session.run(["y"]).outputs

    assert (y.dtype, y.tolist()) == (INT32, 2)


def forwarding(name, callee, calls=1):
    nodes = [node(f"call{place}", callee, f"call{place - 1}:result0:0" if place else "x") for place in range(calls)]
    return function(name, ["x"], [f"call{calls - 1}:result0:0"], *nodes)


@pytest.mark.parametrize(
    ("functions", "error", "words"),
    [
        ([], ts.errors.NotFound, "'f0' is not in the graph's library"),
        ([forwarding("f0", "f1"), forwarding("f1", "f0")], ts.errors.InvalidArgument, "'f0' is recursive"),
        ([function("f0", ["x", "y"], ["x"])], ts.errors.InvalidArgument, "arguments of function 'f0' must be 1"),
        ([function("f0", ["x"], ["y"])], ts.errors.InvalidArgument, "returns 'y', which is not in its body"),
        (
            [*(forwarding(f"f{depth}", f"f{depth + 1}") for depth in range(64)), function("f64", ["x"], ["x"])],
            ts.errors.ResourceExhausted,
            "--max-nesting",
        ),
        (
            [
                *(forwarding(f"f{depth}", f"f{depth + 1}", calls=2) for depth in range(40)),
                function("f40", ["x"], ["x"], queue()),
            ],
            ts.errors.ResourceExhausted,
            "calls expand",
        ),
    ],
)
def test_a_call_that_cannot_be_made_is_refused(session, functions, error, words):
    session.extend(library_graph(functions, const("x", 1), calling("y", "PartitionedCall", "x", f="f0")))

    with pytest.raises(error, match=words):
        session.run(["y"])


@either_executor
def test_calls_may_nest_up_to_the_limit(session, trace):
    functions = [forwarding(f"f{depth}", f"f{depth + 1}") for depth in range(63)]
    last = function("f63", ["x"], ["minus:y:0"], node("minus", "Neg", "x"))
    session.extend(library_graph([*functions, last], placeholder("x"), node("y", "f0", "x")))

    assert [session.run(["y"], {"x": np.float32(x)}, trace=trace).outputs[0] for x in range(4)] == [0, -1, -2, -3]


def test_past_the_deepest_nesting_the_error_does_not_advise_a_higher_limit(start_server):
    functions = [*(forwarding(f"f{depth}", f"f{depth + 1}") for depth in range(100)), function("f100", ["x"], ["x"])]
    with ts.connect(start_server("--max-nesting", 500).target) as session:
        session.extend(library_graph(functions, const("x", 1), node("over", "f0", "x"), node("at", "f1", "x")))

        with pytest.raises(ts.errors.ResourceExhausted, match=r"over 100 deep.*can allow no more"):
            session.run(["over"])
        assert session.run(["at"]).outputs == [1]


def test_calls_that_double_at_each_level_meet_their_deadline(session):
    functions = [forwarding(f"f{depth}", f"f{depth + 1}", calls=2) for depth in range(50)]
    session.extend(library_graph([*functions, function("f50", ["x"], ["x"])], const("x", 1), node("y", "f0", "x")))

    with pytest.raises(ts.errors.DeadlineExceeded):
        session.run(["y"], timeout=0.2)


def test_a_trace_shows_a_close_in_the_middle_of_a_run(session):
    nodes = [
        const("one", 1),
        const("zero", 0),
        placeholder("row"),
        node("array", "TensorArrayV3", "one", dtype=np.dtype("float32")),
        node("write", "TensorArrayWriteV3", "array", "zero", "row", "array:1"),
        node("close", "TensorArrayCloseV3", "array", "^write"),
        node("after", "Neg", "row", "^close"),
    ]
    session.extend(graph(*nodes))

    result = session.run(["after"], {"row": np.ones(1000, np.float32)}, trace=True)

    stats = {entry.node_name: entry for entry in node_stats(result)}
    assert (stats["write"].held_bytes, stats["close"].held_bytes) == (4000, 0)
    assert stats["after"].timeline_label == "after = Neg(row)"
    assert stats["after"].output[0].tensor_description.allocation_description.requested_bytes == 4000


def test_the_trace_of_a_long_loop_is_bounded_and_names_every_node(session):
    session.extend(summing_while())

    result = session.run(["loop:1"], {"n": np.int32(4000)}, trace=True)

    names = [entry.node_name for entry in node_stats(result)]
    assert result.outputs[0] == sum(range(4000))
    assert len(names) == 10_001
    assert set(names) == {"zero", "loop", "loop/cond/less", "loop/body/one", "loop/body/next", "loop/body/sum"}
