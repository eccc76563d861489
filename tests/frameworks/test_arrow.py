import numpy as np
import pytest

import tensorsession as ts

pa = pytest.importorskip("pyarrow", reason="needs the interop extra")

CUBE = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
DEEP = np.arange(120, dtype=np.int16).reshape(2, 3, 4, 5)


def permuted(stored, permutation):
    rows = pa.FixedSizeListArray.from_arrays(stored.ravel(), stored[0].size)
    kind = pa.fixed_shape_tensor(rows.type.value_type, stored.shape[1:], permutation=permutation)
    return pa.ExtensionArray.from_storage(kind, rows)


CASES = {
    "tensor": (pa.Tensor.from_numpy(CUBE), CUBE),
    "strided tensor": (pa.Tensor.from_numpy(CUBE.T), CUBE.T),
    "array": (pa.array([1, 2, 3], pa.uint16())[1:], np.array([2, 3], np.uint16)),
    "half": (pa.array(np.ones(2, np.float16)), np.ones(2, np.float16)),
    "bool": (pa.array([True, False]), np.array([True, False])),
    "chunks": (pa.chunked_array([[1], [2, 3]]), np.array([1, 2, 3])),
    "no chunks": (pa.chunked_array([], pa.int32()), np.array([], np.int32)),
    "text": (pa.array(["é", ""]), np.array(["é".encode(), b""], object)),
    "binary": (pa.array([b"a\0\0"]), np.array([b"a\0\0"], object)),
    "dictionary": (pa.array([7, 7, 8]).dictionary_encode(), np.array([7, 7, 8])),
    "fixed lists": (pa.array(CUBE.tolist(), pa.list_(pa.list_(pa.float32(), 4), 3))[1:], CUBE[1:]),
    "tensor column": (pa.chunked_array([pa.FixedShapeTensorArray.from_numpy_ndarray(CUBE)] * 2), np.vstack([CUBE] * 2)),
    "permuted tensor column": (permuted(DEEP, [2, 0, 1]), DEEP.transpose(0, 3, 1, 2)),
}


@pytest.mark.parametrize("case", CASES)
def test_it_goes_in_as_it_is(session, case):
    given, expected = CASES[case]
    np.testing.assert_array_equal(session.get(session.put(given)), expected, strict=True)


def test_a_permuted_column_means_what_arrow_says(session):
    column = permuted(DEEP, [2, 0, 1])
    assert session.put(column).shape == column.to_numpy_ndarray().shape


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (pa.array([1, None]), "1 of its values are null"),
        (pa.array([[1, None]], pa.list_(pa.int32(), 2)), "null"),
        (pa.array([[1], [2, 3]]), "fixed-size list"),
        (pa.array([1], pa.timestamp("s")), "not supported"),
    ],
)
def test_what_is_no_tensor_is_refused(session, given, cause):
    with pytest.raises(ts.errors.InvalidArgument, match=cause):
        session.put(given)


def test_nothing_is_copied_on_either_side(session):
    for given in (pa.Tensor.from_numpy(CUBE), pa.chunked_array([pa.FixedShapeTensorArray.from_numpy_ndarray(CUBE)])):
        assert np.shares_memory(ts.Tensor(given).numpy(), CUBE)
    result = session.get(session.put(CUBE))
    assert np.shares_memory(pa.Tensor.from_numpy(result).to_numpy(), result)
    assert pa.array(result.ravel()).buffers()[1].address == result.ctypes.data


def test_a_table_travels_as_a_dict_of_its_columns(session):
    table = pa.table({"id": [1, 2], "score": pa.array([0.5, 1.5], pa.float32())})
    rows = session.staging_map()
    rows.put(0, dict(zip(table.column_names, table.columns, strict=True)))
    assert pa.table(rows.pop()[1]).select(table.column_names) == table
