"""Batches as columns."""

import numpy as np
import pytest

import tensorsession as ts
from support.nests import Step, described
from tensorsession.errors import DeadlineExceeded, InvalidArgument


@pytest.fixture
def staging(session):
    return session.staging_map(shared_name="batches")


def columns(count, width=4):
    obs = (np.arange(count * width) % 251).astype(np.uint8).reshape(count, width)
    return {"obs": obs, "step": Step(np.arange(count), np.arange(count) % 2 == 0), "none": None}


def row(data, index):
    return {"obs": data["obs"][index, ...], "step": Step(*[each[index, ...] for each in data["step"]]), "none": None}


# On each side of: the rows that make a chunk, and those that are sealed into one; a row that is sealed, and one that is
# packed; a column that is a payload, one that is cut into frames, and one that is a memory file.
SIZES = [(1, 0), (7, 4), (8, 4), (255, 1), (600, 1), (520, 4087), (520, 4088), (9, 32758), (9, 32759), (32, 1023),
         (32, 1024), (8, 2**17), (8, 2**17 + 1), (8, 2**19 - 1), (8, 2**19)]  # fmt: skip


@pytest.mark.parametrize(("count", "width"), SIZES)
def test_every_way_in_meets_every_way_out_at_every_size(session, staging, count, width):
    data = columns(count, width)
    rows = [described(row(data, index)) for index in range(count)]
    ways_in = [
        lambda: staging.put_batch(data).tolist(),
        lambda: staging.put_many([(1000 - index, row(data, index)) for index in range(count)]),
        lambda: [each.result() for each in [session.submit(staging.put, None, row(data, i)) for i in range(count)]],
    ]
    for put in ways_in[: 2 if session.transport == "unary" else 3]:  # unary calls keep no order
        keys = put()
        assert staging.stats().held_bytes == count * (width + 9) == pytest.approx(session.stats().held_bytes, abs=128)
        assert described(staging.peek(keys[-1])[1]) == rows[-1]
        with pytest.raises(KeyError), staging.take(count) as pairs:
            assert [(key, described(item)) for key, item in pairs] == list(zip(keys, rows, strict=True))
            raise KeyError
        batch = staging.pop_batch(count)
        assert (batch.keys.tolist(), described(batch.data), batch.lengths) == (keys, described(data), None)
        assert batch.data["obs"].flags.writeable and batch.keys.flags.writeable and len(batch) == count
    assert session.stats().held_bytes == 0


def test_a_batch_is_all_or_none(staging):
    staging.put_batch(np.arange(10), range(0, 100, 10))
    for keys in ([*range(1, 10), 90], [*range(100, 109), 100]):
        with pytest.raises(ts.errors.AlreadyExists, match=f"key {keys[-1]} "):
            staging.put_batch(np.arange(10), keys)
    assert staging.put_batch(np.zeros((0, 3))).tolist() == [] and staging.size() == 10


@pytest.mark.parametrize(
    ("data", "keys", "message"),
    [
        ({"a": np.ones(3), "b": np.ones(4)}, None, "field 'b' has 4 rows, but field 'a' has 3"),
        ((np.ones(3), 1.0), None, "field '1' has no first axis"),
        (np.ones(3), [1, 2], "2 keys for a batch of 3"),
        (np.ones(1), [0.5], "each of keys must be an integer"),
        (np.ones(1), 1, "keys must be a list"),
    ],
)
def test_what_is_no_batch_is_refused(staging, data, keys, message):
    with pytest.raises(InvalidArgument, match=message):
        staging.put_batch(data, keys)


def test_a_handle_may_be_a_column(session, staging):
    with session.put(np.arange(20)) as handle:
        staging.put_batch({"a": handle, "b": handle})
        assert staging.pop()[1] == {"a": 0, "b": 0}
    assert staging.pop_batch(19).data["b"].tolist() == list(range(1, 20))
    assert session.stats().held_bytes == 0


def test_text_is_a_column_too(session, staging):
    staging.put_batch({"prompt": [f"é{n}" for n in range(9)], "score": list(range(9))})
    staging.put(None, {"score": 9, "prompt": "last"})
    typed = session.staging_map(shared_name="batches", python_types=True)
    assert described(typed.pop()[1]) == described({"prompt": "é0", "score": 0})
    assert staging.stats().held_bytes == 8 * 3 + 4 + 9 * 8
    assert staging.pop_batch(6).data["prompt"].tolist() == [f"é{n}".encode() for n in range(1, 7)]
    assert typed.pop_batch(3).data == {"prompt": ["é7", "é8", "last"], "score": [7, 8, 9]}


def test_pad_fills_what_varies_and_lengths_tell_how_much(staging):
    staging.put(None, {"tokens": [], "words": ["a"], "reward": 0.5})
    staging.put(None, {"tokens": [1, 2, 3], "words": ["b", "c"], "reward": 1.0})
    staging.put_batch({"tokens": np.full((8, 2), 7), "words": [["d"]] * 8, "reward": np.zeros(8)})

    with pytest.raises(InvalidArgument, match=r"field 'words' is string, which cannot hold pad=-1"):
        staging.pop_batch(10, pad=-1)
    with staging.take_batch(10, pad=0) as batch:
        assert batch.data["tokens"].tolist() == [[0, 0, 0], [1, 2, 3], *[[7, 7, 0]] * 8]
        assert batch.data["words"][:2].tolist() == [[b"a", b""], [b"b", b"c"]]
        lengths = {"tokens": np.array([0, 3] + [2] * 8), "words": np.array([1, 2] + [1] * 8), "reward": None}
        assert described(batch.lengths) == described(lengths)
    assert staging.stats().total_popped == 10


@pytest.mark.parametrize(
    ("second", "pad", "message"),
    [
        (
            {"x": np.ones((3, 2))},
            None,
            r"field 'x' is float64 \(2, 2\) in item 0, but float64 \(3, 2\) in item 1; pass `pad`",
        ),
        ({"x": np.ones((2, 3))}, 0, "field 'x' .* only a first axis"),
        ({"x": np.ones((2, 2), np.float32)}, 0, "field 'x' is float64 .* but float32"),
        ({"x": np.ones((2, 2)), "y": 1}, 0, "only one of them has field 'y'"),
        ({"x": np.ones((2, 2)), "y": None}, 0, "their structures differ"),
    ],
)
def test_items_that_cannot_be_stacked_stay(staging, second, pad, message):
    staging.put_many([(0, {"x": np.ones((2, 2))}), (1, second)])
    with pytest.raises(InvalidArgument, match=message) as caught:
        staging.pop_batch(2, pad=pad)
    assert caught.value.reason == "BATCH_MISMATCH" and staging.keys() == [0, 1]


def test_min_count_is_enough(staging, park):
    popping = park(staging.pop_batch, 100, min_count=3)
    staging.put_batch(np.arange(2))
    staging.put_batch(np.arange(2, 12))
    assert popping.result(30).data.tolist() == list(range(12))
    with pytest.raises(InvalidArgument, match="min_count must be from 1 to 2"):
        staging.pop_batch(2, min_count=3)


@pytest.mark.parametrize("end", ["count", "close", "capacity"])
def test_a_lingering_consumer_goes_as_soon_as_no_more_can_come(session, park, end):
    staging = session.staging_map(shared_name="lingers", capacity=3 if end == "capacity" else 0)
    staging.put(None, 0)
    popping = park(staging.pop_batch, 3 if end == "count" else 9, linger=3600)
    staging.put(None, 1)
    assert not popping.done() and staging.size() == 2
    staging.put(None, 2)
    if end == "close":
        staging.close()
    assert popping.result(30).data.tolist() == [0, 1, 2]


@pytest.mark.parametrize(("linger", "timeout"), [(0.01, None), (3600, 0.05), (3600, 0)])
def test_lingering_ends_with_what_there_is(staging, linger, timeout):
    staging.put_batch(np.arange(2))
    assert len(staging.pop_batch(9, linger=linger, timeout=timeout)) == 2
    with pytest.raises(DeadlineExceeded):
        staging.pop_batch(9, linger=linger, timeout=0.01)


def test_rows_that_were_popped_give_their_memory_back(session, staging, wait_until):
    idle = session.stats().used_bytes
    keys = staging.put_batch(np.ones((40, 100_000), np.uint8))
    staging.pop_batch(19)
    for key in keys[20:39]:
        staging.pop(key)
    wait_until(lambda: session.stats().used_bytes < idle + 300_000)
    assert staging.keys() == [19, 39] and staging.pop_batch(2).data.all()


def test_graph_ops_and_batches_mix(session, staging):
    staging.put_batch({"b": np.arange(10) / 2, "a": np.arange(10)})

    def op(name, *inputs, dtypes, outputs=1):
        attrs = {"dtypes": [*map(np.dtype, dtypes)], "shared_name": "batches"}
        made = ts.ops.raw(name, *inputs, attrs=attrs, outputs=outputs)
        return session.run(made).outputs

    assert op("MapPeek", np.int64(3), np.int32([1]), dtypes=["float64"]) == [1.5]
    assert op("MapUnstageNoKey", np.int32([0, 1]), dtypes=["int64", "float64"], outputs=3) == [0, 0, 0]
    assert op("MapUnstage", np.int64(2), np.int32([0]), dtypes=["int64"]) == [2]
    assert staging.pop_many(3) == [(1, {"b": 0.5, "a": 1}), (2, {"b": 1}), (3, {"b": 1.5, "a": 3})]
    assert staging.pop_batch(6).data["a"].tolist() == list(range(4, 10)) and session.stats().held_bytes == 0
