"""SavedModels: by `load_model`, from the command line, and by TensorFlow's own loaders."""

import asyncio
import json
import os
import shutil

import numpy as np
import pytest
from click.testing import CliRunner

import tensorsession as ts
import tensorsession.aio
from support.raw import Raw, tensor
from support.restarts import StoringServer
from support.servers import RunningServer, run_cli
from tensorsession import errors
from tensorsession_server.cli import main

tf = pytest.importorskip("tensorflow")
from support import saved_models  # noqa: E402

KINDS = ["v1", "text", "v2", "keras"]


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


@pytest.fixture(scope="module")
def cases(directory):
    return {
        "v1": saved_models.write_v1(directory / "v1"),
        "text": saved_models.write_v1(directory / "text", as_text=True),
        "v2": saved_models.write_v2(directory / "v2"),
        "keras": saved_models.write_keras(directory / "keras"),
    }


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    """An environment in which neither TensorFlow nor ONNX Runtime can be imported."""
    folder = tmp_path_factory.mktemp("bare")
    (folder / "sitecustomize.py").write_text("import sys\nsys.modules.update(tensorflow=None, onnxruntime=None)\n")
    return {**os.environ, "PYTHONPATH": os.pathsep.join([str(folder), *filter(None, [os.getenv("PYTHONPATH")])])}


@pytest.fixture(scope="module")
def server(directory, cases, bare):
    running = RunningServer("--model-dir", directory, "--files-dir", directory, "--max-model-memory", "64MiB", env=bare)
    yield running
    running.stop()


def call(session, model, timeout=None, **inputs):
    outputs = model(inputs)
    return dict(zip(outputs, session.run(list(outputs.values()), timeout=timeout).outputs, strict=True))


def require_same(outputs, expected):
    assert outputs.keys() == expected.keys()
    for name, value in expected.items():
        if isinstance(value, bytes):
            assert np.asarray(outputs[name], object).item() == value
        else:
            np.testing.assert_allclose(outputs[name], value, rtol=1e-5, strict=True)


@pytest.mark.parametrize("kind", KINDS)
def test_a_saved_model_gives_tensorflows_outputs_and_all_its_memory_back(session, cases, kind):
    inputs, expected = cases[kind]
    with session.load_model(name=kind) as model:
        assert [spec.shape[0] for spec in model.inputs.values()] == [None]
        for _ in range(4):  # the engine changes its way at the third
            require_same(call(session, model, **inputs), expected)

    assert (session.stats().models, session.stats().held_bytes) == (0, 0)


def test_signatures_and_sessions_share_one_copy_and_its_variables(session, other, cases):
    inputs, expected = cases["v2"]
    serve, set_scale = session.load_model(name="v2"), other.load_model(name="v2/saved_model.pb", signature="set")
    assert session.stats().models == 1 and 4 * 2**20 < session.stats().model_bytes < 5 * 2**20

    call(other, set_scale, x=other.put(np.float32(6)))

    (kept,) = session.run([ts.keep(serve(inputs)["scaled"] + 1)]).outputs
    assert session.get(kept).tolist() == (expected["scaled"] * 3 + 1).tolist()


def test_asyncio_and_plain_grpc_name_a_signature(server):
    async def count():
        async with await ts.aio.connect(server.target) as session:
            model = await session.load_model(name="v2", signature="count")
            return (await session.run([model(x=5)["y"]])).outputs[0]

    assert asyncio.run(count()) == 5
    raw = Raw(server.target)
    session = raw.CreateSession().session_id
    model = raw.LoadModel(session_id=session, name="v2", signature="count").model
    names = {"input_names": {"list": {"s": [b"x"]}}, "output_names": {"list": {"s": [b"y"]}}}
    values = {"model": tensor("STRING", string_val=[model.encode()]), "x": tensor("INT64", int64_val=[7])}
    nodes = [{"name": name, "op": "Const", "attr": {"value": {"tensor": value}}} for name, value in values.items()]
    nodes.append({"name": "call", "op": "CallModel", "input": list(values), "attr": names})
    (output,) = raw.Run(session_id=session, graph={"node": nodes}, fetches=["call"]).outputs
    raw.CloseSession(session_id=session)
    assert np.frombuffer(output.tensor_content, np.int64) == 7


def test_a_call_is_limited_in_time_and_memory_and_to_reading_its_own_folder(session, directory, wait_until):
    names = "count", "fill", "read", "write"
    count, fill, read, write = models = [session.load_model(name="v2", signature=name) for name in names]
    with pytest.raises(errors.DeadlineExceeded):
        call(session, count, timeout=0.05, x=2**62)
    with pytest.raises(errors.ResourceExhausted, match="--max-model-memory"):
        call(session, fill, x=2**24)
    with pytest.raises(errors.PermissionDenied):
        call(session, read, x=b"../v1/assets/words.txt")
    with pytest.raises(errors.PermissionDenied):
        call(session, write, x=b"new")

    assert call(session, fill, x=3)["y"] == 4 and not (directory / "v2" / "new").exists()
    for model in models:
        model.close()
    wait_until(lambda: session.stats().held_bytes == 0)


def test_a_load_that_fails_says_why_and_keeps_nothing(session, directory):
    def spoiled(name, change):
        shutil.rmtree(directory / "spoiled", ignore_errors=True)
        path = shutil.copytree(directory / "v2", directory / "spoiled") / name
        path.write_bytes(change(path.read_bytes())) if change else path.unlink()
        return {"name": "spoiled"}

    before = session.stats().used_bytes
    session.load_model(name="v2").close()
    data = "variables/variables.data-00000-of-00001"
    for arguments, error, words in [
        (lambda: {"name": "v2", "signature": "absent"}, errors.NotFound, "it has 'count', 'fill'"),
        (lambda: {"name": "v2", "signature": "python"}, errors.Unimplemented, "PyFunc"),
        (lambda: {"name": "v2/variables"}, errors.NotFound, "saved_model.pb"),
        (lambda: spoiled("saved_model.pb", lambda good: good[:-9]), errors.InvalidArgument, "does not parse"),
        (lambda: spoiled("saved_model.pb", lambda good: b""), errors.InvalidArgument, "no graph"),
        (lambda: spoiled(data, lambda good: good[::-1]), errors.DataLoss, "damaged"),
        (lambda: spoiled("variables/variables.index", None), errors.NotFound, "no checkpoint"),
        (lambda: spoiled("assets/words.txt", None), errors.NotFound, "assets/words.txt"),
    ]:
        with pytest.raises(error, match=words):
            session.load_model(**arguments())
        stats = session.stats()
        assert (stats.models, stats.held_bytes) == (0, 0) and abs(stats.used_bytes - before) < 4096  # kept replies


def test_new_variables_make_a_new_model_and_a_restart_keeps_the_signature(tmp_path, directory, cases):
    shutil.copytree(directory / "v2", tmp_path / "model")
    server = StoringServer(tmp_path / "state", "--model-dir", tmp_path)
    try:
        with ts.connect(server.target, reconnect_timeout=60) as session:
            count = session.load_model(name="model", signature="count")
            os.utime(tmp_path / "model" / "variables" / "variables.index", (0, 0))
            serve = session.load_model(name="model")
            assert session.stats().models == 2

            server.restart("--model-dir", tmp_path)

            assert call(session, count, x=3)["y"] == 3
            require_same(call(session, serve, **cases["v2"][0]), cases["v2"][1])
    finally:
        server.stop()


@pytest.mark.parametrize("kind", KINDS)
def test_tensorflows_loaders_run_a_saved_model_here(server, directory, cases, kind):
    (inputs, expected), v1 = cases[kind], tf.compat.v1
    target, config = f"grpc://{server.target}", v1.ConfigProto(isolate_session_state=True)
    with tf.Graph().as_default(), v1.Session(target, config=config) as session:
        signature = v1.saved_model.load(session, ["serve"], str(directory / kind)).signature_def["serving_default"]
        feeds = {signature.inputs[name].name: value for name, value in inputs.items()}
        require_same(session.run({name: info.name for name, info in signature.outputs.items()}, feeds), expected)
    if kind in ("v2", "keras"):
        with tf.Graph().as_default(), v1.Session(target, config=config) as session:
            loaded = tf.saved_model.load(str(directory / kind))
            outputs = loaded.signatures["serving_default"](**{name: tf.constant(x) for name, x in inputs.items()})
            session.run(v1.global_variables_initializer())
            session.run(v1.tables_initializer())
            require_same(session.run(outputs), expected)


def test_run_calls_a_signature_with_no_server(directory, cases, bare, tmp_path):
    np.save(tmp_path / "in.npy", cases["keras"][0]["images"].astype(np.float64))
    ran = run_cli(
        "run", directory / "keras", "--feed", f"images={tmp_path}/in.npy", "-o", tmp_path / "out.npz", env=bare
    )
    assert (ran.returncode, ran.stderr) == (0, "")
    require_same(dict(np.load(tmp_path / "out.npz")), cases["keras"][1])

    def run(kind, *flags):
        return CliRunner().invoke(main, ["run", str(directory / kind), *flags], catch_exceptions=False)

    ids = json.loads(run("v1", "--feed", 'words=["bird"]', "--fetch", "ids", "--json").output)
    assert ids == {"outputs": {"ids": {"dtype": "int64", "shape": [1], "values": [1]}}}
    assert run("v2", "--signature", "set", "--feed", "x=4").output == "y: float32 ()\n4.\n"
    assert "also needs 'words'" in run("v2").output
    assert "timeout" in run("v2", "--signature", "count", "--feed", f"x={2**62}", "--timeout", "50ms").output


def test_check_looks_at_what_a_load_needs(directory, cases, tmp_path):
    def check(path, *flags):
        result = CliRunner().invoke(main, ["check", str(path), *flags], catch_exceptions=False)
        return result.exit_code, result.output

    for kind, flags in [("v1", ()), ("text", ()), ("keras", ()), ("v2", ("--signature", "serving_default"))]:
        assert check(directory / kind, *flags) == (0, f"{directory / kind} can run\n")
    assert "refused: PyFunc" in check(directory / "v2")[1]
    assert check(directory / "v2", "--signature", "absent")[0] == 2
    shutil.copytree(directory / "v1", tmp_path / "v1", ignore=shutil.ignore_patterns("assets"))
    assert "lacks 'assets/words.txt'" in check(tmp_path / "v1")[1]


def test_a_saved_model_is_batched_and_updated(session, other, directory, cases):
    inputs, expected = cases["keras"]
    model = session.load_model(name="keras", shared_name="scorer", max_batch=2, max_delay=1000)
    calls = [session.submit(session.run, [model(images=row[None])["scores"]]) for row in inputs["images"]]
    np.testing.assert_allclose([each.result(60).outputs[0][0] for each in calls], expected["scores"], atol=1e-5)
    assert model.stats().total_batches == 1
    with pytest.raises(errors.InvalidArgument, match="cannot replace the model"):
        model.update(name="v2")

    with pytest.raises(errors.InvalidArgument, match="no first axis"):
        session.load_model(name="v2", signature="count", max_batch=2)
    words, tripled = saved_models.write_v2(directory / "v2-tripled", scale=3.0)
    learner, actor = (each.load_model(name="v2", shared_name="scaler") for each in (session, other))
    assert learner.update(name="v2-tripled") == 2
    np.testing.assert_array_equal(call(other, actor, **words)["scaled"], tripled["scaled"])
