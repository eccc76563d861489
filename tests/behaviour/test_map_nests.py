"""Any ordinary nest goes into a map, and comes back as it was."""

import collections
import dataclasses
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import tensorsession as ts
from support.nests import Sample, Step, described

A, B = np.arange(3), np.ones((2, 2), np.float32)
NESTS = [
    None,
    {},
    (),
    {0: A, -1: B},
    {"dense/kernel": A, "dense": B, "": A},
    {1: A, "1": B},
    {"a/b": A, "a": {"b": B}},
    {"layers": [A, B], "pair": (np.array([2**60 + 1]), np.array([0.5])), "alike": (A, A)},
    {"obs": A, "next": None, "info": {}},
    [A, B],
    [(A, B), (A, B)],
    ({"a": A}, None),
    collections.OrderedDict(z=A, a=B),
    Step(A, {"deep": Step(B, None)}),
    {"x" * 2000: A},
]


def through(staging, item):
    return staging.pop(staging.put(None, item))[1]


def test_nests_of_arrays_come_back_as_they_were(session):
    staging = session.staging_map(shared_name="nests")
    for item in NESTS:
        assert described(through(staging, item)) == described(item)
        staging.put_many([(None, item)] * 9)
        assert [described(each) for _, each in staging.pop_many(9)] == [described(item)] * 9


@pytest.mark.parametrize(
    ("value", "array"),
    [
        (3, np.array(3)),
        (np.float32(2), np.array(2, np.float32)),
        ("café", np.array("café".encode(), object)),
        ([1, 2.5], np.array([1, 2.5])),
        (((1, 2), [3, 4]), np.array([[1, 2], [3, 4]])),
        ([1, 2**63 + 1], np.array([1, 2**63 + 1], np.uint64)),
        (["a", b"b\0"], np.array([b"a", b"b\0"], object)),
        ([A, A], np.stack([A, A])),
        ([], np.zeros(0)),
    ],
)
def test_python_values_are_arrays_unless_the_reader_asks(session, value, array):
    plain, typed = (session.staging_map(shared_name="typed", python_types=each) for each in (False, True))
    plain.put(1, {"x": value})
    assert described(plain.peek(1)[1]) == described({"x": array})
    assert described(pickle.loads(pickle.dumps(typed)).pop(1)[1]) == described({"x": value})


def test_a_sequence_that_no_tensor_holds_exactly_keeps_its_elements_apart(session):
    got = through(session.staging_map(), {"mixed": [2**53 + 1, 0.5], "ragged": [[1], [2, 3]], "both": ["a", 1]})
    assert [each.tolist() for part in got.values() for each in part] == [2**53 + 1, 0.5, [1], [2, 3], b"a", 1]


leaves = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(-(2**63), 2**64 - 1),
    st.floats(),
    st.complex_numbers(allow_nan=False),
    st.text(),
    st.binary(),
    hnp.arrays(
        st.sampled_from(["bool", "uint8", "int64", "float16"]), hnp.array_shapes(min_dims=0, min_side=0, max_dims=2)
    ),
)
nests = st.recursive(
    leaves,
    lambda inner: st.one_of(
        st.lists(inner, max_size=3),
        st.lists(inner, max_size=3).map(tuple),
        st.dictionaries(st.text("a/0", max_size=3) | st.integers(-1, 1), inner, max_size=3),
        st.builds(Step, inner, inner),
    ),
    max_leaves=8,
)


def test_with_python_types_any_nest_comes_back_exactly(session):
    staging = session.staging_map(shared_name="any", python_types=True)

    @settings(max_examples=settings().max_examples * 3 // 2)
    @given(nests)
    def check(item):
        assert described(through(staging, item)) == described(item)

    check()


def test_a_record_comes_back_as_its_class_once_that_is_registered(session):
    @dataclasses.dataclass(frozen=True, slots=True)
    class Scaled:
        obs: object
        step: object

        def __post_init__(self):
            object.__setattr__(self, "obs", self.obs * 2)

    Pair = collections.namedtuple("Pair", "left right")
    Scaled.__name__ = Pair.__name__ = f"Record{session.id[-8:]}"  # a registration lasts as long as the process
    staging, item = session.staging_map(), Scaled(A, Pair(B, None))

    got = through(staging, item)
    assert type(got) is dict and type(got["step"]) is not Pair
    assert described(pickle.loads(pickle.dumps(got))) == described({"obs": A * 2, "step": Pair(B, None)})

    assert [ts.register_item_type(Scaled), ts.register_item_type(Pair)] == [Scaled, Pair]
    got = through(staging, item)
    assert (type(got), type(got.step), described(got.obs)) == (Scaled, Pair, described(A * 2))
    with pytest.raises(ts.errors.InvalidArgument, match="named tuple class"):
        ts.register_item_type(dict)


def looped():
    item = {"a": [{}]}
    item["a"][0]["b"] = item
    return item


@pytest.mark.parametrize(
    ("item", "message"),
    [
        ({"a": {1.5: A}}, "field 'a' of the item: each key of a dict must be a string or a 64-bit integer"),
        ({True: A}, "each key of a dict"),
        ({"a": [A, {"b": {1, 2}}]}, "field 'a/1/b' of the item: .* cannot hold this set"),
        (Sample(np.ma.array([1, 2], mask=[0, 1])), "field 'obs' of the item: .*mask"),
        ({"seed": [1, 2**64]}, "field 'seed/1' of the item: .*over 64 bits"),
        (looped(), "cannot hold itself"),
    ],
)
def test_what_cannot_come_back_is_refused_with_its_path(session, item, message):
    with pytest.raises(ts.errors.InvalidArgument, match=message):
        session.staging_map().put(1, item)
    assert session.staging_map().size() == 0


def test_parts_keep_their_nests_and_their_python_types(session):
    staging = session.staging_map(shared_name="parts", python_types=True)
    fields = ["name", "pair/0", "pair/1", "obs/image", "obs/speed"]
    staging.put(1, {"obs": {"speed": 0.5}, "pair": (A, B), "next": None}, fields=fields)
    staging.put(1, {"obs": {"image": B}}, fields=fields[::-1])
    staging.put(1, {"name": "x"}, fields=fields)
    whole = {"name": "x", "pair": (A, B), "obs": {"image": B, "speed": 0.5}, "next": None}
    assert described(staging.pop(1, timeout=0)[1]) == described(whole)


def test_looking_takes_nothing(session, other):
    staging = session.staging_map(shared_name="look")
    staging.put_batch(np.arange(20), range(100, 80, -1))
    staging.put(3, A)
    staging.put(4, {"a": A}, fields=["a", "b"])
    staging.close()
    with other.staging_map(shared_name="look").take():
        assert staging.keys() == [*range(99, 80, -1), 3]
        assert [key in staging for key in (3, 99, np.int64(81), 100, 4, 7)] == [True] * 3 + [False] * 3
        assert [(key, item.tolist()) for key, item in staging.peek_many([90, 3, 99])] == [
            (90, 10),
            (3, [0, 1, 2]),
            (99, 1),
        ]
        assert len(dict(staging)) == 20 and staging[99] == 1 and staging.peek_many([]) == []
        with pytest.raises(KeyError):
            staging[7]
        with pytest.raises(ts.errors.OutOfRange, match="no item 7"):
            staging.peek_many([3, 7])
        with pytest.raises(ts.errors.InvalidArgument, match="twice"):
            staging.peek_many([3, 3])
        assert staging.size() == 20


def test_peek_many_waits_until_all_are_there_at_once(session, park):
    staging = session.staging_map(shared_name="all")
    staging.put(1, 10)
    peeking = park(staging.peek_many, [1, 2])
    staging.pop(1)
    staging.put(2, 20)
    staging.put(1, 11)
    assert peeking.result(30) == [(1, 11), (2, 20)]
    with pytest.raises(ts.errors.DeadlineExceeded, match="no complete item 3 within the timeout"):
        staging.peek_many([1, 3], timeout=0.01)


def test_stats_have_the_fields(session):
    staging = session.staging_map(shared_name="described")
    assert staging.stats().fields == {}
    staging.put_batch({"tokens": np.zeros((9, 4), np.int32), "info": {"name": ["a"] * 9}})
    staging.put(None, {"tokens": np.zeros(5, np.int32), "big": np.zeros((200, 200))})
    expected = {
        "tokens": ts.TensorSpec(dtype=np.dtype("int32"), shape=(None,)),
        "info/name": ts.TensorSpec(dtype=np.dtype(object), shape=()),
        "big": ts.TensorSpec(dtype=np.dtype("float64"), shape=(200, 200)),
    }
    assert staging.stats().fields == session.stats().maps[0].fields == expected
