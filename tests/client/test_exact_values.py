"""At every entrance, a value stays exact or is refused."""

import asyncio
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tensorsession as ts
from tensorsession.errors import InvalidArgument

edges = st.sampled_from([2**24 + 1, 2**53, 2**53 + 1, -(2**53) - 1, 2**63, 2**63 + 1, 2**64 - 1, 2**64, -(2**63) - 1])
python_numbers = st.booleans() | st.integers(-3, 3) | edges | st.floats(allow_nan=False)
numbers = python_numbers | st.sampled_from(
    [np.int64(2**53 + 1), np.uint64(2**63 + 1), np.int8(-1), np.float32(0.1), np.array(2**53 + 1), np.array(0.5), 1j]
)


def exact(number):
    return number.item() if isinstance(number, np.ndarray | np.generic) else number


def entrances(session):
    def by_array(value):
        with session.tensor_array(np.asarray(session.get(session.put(value))).dtype, 1) as array:
            array.write(0, value)
            return array.read(0)

    def by_map(value):
        staging = session.staging_map()
        return staging.pop(staging.put(None, {"x": value}))[1]["x"]

    return lambda value: session.get(session.put(value)), by_array, by_map


def test_a_sequence_of_numbers_is_exact_or_refused(session):
    @given(st.lists(numbers, max_size=4))
    def check(values):
        for enter in entrances(session):
            try:
                got = enter(values)
            except InvalidArgument:
                assert max(abs(exact(value)) for value in values) > 2**53
            else:
                assert list(map(exact, got)) == list(map(exact, values))

    check()


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32", "float64", "complex64", "int8", "uint64"])
def test_a_feed_of_integers_is_exact_or_refused(session, dtype):
    x = ts.placeholder(dtype)

    @given(st.lists(st.integers(-3000, 70_000) | edges, max_size=3))
    def check(values):
        try:
            (got,) = session.run([x], {x: values}).outputs
        except InvalidArgument:
            assert not all(0 <= value < 128 for value in values)
        else:
            assert got.tolist() == values

    check()


def test_a_float_is_rounded_to_its_placeholder_but_never_overflows(session):
    x = ts.placeholder("float32", name="x")
    assert session.run([x], {x: [0.1, np.inf]}).outputs[0].tolist() == [np.float32(0.1), np.inf]
    for place, value in ((x, 1e300), (x, np.array([1e300])), ("x:0", np.array(1e300))):
        with pytest.raises(InvalidArgument, match=r"1e\+300 does not fit in float32"):
            session.run([x], {place: value})


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (np.ma.array([1.0, -999.0], mask=[False, True]), r"\.filled"),
        ([np.ma.array([1], mask=[True])] * 2, r"\.filled"),
        ([1.0, np.ma.masked], r"\.filled"),
        (Fraction(1, 3), "cannot hold this Fraction"),
        (np.ones(1, "datetime64[s]"), "not supported"),
    ],
)
def test_what_no_tensor_holds_is_refused_with_the_way_out(session, value, message):
    for enter in entrances(session):
        with pytest.raises(InvalidArgument, match=message):
            enter(value)


@pytest.mark.parametrize("size", [4, 5000, 50_000])
def test_any_byte_but_zero_is_true(session, size):
    mask = np.resize(np.array([1, 255, 0, 2], np.uint8), size).view(bool)
    for enter in entrances(session):
        assert enter(mask).view(np.uint8).sum() == size * 3 // 4


@pytest.mark.parametrize("library", ["pyarrow", "pandas"])
def test_a_table_is_exact_or_refused(session, library):
    module = pytest.importorskip(library, reason="needs the interop extra")
    table = module.table if library == "pyarrow" else lambda columns: module.DataFrame(columns).convert_dtypes()
    for enter in entrances(session):
        assert enter(table({"id": [1, 2], "score": [0.5, 1.5]})).tolist() == [[1, 0.5], [2, 1.5]]
        with pytest.raises(InvalidArgument, match=r"column 'id': .* null"):
            enter(table({"id": [1, None]}))
        with pytest.raises(InvalidArgument, match=r"9007199254740993 would be rounded.* dict of the columns"):
            enter(table({"id": [2**53 + 1], "score": [0.5]}))


def test_no_python_protocol_falls_back_to_a_loop_or_a_pop(server, session):
    staging, array = session.staging_map(shared_name="kept"), session.tensor_array("int64", 1)
    staging.put(1, 1)
    staging.close()
    array.write(0, 1)
    things = [session, array, session.put(np.ones(2)), ts.placeholder("int64"), ts.Tensor(np.ones(2))]

    async def on_loop():
        async with ts.aio.connect(server.target) as connected:
            awaited = await connected.staging_map(shared_name="kept")
            assert await awaited.contains(1) and await awaited.keys() == [1]
            with pytest.raises(TypeError, match="await"):
                assert 1 in awaited

    asyncio.run(on_loop())
    for thing in things:
        for protocol in (iter, reversed, lambda each: 1 in each):
            with pytest.raises(TypeError):
                protocol(thing)
    for protocol in (len, reversed):
        with pytest.raises(TypeError):
            protocol(staging)
    with pytest.raises(InvalidArgument):
        session.put(staging)
    assert np.array(staging).shape == () and staging
    assert (staging.size(), array.read(0)) == (1, 1)
