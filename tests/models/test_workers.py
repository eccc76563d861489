"""An ONNX model runs in a process of its own, whose faults lose nothing."""

import platform
import re
import signal
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest

import tensorsession as ts
from support.onnx_models import (
    CRASHING,
    ENDLESS,
    Type,
    appender,
    graph,
    model_of,
    node,
    onnx,
    tensor,
    troublemaker,
)
from tensorsession import errors

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="limits and the watch for hangs need Linux")

TROUBLEMAKER, APPENDER = troublemaker().SerializeToString(), appender().SerializeToString()
MIB = 2**20


@pytest.fixture
def load(server, session, wait_until):
    """Gives the model, and its worker's process."""

    def load(*source, server=server, session=session, **options):
        before = psutil.Process(server.process.pid).children()
        model = session.load_model(*source, **options)
        (worker,) = set(psutil.Process(server.process.pid).children()) - set(before)
        return model, worker

    return load


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def begin_endless_call(session, model, worker, wait_until, inputs=ENDLESS):
    before = worker.cpu_times().user
    call = session.submit(session.run, [model(inputs)["y"]])
    wait_until(lambda: worker.cpu_times().user > before + 0.05, 100)
    return call


@pytest.mark.skipif(platform.machine() != "x86_64", reason="this division is no trap elsewhere")
def test_a_kernels_crash_fails_its_call_and_the_model_comes_back_by_itself(session, wait_until):
    model, held, jobs = session.load_model(TROUBLEMAKER), session.put([1, 2]), session.staging_map()
    jobs.put(1, [3])
    with pytest.raises(errors.Aborted, match="Floating point exception") as raised:
        session.run([model(CRASHING)["y"]])
    assert raised.value.reason == "MODEL_CRASHED"
    wait_until(lambda: model.stats().restarts == 1)
    assert session.run([model(a=[8], b=[2])["y"]]).outputs[0] == 4
    assert (session.get(held).tolist(), jobs.pop()[0]) == ([1, 2], 1)


def test_kept_state_outlives_its_worker(session, load, wait_until):
    model, worker = load(APPENDER)
    history, x = np.zeros((1, 0), np.float32), np.arange(50_000, dtype=np.float32)[None]
    for step in range(8):
        if step == 5:
            worker.kill()
            wait_until(lambda: not worker.is_running())
        (history,) = session.run([ts.keep(model(history=history, x=x + step)["longer"])]).outputs
    model.close()
    np.testing.assert_array_equal(session.get(history), np.hstack([x + step for step in range(8)]))


def test_kept_state_is_read_and_written_where_it_lies(server, session, load, wait_until):
    def status(process, field):
        return 1024 * int(re.search(rf"{field}:\s+(\d+) kB", Path(f"/proc/{process.pid}/status").read_text())[1])

    model, worker = load(APPENDER)
    history = np.ones((1, 16 * MIB), np.float32)
    for step in range(6):
        if step == 3:  # by now the server knows how the state grows, and the worker needs no room for a copy of it
            worker.rlimit(psutil.RLIMIT_DATA, (status(worker, "VmData") + 16 * MIB,) * 2)
            Path(f"/proc/{server.process.pid}/clear_refs").write_text("5")  # which resets the peak
            peak = status(server.process, "VmHWM")
        (history,) = session.run([ts.keep(model(history=history, x=[[step]])["longer"])]).outputs

    assert status(server.process, "VmHWM") < peak + 32 * MIB
    assert session.get(history, np.s_[0, -7:]).tolist() == [1, 0, 1, 2, 3, 4, 5]
    maps = Path(f"/proc/{worker.pid}/maps")
    wait_until(
        lambda: set(re.findall(r" (\S{4}) .*tensorsession-model", maps.read_text())) == {"r--s"}
    )  # none writable


def test_outputs_are_right_whatever_their_shapes_do(session):
    model, random = session.load_model(APPENDER), np.random.default_rng(0)
    results = []
    for step in range(30):  # at first `positive` is as long as `x`, and then it stops being so
        rows, past, new = random.integers(1, 4), random.integers(30_000), random.choice([1, 20_000, 30_000])
        history, x = (random.random((rows, size), np.float32) + 0.1 for size in (past, new))
        x -= 0.5 * (step > 15)
        fed = ts.ops.raw("Transpose", history.T.copy(), [1, 0]) if step % 2 else history
        outputs = model(history=fed, x=x)
        results.append((history, x, session.run([ts.keep(outputs["longer"]), ts.keep(outputs["positive"])]).outputs))
    for history, x, (longer, positive) in results:
        np.testing.assert_array_equal(session.get(longer), np.hstack([history, x]))
        np.testing.assert_array_equal(session.get(positive), x[x > 0])


def test_an_output_may_be_an_input_or_a_weight(session):
    weights = np.arange(40_000, dtype=np.float32)
    outputs = [tensor(name) for name in ("x", "same", "weights")]
    content = model_of(graph([node("Identity", ["x"], ["same"])], [tensor("x")], outputs, weights=weights))
    model = session.load_model(content.SerializeToString())
    for step in range(4):
        found = session.run(list(model(x=weights + step).values())).outputs
        np.testing.assert_array_equal(found, [weights + step, weights + step, weights])


def test_a_killed_worker_fails_the_call_that_it_was_running(session, load, wait_until):
    model, worker = load(TROUBLEMAKER)
    call = begin_endless_call(session, model, worker, wait_until)
    worker.kill()
    with pytest.raises(errors.Aborted, match="signal 9"):
        call.result(60)
    assert session.run([model(a=[8], b=[2])["y"]]).outputs[0] == 4


def test_a_call_that_cannot_be_stopped_ends_its_worker_and_others_run_again(session, load, wait_until):
    model, worker = load(TROUBLEMAKER)
    stuck = begin_endless_call(session, model, worker, wait_until)
    worker.send_signal(signal.SIGSTOP)
    wait_until(lambda: worker.status() == psutil.STATUS_STOPPED)
    innocent = session.submit(session.run, [model(a=[8], b=[2])["y"]])
    stuck.cancel()
    assert innocent.result(100).outputs[0] == 4
    assert has_ended(worker) and model.stats().restarts == 1


@pytest.mark.long
def test_a_worker_that_does_nothing_is_replaced_with_no_timeout(session, load, wait_until):
    model, worker = load(TROUBLEMAKER)
    stuck = begin_endless_call(session, model, worker, wait_until)
    worker.send_signal(signal.SIGSTOP)
    with pytest.raises(errors.Aborted, match="hung"):
        stuck.result(100)
    assert session.run([model(a=[8], b=[2])["y"]]).outputs[0] == 4


def test_memory_that_a_kernel_takes_for_itself_is_limited_too(start_server):
    words = [tensor(name, None, Type.STRING) for name in ("x", "y")]
    tiled = graph([node("Expand", ["x", "count"], ["y"])], [words[0], tensor("count", [1], Type.INT64)], words[1:])
    with ts.connect(start_server("--max-model-memory", "32MiB").target) as session:
        model = session.load_model(model_of(tiled).SerializeToString())
        with pytest.raises(errors.ResourceExhausted, match="--max-model-memory"):
            session.run([model(x=[b"a" * 100_000], count=[100_000])["y"]])
        assert session.run([model(x=["é"], count=[2])["y"]]).outputs[0].tolist() == ["é".encode()] * 2


def test_workers_end_with_their_model_and_with_the_server(start_server, load, wait_until):
    server = start_server()
    with ts.connect(server.target, reconnect_timeout=0) as session:
        here = {"server": server, "session": session}
        (closed, first), (model, second) = load(APPENDER, **here), load(TROUBLEMAKER, **here)
        closed.close()
        wait_until(lambda: not first.is_running())
        begin_endless_call(session, model, second, wait_until)
        server.kill()
        wait_until(lambda: has_ended(second))


def test_a_model_keeps_its_weights_whatever_happens_to_its_files(start_server, load, wait_until, tmp_path):
    def write(folder, scale):
        folder.mkdir(exist_ok=True)
        (folder / "lookup.data").unlink(missing_ok=True)
        inner = graph([node("Identity", ["bias"], ["b"])], [], [tensor("b")], bias=np.full(5000, scale, np.float32))
        nodes = [node("If", ["yes"], ["b"], then_branch=inner, else_branch=inner), node("Add", ["table", "b"], ["t"])]
        nodes += [node("Gather", [table, "ids"], [name]) for table, name in (("table", "y"), ("t", "z"))]
        inputs = [tensor("ids", [None], Type.INT64), tensor("yes", [], Type.BOOL)]
        lookup = graph(nodes, inputs, [tensor("y"), tensor("z")], table=scale * np.arange(5000, dtype=np.float32))
        onnx.save(model_of(lookup), folder / "lookup.onnx", save_as_external_data=True, location="lookup.data")

    def answer(model):
        return [each.item() for each in session.run(list(model(ids=[4000], yes=True).values())).outputs]

    models, data = tmp_path / "models", tmp_path / "models" / "lookup.data"
    write(models, 1)
    write(tmp_path / "next", 2)
    server = start_server("--model-dir", models)
    with ts.connect(server.target) as session:
        old, worker = load(name="lookup.onnx", server=server, session=session)
        (tmp_path / "next" / "lookup.data").replace(data)
        new, new_worker = load(name="lookup.onnx", server=server, session=session)
        worker.kill()
        wait_until(lambda: not worker.is_running())
        assert (answer(old), answer(new)) == ([4000, 4001], [8000, 8002])

        for content in (bytes(data.stat().st_size), b""):
            data.write_bytes(content)
            assert answer(new) == [8000, 8002]
        with pytest.raises(errors.InvalidArgument, match=r"lookup\.data, which has 0"):
            session.load_model(name="lookup.onnx")
        new_worker.kill()
        wait_until(lambda: not new_worker.is_running())
        with pytest.raises(errors.FailedPrecondition, match=r"'lookup\.data' has been written to") as raised:
            answer(new)
        assert raised.value.reason == "MODEL_CHANGED"
        write(models, 3)
        assert (new.update(name="lookup.onnx"), answer(new)) == (2, [12000, 12003])

        data.replace(tmp_path / "outside.data")
        data.symlink_to(tmp_path / "outside.data")
        (models / "lookup.onnx").touch()
        with pytest.raises(errors.InvalidArgument, match="no file within the model's folder"):
            session.load_model(name="lookup.onnx")
