"""A call gives the same each time that it is repeated, whether it blocks or is submitted."""

import numpy as np
import pytest

import tensorsession as ts
from tensorsession import errors
from tensorsession._protocol.dtypes import BFLOAT16

REPEATS = 5
ONE = np.ones(2, np.float32)


@pytest.fixture(params=["auto", "tcp", "stream"])
def transport(request):
    return request.param


def outcome(call):
    def described(value):
        if isinstance(value, np.ndarray):
            assert value.flags.writeable and value.flags.aligned
            return value.dtype, value.shape, value.tolist() if value.dtype.hasobject else value.tobytes()
        if isinstance(value, dict | ts.RunResult):
            return [
                (name, described(each)) for name, each in (value if isinstance(value, dict) else vars(value)).items()
            ]
        return (type(value), *map(described, value)) if isinstance(value, tuple | list) else value

    try:
        return described(call())
    except errors.Error as error:
        return type(error), error.reason


def assert_alike(session, method, *arguments, **options):
    """For a call that changes nothing. Returns its outcome."""
    ordinary = outcome(lambda: session.submit(method, *arguments, **options).result(30))
    for _ in range(REPEATS):
        assert outcome(lambda: method(*arguments, **options)) == ordinary
    return ordinary


def warmed(staging):
    for _ in range(REPEATS):
        staging.put(None, ONE)
        staging.pop()
    return staging


def test_items_come_back_alike(session):
    jobs = session.staging_map()
    for item in [
        np.array(3),
        np.zeros((0, 3), np.int8),
        np.arange(12.0).reshape(3, 4).T,
        np.arange(3, dtype=">i4"),
        np.arange(20_000),
        np.arange(40_000)[::2],
        np.zeros(2**21 + 1, np.uint8),
        np.array([b"a\0"], object),
        np.array(["text"]),
        np.ones(20_000, BFLOAT16),
        np.float16(2),
        2.5,
        7,
        (np.ones(3, bool),),
        (np.ones(3, np.uint8), np.arange(9000.0), True),
        {"a": {"b": np.ones(1, np.int8), "c": np.complex64(1j)}, "d": 0.5},
    ]:
        session.submit(jobs.put, -7, item).result(30)
        ordinary = outcome(lambda: session.submit(jobs.pop).result(30))
        warmed(jobs := session.staging_map())
        for _ in range(REPEATS):
            assert jobs.put(-7, item) == -7
            assert outcome(jobs.pop) == ordinary
    assert session.stats().session_held_bytes == 0


def test_an_array_may_change_once_its_put_returns(session):
    jobs, array = session.staging_map(), np.zeros(20_000)
    for key in range(REPEATS):
        array[:] = key
        jobs.put(key, array)
    assert [set(jobs.pop(key)[1]) for key in reversed(range(REPEATS))] == [{key} for key in reversed(range(REPEATS))]


def test_a_full_or_empty_map_refuses_or_blocks_alike(session, threads, wait_until):
    jobs = warmed(session.staging_map(capacity=1))
    assert assert_alike(session, jobs.pop, timeout=0)[0] is errors.DeadlineExceeded
    jobs.put(1, ONE)
    assert assert_alike(session, jobs.put, 2, ONE, timeout=0)[0] is errors.DeadlineExceeded
    assert assert_alike(session, jobs.pop, 2, timeout=0)[0] is errors.DeadlineExceeded
    blocked = threads.submit(jobs.put, 2, ONE)
    wait_until(lambda: jobs.stats().waiting_producers == 1)
    assert [jobs.pop()[0], blocked.result(30), jobs.pop()[0]] == [1, 2, 2]


def test_slips_are_refused_alike(session):
    jobs = warmed(session.staging_map())
    jobs.put(1, ONE)
    assert assert_alike(session, jobs.put, 1, ONE)[0] is errors.AlreadyExists
    for key, timeout in [(2**63, None), ("a", None), (1.5, None), (2, -1), (2, float("nan"))]:
        assert assert_alike(session, jobs.put, key, ONE, timeout=timeout)[0] is errors.InvalidArgument
        assert assert_alike(session, jobs.pop, key, timeout=timeout)[0] is errors.InvalidArgument
    assert jobs.size() == 1


def test_a_closed_map_refuses_puts_drains_and_opens_when_cleared(session):
    jobs = warmed(session.staging_map(shared_name="jobs"))
    jobs.put(1, ONE)
    jobs.close()
    assert issubclass(assert_alike(session, jobs.put, 2, ONE)[0], errors.Error)
    assert jobs.pop()[0] == 1
    assert assert_alike(session, jobs.pop)[0] is errors.OutOfRange
    jobs.clear()
    assert warmed(jobs).size() == 0


@pytest.mark.parametrize("name", ["jobs", ""])
def test_a_deleted_map_is_made_anew_with_its_settings(session, name):
    jobs = warmed(session.staging_map(shared_name=name, capacity=3))
    jobs.put(1, ONE)
    jobs.delete()
    jobs.put(1, ONE)
    stats = session.staging_map(shared_name=name).stats()
    assert (stats.size, stats.total_put, stats.capacity) == (1, 1, 3)


def test_a_map_made_anew_with_other_settings_is_refused_alike(session, other):
    jobs = warmed(session.staging_map(shared_name="jobs", capacity=3))
    jobs.delete()
    other.staging_map(shared_name="jobs", capacity=4)
    assert assert_alike(session, jobs.put, 1, ONE)[0] in (errors.InvalidArgument, errors.FailedPrecondition)


def test_calls_on_a_session_that_has_ended_are_refused_alike(session, other, transport):
    with ts.connect(session.target, session_id=other.id, transport=transport) as guest:
        jobs, x = warmed(guest.staging_map(shared_name="jobs")), ts.placeholder("float32")
        assert_alike(guest, guest.run, [y := -x], {x: ONE})
        other.close()
        assert assert_alike(guest, jobs.put, 1, ONE) == (errors.NotFound, "SESSION_CLOSED")
        assert assert_alike(guest, guest.run, [y], {x: ONE}) == (errors.NotFound, "SESSION_CLOSED")


def test_runs_give_and_refuse_alike(session):
    x, index, unused = ts.placeholder("float32", [None]), ts.placeholder("int8"), ts.placeholder("bool")
    doubled, zero = x * 2, np.int8(0)
    fetches = [ts.ops.gather(doubled, ts.ops.cast(index, "int32")), doubled, x, ts.ops.constant(b"text")]
    for feeds in [
        {x: ONE, index: zero},
        {x: np.float64([1e300, 0.1]), index: np.int64(1)},
        {x: np.ones(600_000, np.float32), index: zero},
        {x: ONE, index: zero, unused: ONE},
        {x: ONE, index: zero, doubled: np.float64([5, 6])},
        {x: ONE, index: np.int8(2)},
        {x: ONE, index: np.int64(256)},
        {x: np.int32([1]), index: zero},
        {x: np.ones((1, 1), np.float32), index: zero},
        {x: ONE},
    ]:
        for wanted in (fetches[:3], fetches):
            assert_alike(session, session.run, wanted, feeds)


def test_each_run_has_its_own_feeds_random_numbers_and_outputs(session):
    x, noise, constant = ts.placeholder("int64"), ts.ops.random_uniform([4], seed=1), ts.ops.constant([1, 2])
    y = x + 1
    assert [session.run([y], {x: np.int64(step)}).outputs[0] for step in range(20)] == list(range(1, 21))
    assert len({session.run([noise]).outputs[0].tobytes() for _ in range(20)}) == 20
    for _ in range(REPEATS):
        (output,) = session.run([constant]).outputs
        assert output.tolist() == [1, 2]
        output += 1


def test_a_name_means_the_value_that_had_it_last(session):
    x = ts.placeholder("float32")
    for factor in (2, 3, 2):
        y = ts.ops.identity(x * factor, name="y")
        session.run([y], {x: ONE})
        for _ in range(REPEATS):
            assert session.run(["y"], {x: ONE}).outputs[0].tolist() == [factor, factor]
