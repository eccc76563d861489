"""Reductions, segments, sequences and matrix products, where the conformance cases leave off."""

import numpy as np
import pytest
from ml_dtypes import bfloat16
from numpy import nan

from support.graphs import run_op
from tensorsession import errors

F32, I8, I32 = np.float32, np.int8, np.int32
ROWS = F32([[1, 2], [3, 4], [5, 6]])
LARGEST = np.finfo(F32).max
HUGE = np.int64(2**42)


def numbers(*shape):
    return np.random.default_rng(shape).integers(-9, 9, shape).astype(np.float64)


@pytest.mark.parametrize(
    ("op", "inputs", "expected"),
    [
        ("Sum", [I8([100, 100]), I32(0)], I8(-56)),
        ("Mean", [I8([-100, -100, -99]), I32(0)], I8(-99)),
        ("EuclideanNorm", [np.complex64([3j, 4]), I32(0)], np.complex64(5)),
        ("ArgMax", [F32([1, nan, 3, 3]), I32(0)], np.int64(2)),
        ("CumulativeLogsumexp", [F32([-np.inf, 1000, 0]), I32(0)], F32([-np.inf, 1000, 1000])),
        ("SegmentProd", [ROWS, I32([0, 2, 2])], F32([[1, 2], [1, 1], [15, 24]])),
        ("SegmentMin", [ROWS, I32([0, 2, 2])], F32([[1, 2], [0, 0], [3, 4]])),
        ("SegmentSumV2", [ROWS, I32([0, 0, 0]), I32(2)], F32([[9, 12], [0, 0]])),
        ("UnsortedSegmentMin", [ROWS, I32([1, -1, 1]), I32(2)], F32([[LARGEST, LARGEST], [1, 2]])),
        ("UnsortedSegmentProd", [ROWS, I32([[0, 1], [1, 0], [0, 0]]), I32(2)], F32([120, 6])),
        ("SparseSegmentSum", [ROWS, I32([2, 0, 0]), I32([0, 0, 2])], F32([[6, 8], [0, 0], [1, 2]])),
        ("SparseSegmentMeanWithNumSegments", [ROWS, I32([2, 0]), I32([0, 0]), I32(2)], F32([[3, 4], [0, 0]])),
        ("SparseSegmentSqrtN", [ROWS, I32([0, 0, 1, 2]), I32([0, 0, 0, 0])], F32([[5, 7]])),
        ("SparseSegmentMeanGrad", [ROWS, I32([1, 0, 1]), I32([0, 0, 2]), I32(2)], F32([[0.5, 1], [5.5, 7]])),
        ("Bincount", [I32([1, 1, 0, 9]), I32(3), I32([])], I32([1, 2, 0])),
        ("Bincount", [I32([1, 1, 0]), I32(2), F32([0.5, 2, 4])], F32([4, 2.5])),
        ("DenseBincount", [I32([[0, 0], [1, 2]]), I32(2), I32([])], I32([[2, 0], [0, 1]])),
        ("Range", [I32(-(2**31)), I32(2**31 - 1), I32(2**30)], I32([-(2**31), -(2**30), 0, 2**30])),
        ("LinSpace", [F32(1), F32(0), I32(5)], F32([1, 0.75, 0.5, 0.25, 0])),
        ("LinSpace", [F32(1), F32(0), I32(1)], F32([1])),
        ("BatchMatMul", [I8([[[100, 100]]]), I8([[[1], [2]]])], I8([[[44]]])),
    ],
)
def test_values_and_dtypes(session, op, inputs, expected):
    np.testing.assert_array_equal(run_op(session, op, *inputs), expected, strict=True)


@pytest.mark.parametrize(
    ("op", "operands"),
    [
        ("Sum", [I32(0)]),
        ("Cumsum", [I32(0)]),
        ("SegmentSum", [np.zeros(1024, I32)]),
        ("NumpyMatMul", [np.ones(1024, bfloat16)]),
    ],
)
def test_sums_of_bfloat16_do_not_stall(session, op, operands):
    result = run_op(session, op, np.ones(1024, bfloat16), *operands)
    assert (result.dtype, result.ravel()[-1]) == (bfloat16, 1024)


def test_a_sparse_segment_gradient_can_list_only_the_rows_it_touches(session):
    rows, indices = run_op(session, "SparseSegmentSumGradV2", ROWS, I32([7, 2, 7]), I32([0, 0, 2]), I32(9), outputs=2)
    assert (rows.tolist(), indices.tolist()) == ([[1, 2], [6, 8]], [2, 7])


def test_a_bincount_can_mark_presence(session):
    assert run_op(session, "DenseBincount", I32([2, 2, 0]), I32(3), I32([]), binary_output=True).tolist() == [1, 0, 1]


def test_small_integers_can_multiply_into_a_wider_type(session):
    product = run_op(session, "BatchMatMulV3", np.uint8([[200, 200]]), I8([[-100], [1]]), Tout=np.dtype(I32))
    np.testing.assert_array_equal(product, I32([[-19800]]), strict=True)


@pytest.mark.parametrize("left", [(3,), (2, 3), (0, 3), (4, 1, 2, 3), (300, 1, 200, 3)])
@pytest.mark.parametrize("right", [(3,), (3, 2), (5, 3, 1)])
def test_numpy_matmul_follows_numpy(session, left, right):
    x, y = numbers(*left), numbers(*right)
    np.testing.assert_array_equal(run_op(session, "NumpyMatMul", x, y), x @ y, strict=True)


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("abc,cde->abde", [(2, 3, 4), (4, 5, 2)]),
        ("aecd,abcd->acbe", [(2, 3, 4, 5), (2, 6, 4, 5)]),
        ("...ij,...jk->k...i", [(4, 1, 2, 3), (5, 3, 2)]),
        ("iij,k->kj", [(3, 3, 2), (4,)]),
        ("iji->", [(3, 2, 3)]),
        (",i->i", [(), (3,)]),
        ("ij,jk->ik", [(2, 0), (0, 3)]),
    ],
)
def test_einsum_follows_numpy(session, equation, shapes):
    operands = [numbers(*shape) for shape in shapes]
    result = run_op(session, "Einsum", *operands, equation=equation)
    np.testing.assert_array_equal(result, np.einsum(equation, *operands), strict=True)


def test_einsum_puts_a_repeated_output_label_on_the_diagonal(session):
    assert run_op(session, "Einsum", ROWS, equation="ij->jj").tolist() == [[9, 0], [0, 12]]


@pytest.mark.parametrize(
    ("op", "inputs", "attrs", "message"),
    [
        ("Sum", [ROWS, I32([1, -1])], {}, "twice"),
        ("ArgMin", [np.ones((0, 2)), I32(0)], {}, r"axis 0 of shape \(0, 2\) is empty"),
        ("SegmentSum", [ROWS, I32([0, 2, 1])], {}, "2 comes before 1"),
        ("UnsortedSegmentSum", [ROWS, I32([0, 5, 1]), I32(2)], {}, r"holds 5, which is outside \[0, 2\)"),
        ("SparseSegmentSum", [ROWS, I32([-1]), I32([0])], {}, "indices holds -1"),
        ("Bincount", [I32([-4]), I32(2), I32([])], {}, "one is -4"),
        ("Range", [I32(0), I32(5), I32(0)], {}, "steps of 0 do not lead from 0 to 5"),
        ("Range", [F32(0), F32(np.inf), F32(1)], {}, "too many steps"),
        ("MatMul", [ROWS, ROWS], {}, "2 columns meet 3 rows"),
        ("NumpyMatMul", [F32(1), ROWS], {}, r"\(\) and \(3, 2\) have no matrix product"),
        ("Einsum", [ROWS, ROWS], {"equation": "ij,jk->ik"}, "'j' has size 2 in one place and 3"),
        ("Einsum", [ROWS], {"equation": "ij"}, "not an equation"),
        ("Einsum", [ROWS], {"equation": "ij->k"}, "subscript that no input has"),
    ],
)
def test_bad_input_names_its_cause(session, op, inputs, attrs, message):
    with pytest.raises(errors.InvalidArgument, match=message):
        run_op(session, op, *inputs, **attrs)


@pytest.mark.parametrize(
    ("op", "inputs", "attrs"),
    [
        ("Sum", [np.ones((0, HUGE), F32), I32(0)], {}),
        ("SegmentSum", [F32([1]), np.array([HUGE])], {}),
        ("UnsortedSegmentMax", [F32([1]), I32([0]), HUGE], {}),
        ("DenseBincount", [np.int64([0]), HUGE, F32([])], {}),
        ("Range", [np.int64(0), HUGE, np.int64(1)], {}),
        ("LinSpace", [F32(0), F32(1), HUGE], {}),
        ("MatMul", [np.ones((2**21, 0), F32), np.ones((0, 2**21), F32)], {}),
        ("MatMul", [np.ones((2**21, 1), I8), np.ones((1, 2**21), I8)], {}),
        ("Einsum", [np.ones(2**11, F32)], {"equation": "i->iiii"}),
    ],
)
def test_a_result_too_large_for_memory_is_refused(session, op, inputs, attrs):
    with pytest.raises(errors.ResourceExhausted, match="TiB"):
        run_op(session, op, *inputs, **attrs)
