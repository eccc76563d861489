"""Tensors survive the trip, and handles name them."""

import gc
import pickle
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

import tensorsession as ts
from tensorsession._protocol.memory import owner_of

DTYPES = [
    *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)),
    *("float16", "float32", "float64", "complex64", "complex128", "bool", ml_dtypes.bfloat16),
]


def random_bits(dtype, shape):
    """Any bit pattern, so NaNs with payloads and signalling NaNs too."""
    dtype = np.dtype(dtype)
    size = int(np.prod(shape)) * dtype.itemsize
    return (
        np.random.default_rng(size)
        .integers(0, 2 if dtype.kind == "b" else 256, size, np.uint8)
        .view(dtype)
        .reshape(shape)
    )


def assert_identical(got, want):
    assert (type(got), got.dtype, got.shape) == (np.ndarray, want.dtype, want.shape)
    assert got.tobytes() == want.tobytes()


def test_every_dtype_and_shape_comes_back_bit_for_bit(session):
    for dtype in DTYPES:
        for shape in [(), (0,), (3, 0, 2), (7, 5), (300, 301), (1,) * 64]:
            array = random_bits(dtype, shape)
            assert_identical(session.get(session.put(array)), array)


@pytest.mark.parametrize("rows", [6, 600, 3000], ids=["inline", "chunks", "file"])
def test_any_layout_goes_in_and_a_writable_array_of_the_callers_own_comes_out(session, rows):
    array = random_bits("float32", (rows, 800))
    for laid_out in (array, array[::2, ::-1], np.asfortranarray(array), np.broadcast_to(array[0], array.shape)):
        assert_identical(session.get(session.put(laid_out)), laid_out)
    assert_identical(session.get(session.put(array.byteswap().view(">f4"))), array)

    argument = array.copy()
    handle = session.put(argument)
    argument[:] = 0
    session.get(handle)[:] = 1
    assert_identical(session.get(handle), array)


def test_strings_keep_their_trailing_nuls(session):
    for strings in ([b"a\0\0", b"", b"\xff\0"], [[b"x" * 200_000 + b"\0"], [b"\0"]], b"\0"):
        got = session.get(session.put(strings))
        assert got.dtype == object and got.tolist() == strings
    assert session.get(session.put(np.array(["é", "b"]))).tolist() == ["é".encode(), b"b"]
    assert session.get(session.put(np.empty((0, 2), object))).shape == (0, 2)


@pytest.mark.parametrize("bad", [[1, [2]], {"a": 1}, None, np.zeros(1, "datetime64[s]"), np.zeros(1, "i4,f4"), 2**70])
def test_what_is_no_tensor_is_refused(session, bad):
    with pytest.raises(ts.errors.InvalidArgument):
        session.put(bad)
    assert session.stats().handles == 0


def test_a_slice_can_be_fetched_alone(session):
    array = random_bits("int32", (400, 30, 100))
    handle = session.put(array)
    for index in (3, -1, np.s_[5:300:7], np.s_[::-1, 4], np.s_[..., 2], np.s_[1, ..., :3], np.s_[9, 9, 9], np.s_[7:2]):
        assert_identical(session.get(handle, index), np.asarray(array[index]))
    with pytest.raises(ts.errors.InvalidArgument, match="index 400 is out of range"):
        session.get(handle, 400)


def test_a_deleted_handle_names_nothing(session):
    handle = session.put(np.ones(10))
    assert (session.stats().held_bytes, handle.shape, handle.dtype) == (80, (10,), np.float64)
    session.delete_session_tensor(handle)
    assert session.stats().held_bytes == 0
    for use in (session.get, session.delete_session_tensor, lambda dead: session.run([dead + 1])):
        with pytest.raises(ts.errors.InvalidArgument, match="deleted") as raised:
            use(handle)
        assert raised.value.reason == "UNKNOWN_HANDLE"
    with handle:  # harmless this way
        pass


def test_a_handle_is_worthless_in_another_session(session, other):
    handle = session.put([1, 2])
    with pytest.raises(ts.errors.InvalidArgument, match="another session"):
        other.delete_session_tensor(handle)
    assert session.get(handle).tolist() == [1, 2]


def test_a_buffer_counts_once_however_many_names_it_has(session):
    first = session.put(np.ones(1000))
    second = session.put(first)
    shared = session.staging_map(shared_name="names")
    shared.put(1, (first, second))
    session.delete_session_tensor(first)
    session.delete_session_tensor(second)
    assert (session.stats().held_bytes, session.stats().session_held_bytes) == (8000, 0)
    assert shared.pop()[1][1].sum() == 1000
    assert session.stats().held_bytes == 0


def test_a_dropped_handle_is_freed_unless_it_was_exported(session, other, wait_until):
    dropped, exported = session.put(np.ones(10)), session.put(np.arange(3, dtype=np.int8))
    name = exported.export()
    session.run([dropped + 1])
    del dropped, exported
    wait_until(lambda: other.stats().held_bytes == 3)  # with no further call on the session

    again = session.handle(name)
    assert (again.dtype, again.shape, session.get(again).tolist()) == (np.int8, (3,), [0, 1, 2])
    del again
    gc.collect()
    assert session.stats().handles == 1


def test_a_with_block_frees_its_handle(session):
    with session.put(np.ones(4)) as handle:
        assert session.get(handle).sum() == 4
    assert session.stats().held_bytes == 0


def test_a_pickled_handle_works_in_a_worker_process(session, transport):
    worker = f"""
import pickle, sys, tensorsession as ts
handle = pickle.load(sys.stdin.buffer)
with ts.connect(handle.target, session_id=handle.session_id, transport={transport!r}) as session:
    print(session.run([ts.ops.sum(handle)]).outputs[0])
"""
    pickled = pickle.dumps(session.put(np.arange(5)))
    assert subprocess.run([sys.executable, "-c", worker], input=pickled, capture_output=True).stdout == b"10\n"
    assert session.stats().handles == 1  # neither the collection here nor the worker's leaving freed it


def test_the_lane_maps_a_large_tensor_however_it_came_to_be_held(session, transport):
    array = random_bits("int32", (1024, 2048))
    put = session.put(array)
    (computed,) = session.run([ts.keep(put.T)]).outputs
    session.delete_session_tensor(put)
    for handle, expected in ((computed, array.T), (computed, array.T), (session.put(array), array)):
        result = session.get(handle)
        assert_identical(result, expected)
        assert getattr(owner_of(result), "sealed", False) == (transport == "local")
    assert session.stats().held_bytes == 2 * array.nbytes


def test_a_tensor_filled_in_shared_memory_is_held_as_it_was_when_put(session):
    with ts.Tensor.allocate("int32", (2**21,), shared=True) as tensor:
        view = tensor.numpy()
        view[:] = 7
        first = session.put(tensor)
        view[:5] = 9
        second = session.put(tensor)
        assert view[:6].tolist() == [9] * 5 + [7]
    assert (session.get(first) == 7).all()
    assert session.get(second)[:6].tolist() == [9] * 5 + [7]
