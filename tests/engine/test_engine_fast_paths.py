"""An optimized plan gives what the dataflow executor gives, which is the one that a traced run uses."""

import random

import numpy as np
import pytest

import tensorsession as ts
from support.control_flow import calling, const, counted_frame, function, library_graph, placeholder
from support.graphs import graph, node
from tensorsession_server.engine.execution import WARM_RUNS
from tensorsession_server.engine.fast.blocks import WATCHED_RUNS
from tensorsession_server.kernels.registry import kernels

UFUNC_KERNELS = [kernel for _, kernel in sorted(kernels().items()) if kernel.ufuncs]
DTYPES = sorted({dtype for kernel in UFUNC_KERNELS for dtype in kernel.ufuncs}, key=str)


def outcome(session, fetches, feeds, trace):
    try:
        return session.run(fetches, feeds, trace=trace, timeout=60).outputs
    except ts.errors.InvalidArgument as error:
        return error.reason


def agreed(session, fetches, feeds):
    """The outputs, or the reason for the error."""
    expected = outcome(session, fetches, feeds, trace=True)
    for _ in range(WARM_RUNS + WATCHED_RUNS + 2):
        got = outcome(session, fetches, feeds, trace=False)
        if isinstance(expected, str):
            assert got == expected
            continue
        for fetch, output, wanted in zip(fetches, got, expected, strict=True):
            assert (output.dtype, output.shape) == (wanted.dtype, wanted.shape), fetch
            assert np.array_equal(output, wanted, equal_nan=True), fetch
    return expected


def edge_values(dtype):
    if dtype.kind in "iu":
        return np.array([0, 1, 3, np.iinfo(dtype).min, np.iinfo(dtype).max], dtype)
    return np.array([0, -1.5, 3, np.inf, np.nan]).astype(dtype)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_ufunc_agrees_with_its_kernel(session, dtype):
    values = edge_values(dtype)
    nodes = [
        node(kernel.op, kernel.op, *("x", "y")[: kernel.ufuncs[dtype].nin])
        for kernel in UFUNC_KERNELS
        if dtype in kernel.ufuncs
    ]
    session.extend(graph(placeholder("x", dtype), placeholder("y", dtype), *nodes))

    for x, y in [(values[:, None], values), *zip(values, values[::-1], strict=True), (values[4], values[4])]:
        assert len(agreed(session, [each.name for each in nodes], {"x": x, "y": y})) == len(nodes)


def random_steps(rng, prefix, sources, count):
    """Nodes that read `sources` and each other, with branches among them. Returns them, and their values' names."""
    nodes, values = [], list(sources)
    for place in range(count):
        name, (a, b) = f"{prefix}{place}", rng.choices(values[-4:] + values, k=2)
        op = rng.choice(["AddV2", "Sub", "Mul", "Maximum", "SquaredDifference", "Neg", "Identity", "Const", "Merge"])
        if op == "Const":
            nodes.append(const(name, rng.randrange(-3, 4), f"^{sources[0]}"))
        elif op == "Merge" and rng.random() < 0.3:
            nodes += [
                const(f"{name}/axis", np.zeros(1, np.int32), f"^{sources[0]}"),
                const(f"{name}/flat", np.array([-1], np.int32), f"^{sources[0]}"),
                node(f"{name}/less", "Less", a, b),
                node(f"{name}/list", "Reshape", f"{name}/less", f"{name}/flat"),
                node(f"{name}/any", "Any", f"{name}/list", f"{name}/axis"),
                node(f"{name}/switch", "Switch", a, f"{name}/any"),
                node(f"{name}/then", "Sub", f"{name}/switch:1", b),
                node(name, "Merge", f"{name}/switch:0", f"{name}/then"),
            ]
        else:
            nodes.append(
                node(name, "Neg" if op == "Merge" else op, *(a, b)[: 1 + (op not in ("Neg", "Identity", "Merge"))])
            )
        values.append(name)
    return nodes, values


@pytest.mark.parametrize("seed", range(30))
def test_random_graphs_agree(session, seed):
    rng = random.Random(seed)
    before, outside = random_steps(rng, "before", ["x", "y"], rng.randrange(8))
    body, inside = random_steps(rng, "body", ["loop/i", "loop/a", "loop/b", "loop/c"], rng.randrange(1, 8))
    following = [node(name, "Identity", rng.choice(inside[-3:]), "^loop/i") for name in ("next_a", "next_b")]
    variables = {"a": (rng.choice(outside), "next_a"), "b": (rng.choice(outside), "next_b")}
    loop = counted_frame("loop", "n", variables, {"c": rng.choice(outside)})
    after, last = random_steps(rng, "after", [*outside, "loop/a/exit", "loop/b/exit"], 8)
    inputs = [placeholder(name, "int32") for name in "xyn"]
    session.extend(graph(*inputs, *before, *body, *following, *loop, *after))
    fetches = ["loop/a/exit", last[-1], rng.choice(last)]

    numbers = np.random.default_rng(seed)
    for shapes in [((), ()), ((3,), (3,)), ((2, 1), (3,)), ((2,), (3,)), ((150_000,), ())][: 5 if seed < 5 else 4]:
        x, y = (numbers.integers(-9, 9, shape, np.int32) for shape in shapes)
        expected = agreed(session, fetches, {"x": x, "y": y, "n": np.int32(rng.randrange(5))})
        assert not isinstance(expected, str) or shapes == ((2,), (3,))  # which do not broadcast


@pytest.mark.parametrize(
    ("choice", "expected"),
    [
        (calling("choice", "If", "i", "x", "i", then_branch="plus", else_branch="minus"), 10 + 0 + 1 + 2 + 3),
        (calling("choice", "Case", "i", "x", "i", branches=["plus", "minus", "times"]), (10 + 0 - 1) * 2 * 3),
    ],
    ids=["If", "Case"],
)
def test_a_loop_of_branches_agrees(session, choice, expected):
    ops = {"plus": "AddV2", "minus": "Sub", "times": "Mul"}
    branches = [function(name, ["x", "i"], ["y:z:0"], node("y", op, "x", "i")) for name, op in ops.items()]
    more = function("more", ["i", "x"], ["less:z:0"], const("four", 4), node("less", "Less", "i", "four:output:0"))
    count = [const("one", 1), node("next", "AddV2", "i", "one:output:0")]
    step = function("step", ["i", "x"], ["next:z:0", "choice:output:0"], *count, choice)
    loop = calling("loop", "While", "zero", "x", cond="more", body="step")
    session.extend(library_graph([*branches, more, step], const("zero", 0), placeholder("x", "int32"), loop))

    assert agreed(session, ["loop:1"], {"x": np.int32(10)})[0] == expected
    assert agreed(session, ["loop:1"], {"x": np.full(2, 10, np.int32)})[0].tolist() == [expected] * 2


def test_no_feed_constant_or_fetch_is_written_over(session):
    nodes = [
        placeholder("x"),
        const("ones", np.ones(4, np.float32)),
        node("same", "Identity", "x"),
        node("a", "AddV2", "ones", "same"),
        node("alias", "Identity", "a"),
        node("b", "Neg", "alias"),
        node("c", "Mul", "b", "b"),
        node("d", "Sub", "c", "alias"),
    ]
    session.extend(graph(*nodes))
    held = session.put(np.arange(4, dtype=np.float32))

    outputs = agreed(session, ["b", "d", "ones"], {"x": held})

    assert [output.tolist() for output in outputs] == [[-1, -2, -3, -4], [0, 2, 6, 12], [1] * 4]
    assert session.get(held).tolist() == [0, 1, 2, 3]
