"""Graphs and runs stay within the server's limits, and give back what they were charged."""

import numpy as np
import pytest

import tensorsession as ts
from support.control_flow import const, counted_frame, placeholder
from support.graphs import graph, node
from tensorsession_server.engine.runner import MAX_PLANS

MIB = 1024**2


@pytest.fixture
def limited(start_server):
    flags = "--max-session-memory 64MiB --max-graph-nodes 1000 --max-graph-size 8MiB --max-nesting 1"
    with ts.connect(start_server(*flags.split()).target) as session:
        yield session


def test_a_graph_past_a_limit_is_refused_by_the_flags_name(limited):
    terabyte = const("terabyte", 0.0)
    terabyte.attr["value"].tensor.ClearField("tensor_content")
    terabyte.attr["value"].tensor.tensor_shape.dim.add(size=2**38)
    nested = [*counted_frame("outer", "two", {}), *counted_frame("inner", "outer/i", {})]
    nested[2].input[0] = "inner/i/exit"
    limited.extend(graph(terabyte, const("two", 2), *nested))

    with pytest.raises(ts.errors.ResourceExhausted, match="--max-graph-nodes"):
        limited.extend(graph(*(node(f"n{place}", "NoOp") for place in range(1000))))
    with pytest.raises(ts.errors.ResourceExhausted, match="--max-graph-size"):
        limited.extend(graph(const("large", np.zeros(9 * MIB, np.uint8))))
    with pytest.raises(ts.errors.ResourceExhausted, match=r"'terabyte'.*--max-graph-size"):
        limited.run(["terabyte"])
    with pytest.raises(ts.errors.ResourceExhausted, match="--max-nesting"):
        limited.run(["outer/i/exit"])
    assert limited.run(["two"]).outputs[0] == 2


def test_intermediates_are_charged_only_while_they_live(limited):
    start = [const("shape", np.array([2 * MIB], np.int32)), placeholder("x"), node("c0", "Fill", "shape", "x")]
    chain = [node(f"c{place + 1}", "AddV2", f"c{place}", "x") for place in range(20)]
    all_at_once = node("all", "AddN", *(each.name for each in chain))
    ends = [const("axis", 0), node("last", "Max", "c20", "axis"), node("total", "Max", "all", "axis")]
    terabyte = [const("huge", np.array([2**38])), node("terabyte", "Fill", "huge", "x")]
    limited.extend(graph(*start, *chain, all_at_once, *ends, *terabyte))
    feeds = {"x": np.float32(1)}

    for _ in range(4):  # the later runs are optimized
        assert limited.run(["last"], feeds).outputs[0] == 21
        for fetch in ("total", "terabyte"):
            with pytest.raises(ts.errors.ResourceExhausted, match=r"node .*--max-session-memory"):
                limited.run([fetch], feeds)

    assert limited.get(limited.put(np.ones(60 * MIB, np.uint8))).all()


def test_a_value_that_state_takes_over_is_not_counted_twice(limited):
    nodes = [
        const("shape", np.array([10 * MIB], np.int32)),
        const("one", 1.0),
        node("large", "Fill", "shape", "one"),
        node("keep", "GetSessionHandle", "large"),
    ]
    limited.extend(graph(*nodes))

    limited.run(["keep"])

    assert limited.stats().held_bytes == 40 * MIB


def test_plans_do_not_pile_up(session):
    session.extend(graph(*(const(f"n{place}", place) for place in range(100, 100 + 2 * MAX_PLANS))))
    used = []

    for place in range(100, 100 + 2 * MAX_PLANS):
        assert session.run([f"n{place}", "n100"]).outputs == [place, 100]
        if place % MAX_PLANS == 99:
            used.append(session.stats().used_bytes)

    assert used[1] - used[0] < 100 * MAX_PLANS  # the constants that it decoded, but no plans
