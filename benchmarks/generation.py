"""Tokens a second of distilgpt2 with its key-value cache held by handles, beside the two ways to do without.

The ways take turns, so that each meets the same load on the machine. Exits with 1 if a target is missed.
"""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import psutil

import tensorsession as ts

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
sys.path.append(str(Path(__file__).parents[1] / "examples" / "onnx"))

import onnxruntime
from export_gpt2 import export
from generate import empty_cache, generate, output_for, step_inputs

MIB = 2**20
TURNS, STEPS = 4, 8
HANDLES, SAME_HOST, SENT, LOCAL = "handles, TCP", "handles, local socket", "cache sent both ways, TCP", "in process"


@contextmanager
def server():
    command = [sys.executable, "-m", "tensorsession_server", "serve", "--json", "--listen", "127.0.0.1:0"]
    with subprocess.Popen([*command, "--log-level", "warning"], stdout=subprocess.PIPE) as process:
        try:
            yield json.loads(process.stdout.readline())["listening"], psutil.Process(process.pid)
        finally:
            process.terminate()


def in_process(runtime, inputs, tokens):
    cache, seen = empty_cache(inputs), 0
    while True:
        logits, *arrays = runtime.run(["logits", *map(output_for, cache)], cache | step_inputs(inputs, tokens, seen))
        cache, seen, tokens = dict(zip(cache, arrays, strict=True)), seen + len(tokens), [int(logits[0, -1].argmax())]
        yield tokens[0]


def speeds(ways, rounds):
    """For each way, the tokens a second of each turn. The prompt, and the first token of a turn, are not timed."""
    rates = {name: [] for name in ways}
    for _ in range(rounds):
        generators, texts = {name: start() for name, start in ways.items()}, {name: [] for name in ways}
        for name, tokens in generators.items():
            texts[name] += itertools.islice(tokens, 3)
        for _, (name, tokens) in itertools.product(range(TURNS), generators.items()):
            time.sleep(0.1)  # ONNX Runtime's default threads spin for a while after a call
            texts[name].append(next(tokens))
            began = time.perf_counter()
            texts[name] += itertools.islice(tokens, STEPS)
            rates[name].append(STEPS / (time.perf_counter() - began))
        assert all(text == texts[LOCAL] for text in texts.values()), "the ways gave different tokens"
    return rates


def memory(path, prompt, *, restart):
    """The memory of the server and its worker after each 100 tokens. With `restart`, each 100 follow the prompt."""
    print("\n| Tokens | Cache | Server | Client | Handles | Nodes |\n|---|---|---|---|---|---|")
    with server() as (target, process), ts.connect(target, transport="tcp") as session:
        model, residents = session.load_model(path), []
        tokens = generate(session, model, prompt)
        for done in range(100, 1001, 100):
            list(itertools.islice(tokens, 100))
            residents.append(sum(each.memory_full_info().pss for each in (process, *process.children())))
            stats = session.stats()
            sizes = stats.held_bytes, residents[-1], psutil.Process().memory_info().rss
            cells = done, *(f"{size / MIB:.0f} MiB" for size in sizes), stats.handles, stats.graph_nodes
            print(f"| {' | '.join(map(str, cells))} |")
            if restart:
                tokens = generate(session, model, prompt)
    return residents


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--context", type=int, default=512)
    parser.add_argument("--rounds", type=int, default=8)
    parser.add_argument("--only", choices=["speed", "memory"])
    options = parser.parse_args()
    path = export("distilbert/distilgpt2")
    prompt = np.random.default_rng(0).integers(50_000, size=options.context).tolist()
    met = []

    if options.only != "memory":
        with server() as (target, _), ts.connect(target, transport="tcp") as tcp, ts.connect(target) as local:
            over_tcp, over_local = tcp.load_model(path), local.load_model(path)
            runtime = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
            ways = {
                LOCAL: lambda: in_process(runtime, over_tcp.inputs, prompt),
                HANDLES: lambda: generate(tcp, over_tcp, prompt),
                SAME_HOST: lambda: generate(local, over_local, prompt),
                SENT: lambda: generate(tcp, over_tcp, prompt, keep=lambda fetch: fetch),
            }
            rates = speeds(ways, options.rounds)
        print("| Way | Tokens a second | Quartiles |\n|---|---|---|")
        for name, each in rates.items():
            low, median, high = statistics.quantiles(each)
            print(f"| {name} | {median:.1f} | {low:.1f}, {high:.1f} |")
        for other, goal in ((SENT, 2), (LOCAL, 0.9)):
            ratio = statistics.median(np.divide(rates[HANDLES], rates[other]))
            met.append(ratio >= goal)
            print(f"{HANDLES} / {other}: {ratio:.2f}; the target of {goal} is {'met' if met[-1] else 'MISSED'}")

    if options.only != "speed":
        print("\nTen texts of 100 tokens, each after the prompt:")
        residents = memory(path, prompt, restart=True)
        spread = max(residents) / min(residents)
        met.append(spread <= 1.05)
        print(f"most / least: {spread:.3f}; the target of 1.05 at most is {'met' if met[-1] else 'MISSED'}")
        print("\nOne text, whose cache must grow:")
        memory(path, prompt[:1], restart=False)
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
