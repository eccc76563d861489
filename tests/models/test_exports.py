"""Models as scikit-learn, PyTorch and the model hub give them."""

import numpy as np
import pytest

from support.onnx_models import Type, graph, helper, model_of, node, onnxruntime, tensor
from tensorsession import errors

pytestmark = pytest.mark.timeout(900)  # for the first download


def in_batches(session, model, names, calls):
    """The outputs of several calls at once, joined."""
    pending = [session.submit(session.run, [outputs[name] for name in names]) for outputs in map(model, calls)]
    return [np.concatenate(parts) for parts in zip(*(call.result(100).outputs for call in pending), strict=True)]


@pytest.mark.parametrize("labels", [[7, 3, 5], ["cat", "ant", "bee"]])
def test_a_scikit_learn_classifier_gives_its_labels_and_probabilities(session, labels):
    skl2onnx = pytest.importorskip("skl2onnx")
    from sklearn.datasets import load_iris
    from sklearn.ensemble import RandomForestClassifier
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    x, y = load_iris(return_X_y=True)
    x, y = x.astype(np.float32), np.array(labels)[y]
    forest = RandomForestClassifier(5, random_state=0)
    classifier = (forest if labels[0] == 7 else make_pipeline(StandardScaler(), LogisticRegression())).fit(x, y)
    exported = skl2onnx.to_onnx(classifier, x[:1])
    assert "ZipMap" in [each.op_type for each in exported.graph.node]

    model = session.load_model(exported.SerializeToString(), max_batch=150, max_delay=1000)
    assert model.outputs["output_probability"].shape == (None, 3)
    found, chances = in_batches(session, model, list(model.outputs), [{"X": part} for part in np.split(x, 3)])
    assert found.astype(y.dtype).tolist() == classifier.predict(x).tolist()
    np.testing.assert_allclose(chances, classifier.predict_proba(x), atol=1e-5)


def test_an_output_that_is_no_tensor_is_left_out(session):
    nodes = [node("Neg", ["x"], ["y"]), node("SequenceConstruct", ["x"], ["listed"])]
    outputs = [helper.make_tensor_sequence_value_info("listed", Type.FLOAT, None), tensor("y")]
    model = session.load_model(model_of(graph(nodes, [tensor("x")], outputs)).SerializeToString())
    assert (list(model.outputs), session.run([model(x=2)["y"]]).outputs[0]) == (["y"], -2)


@pytest.mark.long
@pytest.mark.filterwarnings("ignore")
def test_pytorchs_default_export_is_sent_with_the_file_of_its_weights(session, tmp_path):
    torch = pytest.importorskip("torch")
    pytest.importorskip("onnxscript")

    class Policy(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.eye, self.cell, self.head = torch.nn.Conv2d(3, 4, 3), torch.nn.GRUCell(144, 32), torch.nn.Linear(32, 5)

        def forward(self, frame, state):
            state = self.cell(self.eye(frame).relu().flatten(1), state)
            return self.head(state), state

    torch.manual_seed(0)
    policy, frames, state = Policy().eval(), torch.rand(6, 3, 8, 8), torch.rand(6, 32)
    rows = {0: torch.export.Dim("batch")}
    names = ["logits", "next_state"]
    torch.onnx.export(policy, (frames, state), tmp_path / "p.onnx", output_names=names, dynamic_shapes=(rows, rows))

    model = session.load_model(tmp_path / "p.onnx", max_batch=6, max_delay=1000)
    found = in_batches(session, model, names, [{"frame": frames[[n]], "state": state[[n]]} for n in range(6)])
    for ours, theirs in zip(found, policy(frames, state), strict=True):
        np.testing.assert_allclose(ours, theirs.detach().numpy(), atol=1e-5)

    (tmp_path / "p.onnx.data").unlink()
    with pytest.raises(errors.InvalidArgument, match=r"external data.*p\.onnx\.data"):
        session.load_model(tmp_path / "p.onnx")


def test_sentence_embeddings_from_the_hub_equal_onnx_runtimes(session):
    hub, tokenizers = pytest.importorskip("huggingface_hub"), pytest.importorskip("tokenizers")
    try:
        path, vocabulary = (
            hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", name) for name in ("onnx/model.onnx", "tokenizer.json")
        )
    except OSError as error:
        pytest.skip(f"cannot download the model: {error.__cause__ or error}".splitlines()[0])
    tokenizer = tokenizers.Tokenizer.from_file(vocabulary).compile()
    calls = []
    for text in ("A cat sleeps on the sofa.", "The kitten naps on a couch.", "Interest rates rose again."):
        ids = [each for each in tokenizer.encode(text).ids if each]
        ids = np.array([ids + [0] * (64 - len(ids))])
        calls.append({"input_ids": ids, "attention_mask": np.sign(ids), "token_type_ids": 0 * ids})

    model = session.load_model(path, max_batch=3, max_delay=1000)
    (states,) = in_batches(session, model, ["last_hidden_state"], calls)
    local = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    np.testing.assert_allclose(states, [local.run(None, call)[0][0] for call in calls], atol=1e-4)
    cat, kitten, rates = (call["attention_mask"][0] @ state for call, state in zip(calls, states, strict=True))
    assert cat @ kitten > 2 * abs(cat @ rates) and model.stats().total_batches == 1
