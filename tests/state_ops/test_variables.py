"""Variables and optimizers: sharing, concurrent updates, the ledger, and the ops that the conformance cases omit."""

import numpy as np
import pytest

import tensorsession as ts
from support.graphs import shape
from support.state_ops import FLOAT, INT32, add, do, fetch, read, unique_name, variable
from tensorsession import errors

F32, I32 = np.float32, np.int32


def test_a_variable_outlives_its_session_and_is_shared_by_container(server, session):
    name = unique_name()
    with ts.connect(server.target) as maker:
        variable(maker, F32([1, 2]), name)

    assert read(session, add(session, "VarHandleOp", shared_name=name)).tolist() == [1, 2]
    with pytest.raises(errors.FailedPrecondition, match="uninitialized"):
        read(session, add(session, "VarHandleOp", shared_name=name, container="elsewhere"))


def test_the_ledger_follows_a_variable_until_it_is_destroyed(session):
    before = session.stats().held_bytes
    handle = variable(session, np.zeros(1000, F32))
    do(session, "AssignAddVariableOp", handle, np.ones(1000, F32))
    assert session.stats().held_bytes == before + 4000

    do(session, "DestroyResourceOp", handle)

    assert session.stats().held_bytes == before
    with pytest.raises(errors.NotFound):
        do(session, "DestroyResourceOp", handle, ignore_lookup_error=False)


def test_concurrent_large_updates_lose_nothing(session, threads):
    table = np.zeros((40_000, 32), F32)
    handle = variable(session, table)
    updates = [
        add(session, "AssignAddVariableOp", handle, table + 1),
        add(session, "ResourceApplyGradientDescent", handle, -1.0, table + 1),
        add(session, "ResourceScatterAdd", handle, np.arange(1000, dtype=I32), 1.0),
        add(session, "ResourceScatterAdd", handle, I32([0]), 1.0),
    ]

    def repeat(update):
        for _ in range(15):
            session.run([], targets=[update])

    for done in [threads.submit(repeat, update) for update in updates]:
        done.result(timeout=60)

    table += 30
    table[:1000] += 15
    table[0] += 15
    np.testing.assert_array_equal(read(session, handle), table)


@pytest.mark.parametrize("rows", [1, 1500])
def test_a_sparse_update_never_changes_a_value_that_was_read(session, rows):
    handle = variable(session, np.zeros((100_000, 4), F32))
    queue = add(session, "FIFOQueueV2", component_types=[FLOAT])
    scatter = add(session, "ResourceScatterAdd", handle, np.arange(rows, dtype=I32) // 2 * 3, 1.0)
    step = min(rows, 2)
    for _ in range(2):
        session.run([], targets=[scatter])
    do(session, "QueueEnqueueV2", queue, add(session, "ReadVariableOp", handle))

    for _ in range(2):
        session.run([], targets=[scatter])

    assert fetch(session, "QueueDequeueV2", queue, component_types=[FLOAT])[0] == [2 * step] * 4
    now = read(session, handle)
    assert (now[0, 0], now[1, 0], now.sum()) == (4 * step, 0, 16 * rows)


def test_a_refused_scatter_changes_no_row(session):
    handle = variable(session, F32([1, 2, 3]))
    do(session, "ResourceScatterAdd", handle, I32([0]), 1.0)
    with pytest.raises(errors.InvalidArgument, match=r"indices\[1\] is 3"):
        do(session, "ResourceScatterUpdate", handle, I32([0, 3]), F32([9, 9]))
    with pytest.raises(errors.InvalidArgument, match="holds 0"):
        do(session, "ResourceScatterDiv", handle, I32([0, 1]), F32([2, 0]))
    assert read(session, handle).tolist() == [2, 2, 3]


def test_integer_scatter_division_truncates_at_each_turn(session):
    handle = variable(session, I32([-15, 15]))
    do(session, "ResourceScatterDiv", handle, I32([0, 1, 0]), I32([2, -4, 2]))
    assert read(session, handle).tolist() == [-3, -3]


def test_points_and_slices_of_a_variable(session):
    handle = variable(session, np.zeros((2, 3), F32))
    do(session, "ResourceScatterNdAdd", handle, I32([[0, 1], [0, 1]]), F32([2, 3]))
    do(session, "ResourceStridedSliceAssign", handle, I32([1, 0]), I32([2, 3]), I32([1, 2]), 7.0)
    assert read(session, handle).tolist() == [[0, 5, 0], [7, 0, 7]]
    assert fetch(session, "ResourceGatherNd", handle, I32([[1, 2], [0, 1]])) == [7, 5]
    assert fetch(session, "ResourceGather", handle, I32([1, 0]), batch_dims=1) == [5, 7]


def test_a_counter_stops_at_its_limit(session):
    counter = add(session, "VariableV2", dtype=INT32, shape=shape(()))
    do(session, "Assign", counter, 0)
    assert [fetch(session, "CountUpTo", counter, limit=2) for _ in range(2)] == [0, 1]
    with pytest.raises(errors.OutOfRange, match="limit of 2"):
        fetch(session, "CountUpTo", counter, limit=2)


def test_a_temporary_variable_ends_with_its_run(session):
    before = session.stats().held_bytes
    scratch = add(session, "TemporaryVariable", dtype=FLOAT, shape=shape((2,)), var_name="scratch")
    added = add(session, "AssignAdd", scratch, F32([1, 2]))
    session.run([], targets=[added])
    assert fetch(session, "DestroyTemporaryVariable", added, var_name="scratch") == [1, 2]
    assert session.stats().held_bytes == before


# One step from var = 1 and slots of 0.5, with a gradient (None) of 2. The results are worked by hand.
@pytest.mark.parametrize(
    ("name", "slots", "operands", "attributes", "expected"),
    [
        ("KerasMomentum", 1, [0.5, None, 0.5], {}, 0.25),
        ("KerasMomentum", 1, [0.5, None, 0.5], {"use_nesterov": True}, -0.375),
        ("AdagradV2", 1, [0.5, 1.0, None], {}, 1 - 1 / (4.5**0.5 + 1)),
        ("Adam", 2, [0.5, 0.75, 1.0, 0.5, 0.5, 0.5, None], {"use_nesterov": True}, 1 - 1.625 / 2),
        ("AdamWithAmsgrad", 3, [0.5, 0.75, 1.0, 0.5, 0.5, 0.5, None], {}, 1 - 1.25 / 2),
        ("CenteredRMSProp", 3, [1.0, 0.5, 0.5, 0.3125, None], {}, 1 - (0.25 + 2)),
        ("Adadelta", 2, [1.0, 0.5, 1.75, None], {}, 1 - 1.5 / 2 * 2),
    ],
)
def test_an_optimizer_step(session, name, slots, operands, attributes, expected):
    handles = [variable(session, F32([1])), *(variable(session, F32([0.5])) for _ in range(slots))]
    operands = [F32([2]) if operand is None else operand for operand in operands]
    do(session, f"ResourceApply{name}", *handles, *operands, **attributes)
    assert read(session, handles[0]).item() == pytest.approx(expected)


def test_a_sparse_optimizer_steps_a_repeated_row_twice(session):
    weights, accumulator = variable(session, F32([0, 0])), variable(session, F32([0, 0]))
    do(session, "ResourceSparseApplyMomentum", weights, accumulator, 1.0, F32([1, 5, 2]), I32([0, 1, 0]), 0.5)
    assert read(session, accumulator).tolist() == [2.5, 5]
    assert read(session, weights).tolist() == [-3.5, -5]
