"""TensorArrays, stacks, TensorLists and Optionals in graphs."""

import numpy as np
import pytest

from support.control_flow import const, counted_frame
from support.graphs import graph, node
from support.state_ops import FLOAT, INT32, add, do, fetch
from tensorsession import errors
from tensorsession._protocol.dtypes import RESOURCE
from tensorsession.v1 import graph_pb2

F32, I32 = np.float32, np.int32
LARGEST = 2**31 - 1


def test_what_a_run_leaves_in_an_array_or_a_stack_is_freed_with_it(session):
    before = session.stats().held_bytes
    array = add(session, "TensorArrayV3", LARGEST, dtype=FLOAT)
    written = add(session, "TensorArrayWriteV3", array, LARGEST - 1, F32([1, 2]), f"{array}:1")
    gradient = add(session, "TensorArrayGradV3", array, written, source="loss")
    do(session, "TensorArrayWriteV3", gradient, LARGEST - 1, F32([3, 4]), written)
    do(session, "StackPushV2", add(session, "StackV2", -1, elem_type=FLOAT), F32([5]))

    assert fetch(session, "TensorArrayReadV3", array, LARGEST - 1, written) == [1, 2]
    assert session.stats().held_bytes == before


def test_an_array_handle_names_nothing_in_a_later_run(session):
    queue = add(session, "FIFOQueueV2", component_types=[RESOURCE])
    do(session, "QueueEnqueueV2", queue, add(session, "TensorArrayV3", 1, dtype=FLOAT))
    with pytest.raises(errors.NotFound, match="ended with the run"):
        do(session, "TensorArraySizeV3", add(session, "QueueDequeueV2", queue, component_types=[RESOURCE]), 0.0)


@pytest.mark.parametrize("generation", ["", "V2"])
def test_the_older_array_ops_work_by_name(session, generation):
    array = add(session, f"TensorArray{generation}", 2, dtype=FLOAT)
    written = add(session, f"TensorArrayScatter{generation}", array, I32([1, 0]), F32([5, 6]), 0.0)
    assert fetch(session, f"TensorArrayGather{generation}", array, I32([0, 1]), written) == [6, 5]

    closed = add(session, f"TensorArrayClose{generation}", array, f"^{written}")
    with pytest.raises(errors.InvalidArgument) as raised:
        fetch(session, f"TensorArrayRead{generation}", array, 0, written, f"^{closed}")
    assert raised.value.reason == "TENSOR_ARRAY_CLOSED"


def test_the_older_array_ops_are_gone_from_newer_graphs(session):
    nodes = [const("size", 1), node("array", "TensorArrayV2", "size", dtype=FLOAT)]
    session.extend(graph_pb2.GraphDef(node=nodes, versions={"producer": 26}).SerializeToString())
    with pytest.raises(errors.Unimplemented, match="TensorArrayV3"):
        session.run(["array:0"])


def test_a_list_is_sparse_and_immutable(session):
    empty = add(session, "TensorListReserve", I32([1]), LARGEST, element_dtype=FLOAT)
    changed = add(session, "TensorListSetItem", empty, LARGEST - 1, F32([7]))
    indices = I32([0, LARGEST - 1])
    assert fetch(session, "TensorListGather", changed, indices, -1) == [[0], [7]]
    assert fetch(session, "TensorListGather", empty, indices, -1, f"^{changed}") == [[0], [0]]
    with pytest.raises(errors.ResourceExhausted):
        fetch(session, "TensorListStack", changed, -1)


def test_a_long_loop_appends_to_a_list(session):
    session.extend(
        graph(
            const("steps", 10_000),
            const("unknown", -1),
            node("empty", "EmptyTensorList", "unknown", "unknown", element_dtype=INT32),
            node("push", "TensorListPushBack", "loop/list", "loop/i"),
            *counted_frame("loop", "steps", {"list": ("empty", "push")}),
        )
    )
    assert fetch(session, "TensorListStack", "loop/list/exit", -1) == list(range(10_000))


def test_a_list_that_shrinks_forgets_what_was_cut_off(session):
    items = add(session, "TensorListFromTensor", np.arange(1, 100, dtype=I32), -1)
    regrown = add(session, "TensorListResize", add(session, "TensorListResize", items, 2), 40)
    assert fetch(session, "TensorListStack", regrown, -1) == [1, 2] + [0] * 38


def test_a_batch_of_lists_is_pushed_to_and_joined(session):
    lists = [add(session, "TensorListScatterV2", I32([value]), I32([1]), -1, 2) for value in (3, 4)]
    batch = add(session, "Pack", *lists)
    joined = add(session, "TensorListConcatLists", add(session, "TensorListPushBackBatch", batch, I32([8, 9])), batch)
    second = f"{add(session, 'Unpack', joined, num=2)}:1"
    assert fetch(session, "TensorListStack", second, -1) == [0, 4, 9, 0, 4]


def test_an_empty_optional_has_no_value_and_no_sum_with_a_full_one(session):
    empty, full = add(session, "OptionalNone"), add(session, "OptionalFromValue", 1.0)
    assert [fetch(session, "OptionalHasValue", optional) for optional in (empty, full)] == [False, True]
    with pytest.raises(errors.InvalidArgument, match="both are empty"):
        do(session, "AddN", empty, full)
