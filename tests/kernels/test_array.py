"""Array ops, where the conformance cases leave off. The expected values are worked from each op's definition."""

import numpy as np
import pytest
from numpy import nan

from support.graphs import run_op
from tensorsession import errors

F32, I32, I64 = np.float32, np.int32, np.int64
GRID = I32([[1, 2, 3], [4, 5, 6]])
SQUARE = I32([[1, 2, 3], [4, 5, 6], [7, 8, 9]])
WORDS = np.array([b"b", b"a\0", b"b", b""], object)
HUGE = 2**42


def strings(items):
    return np.array(items, object)


@pytest.mark.parametrize(
    ("op", "inputs", "attrs", "expected"),
    [
        ("Reshape", [np.zeros((0, 6), F32), I32([0, -1, 2])], {}, np.zeros((0, 3, 2), F32)),
        ("Empty", [I32([2])], {"dtype": np.dtype(F32)}, F32([0, 0])),
        ("ZerosLike", [WORDS], {}, strings([b""] * 4)),
        ("BroadcastArgs", [I32([3, 1]), I32([2, 1, 0])], {}, I32([2, 3, 0])),
        ("Tile", [strings([b"a", b"b"]), I64([2])], {}, strings([b"a", b"b", b"a", b"b"])),
        ("OneHot", [I32([1, -1, 2]), I32(2), F32(5), F32(0)], {"axis": 0}, F32([[0, 0, 0], [5, 0, 0]])),
        ("ConjugateTranspose", [np.complex64([[1j, 2]]), I32([1, 0])], {}, np.complex64([[-1j], [2]])),
        ("Roll", [GRID, I32([1, -5, 1]), I32([0, 1, -1])], {}, I32([[5, 6, 4], [2, 3, 1]])),
        ("Pad", [strings([b"a"]), I32([[1, 0]])], {}, strings([b"", b"a"])),
        ("MirrorPadGrad", [F32([1, 2, 4, 8, 16]), I32([[1, 1]])], {"mode": "REFLECT"}, F32([2, 21, 8])),
        ("MirrorPadGrad", [F32([1, 2, 4, 8, 16]), I32([[1, 1]])], {"mode": "SYMMETRIC"}, F32([3, 4, 24])),
        ("Diag", [I32([1, 2])], {}, I32([[1, 0], [0, 2]])),
        ("DiagPart", [SQUARE], {}, I32([1, 5, 9])),
        ("MatrixDiag", [I32([[1, 2]])], {}, I32([[[1, 0], [0, 2]]])),
        ("MatrixDiagV3", [I32([1, 2]), I32(1), I32(2), I32(-1), I32(9)], {}, I32([[9, 1, 9], [9, 9, 2]])),
        ("MatrixDiagPartV3", [SQUARE, I32([-1, 1]), I32(0)], {}, I32([[0, 2, 6], [1, 5, 9], [4, 8, 0]])),
        ("MatrixDiagPartV2", [SQUARE, I32([0, 1]), I32(0)], {}, I32([[2, 6, 0], [1, 5, 9]])),
        ("MatrixSetDiag", [GRID, I32([0, 0])], {}, I32([[0, 2, 3], [4, 0, 6]])),
        ("SpaceToBatchND", [GRID, I32([2]), I32([[1, 0]])], {}, I32([[0, 2], [0, 5], [1, 3], [4, 6]])),
        ("BatchToSpaceND", [I32([[0, 2], [0, 5], [1, 3], [4, 6]]), I32([2]), I32([[1, 0]])], {}, GRID),
        (
            "SpaceToDepth",
            [np.arange(8).reshape(1, 2, 4, 1)],
            {"block_size": 2},
            I64([[[[0, 1, 4, 5], [2, 3, 6, 7]]]]),
        ),
        (
            "DepthToSpace",
            [I64([0, 1, 4, 5]).reshape(1, 4, 1, 1)],
            {"block_size": 2, "data_format": "NCHW"},
            I64([[[[0, 1], [4, 5]]]]),
        ),
        ("Concat", [I32(-1), GRID[:, :1], GRID[:, 1:]], {}, GRID),
        ("StridedSlice", [WORDS, I32([1]), I32([2]), I32([1])], {"shrink_axis_mask": 1}, strings(b"a\0")),
        (
            "TensorStridedSliceUpdate",
            [GRID, I32([0, 2]), I32([2, -4]), I32([1, -2]), I32([7, 8])],
            {},
            I32([[8, 2, 7], [8, 5, 7]]),
        ),
        ("Gather", [WORDS, I32(1)], {}, strings(b"a\0")),
        ("GatherV2", [GRID, I32([[2], [0]]), I32(1)], {"batch_dims": 1}, I32([[3], [4]])),
        ("GatherNd", [GRID, I32([[1, 1], [0, 3]])], {"bad_indices_policy": "IGNORE"}, I32([5, 0])),
        ("TensorScatterSub", [GRID, I32([[0, 0], [0, 0]]), I32([1, 2])], {}, I32([[-2, 2, 3], [4, 5, 6]])),
        ("TensorScatterMin", [GRID, I32([[1]]), I32([[5, 5, 5]])], {}, I32([[1, 2, 3], [4, 5, 5]])),
        ("TensorScatterMax", [GRID, I32([[1]]), I32([[5, 5, 5]])], {}, I32([[1, 2, 3], [5, 5, 6]])),
        ("ParallelDynamicStitch", [I32([2]), I32([0, 1]), F32([7]), F32([8, 9])], {}, F32([8, 9, 7])),
        ("SparseToDense", [I32([[0, 1], [1, 0]]), I32([2, 2]), F32(3), F32(1)], {}, F32([[1, 3], [3, 1]])),
        ("InTopK", [F32([[1, 2, 2], [1, nan, 0], [1, 2, 3]]), I32([2, 0, 3])], {"k": 1}, np.bool_([1, 0, 0])),
        ("LowerBound", [F32([[1, 2, 2]]), F32([[2, 9]])], {}, I32([[1, 3]])),
        ("UpperBound", [F32([[1, 2, 2]]), F32([[2, 0]])], {}, I32([[3, 0]])),
    ],
)
def test_result(session, op, inputs, attrs, expected):
    np.testing.assert_array_equal(run_op(session, op, *inputs, **attrs), expected, strict=True)


@pytest.mark.parametrize(
    ("op", "inputs", "expected"),
    [
        ("UniqueWithCounts", [WORDS], [[b"b", b"a\0", b""], [0, 1, 0, 2], [2, 1, 1]]),
        ("UniqueV2", [I32([[5, 1, 5], [2, 2, 2]]), I32([1])], [[[5, 1], [2, 2]], [0, 1, 0]]),
        ("ListDiff", [WORDS, strings([b"", b"a"])], [[b"b", b"a\0", b"b"], [0, 1, 2]]),
        ("TopKV2", [F32([1, 3, nan, 2, 2, 2, 0, 3, 0, 0, 0, 0]), I32(3)], [[3, 3, 2], [1, 7, 3]]),
        ("BroadcastGradientArgs", [I32([1]), I32([1, 1])], [[0, 1], [0, 1]]),
    ],
)
def test_several_results(session, op, inputs, expected):
    assert [output.tolist() for output in run_op(session, op, *inputs, outputs=len(expected))] == expected


@pytest.mark.parametrize(
    ("op", "inputs", "attrs", "message"),
    [
        ("Reshape", [GRID, I32([-2, 3])], {}, "no other negative size"),
        ("Reshape", [GRID, I32([4, -1])], {}, r"6 elements, which cannot take shape \[4, -1\]"),
        ("Reshape", [F32([]), I64([0, 2**62, 4])], {}, "too large to index"),
        ("ExpandDims", [np.zeros((1,) * 64), I32(0)], {}, "65 dimensions"),
        ("Fill", [np.ones(65, I32), F32(0)], {}, "at most 64 numbers"),
        ("ConcatV2", [GRID, F32(GRID), I32(0)], {}, "int32 and float32"),
        ("GatherV2", [GRID, I32([[0, -1]]), I32(0)], {}, r"indices\[0, 1\] is -1, which is not in \[0, 2\)"),
        ("GatherV2", [GRID, F32([0]), I32(0)], {}, "must hold integers"),
        ("TensorScatterUpdate", [GRID, I32([[0, 3]]), I32([1])], {}, r"\[0, 3\], which is outside shape \(2, 3\)"),
        ("StridedSlice", [GRID, I32([-3]), I32([0]), I32([1])], {"shrink_axis_mask": 1}, "index -3 is out of range"),
        ("SparseToDense", [I32([1, 0]), I32([2]), F32(1), F32(0)], {}, "out of order"),
        ("MatrixDiagPartV3", [GRID, I32(3), I32(0)], {}, "no diagonal 3"),
        ("MirrorPad", [F32([1, 2]), I32([[2, 0]])], {"mode": "REFLECT"}, "too small for REFLECT"),
        ("SpaceToBatchND", [GRID, I32([2]), I32([[0, 0]])], {}, "multiples of block_shape"),
    ],
)
def test_bad_input_is_named(session, op, inputs, attrs, message):
    with pytest.raises(errors.InvalidArgument, match=message):
        run_op(session, op, *inputs, **attrs)


@pytest.mark.parametrize(
    ("op", "inputs"),
    [
        ("Fill", [I64([HUGE]), F32(1)]),
        ("Tile", [GRID, I64([HUGE, 1])]),
        ("BroadcastTo", [F32(1), I64([HUGE])]),
        ("Pad", [F32([1]), I64([[0, HUGE]])]),
        ("OneHot", [np.zeros(4096, I32), I32(2**30), F32(1), F32(0)]),
        ("ScatterNd", [I64([[0]]), F32([1]), I64([HUGE])]),
        ("GatherV2", [np.zeros((1, 2**20), np.int8), np.zeros(2**20, I32), I32(0)]),
        ("DynamicStitch", [I32([2**31 - 1]), np.zeros((1, 4096), F32)]),
        ("MatrixDiag", [np.zeros(2**20, F32)]),
        ("StridedSliceGrad", [I64([HUGE]), I64([0]), I64([1]), I64([1]), F32([1])]),
    ],
)
def test_a_result_of_terabytes_is_refused(session, op, inputs):
    with pytest.raises(errors.ResourceExhausted, match="TiB"):
        run_op(session, op, *inputs)


def test_a_large_view_arrives_in_its_own_order(session):
    matrix = np.arange(512 * 600, dtype=F32).reshape(512, 600)

    np.testing.assert_array_equal(run_op(session, "Transpose", matrix, I32([1, 0])), matrix.T)
    np.testing.assert_array_equal(run_op(session, "ReverseV2", matrix, I32([1])), matrix[:, ::-1])
