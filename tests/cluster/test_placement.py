from collections import Counter

import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest

from tensorsession._protocol.placement import Placement

KEYS = 0, 1, 100, 12345, -1, 2**63 - 1, -(2**63)
NAMES = ("", "rollouts"), ("localhost", "rollouts"), ("a", "é")
sizes = st.lists(st.integers(1, 100), min_size=1, max_size=4)


def test_stored_data_stays_where_it_was_put():
    assert [Placement(100).shard_of_map(*name) for name in NAMES] == [13, 13, 49]
    assert [Placement(100).shard_of_key(key) for key in KEYS] == [0, 1, 89, 13, 66, 87, 21]
    resized = Placement(3, 100, 40)
    assert [resized.shard_of_map(*name) for name in (*NAMES, ("{a}", "b"))] == [25, 25, 19, 8]
    assert [resized.shard_of_key(key) for key in KEYS] == [0, 1, 12, 24, 22, 16, 34]


@pytest.mark.parametrize(
    "placement", [Placement(4), Placement(1, 4), Placement(2, 7, 4)], ids=lambda each: str(each.sizes)
)
@pytest.mark.parametrize("stride", [1, 2, 4, 1000, 2**32])
def test_keys_in_strides_spread_evenly(placement, stride):
    counts = Counter(placement.shards_of_keys(np.arange(-10_000, 10_000) * stride).tolist())
    assert len(counts) == 4 and max(counts.values()) < 5300


@hypothesis.given(sizes, st.integers(1, 100))
def test_a_resize_moves_only_the_slots_that_must_move(sizes, count):
    before, after = Placement(*sizes).slots, Placement(*sizes, count).slots
    held, moved = np.bincount(after), before != after
    assert len(held) == count and held.max() - held.min() <= 1
    assert not set(before[moved].tolist()) & set(after[moved].tolist())
    assert abs(moved.mean() - abs(count - sizes[-1]) / max(count, sizes[-1])) < 0.01


@hypothesis.given(st.lists(st.integers(-(2**63), 2**63 - 1)), sizes)
def test_keys_in_columns_go_where_single_keys_do(keys, sizes):
    placement = Placement(*sizes)
    assert placement.shards_of_keys(np.array(keys, np.int64)).tolist() == [*map(placement.shard_of_key, keys)]


@hypothesis.given(st.integers(0, 2**62), sizes, st.data())
def test_a_shard_finds_its_next_keys(least, sizes, data):
    placement = Placement(*sizes)
    shard = data.draw(st.integers(0, placement.count - 1))
    keys = placement.first_keys(least, shard, 3)
    every = np.arange(least, keys[-1] + 1)
    assert len(keys) == 3 and every[placement.shards_of_keys(every) == shard].tolist() == keys.tolist()
