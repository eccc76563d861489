"""Elementwise ops and casts, where the conformance cases leave off."""

import cmath
import math
from statistics import NormalDist

import numpy as np
import pytest
from ml_dtypes import bfloat16
from numpy import inf, nan

from support.graphs import run_op
from tensorsession import errors

F32, I8, I32 = np.float32, np.int8, np.int32


@pytest.mark.parametrize("op", ["Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Cosh", "Sinh", "Tan"])
def test_trigonometric_and_hyperbolic_functions(session, op):
    points = [0.25 + 0.5j, -1.5 + 0.125j]
    expected = [getattr(cmath, op.lower())(point) for point in points]
    np.testing.assert_allclose(run_op(session, op, np.array(points)), expected, rtol=1e-14)


@pytest.mark.parametrize(
    ("op", "inputs", "expected"),
    [
        ("Rint", [F32([0.5, 1.5, -2.5])], F32([0, 2, -2])),
        ("Round", [np.int64([2**62 + 1])], np.int64([2**62 + 1])),
        ("Inv", [F32([4, 0])], F32([0.25, inf])),
        ("Div", [I32([7, -7, -(2**31)]), I32([2, 2, -1])], I32([3, -3, -(2**31)])),
        ("TruncateDiv", [F32([7, -7]), F32(2)], F32([3, -3])),
        ("Mod", [I32([7, -7]), I32(4)], I32([3, -3])),
        ("TruncateMod", [F32([7.5, -7.5]), F32(-4)], F32([3.5, -3.5])),
        ("Mul", [I8([100]), I8(3)], I8([44])),
        ("MulNoNan", [F32([inf, nan, 2]), F32([0, 0, 3])], F32([0, 0, 6])),
        ("Xdivy", [F32([0, 1]), F32([0, 4])], F32([0, 0.25])),
        ("Xlogy", [F32([0, 2]), F32(0)], F32([0, -inf])),
        ("Xlog1py", [F32([0, 2]), F32(-1)], F32([0, -inf])),
        ("Atan2", [np.float64([0, 1]), np.float64([-1, 0])], np.float64([math.pi, math.pi / 2])),
        ("NextAfter", [F32(1), F32(2)], F32(1 + 2**-23)),
        ("Complex", [F32([1, 2]), F32(inf)], np.complex64([complex(1, inf), complex(2, inf)])),
        ("Real", [np.complex64([3 + 4j])], F32([3])),
        ("Imag", [np.complex64([3 + 4j])], F32([4])),
        ("Conj", [np.complex64([3 + 4j])], np.complex64([3 - 4j])),
        ("ComplexAbs", [np.complex64([3 + 4j])], F32([5])),
        ("Angle", [np.complex128([-1])], np.float64([math.pi])),
        ("BitwiseAnd", [I8([12]), I8([10])], I8([8])),
        ("BitwiseOr", [I8([12]), I8([10])], I8([14])),
        ("BitwiseXor", [I8([12]), I8([10])], I8([6])),
        ("Invert", [np.uint8([1])], np.uint8([254])),
        ("PopulationCount", [I8([-1, 5])], np.uint8([8, 2])),
        ("LeftShift", [I8(1), I8([-3, 2, 100])], I8([1, 4, -128])),
        ("RightShift", [I8(-64), I8([2, 100])], I8([-16, -1])),
        ("ApproximateEqual", [F32([1, 1]), F32([1.000001, 1.1])], np.array([True, False])),
        ("ClipByValue", [F32([-5, 0.5, 5, nan]), F32(0), F32([1, 1, 2, 1])], F32([0, 0.5, 2, nan])),
        ("ClipByValue", [np.complex64([5 - 5j]), np.complex64(0), np.complex64(1 + 1j)], np.complex64([1])),
        ("InvGrad", [F32([2, inf]), F32([3, 0])], F32([-12, 0])),
        ("ReciprocalGrad", [np.complex64([1 + 1j]), np.complex64([1])], np.complex64([2j])),
        ("TanhGrad", [np.complex64([1 + 1j]), np.complex64([1])], np.complex64([1 - 2j])),
    ],
)
def test_values_and_dtypes(session, op, inputs, expected):
    np.testing.assert_array_equal(run_op(session, op, *inputs), expected, strict=True)


def test_adding_strings_joins_them(session):
    joined = run_op(session, "AddV2", np.array([[b"a\0"], [b""]], object), np.array([b"x", b"\0"], object))
    assert joined.tolist() == [[b"a\0x", b"a\0\0"], [b"x", b"\0"]]


def test_add_n_of_bfloat16_does_not_stall(session):
    assert run_op(session, "AddN", np.array(256, bfloat16), *[np.array(1, bfloat16)] * 8) == 264


@pytest.mark.parametrize(("op", "expected"), [("Equal", False), ("NotEqual", True)])
def test_equality_can_accept_incompatible_shapes(session, op, expected):
    assert run_op(session, op, np.ones(2), np.ones(3), incompatible_shape_error=False).tolist() is expected


@pytest.mark.parametrize(
    ("op", "reference", "points"),
    [
        ("Erf", math.erf, np.append(np.linspace(-7, 7, 20_001), [1e-300, inf, -inf, nan])),
        ("Erfc", math.erfc, np.append(np.linspace(-6, 26, 20_001), [40, inf, -inf, nan])),
        ("Ndtri", NormalDist().inv_cdf, np.append(np.linspace(0.001, 0.999, 500), np.logspace(-300, -1, 500))),
        ("Lgamma", math.lgamma, np.append(np.logspace(-300, 300, 600), [0.7, 1, 1.4, 2, 2.6, 9.9, -0.5, -20.3, inf])),
    ],
)
def test_special_functions_are_accurate_in_float64(session, op, reference, points):
    np.testing.assert_allclose(run_op(session, op, points), [reference(point) for point in points], rtol=1e-13)


@pytest.mark.parametrize(
    ("op", "points", "expected"),
    [
        ("Lgamma", [0, -3, 1 + 2**-50, 2 - 2**-50], [inf, inf, -np.euler_gamma / 2**50, (np.euler_gamma - 1) / 2**50]),
        ("Digamma", [0, -2, 1, -0.5], [-inf, nan, -np.euler_gamma, 2 - np.euler_gamma - math.log(4)]),
        ("Erfinv", [-1, 0, math.erf(0.3), math.erf(1.2), 1.5], [-inf, 0, 0.3, 1.2, nan]),
    ],
)
def test_special_functions_at_poles_and_roots(session, op, points, expected):
    np.testing.assert_allclose(run_op(session, op, np.array(points)), expected, rtol=1e-13)


@pytest.mark.parametrize(
    ("value", "truncate", "expected"),
    [
        (F32([1.99, -1.99]), False, np.array([1.9921875, -1.9921875], bfloat16)),
        (F32([1.99, -1.99]), True, np.array([1.984375, -1.984375], bfloat16)),
        (np.float64(1 - 2**-30), True, F32(1 - 2**-24)),
        (np.array([300, -1.5], bfloat16), False, np.uint8([44, 255])),
        (F32([5e9] * 20), False, np.uint32([705032704] * 20)),
        (np.complex64([1j, 2]), False, np.array([False, True])),
    ],
)
def test_cast(session, value, truncate, expected):
    result = run_op(session, "Cast", value, DstT=expected.dtype, Truncate=truncate)
    assert (result.dtype, result.tolist()) == (expected.dtype, expected.tolist())


def test_bitcast_adds_and_consumes_a_dimension(session):
    pieces = run_op(session, "Bitcast", F32([1, -2]), type=np.dtype("uint8"))
    assert pieces.tolist() == [[0, 0, 0x80, 0x3F], [0, 0, 0, 0xC0]]
    assert run_op(session, "Bitcast", pieces, type=np.dtype("float32")).tolist() == [1, -2]


@pytest.mark.parametrize(
    ("op", "inputs", "attrs", "message"),
    [
        ("Sub", [np.ones((2, 3)), np.ones(2)], {}, r"\(2, 3\) and \(2,\) do not broadcast"),
        ("Div", [I32([1, 2]), I32([1, 0])], {}, "division by zero"),
        ("TruncateMod", [I32(1), I32(0)], {}, "division by zero"),
        ("Pow", [I32(2), I32([1, -3])], {}, "negative power, such as -3"),
        ("AddN", [np.ones(2), np.ones(1)], {}, r"input 1 has shape \(1,\)"),
        ("Select", [np.ones(3, bool), np.ones((2, 3)), np.ones((2, 3))], {}, r"condition has shape \(3,\)"),
        ("ClipByValue", [np.ones(3), np.ones(1), np.ones(())], {}, r"bound has shape \(1,\)"),
        ("CheckNumerics", [F32([1, nan, inf])], {"message": "loss"}, "'loss'.*Inf and NaN"),
        ("Bitcast", [I8([1, 2, 3])], {"type": np.dtype("int32")}, "last dimension of 4"),
    ],
)
def test_bad_input_names_its_cause(session, op, inputs, attrs, message):
    with pytest.raises(errors.InvalidArgument, match=message):
        run_op(session, op, *inputs, **attrs)


@pytest.mark.parametrize("op", ["AddV2", "Equal", "SelectV2"])
def test_a_broadcast_too_large_for_memory_is_refused(session, op):
    column, row = np.ones((2**21, 1), I8), np.ones(2**21, I8)
    condition = [np.array(True)] if op == "SelectV2" else []
    with pytest.raises(errors.ResourceExhausted, match="4 TiB"):
        run_op(session, op, *condition, column, row)
