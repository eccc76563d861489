"""Windows under eviction and interleaved writers, against a model."""

import itertools

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tensorsession import errors

WRITERS = st.integers(0, 2)
ACTIONS = st.one_of(
    st.tuples(st.just("append"), WRITERS, st.integers(1, 90)),
    st.tuples(st.just("trickle"), WRITERS, st.integers(1, 40)),
    st.tuples(st.just("end"), WRITERS, st.just(0)),
    st.tuples(st.just("add"), WRITERS, st.integers(1, 20)),
    st.tuples(st.just("check"), WRITERS, st.integers(1, 7)),
)
names = map(str, itertools.count())


@settings(max_examples=40, suppress_health_check=list(HealthCheck))
@given(
    st.lists(ACTIONS, min_size=8, max_size=25),
    st.sampled_from(["oldest", "random", "min_priority"]),
    st.integers(8, 150),
)
def test_the_windows_are_exactly_the_unbroken_runs(session, actions, evict, capacity):
    replay = session.replay_buffer(next(names), capacity=capacity, evict=evict, sampler="fifo", seed=0)
    writers, episodes = [replay.writer() for _ in range(3)], [[], [], []]
    ended, numbers = [], itertools.count()
    for action, who, count in [*actions, ("check", 0, 2), ("check", 0, 5)]:
        if action == "end":
            writers[who].end_episode()
            ended.append(episodes[who])
            episodes[who] = []
        elif action == "add":
            replay.add_batch(added := np.array([next(numbers) for _ in range(count)]))
            ended += added[:, None].tolist()
        elif action != "check":
            for _ in range(count):
                episodes[who].append(number := next(numbers))
                writers[who].append(np.int64(number), priority=number * 7 % 11)
                if action == "trickle":
                    writers[who].flush()
        else:
            for writer in writers:
                writer.flush()
            size = replay.size()
            assert size == min(capacity, sum(map(len, ended + episodes)))
            kept = set(replay.sample(size).data.tolist()) if size else set()
            assert len(kept) == size
            runs = [
                tuple(episode[start : start + count]) for episode in ended + episodes for start in range(len(episode))
            ]
            wanted = {run for run in runs if len(run) == count and kept.issuperset(run)}
            if wanted:
                assert set(map(tuple, replay.sample(2 * capacity, window=count).data.tolist())) == wanted
            else:
                with pytest.raises(errors.DeadlineExceeded):
                    replay.sample(1, window=count, timeout=0)
    replay.delete()
    assert session.stats().held_bytes == 0
