"""Each function of `ts.ops`, and each operator, against NumPy."""

import operator
from functools import partial

import numpy as np
import pytest

import tensorsession as ts
from tensorsession import errors, ops

FLOATS = np.float32([[-1.5, 0.25, 2], [3.5, -0.75, 1]])
POSITIVE = np.float32([0.5, 2, 3])
INTS = np.int32([[-7, 2, 5], [4, -3, 9]])
COUNTS = np.int32([1, 2, 3])
BYTES = np.uint8([0, 3, 200])
BOOLS = np.array([[True, False, True], [True, False, False]])
COMPLEX = np.complex64([3 + 4j, -1j])


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


# Where NumPy has no function of the name, or one with other arguments.
REFERENCES = {
    "cast": lambda x, dtype: x.astype(dtype),
    "floor": lambda x: np.floor(x / 1),
    "gather": lambda x, indices, axis=0: np.take(x, indices, axis),
    "identity": lambda x: x,
    "log_softmax": lambda x: np.log(softmax(x)),
    "one_hot": lambda indices, depth: np.eye(depth, dtype=np.float32)[indices],
    "prod": lambda x, *axis, **options: np.prod(x, *axis, dtype=None if x.dtype == bool else x.dtype, **options),
    "relu": lambda x: np.maximum(x, 0),
    "shape": lambda x: np.int32(x.shape),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "softmax": softmax,
    "sum": lambda x, *axis, **options: np.sum(x, *axis, dtype=None if x.dtype == bool else x.dtype, **options),
}
AXES = [(), (0,), (-1,), ((0, 1),), ((),)]
CASES = [
    *[
        (name, x)
        for name in ["abs", "cos", "exp", "floor", "identity", "ones_like", "relu", "shape", "sigmoid"]
        for x in (FLOATS, INTS)
    ],
    *[(name, x) for name in ["sign", "sin", "square", "tanh", "transpose", "zeros_like"] for x in (FLOATS, INTS)],
    *[(name, x) for name in ("log", "sqrt") for x in (POSITIVE, COUNTS)],
    *[(name, FLOATS) for name in ("softmax", "log_softmax")],
    *[("abs", x) for x in (COMPLEX, BYTES)],
    *[
        (name, *pair)
        for name in ["add", "divide", "equal", "maximum", "minimum", "multiply", "not_equal", "subtract"]
        for pair in [(FLOATS, POSITIVE), (INTS, COUNTS), (FLOATS, 2), (2, INTS)]
    ],
    *[(name, x, *axis) for name in ["sum", "prod", "mean", "max", "min"] for x in (FLOATS, INTS) for axis in AXES],
    *[(name, BOOLS, *axis) for name in ["sum", "prod", "mean", "all", "any"] for axis in AXES],
    *[(name, FLOATS, *axis) for name in ("argmax", "argmin") for axis in AXES[:3]],
    *[("matmul", *pair) for pair in [(FLOATS, FLOATS.T), (FLOATS, POSITIVE), (COUNTS, COUNTS), (INTS[None], INTS.T)]],
    *[("cast", x, dtype) for x in (FLOATS, INTS, BOOLS) for dtype in ("int16", "float64", bool)],
    *[("reshape", INTS, shape) for shape in [(3, -1), 6, np.int64(6), [1, 6]]],
    *[("transpose", INTS[None], axes) for axes in [(2, 0, 1), [-1, 1, 0]]],
    *[("expand_dims", INTS, axis) for axis in (0, -1)],
    *[("gather", INTS, *rest) for rest in [(1,), ([1, 1, 0],), (np.int64([[2], [0]]), -1)]],
    ("clip", FLOATS, 0, 1.5),
    ("where", BOOLS, FLOATS, 0),
    ("where", BOOLS, COUNTS, INTS),
    ("one_hot", COUNTS, 4),
]


def assert_same(session, build, reference, *arguments):
    """`build` gets a placeholder for each array."""
    places = [ts.placeholder(each.dtype) if isinstance(each, np.ndarray) else each for each in arguments]
    value, expected = build(*places), np.asarray(reference(*arguments))
    feeds = {place: each for place, each in zip(places, arguments, strict=True) if isinstance(place, ts.Value)}
    (output,) = session.run([value], feeds).outputs
    assert (value.dtype, output.dtype, output.shape) == (expected.dtype, expected.dtype, expected.shape), arguments
    np.testing.assert_allclose(output, expected, rtol=1e-5, atol=1e-6)


def test_every_function_has_a_case():
    tested_apart = {"concat", "stack", "constant", "random_normal", "random_uniform", "raw"}
    assert {name for name, *_ in CASES} | tested_apart == set(ops.__all__)


@pytest.mark.parametrize("name", sorted({name for name, *_ in CASES}))
def test_a_function_gives_what_numpy_does(session, name):
    for _, *arguments in (case for case in CASES if case[0] == name):
        assert_same(session, getattr(ops, name), REFERENCES.get(name) or getattr(np, name), *arguments)


@pytest.mark.parametrize("name", ["prod", "sum", "mean", "max", "min", "all", "any"])
def test_a_reduction_can_keep_its_axis(session, name):
    ours, theirs = (partial(getattr(module, name), axis=1, keepdims=True) for module in (ops, np))
    assert_same(session, ours, theirs, BOOLS if name in ("all", "any") else FLOATS)


@pytest.mark.parametrize("name", ["concat", "stack"])
@pytest.mark.parametrize("axis", [0, -1])
def test_values_are_joined(session, name, axis):
    for arrays in [(INTS, -INTS), (INTS,)]:
        assert_same(session, lambda *xs: getattr(ops, name)(xs, axis), lambda *xs: getattr(np, name)(xs, axis), *arrays)


@pytest.mark.parametrize("name", ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "lt", "le", "gt", "ge"])
def test_an_operator_gives_what_numpy_does_either_way_round(session, name):
    apply = getattr(operator, name)
    for pair in [(FLOATS, np.ceil(POSITIVE)), (INTS, COUNTS), (INTS, 2), (-7, COUNTS), (2.5, POSITIVE)]:
        assert_same(session, apply, apply, *pair)
    (output,) = session.run([apply(INTS, session.put(COUNTS))]).outputs
    np.testing.assert_allclose(output, apply(INTS, COUNTS))


@pytest.mark.parametrize(
    ("expression", "arguments"),
    [
        *[
            (apply, pair)
            for apply in (operator.and_, operator.or_)
            for pair in [(BOOLS, BOOLS[1]), (True, BOOLS), (INTS, 6)]
        ],
        *[(apply, (x,)) for apply in (operator.neg, abs) for x in (FLOATS, INTS, COMPLEX)],
        *[(operator.invert, (x,)) for x in (BOOLS, INTS)],
        (lambda x, y: x @ y.T, (FLOATS, FLOATS)),
        (lambda x: POSITIVE @ x.T, (FLOATS,)),
        (lambda x: x / 0.5, (INTS,)),
        (lambda x, i: x[:, i], (INTS, np.array(-1, np.int32))),
        (lambda x, i: x[i:], (COUNTS, np.array(1, np.int64))),
    ],
)
def test_other_operators(session, expression, arguments):
    assert_same(session, expression, expression, *arguments)


def test_indexing(session):
    for index in np.s_[0, -1, ::-1, 5:, ..., None, (1, 2), ()], [np.s_[..., 1], np.s_[None, :, -2:], np.s_[1, ::2]]:
        for each in index:
            assert_same(session, operator.itemgetter(each), operator.itemgetter(each), INTS)


def test_constants_random_numbers_and_raw_ops(session, other):
    normal, uniform = ops.random_normal([4000], seed=3), ops.random_uniform([4000], "float64", seed=3)
    first = session.run([normal, uniform]).outputs
    np.testing.assert_allclose([first[0].mean(), first[0].std(), first[1].mean()], [0, 1, 0.5], atol=0.06)
    assert (first[0].dtype, first[1].dtype) == (np.float32, np.float64)
    assert first[1].min() >= 0 and first[1].max() < 1
    np.testing.assert_array_equal(other.run([normal, uniform]).outputs, first)

    rows = ops.raw("Unpack", INTS, attrs={"num": 2}, dtype="int32", outputs=2)
    outputs = session.run([rows[1] + 1, ops.constant([1, 2], "float16"), ops.constant(np.arange(100))]).outputs
    for output, expected in zip(outputs, [INTS[1] + 1, np.float16([1, 2]), np.arange(100)], strict=True):
        np.testing.assert_array_equal(output, expected, strict=True)


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda x: x + ts.placeholder("float32"), "ts.ops.cast"),
        (lambda x: x * 0.5, "cast it"),
        (lambda x: x + 2**40, "does not fit"),
        (lambda x: x[[0, 1]], "ts.ops.gather"),
        (lambda x: x[2], "out of"),
        (lambda x: x + COUNTS[:2], r"\(2, 3\)|\[2, ?3\]"),
        (lambda x: ts.keep(x) + x, "outermost"),
        (lambda x: ops.transpose(x, (2, 1)), "2"),
        (lambda x: ops.sum(x, 2), "2"),
        (lambda x: ops.concat([]), "at least one"),
        (lambda x: ops.identity(x, name="no spaces"), "no spaces"),
    ],
)
def test_a_slip_is_named(session, build, cause):
    x = ts.placeholder("int32")
    with pytest.raises(errors.InvalidArgument, match=cause):
        session.run([build(x)], {x: INTS})


@pytest.mark.parametrize("use", [bool, list, np.asarray])
def test_a_value_has_no_elements_until_it_is_run(use):
    with pytest.raises(TypeError, match="run"):
        use(ts.placeholder("bool"))
