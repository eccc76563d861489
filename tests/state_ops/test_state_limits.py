"""State meets the memory limit with an error, and is left as it was."""

import numpy as np
import pytest

import tensorsession as ts
from support.control_flow import const, counted_frame
from support.graphs import graph, node
from support.state_ops import FLOAT, add, do, read, variable
from tensorsession import errors

MIB = 1024 * 1024


@pytest.fixture
def cramped(start_server):
    with ts.connect(start_server("--max-memory", "32MiB").target) as session:
        yield session


def test_a_refused_update_leaves_every_slot_as_it_was(cramped):
    ones = add(cramped, "Fill", np.int32([9 * MIB // 4]), 1.0)
    weights = variable(cramped, ones)
    accumulator = variable(cramped, add(cramped, "Neg", add(cramped, "ReadVariableOp", weights)))
    held = cramped.stats().held_bytes

    with pytest.raises(errors.ResourceExhausted, match="max-memory"):
        do(cramped, "ResourceApplyMomentum", weights, accumulator, 1.0, ones, 0.5)

    assert cramped.stats().held_bytes == held == 18 * MIB
    assert (read(cramped, weights).min(), read(cramped, accumulator).max()) == (1, -1)


@pytest.mark.parametrize("collection", ["list", "stack", "queue"])
def test_a_loop_that_keeps_appending_meets_the_limit(cramped, collection):
    empty, append = {
        "list": (node("empty", "EmptyTensorList", "any", "any", element_dtype=FLOAT), "TensorListPushBack"),
        "stack": (node("empty", "StackV2", "any", elem_type=FLOAT), "StackPushV2"),
        "queue": (node("empty", "FIFOQueueV2", component_types=[FLOAT]), "QueueEnqueueV2"),
    }[collection]
    following = ["append"] if collection == "list" else ["loop/items", "^append"]
    cramped.extend(
        graph(
            const("steps", 20_000),
            const("any", -1),
            const("row", np.ones(4096, np.float32)),
            empty,
            node("position", "Cast", "loop/i", DstT=FLOAT),
            node("fresh", "Mul", "loop/row", "position"),
            node("append", append, "loop/items", "fresh"),
            node("following", "Identity", *following),
            *counted_frame("loop", "steps", {"items": ("empty", "following")}, {"row": "row"}),
        )
    )
    with pytest.raises(errors.ResourceExhausted, match="max-memory"):
        cramped.run([], targets=["loop/items/exit"])
