"""Calls of a shared model are joined into batches, and no caller feels another."""

import asyncio
import platform
import re

import numpy as np
import pytest

import tensorsession as ts
from support.access import fetch
from support.onnx_models import (
    CRASHING,
    ENDLESS,
    FAILING,
    WEIGHTS,
    accumulator,
    appender,
    counter,
    graph,
    model_of,
    node,
    tensor,
    troublemaker,
)
from support.servers import run_cli
from tensorsession import errors

ACCUMULATOR, TROUBLEMAKER = accumulator().SerializeToString(), troublemaker().SerializeToString()
UNTIL_FULL = 1000  # as max_delay, it makes the batches of a test the same in every run


def batch_of(result):
    (call,) = [each for each in ts.RunMetadata.parse(result.metadata).nodes if each.op == "CallModel"]
    return call


def rows(*values):
    return np.array(values, np.float32)[:, None] * np.ones(3, np.float32)


def test_calls_from_every_transport_are_joined_and_each_keeps_its_own_state(server, threads):
    def act(transport, x):
        with ts.connect(server.target, transport=transport) as session:
            model = session.load_model(ACCUMULATOR, max_batch=10, max_delay=UNTIL_FULL)
            state, batches = np.zeros((len(x), 2), np.float32), []
            for _ in range(3):
                outputs = model({"state.in": state}, x=x)
                result = session.run([outputs["y"], ts.keep(outputs["state.out"])], trace=True)
                y, state = result.outputs
                batches.append(batch_of(result).batch_rows)
            assert session.stats().session_held_bytes <= 3 * y.nbytes  # and not the whole batch's
            return y, session.get(state), batches, model.stats()

    inputs = {"auto": rows(1), "tcp": rows(2, 3), "stream": rows(4, 5, 6), "unary": rows(7, 8, 9, 10)}
    for x, (y, state, batches, stats) in zip(inputs.values(), threads.map(act, inputs, inputs.values()), strict=True):
        np.testing.assert_array_equal(y, x @ WEIGHTS)
        np.testing.assert_array_equal(state, 3 * x @ WEIGHTS)
        assert batches == [10, 10, 10]
        assert (stats.total_calls, stats.total_batches, stats.total_rows, stats.max_batch) == (12, 3, 30, 10)


def test_with_no_delay_a_lone_call_runs_and_a_batch_is_what_queued_meanwhile(session, wait_until):
    model = session.load_model(TROUBLEMAKER, max_batch=4)
    assert batch_of(session.run([model(a=[6], b=[3])["y"]], trace=True)).batch_rows == 1
    idle = session.stats().used_bytes
    endless = session.submit(session.run, [model(ENDLESS)["y"]])
    wait_until(lambda: session.stats().used_bytes > idle + 2**20)
    calls = [session.submit(session.run, [model(a=[10 * n], b=[10])["y"]], trace=True) for n in range(7)]
    wait_until(lambda: model.stats().waiting_calls == 7)
    calls.pop(1).cancel()
    wait_until(lambda: model.stats().waiting_calls == 6)
    endless.cancel()

    results = [call.result(60) for call in calls]
    assert [result.outputs[0].tolist() for result in results] == [[0], [2], [3], [4], [5], [6]]
    assert sorted(batch_of(result).batch_rows for result in results) == [2, 2, 4, 4, 4, 4]
    assert all(0 < batch_of(result).queue_ns < batch_of(result).duration_ns for result in results)
    wait_until(lambda: session.stats().used_bytes < idle + 2**20)


def test_a_batch_that_does_not_fill_runs_after_the_delay(session):
    model = session.load_model(ACCUMULATOR, max_batch=64, max_delay=0.05)
    call = batch_of(session.run([model({"state.in": [[0, 0]]}, x=rows(1))["y"]], trace=True))
    assert (call.batch_rows, call.model_version) == (1, 1) and call.queue_ns >= 0.05e9

    many = rows(*range(100))  # more than a batch, so it runs by itself
    np.testing.assert_array_equal(session.run([model({"state.in": 0}, x=many)["y"]]).outputs[0], many @ WEIGHTS)
    assert session.run([model({"state.in": 0}, x=rows())["y"]]).outputs[0].shape == (0, 2)


def test_only_calls_whose_other_dimensions_agree_are_joined(session):
    negate = model_of(graph([node("Neg", ["x"], ["y"])], [tensor("x", ["n", "m"])], [tensor("y", ["n", "m"])]))
    model = session.load_model(negate.SerializeToString(), max_batch=3, max_delay=UNTIL_FULL)
    inputs = [np.full((1, width), n, np.float32) for n in range(3) for width in (2, 200_000)]
    calls = [session.submit(session.run, [model(x=x)["y"]], trace=True) for x in inputs]
    for x, call in zip(inputs, calls, strict=True):
        np.testing.assert_array_equal(call.result(60).outputs[0], -x)
        assert batch_of(call.result()).batch_rows == 3


def test_outputs_that_have_no_row_for_each_input_are_made_for_each_call_alone(session):
    model = session.load_model(appender().SerializeToString(), max_batch=2, max_delay=UNTIL_FULL)
    calls = [session.submit(session.run, [model(history=[[0]], x=[x])["positive"]]) for x in ([1, 2], [-3, 4])]
    assert [call.result(60).outputs[0].tolist() for call in calls] == [[1, 2], [4]]


@pytest.mark.parametrize(
    ("trouble", "timeout", "error"),
    [
        (FAILING, None, errors.InvalidArgument),
        (ENDLESS, 1, errors.DeadlineExceeded),
        pytest.param(
            CRASHING, None, errors.Aborted, marks=pytest.mark.skipif(platform.machine() != "x86_64", reason="no trap")
        ),
    ],
    ids=["bad input", "timeout", "crash"],
)
def test_one_callers_trouble_touches_no_other_in_its_batch(session, other, wait_until, trouble, timeout, error):
    model = session.load_model(TROUBLEMAKER, max_batch=5, max_delay=UNTIL_FULL)
    theirs = other.load_model(TROUBLEMAKER)

    def divide(n):
        return session.submit(session.run, [model(a=[10 * n], b=[10])["y"]])

    calls = [divide(n) for n in range(4)]
    wait_until(lambda: model.stats().waiting_calls == 4)
    with pytest.raises(error):
        other.run([theirs(trouble)["y"]], timeout=timeout)
    if model.stats().waiting_calls == 4:  # on a slow machine its time was up before the batch began
        divide(0).result(60)
    assert [call.result(60).outputs[0].tolist() for call in calls] == [[0], [1], [2], [3]]


@pytest.mark.parametrize(
    ("inputs", "outputs", "message"),
    [
        ([1, 3], [1, 3], "input 'x' has shape (1, 3)"),
        ([2, "batch"], [2, "batch"], "input 'x' has shape (2, None)"),
        (["batch"], [], "output 'y' has shape ()"),
    ],
)
def test_a_model_with_no_free_first_axis_is_refused(session, inputs, outputs, message):
    op = node("Neg", ["x"], ["y"]) if outputs else node("ReduceSum", ["x"], ["y"], keepdims=0)
    content = model_of(graph([op], [tensor("x", inputs)], [tensor("y", outputs)])).SerializeToString()
    before = session.stats().models
    with pytest.raises(errors.InvalidArgument, match=re.escape(message)) as raised:
        session.load_model(content, max_batch=8)
    assert (raised.value.reason, session.stats().models) == ("NO_BATCH_AXIS", before)


def test_settings_are_unset_until_stated_and_must_agree(session, other):
    first = session.load_model(counter().SerializeToString())
    with pytest.raises(errors.InvalidArgument, match="first axis"):
        other.load_model(counter().SerializeToString(), max_batch=8)
    assert (first.stats().max_batch, session.run([first(steps=2)["count"]]).outputs[0]) == (None, 2)

    plain = session.load_model(ACCUMULATOR)
    for slip in ({"max_batch": 0}, {"max_batch": 1.5}, {"max_delay": 1}, {"max_batch": 2, "max_delay": -1}):
        with pytest.raises(errors.InvalidArgument, match=list(slip)[-1]):
            other.load_model(ACCUMULATOR, **slip)
    other.load_model(ACCUMULATOR, max_batch=8, max_delay=1 / 300)
    with ts.connect(session.target, transport="unary") as far:
        far.load_model(ACCUMULATOR, max_delay=1 / 300)
        with pytest.raises(errors.FailedPrecondition, match=r"max_batch=8.*max_batch=9") as raised:
            far.load_model(ACCUMULATOR, max_batch=9)
    assert raised.value.reason == "MODEL_SETTINGS_DIFFER"
    assert (plain.stats().max_batch, plain.stats().max_delay) == (8, pytest.approx(1 / 300))


def test_the_queue_is_bounded_and_is_in_the_metrics_and_the_status_page(start_server, wait_until):
    server = start_server("--max-model-queue", 2, "--metrics-listen", "127.0.0.1:0")
    with ts.connect(server.target) as session:
        model = session.load_model(TROUBLEMAKER, shared_name="divide", max_batch=3, max_delay=UNTIL_FULL)
        calls = [session.submit(session.run, [model(a=[n], b=[1])["y"]]) for n in range(2)]
        wait_until(lambda: model.stats().waiting_calls == 2)
        with pytest.raises(errors.ResourceExhausted, match="--max-model-queue") as raised:
            session.run([model(a=[1], b=[1])["y"]])
        assert raised.value.reason == "MODEL_QUEUE_FULL"
        assert re.search(r'model_waiting_calls\{model="divide",.*\} 2', fetch(server, "metrics").text)

        calls[0].cancel()
        wait_until(lambda: model.stats().waiting_calls == 1)
        assert session.run([model(a=[8, 9], b=[1, 1])["y"]]).outputs[0].tolist() == [8, 9]
        metrics = fetch(server, "metrics").text
        for name, value in {"batch_rows_count": 1, "batch_rows_sum": 3, "queue_seconds_count": 2, "version": 1}.items():
            assert re.search(rf'tensorsession_model_{name}\{{model="divide",.*\}} {value}\.0', metrics), name
        assert re.search(r'batch_rows_bucket\{le="2.0",.* 0.0\n.*batch_rows_bucket\{le="4.0",.* 1.0', metrics)
        for shown in (fetch(server).text, run_cli("ls", "--server", server.target).stdout):
            assert re.search(r"(?s)divide.*3\.0 of 3.*\d ms", shown)


def test_coroutines_are_batched_too(server):
    async def main():
        async with ts.aio.connect(server.target) as session:
            model = await session.load_model(TROUBLEMAKER, max_batch=50, max_delay=UNTIL_FULL)
            results = await asyncio.gather(*(session.run([model(a=[3 * n], b=[3])["y"]]) for n in range(200)))
            return [result.outputs[0].item() for result in results], await model.stats()

    quotients, stats = asyncio.run(main())
    assert (quotients, stats.total_batches) == (list(range(200)), 4)
