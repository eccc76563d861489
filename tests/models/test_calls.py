"""Loading and calling models."""

import asyncio
import base64
import json
import re
import sys
from pathlib import Path

import numpy as np
import pytest

import tensorsession as ts
from support.onnx_models import WEIGHTS, accumulator, counter, graph, model_of, node, tensor
from support.proxy import Proxy
from support.servers import run_cli
from support.tools import ROOT, require, run_tool
from tensorsession import errors

ACCUMULATOR, COUNTER = accumulator().SerializeToString(), counter().SerializeToString()
X, ZERO = np.array([[1, 2, 3]], np.float32), np.zeros((1, 2), np.float32)
FOR_EVER = 2**62


@pytest.fixture(scope="module", autouse=True)
def _loaded_once(_shared_server):
    with ts.connect(_shared_server.target) as session:
        models = [session.load_model(each) for each in (ACCUMULATOR, COUNTER)]
        yield models


def model_calls(server):
    return sum(
        each["calls"] for each in json.loads(run_cli("ls", "--json", "--server", server.target).stdout)["models"]
    )


@pytest.mark.parametrize("transport", ["auto", "stream", "unary"])
def test_a_model_takes_values_handles_and_ops_and_its_outputs_are_fetched_or_kept(session):
    model = session.load_model(ACCUMULATOR)
    assert model.inputs == {
        "x": ts.TensorSpec(dtype=np.dtype("float32"), shape=(None, 3)),
        "state.in": ts.TensorSpec(dtype=np.dtype("float32"), shape=None),
    }
    assert (list(model.outputs), model.outputs["y"].shape) == (["y", "state.out"], (None, 2))

    first = model({"state.in": session.put(ZERO + 1)}, x=[[1, 2, 3]])
    x = ts.placeholder("float32")
    second = model({"state.in": first["state.out"]}, x=x * 2)
    result = session.run([second["y"] + 1, ts.keep(second["state.out"])], {x: X}, trace=True)

    np.testing.assert_array_equal(result.outputs[0], 2 * X @ WEIGHTS + 1)
    np.testing.assert_array_equal(session.get(result.outputs[1]), 3 * X @ WEIGHTS + 1)
    traced = [each for each in ts.RunMetadata.parse(result.metadata).nodes if each.op == "CallModel"]
    assert [each.output_bytes for each in traced] == [(8, 8), (8, 8)]


@pytest.mark.parametrize("transport", ["auto", "stream"])
def test_a_file_larger_than_a_message_can_be_sent(start_server, transport, tmp_path):
    weights = np.random.default_rng(0).integers(9, size=(3, 500_000)).astype(np.float32)
    (tmp_path / "large.onnx").write_bytes(accumulator(weights).SerializeToString())
    with ts.connect(start_server("--max-message-size", "1MiB").target, transport=transport) as session:
        model = session.load_model(tmp_path / "large.onnx")
        np.testing.assert_array_equal(session.run([model({"state.in": 0}, x=X)["y"]]).outputs[0], X @ weights)
        assert weights.nbytes <= session.stats().model_bytes <= session.stats().used_bytes


def test_a_loop_that_keeps_its_state_adds_no_nodes_and_leaks_no_handles(session):
    model, rows = session.load_model(ACCUMULATOR), 200_000  # so large that each run frees the last state itself
    state, nodes = np.zeros((rows, 2), np.float32), set()
    for step in range(12):
        (state,) = session.run([ts.keep(model({"state.in": state}, x=[[step, 0, 0]])["state.out"])]).outputs
        nodes.add(session.stats().graph_nodes if step % 4 == 0 else None)

    assert len(nodes - {None}) == 1
    assert (session.stats().handles, session.stats().session_held_bytes) == (1, rows * 8)
    np.testing.assert_array_equal(session.get(state, -1), 66 * WEIGHTS[0])


def test_sessions_share_a_model_until_the_last_lets_go(server, session, other):
    content, before = accumulator(WEIGHTS + 1).SerializeToString(), session.stats()
    first = session.load_model(content)
    loaded = session.stats()
    second, third = other.load_model(content), other.load_model(content)
    assert (loaded.models, session.stats().models) == (before.models + 1, before.models + 1)
    assert session.stats().model_bytes == loaded.model_bytes > before.model_bytes
    assert re.search(r"MODEL +NAME +SESSIONS.*(\n.*)*\n\w{8} +- +2 ", run_cli("ls", "--server", server.target).stdout)

    y = first({"state.in": 0}, x=X)["y"]
    with pytest.raises(errors.InvalidArgument, match="another session"):
        other.run([y])
    first.close()
    first.close()
    with pytest.raises(errors.InvalidArgument, match="was unloaded"):
        session.run([y])
    y = second({"state.in": 0}, x=X)["y"]
    del second, third
    other.stats()  # which frees what has been collected
    np.testing.assert_array_equal(other.run([y]).outputs[0], X @ (WEIGHTS + 1))
    del y
    assert (other.stats().models, other.stats().model_bytes) == (before.models, before.model_bytes)


def test_wrong_inputs_get_errors_that_name_them_and_lose_nothing(session):
    model, held = session.load_model(ACCUMULATOR), session.put(ZERO + 7)
    for inputs, reason, message in [
        ({"z": X}, "UNKNOWN_MODEL_TENSOR", "no input 'z'; it has 'x', 'state.in'"),
        ({}, "MISSING_FEED", "also needs 'x'"),
        ({"x": X.astype(int)}, "WRONG_DTYPE", "input 'x': a tensor of int64"),
        ({"x": session.put(X.astype(float))}, "WRONG_DTYPE", "input 'x' is float64, but the model takes float32"),
        ({"x": X.T}, "WRONG_SHAPE", "input 'x' has shape (3, 1), but the model takes (None, 3)"),
        ({"x": np.ones((3, 3)), "state.in": np.ones((2, 2))}, "MODEL_FAILED", "running Add node"),
    ]:
        with pytest.raises(errors.InvalidArgument, match=re.escape(message)) as raised:
            session.run([ts.keep(model({"state.in": held} | inputs)["y"])])
        assert raised.value.reason == reason and ".cc" not in raised.value.message
    np.testing.assert_array_equal(
        session.run([model({"state.in": held}, x=X)["state.out"]]).outputs[0], X @ WEIGHTS + 7
    )


@pytest.mark.parametrize(
    ("inputs", "outputs", "message"),
    [
        (["x"], ["y"], "a different name for each"),
        (["x", "x"], ["y"], "a different name for each"),
        (["x", "z"], ["y"], "no input 'z'"),
        (["x", "state.in"], ["z"], "no output 'z'"),
    ],
)
def test_the_server_checks_the_names_of_a_node_that_was_written_by_hand(session, inputs, outputs, message):
    model, attrs = session.load_model(ACCUMULATOR), {"input_names": inputs, "output_names": outputs}
    with pytest.raises(errors.InvalidArgument, match=message):
        session.run([ts.ops.raw("CallModel", model._loaded.handle, X, ZERO, attrs=attrs)])


@pytest.mark.parametrize(
    "content",
    [b"", ACCUMULATOR[:-30], model_of(graph([node("NoSuchOp", [], ["y"])], [], [tensor("y")])).SerializeToString()],
    ids=["empty", "cut short", "unknown op"],
)
def test_a_corrupt_model_is_refused_and_loses_nothing(session, content):
    held = session.put(X)
    before = session.stats()
    with pytest.raises(errors.InvalidArgument, match="no ONNX model that the server can run") as raised:
        session.load_model(content)
    assert raised.value.reason == "MALFORMED_MODEL" and "/proc" not in raised.value.message
    after = session.stats()
    assert (after.models, after.held_bytes) == (before.models, before.held_bytes)
    np.testing.assert_array_equal(session.get(held), X)


def test_slips_in_load_model_say_what_to_do(session, tmp_path):
    with pytest.raises(errors.NotFound, match="pass name="):
        session.load_model(tmp_path / "absent.onnx")
    with pytest.raises(errors.InvalidArgument, match="SerializeToString"):
        session.load_model(accumulator())
    with pytest.raises(errors.InvalidArgument, match="either"):
        session.load_model()
    with pytest.raises(errors.FailedPrecondition, match="--model-dir"):
        session.load_model(name="a.onnx")


def test_a_deadline_and_a_cancellation_end_a_call_and_the_server_answers_meanwhile(server, session, wait_until):
    model = session.load_model(COUNTER)
    idle = session.stats().used_bytes

    def running():  # a call in progress sets memory aside, until its thread has stopped
        return session.stats().used_bytes > idle + 2**20

    with pytest.raises(errors.DeadlineExceeded):
        session.run([model(steps=FOR_EVER)["count"]], timeout=0.2)
    wait_until(lambda: not running())

    endless = session.submit(session.run, [model(steps=FOR_EVER)["count"]])
    wait_until(running)
    assert session.run([model(steps=5)["count"]]).outputs[0] == 5
    assert model_calls(server) == 1
    endless.cancel()
    wait_until(lambda: not running())


def test_a_deadline_ends_a_load(session, wait_until):
    before = session.stats()
    with pytest.raises(errors.DeadlineExceeded, match="the load passed"):
        session.load_model(accumulator(WEIGHTS + 2).SerializeToString(), timeout=0.02)
    wait_until(lambda: session.stats().used_bytes < before.used_bytes + 2**20)
    assert session.stats().models == before.models


def test_a_call_whose_connection_breaks_is_run_again(server, session, wait_until):
    with Proxy(server.target) as proxy, ts.connect(proxy.target, transport="stream") as far:
        model = far.load_model(COUNTER)
        idle = session.stats().used_bytes
        call = far.submit(far.run, [model(steps=FOR_EVER)["count"]], timeout=2)
        wait_until(lambda: session.stats().used_bytes > idle + 2**20 or call.done())
        proxy.cut()
        with pytest.raises(errors.DeadlineExceeded):  # and not Aborted, as for a run that may have changed state
            call.result()


def test_aio_has_models_too(server):
    async def main():
        async with ts.aio.connect(server.target) as session:
            async with await session.load_model(COUNTER) as model:
                results = await asyncio.gather(*(session.run([model(steps=steps)["count"]]) for steps in range(9)))
            with pytest.raises(errors.InvalidArgument, match="was unloaded"):
                await session.run([model(steps=1)["count"]])
        return [int(result.outputs[0]) for result in results]

    assert asyncio.run(main()) == list(range(9))


def test_nothing_is_copied_between_the_store_and_a_model(start_server):
    size = 128 * 2**20
    server = start_server("--max-model-memory", "1GiB")

    def peak():
        status = Path(f"/proc/{server.process.pid}/status")
        found = re.search(r"VmHWM:\s+(\d+) kB", status.read_text() if status.exists() else "")
        return int(found[1]) * 1024 if found else pytest.skip("needs /proc to tell a process's peak memory")

    with ts.connect(server.target) as session:
        negate = model_of(graph([node("Neg", ["x"], ["y"])], [tensor("x")], [tensor("y")]))
        model = session.load_model(negate.SerializeToString())
        (x,) = session.run([ts.keep(ts.ops.raw("Fill", [size // 4], np.float32(1)))]).outputs
        before = peak()
        (y,) = session.run([ts.keep(model(x=x)["y"])]).outputs
        assert 0.5 * size < peak() - before < 1.5 * size  # the output; a copy of it or of the input would double that

        model.close()
        assert (session.stats().held_bytes, session.get(y, -1), session.get(x, -1)) == (2 * size, -1, 1)


def test_the_manuals_grpcurl_example_runs(server, tmp_path):
    require("grpcurl", "jq")
    page = (ROOT / "docs" / "models.md").read_text()
    run_tool(sys.executable, "-c", re.search(r"(?s)```python\n(.*?)```", page)[1], cwd=tmp_path)
    script = re.search(r"(?s)## From grpcurl.*?```sh\n(.*?)```", page)[1].replace("localhost:8470", server.target)
    script += """call CloseSession <<<"{\\"session_id\\": \\"$session\\"}" >/dev/null"""
    (output,) = json.loads(run_tool("bash", "-ec", script, cwd=tmp_path).stdout)["outputs"]
    assert np.frombuffer(base64.b64decode(output["tensor_content"]), np.float32).tolist() == [8, 4]
