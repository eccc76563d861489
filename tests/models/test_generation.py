"""The example in examples/onnx, on real weights, which are downloaded."""

import itertools
import subprocess
import sys

import numpy as np
import pytest

from support.onnx_models import onnxruntime
from support.tools import ROOT

hub = pytest.importorskip("huggingface_hub")
pytest.importorskip("tokenizers")
pytestmark = pytest.mark.timeout(900)  # for the first download

EXAMPLE = ROOT / "examples" / "onnx"
REPOSITORY, PROMPT, COUNT = "distilbert/distilgpt2", "The history of the telescope begins", 40


def download(repository, name):
    try:
        return hub.hf_hub_download(repository, name)
    except OSError as error:
        pytest.skip(f"cannot download {repository}: {error.__cause__ or error}".splitlines()[0])


@pytest.mark.long
def test_text_generated_with_the_cache_in_handles_equals_onnx_runtimes(server, session, monkeypatch):
    from tokenizers import Tokenizer

    monkeypatch.syspath_prepend(EXAMPLE)
    from export_gpt2 import export
    from generate import empty_cache, generate, output_for, step_inputs

    tokenizer = Tokenizer.from_file(download(REPOSITORY, "tokenizer.json")).compile()
    download(REPOSITORY, "model.safetensors")
    path = export(REPOSITORY)
    prompt = list(tokenizer.encode(PROMPT).ids)
    model = session.load_model(path)

    local, expected = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"]), list(prompt)
    cache, seen = empty_cache(model.inputs), 0
    for _ in range(COUNT):
        feeds = cache | step_inputs(model.inputs, expected[seen:], seen)
        logits, *arrays = local.run(["logits", *map(output_for, cache)], feeds)
        cache, seen = dict(zip(cache, arrays, strict=True)), len(expected)
        expected.append(int(logits[0, -1].argmax()))
    # With no cache, the model makes the same choices: so the loop, and the export, use the cache rightly.
    (logits,) = local.run(["logits"], empty_cache(model.inputs) | step_inputs(model.inputs, expected[:-1], 0))
    assert np.argmax(logits[0, -COUNT:], axis=1).tolist() == expected[-COUNT:]

    tokens = generate(session, model, prompt)
    generated = [next(tokens)]
    nodes = session.stats().graph_nodes
    generated += itertools.islice(tokens, COUNT - 1)
    assert prompt + generated == expected and len(set(generated)) > 5
    stats = session.stats()
    assert (stats.graph_nodes, stats.handles) == (nodes, len(cache))
    assert stats.session_held_bytes == sum(array.nbytes for array in cache.values())

    flags = ["--target", server.target]
    printed = subprocess.check_output([sys.executable, EXAMPLE / "generate.py", PROMPT, *flags], text=True)
    assert printed == tokenizer.decode(expected) + "\n"
