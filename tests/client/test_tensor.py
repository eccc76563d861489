"""`ts.Tensor`. Its round trips of every dtype are in tests/behaviour/test_tensors.py."""

import array
import gc
import mmap

import numpy as np
import pytest

import tensorsession as ts
from tensorsession import errors
from tensorsession._protocol.dtypes import BFLOAT16

MAKERS = {
    "allocate": lambda: ts.Tensor.allocate("float32", [2, 2], 16),
    "shared": lambda: ts.Tensor.allocate("float32", [1024, 1024], shared=True),
    "new": lambda: ts.Tensor.new("float32", [2, 2], bytearray(16)),
    "wrapped": lambda: ts.Tensor(np.zeros((2, 2), np.float32)).with_deallocator(),
}
VIEWS = {
    "numpy": lambda tensor: tensor.numpy(),
    "asarray": np.asarray,
    "dlpack": np.from_dlpack,
    "slice": lambda tensor: tensor.numpy().T[:1],
    "buffer": lambda tensor: np.asarray(memoryview(tensor.numpy())),
    "tensor": lambda tensor: ts.Tensor(tensor).numpy(),
}


@pytest.mark.parametrize("view_of", VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_a_view_shares_the_memory_and_keeps_it_past_delete(make, view_of):
    calls = []
    tensor = make().with_deallocator(lambda: calls.append("freed"))
    view = view_of(tensor)
    tensor.numpy()[0, 0] = 5
    tensor.delete()
    gc.collect(0)
    assert (view[0, 0], calls, tensor.deleted) == (5, [], True)
    del view
    assert calls == ["freed"]
    tensor.delete()
    del tensor
    assert calls == ["freed"]


def test_a_with_block_deletes_and_a_deleted_tensor_refuses_every_use(session):
    with ts.Tensor.new("int32", [2], [1, 2]) as tensor:
        assert session.get(session.put(tensor)).tolist() == [1, 2]
    assert (tensor.dtype, tensor.shape, tensor.nbytes) == (np.int32, (2,), 8)
    for use in (ts.Tensor.numpy, ts.Tensor.with_deallocator, np.asarray, np.from_dlpack, session.put):
        with pytest.raises(errors.FailedPrecondition, match="deleted"):
            use(tensor)


def test_a_tensor_with_no_deallocator_is_not_deleted():
    source = np.arange(3)
    with ts.Tensor(source) as tensor:
        source[0] = 9
    assert tensor.numpy().tolist() == [9, 1, 2]


def test_a_dropped_tensor_runs_its_deallocator_though_the_source_lives():
    source, calls = np.arange(3), []
    ts.Tensor(source).with_deallocator(lambda: calls.append("freed"))
    assert calls == ["freed"]


def test_a_deallocator_can_close_the_buffer_that_the_tensor_was_made_over():
    mapped = mmap.mmap(-1, 16)
    with ts.Tensor.new("float32", [4], mapped).with_deallocator(mapped.close) as tensor:
        tensor.numpy()[0] = 1
        assert mapped[:4] == np.float32(1).tobytes()
    assert mapped.closed


@pytest.mark.parametrize("dtype", [bool, "uint64", "float16", BFLOAT16, "complex128", "string"])
@pytest.mark.parametrize("dims", [[], [0, 2], [2, 3]])
def test_allocate_gives_zeros_that_can_be_sent(session, dtype, dims):
    tensor = ts.Tensor.allocate(dtype, dims)
    back = session.get(session.put(tensor))
    assert (back.dtype, back.shape) == (tensor.dtype, tuple(dims))
    assert (back == (b"" if dtype == "string" else 0)).all()


def test_new_takes_bytes_buffers_arrays_and_lists():
    source = np.int16([1, 2, 3, 4])
    for data in (source.tobytes(), array.array("h", source), source, source.astype(">i8"), [[1, 2], [3, 4]]):
        assert ts.Tensor.new("int16", (2, 2), data).numpy().tolist() == [[1, 2], [3, 4]]
    assert np.shares_memory(ts.Tensor.new("int16", (2, 2), source).numpy(), source)
    assert not ts.Tensor.new("int16", [4], source.tobytes()).numpy().flags.writeable
    assert ts.Tensor.new("string", [2], [b"a\0", "b"]).numpy().tolist() == [b"a\0", b"b"]


def test_a_strided_array_is_viewed_as_it_lies():
    source = np.arange(12).astype(BFLOAT16).reshape(3, 4)[::-1, ::2]
    view = ts.Tensor(source).numpy()
    assert (view.dtype, view.strides, view.tobytes()) == (BFLOAT16, source.strides, source.tobytes())


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: ts.Tensor.allocate("float32", [2], 7), "8 bytes"),
        (lambda: ts.Tensor.allocate("float32", [-1]), "dims"),
        (lambda: ts.Tensor.allocate("float32", 3), "dims"),
        (lambda: ts.Tensor.allocate("float32", [2**62, 2**62]), "too large"),
        (lambda: ts.Tensor.allocate("datetime64", [1]), "not supported"),
        (lambda: ts.Tensor.allocate("variant", [1]), "variant"),
        (lambda: ts.Tensor.new("float32", [2], b"123"), "8 bytes"),
        (lambda: ts.Tensor.new("float32", [2], [1, 2, 3]), "2 elements"),
        (lambda: ts.Tensor.new("float32", [1], None), "buffer"),
        (lambda: ts.Tensor.new("int8", [1], [1.5]), "cast"),
    ],
)
def test_a_slip_is_named(make, cause):
    with pytest.raises(errors.InvalidArgument, match=cause):
        make()


@pytest.mark.parametrize("dtype", ["bfloat16", "string"])
def test_what_dlpack_cannot_carry_says_what_to_use(dtype):
    with pytest.raises(BufferError, match=r"numpy\(\)"):
        np.from_dlpack(ts.Tensor.allocate(dtype, [1]))


def test_a_large_results_memory_is_reused_only_when_its_last_view_has_gone(server):
    size = 32 * 2**20
    with ts.connect(server.target, transport="stream") as session:
        ones, twos = (session.put(np.full(size, value, np.uint8)) for value in (1, 2))
        view = session.get(ones)[::4096]
        other = session.get(twos)
        address = other.ctypes.data
        assert (view == 1).all() and (other == 2).all()

        del other
        again = session.get(ones)

        assert again.ctypes.data == address and (again == 1).all() and (view == 1).all()
