"""What a model may not do, and what the operator decides."""

import os

import numpy as np
import pytest

import tensorsession as ts
from support.access import TOKENS, fetch, write_token_file
from support.onnx_models import (
    WEIGHTS,
    Type,
    accumulator,
    filler,
    graph,
    helper,
    model_of,
    node,
    onnx,
    onnxruntime,
    tensor,
)
from support.restarts import StoringServer
from support.servers import run_cli
from tensorsession import errors
from tensorsession_server.models.worker import model_file

X = np.array([[1, 2, 3]], np.float32)
MIB = 2**20


def product(session, model):
    return session.run([model({"state.in": 0}, x=X)["y"]]).outputs[0].tolist()


def external():
    stored = Type(name="y", data_type=Type.UINT8, dims=[6], data_location=Type.EXTERNAL)
    stored.external_data.add(key="location", value="secret.txt")
    return stored


def giving_y(*nodes, element=Type.UINT8, **initializers):
    return helper.make_graph(nodes, "test", [], [tensor("y", None, element)], **initializers)


def forbidden_models():
    sparse = helper.make_sparse_tensor(external(), onnx.numpy_helper.from_array(np.arange(6)), [6])
    constant = node("Constant", [], ["y"], value=external())
    inner = giving_y(initializer=[external()])
    nested = giving_y(node("If", ["c"], ["y"], then_branch=inner, else_branch=inner))
    function = helper.make_function("own", "F", [], ["y"], [constant], [helper.make_opsetid("", 20)])
    defaulting = helper.make_function("own", "F", [], ["y"], [], [], attribute_protos=constant.attribute)
    shadowing = helper.make_function("com.microsoft.nchwc", "Conv", [], ["y"], [], [])
    for main, functions, objection in [
        (inner, [], "external data"),
        (giving_y(sparse_initializer=[sparse]), [], "external data"),
        (giving_y(constant), [], "external data"),
        (giving_y(node("Constant", [], ["y"], sparse_value=sparse)), [], "external data"),
        (giving_y(node("If", ["c"], ["y"], then_branch=nested, else_branch=nested)), [], "external data"),
        (giving_y(node("F", [], ["y"], domain="own")), [function], "external data"),
        (giving_y(node("F", [], ["y"], domain="own")), [defaulting], "external data"),
        (giving_y(node("EPContext", [], ["y"], domain="com.microsoft", ep_cache_context="a.so")), [], "compiled code"),
        (giving_y(node("Op", [], ["y"], domain="ai.onnx.contrib")), [], "domain 'ai.onnx.contrib'"),
        (giving_y(node("Conv", [], ["y"], domain="com.microsoft.nchwc")), [shadowing], "domain"),
    ]:
        yield model_of(main, functions=functions), objection


def test_each_place_where_a_model_can_name_a_file_or_a_library_is_checked():
    for model, objection in forbidden_models():
        assert objection in next(model_file.objections(model), "none"), model


def test_a_clients_model_reads_no_file(start_server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "secret.txt").write_text("secret")
    reader = model_of(giving_y(initializer=[external()])).SerializeToString()
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = "model.ort"
    onnxruntime.InferenceSession(accumulator().SerializeToString(), options)

    with ts.connect(start_server().target) as session:
        with pytest.raises(errors.InvalidArgument, match="'y' is external data") as raised:
            session.load_model(reader)
        assert raised.value.reason == "MODEL_REFUSED"
        with pytest.raises(errors.InvalidArgument, match="no ONNX model"):
            session.load_model("model.ort")


def test_functions_of_a_models_own_are_allowed_but_outputs_must_be_tensors(session):
    double = helper.make_function(
        "own", "Double", ["x"], ["y"], [node("Add", ["x", "x"], ["y"])], [helper.make_opsetid("", 20)]
    )
    main = graph([node("Double", ["x"], ["y"], domain="own")], [tensor("x")], [tensor("y")])
    model = session.load_model(model_of(main, "own", functions=[double]).SerializeToString())
    assert session.run([model(x=4)["y"]]).outputs[0] == 8

    listed = helper.make_tensor_sequence_value_info("y", Type.FLOAT, None)
    with pytest.raises(errors.InvalidArgument, match=r"'y' is 'seq\(tensor\(float\)\)'"):
        session.load_model(model_of(graph([node("SequenceEmpty", [], ["y"])], [], [listed])).SerializeToString())


def test_a_model_that_asks_for_too_much_memory_is_refused(start_server):
    server = start_server("--max-memory", "512MiB", "--max-model-memory", "32MiB")
    with ts.connect(server.target) as session:
        model = session.load_model(filler().SerializeToString())
        ballast = session.put(np.zeros(256 * MIB - session.stats().model_bytes, np.uint8))

        def fill(size):
            return session.run([ts.keep(model(size=[size // 4])["ones"])]).outputs[0]

        for size in (64 * MIB, 2**50):
            with pytest.raises(errors.ResourceExhausted, match="raise --max-model-memory"):
                fill(size)
        kept = [fill(8 * MIB) for _ in range(26)]  # far more than the model's own memory holds
        assert session.stats().held_bytes == 208 * MIB + ballast.shape[0]
        kept.append(session.put(np.zeros(20 * MIB, np.uint8)))
        with pytest.raises(errors.ResourceExhausted, match="sets aside --max-model-memory"):
            fill(4)
        del kept[1:], ballast

        if os.path.exists("/proc/self/statm"):
            folded = filler()  # a constant size makes ONNX Runtime compute it during the load
            folded.graph.initializer.append(
                onnx.numpy_helper.from_array(np.array([128 * MIB]), folded.graph.input.pop().name)
            )
            with pytest.raises(errors.ResourceExhausted, match="loading the model takes more"):
                session.load_model(folded.SerializeToString())
        assert session.get(kept[0], -1) == session.get(fill(4), 0) == 1

        model.close()
        assert session.stats().used_bytes < 9 * MIB


def test_the_operators_models_are_found_by_name_and_only_within_their_directory(start_server, tmp_path):
    models = tmp_path / "models"
    (models / "sums").mkdir(parents=True)
    onnx.save(accumulator(), models / "sums" / "model.onnx", save_as_external_data=True, size_threshold=0)
    onnx.save(accumulator(), tmp_path / "outside.onnx")
    words = [tensor(name, None, Type.STRING) for name in "xy"]
    onnx.save(model_of(graph([node("StringConcat", ["x", "x"], ["y"])], words[:1], words[1:])), models / "twice.onnx")
    (models / "link.onnx").symlink_to(tmp_path / "outside.onnx")
    (models / "up").symlink_to(tmp_path)
    (models / "latest.onnx").symlink_to("sums/model.onnx")
    server = start_server("--model-dir", models, "--no-client-models", "--metrics-listen", "127.0.0.1:0")

    with ts.connect(server.target) as session:
        first, linked = session.load_model(name="sums/model.onnx"), session.load_model(name="latest.onnx")
        assert product(session, first) == product(session, linked) == (X @ WEIGHTS).tolist()
        assert session.stats().models == 1 and "sums/model.onnx" in fetch(server).text

        onnx.save(accumulator(-WEIGHTS), tmp_path / "new.onnx")
        (tmp_path / "new.onnx").replace(models / "sums" / "model.onnx")
        assert product(session, session.load_model(name="latest.onnx")) == (X @ -WEIGHTS).tolist()
        assert product(session, first) == (X @ WEIGHTS).tolist()

        twice = session.load_model(name="twice.onnx")
        assert session.run([twice(x=["é", ""])["y"]]).outputs[0].tolist() == ["éé".encode(), b""]
        with pytest.raises(errors.InvalidArgument, match="not UTF-8"):
            session.run([twice(x=b"\xff")["y"]])

        for name in ("../outside.onnx", "sums/../../outside.onnx", str(tmp_path / "outside.onnx"), "a\0", ""):
            with pytest.raises(errors.InvalidArgument, match="within --model-dir"):
                session.load_model(name=name)
        for name in ("link.onnx", "up/outside.onnx", "absent.onnx", "sums", "a" * 5000):
            with pytest.raises(errors.NotFound, match="has no model"):
                session.load_model(name=name)
        with pytest.raises(errors.FailedPrecondition, match="--no-client-models"):
            session.load_model(tmp_path / "outside.onnx")


def test_tenants_share_no_model(start_server, tmp_path):
    server, content = start_server("--token-file", write_token_file(tmp_path)), accumulator().SerializeToString()
    with ts.connect(server.target, token=TOKENS["ada"]) as ada, ts.connect(server.target, token=TOKENS["bob"]) as bob:
        hers = ada.load_model(content)
        assert bob.stats().models == 0
        with pytest.raises(errors.InvalidArgument, match="another session"):
            product(bob, hers)
        his = bob.load_model(content)
        ada.close()
        assert bob.stats().model_bytes > 0 and product(bob, his) == (X @ WEIGHTS).tolist()


@pytest.mark.parametrize(
    ("flags", "message"),
    [(("--model-provider", "Abacus"), "which has"), (("--model-dir", __file__), "is not a directory")],
)
def test_a_bad_setting_keeps_the_server_from_starting(flags, message):
    finished = run_cli("serve", "--listen", "127.0.0.1:0", *flags)
    assert finished.returncode == 1 and message in finished.stderr and len(finished.stderr.splitlines()) == 1


def test_without_the_extra_a_load_says_what_to_install(start_server, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys\nsys.modules['onnxruntime'] = None\n")
    env = {**os.environ, "PYTHONPATH": os.pathsep.join([str(tmp_path), *filter(None, [os.getenv("PYTHONPATH")])])}
    with ts.connect(start_server("--model-dir", tmp_path, env=env).target) as session:
        held = session.put(X)
        with pytest.raises(errors.FailedPrecondition, match=r"tensorsession\[onnx\]"):
            session.load_model(accumulator().SerializeToString())
        assert session.get(held).tolist() == X.tolist()
        with pytest.raises(errors.FailedPrecondition, match=r"tensorsession\[onnx\]"):
            session.load_model(name="sitecustomize.py")


def test_models_survive_restarts_even_one_that_cannot_load_them(tmp_path):
    onnx.save(accumulator(-WEIGHTS), tmp_path / "named.onnx")
    server = StoringServer(tmp_path / "state", "--model-dir", tmp_path)
    try:
        with ts.connect(server.target, reconnect_timeout=60) as session:
            sent, named = session.load_model(accumulator().SerializeToString()), session.load_model(name="named.onnx")
            server.restart("--no-client-models")
            for model, flag in ((sent, "--no-client-models"), (named, "--model-dir")):
                with pytest.raises(errors.FailedPrecondition, match=flag):
                    product(session, model)

            server.restart("--model-dir", tmp_path)
            assert (product(session, sent), product(session, named)) == (
                (X @ WEIGHTS).tolist(),
                (X @ -WEIGHTS).tolist(),
            )
            sent.close()
            named.close()
            assert (session.stats().models, session.stats().held_bytes) == (0, 0)
    finally:
        server.stop()
