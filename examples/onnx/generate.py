"""Generates text with a language model on the server. Its key-value cache never leaves the server.

pip install '.[onnx,safetensors]' huggingface-hub 'tokenizers>=1'
python examples/onnx/generate.py "The history of the telescope begins"
"""

import argparse
import itertools

import numpy as np

import tensorsession as ts


def empty_cache(inputs):
    """Each entry has the shape (batch, heads, tokens so far, depth)."""
    past = {name: spec for name, spec in inputs.items() if name.startswith("past_key_values")}
    return {name: np.zeros((1, spec.shape[1], 0, spec.shape[3]), spec.dtype) for name, spec in past.items()}


def output_for(past):
    return past.replace("past_key_values", "present")


def step_inputs(names, tokens, seen):
    """The new tokens, and whichever of the usual other inputs this export has."""
    usual = {
        "input_ids": np.array([tokens]),
        "attention_mask": np.ones((1, seen + len(tokens)), np.int64),
        "position_ids": np.arange(seen, seen + len(tokens))[None],
        "use_cache_branch": np.array([seen > 0]),
    }
    return {name: value for name, value in usual.items() if name in names}


def generate(session, model, tokens, keep=ts.keep):
    """Yields the likeliest next token, without end. With `ts.keep`, only tokens cross the wire."""
    inputs = {name: ts.placeholder(spec.dtype) for name, spec in model.inputs.items()}
    outputs = model(inputs)
    cache, seen = empty_cache(model.inputs), 0
    fetches = [ts.ops.argmax(outputs["logits"][0, -1], axis=0), *(keep(outputs[output_for(name)]) for name in cache)]
    while True:
        feeds = {inputs[name]: feed for name, feed in (cache | step_inputs(inputs, tokens, seen)).items()}
        token, *handles = session.run(fetches, feeds).outputs
        cache = dict(zip(cache, handles, strict=True))
        del feeds  # the last references to the old handles, whose tensors are now freed
        seen, tokens = seen + len(tokens), [int(token)]
        yield int(token)


def main():
    from export_gpt2 import export
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompt")
    parser.add_argument("--tokens", type=int, default=40, help="how many to generate")
    parser.add_argument("--target", help="HOST:PORT; by default, a private server")
    parser.add_argument("--repository", default="distilbert/distilgpt2", help="a GPT-2 on Hugging Face")
    parser.add_argument("--file", help="its ONNX export, such as onnx/decoder_model_merged.onnx; by default, ours")
    options = parser.parse_args()

    tokenizer = Tokenizer.from_file(hf_hub_download(options.repository, "tokenizer.json")).compile()
    path = hf_hub_download(options.repository, options.file) if options.file else export(options.repository)
    prompt = tokenizer.encode(options.prompt).ids
    with ts.connect(options.target) as session, session.load_model(path) as model:
        tokens = list(itertools.islice(generate(session, model, prompt), options.tokens))
    print(tokenizer.decode(prompt + tokens))


if __name__ == "__main__":
    main()
