from collections import Counter

import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest

from tensorsession._protocol.placement import (
    first_key_of_shard,
    first_keys_of_shard,
    shard_of_key,
    shard_of_map,
    shards_of_keys,
)


def test_stored_data_stays_where_it_was_put():
    assert [shard_of_map(*name, 100) for name in (("", "rollouts"), ("localhost", "rollouts"), ("a", "é"))] == [
        13,
        13,
        49,
    ]
    assert [shard_of_key(key, 100) for key in (0, 1, 100, 12345, -1, 2**63 - 1, -(2**63))] == [0, 1, 89, 13, 66, 87, 21]


@pytest.mark.parametrize("stride", [1, 2, 4, 1000, 2**32])
def test_keys_in_strides_spread_evenly(stride):
    counts = Counter(shard_of_key(key * stride, 4) for key in range(-10_000, 10_000))
    assert len(counts) == 4 and max(counts.values()) < 5250


@hypothesis.given(st.integers(0, 2**62), st.integers(1, 100), st.data())
def test_a_shard_finds_its_next_key(least, count, data):
    shard = data.draw(st.integers(0, count - 1))
    key = first_key_of_shard(least, shard, count)
    assert [each for each in range(least, key + 1) if shard_of_key(each, count) == shard] == [key]


@hypothesis.given(st.lists(st.integers(-(2**63), 2**63 - 1)), st.integers(0, 2**61), st.integers(1, 100))
def test_keys_in_columns_go_where_single_keys_do(keys, least, count):
    assert shards_of_keys(np.array(keys, np.int64), count).tolist() == [shard_of_key(key, count) for key in keys]
    own = [key for key in range(least, least + 5 * count) if shard_of_key(key, count) == count - 1]
    assert first_keys_of_shard(least, count - 1, count, 3).tolist() == own[:3]
