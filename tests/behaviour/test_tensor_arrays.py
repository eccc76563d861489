"""TensorArrays made through the API."""

import numpy as np
import pytest

import tensorsession as ts

FLOW = np.float32(0)


def test_elements_go_in_and_out_singly_and_together(session):
    array = session.tensor_array("float32", size=0, dynamic_size=True, clear_after_read=False)
    array.write(0, [1, 2])
    array.write(1, session.put(np.float32([3, 4])))
    array.scatter([3, 2], np.array([[7.0, 8], [5, 6]]))
    assert (array.size(), array.read(2).tolist(), array.read(2).dtype) == (4, [5, 6], np.float32)
    assert array.gather([3, 0]).tolist() == [[7, 8], [1, 2]]
    assert array.stack().tolist() == [[1, 2], [3, 4], [5, 6], [7, 8]]

    pieces = session.tensor_array("int64", 3)
    pieces.split(np.arange(6), [1, 0, 5])
    assert pieces.concat().tolist() == [0, 1, 2, 3, 4, 5]


def test_a_read_frees_its_element_by_default(session):
    array = session.tensor_array("float64", 1)
    array.write(0, np.ones(100_000))
    assert session.stats().held_bytes == 800_000
    assert array.read(0).sum() == 100_000
    assert session.stats().held_bytes == 0
    with pytest.raises(ts.errors.InvalidArgument, match="clear_after_read"):
        array.read(0)


def test_a_refused_write_changes_nothing(session):
    array = session.tensor_array("int32", 2, element_shape=(None,))
    array.write(0, [1])
    for indices, value in (([1, 0], [[2], [3]]), ([1, 2], [[2], [3]]), ([1], [5]), ([1], [[0.5]])):
        with pytest.raises(ts.errors.InvalidArgument):
            array.scatter(indices, value)
    array.write(1, [9])
    assert array.stack().tolist() == [[1], [9]]


def test_a_gradient_array_adds_up_and_closes_on_its_own(session):
    forward = session.tensor_array("float32", 2, element_shape=())
    forward.gradient().write(0, 1.5)
    gradient = forward.gradient()
    gradient.write(0, 2)
    session.tensor_array_close(forward)
    assert gradient.stack().tolist() == [3.5, 0]
    session.tensor_array_close(gradient)
    assert session.stats().tensor_arrays == 0


def test_a_closed_array_is_freed_and_refuses_every_use(session):
    with session.tensor_array("float64", 1) as array:
        array.write(0, np.ones(10))
        session.tensor_array_close(array)
        assert session.stats().held_bytes == 0
        for use in (array.size, array.stack, array.gradient, lambda: session.tensor_array_close(array)):
            with pytest.raises(ts.errors.InvalidArgument, match="closed") as raised:
                use()
            assert raised.value.reason == "TENSOR_ARRAY_CLOSED"


def test_a_dropped_array_is_freed(session):
    session.tensor_array("float64", 1).write(0, np.ones(10))
    assert (session.stats().held_bytes, session.stats().tensor_arrays) == (0, 0)


def test_a_close_in_the_middle_of_a_run_frees_the_memory_there(session):
    array = session.tensor_array("float64", 2)
    array.scatter([0, 1], np.ones((2, 1000)))
    size = ts.ops.raw("TensorArraySizeV3", array, FLOW, dtype="int32")
    closed = ts.ops.raw("TensorArrayCloseV3", array, after=[size])
    result = session.run([ts.ops.raw("Neg", size, after=[closed])], trace=True)
    held = {each.op: each.held_bytes for each in ts.RunMetadata.parse(result.metadata).nodes}
    assert (result.outputs[0], held["TensorArraySizeV3"], held["TensorArrayCloseV3"], held["Neg"]) == (-2, 16000, 0, 0)
    with pytest.raises(ts.errors.InvalidArgument, match="closed"):
        array.size()
