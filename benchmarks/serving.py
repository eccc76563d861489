"""Many actors ask one policy: our server, with and without batching, beside Triton and ONNX Runtime in process.

The ways take turns, so that each meets the same load on the machine. Exits with 1 if a target is missed.
Triton needs an environment of its own, with Debian's Python 3.11: pip install nvidia-pytriton==0.7.0 onnxruntime.
"""

import argparse
import contextlib
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from onnx import TensorProto, helper, numpy_helper

import tensorsession as ts
from isolation import enter_own_network
from peers.actors import OBSERVATION

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import onnxruntime

HERE = Path(__file__).parent
WIDTHS, ACTORS, TRITON_PORT = (256, 1024, 1024, 1024, 1024, 18), 32, 8001
BATCHED, OVER_TCP, UNBATCHED = "ours, max_batch=64", "ours, max_batch=64, TCP", "ours, unbatched"
TRITON, LOCAL = "Triton, gRPC", "in process"
BUSY = """
import sys, numpy as np, tensorsession as ts
session = ts.connect(sys.argv[1])
model = session.load_model(shared_name="unbatched")
fetches = [model(observation=session.put(np.ones((4096, 256), np.float32)))["logits"][0]]
session.run(fetches)
print("ready", flush=True)
while True:
    session.run(fetches)
"""


def write_policy(path):
    """A perceptron with 3.4 million weights."""
    random, nodes, weights, x = np.random.default_rng(0), [], [], "observation"
    for layer, shape in enumerate(itertools.pairwise(WIDTHS)):
        weights.append(numpy_helper.from_array(random.standard_normal(shape, np.float32) / 24, f"weights{layer}"))
        nodes += [helper.make_node("MatMul", [x, weights[-1].name], [f"sum{layer}"])]
        nodes += [helper.make_node("Relu", [f"sum{layer}"], [x := f"hidden{layer}"])]
    nodes[-1] = helper.make_node("Identity", nodes[-1].input, ["logits"])
    ends = [
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", width])]
        for name, width in (("observation", WIDTHS[0]), ("logits", WIDTHS[-1]))
    ]
    graph = helper.make_graph(nodes, "policy", *ends, weights)
    path.write_bytes(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=9).SerializeToString()
    )


@contextlib.contextmanager
def running(*command, ends_with_input=True):
    """Gives the process, and the first line that it prints."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(map(str, command), **pipes, stderr=log, text=True) as process,
    ):
        try:
            line = next((line for line in process.stdout if line == "ready\n" or line.startswith("{")), None)
            log.seek(0)
            assert line, log.read()
            yield process, line
        finally:
            process.stdin.close() if ends_with_input else process.terminate()
            process.stdout.read()


def remote(actors):
    def measure(clients, seconds):
        print(clients, seconds, file=actors.stdin, flush=True)
        durations, answer = json.loads(actors.stdout.readline())
        return len(durations) / seconds, durations, answer

    return measure


def in_process(path):
    """One call has a row for each client."""
    runtime = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])

    def measure(clients, seconds):
        feeds, durations, end = {"observation": OBSERVATION.repeat(clients, 0)}, [], time.monotonic() + seconds
        while (began := time.monotonic()) < end:
            (answer,) = runtime.run(None, feeds)
            durations.append(time.monotonic() - began)
        time.sleep(0.1)  # its threads spin for a while
        return clients * len(durations) / seconds, durations, answer[:1]

    return measure


def compare(ways, rounds, seconds):
    """For each way, each round's rows a second with all the actors, and its median latency with one."""
    rates, latencies = {name: [] for name in ways}, {name: [] for name in ways}
    expected = ways[LOCAL](1, 0.01)[2]
    for _, (name, measure) in itertools.product(range(rounds), ways.items()):
        rate, _, answer = measure(ACTORS, seconds)
        np.testing.assert_allclose(answer, expected, rtol=1e-3, atol=1e-3)
        rates[name].append(rate)
        latencies[name].append(statistics.median(measure(1, seconds / 2)[1]))
    print(f"| Way | Rows a second, {ACTORS} clients | Latency of one client, ms |\n|---|--:|--:|")
    for name in ways:
        print(f"| {name} | {statistics.median(rates[name]):,.0f} | {1000 * statistics.median(latencies[name]):.3f} |")
    return rates, latencies


def small_calls(session, seconds):
    jobs, item, durations, end = session.staging_map(), np.zeros(256, np.float32), [], time.monotonic() + seconds
    for call in itertools.cycle((lambda: jobs.put(1, item), lambda: jobs.pop(1))):
        began = time.monotonic()
        call()
        durations.append(time.monotonic() - began)
        if began > end and len(durations) % 2 == 0:
            return durations
        time.sleep(0.001)  # so that each call meets the model at work, and none rides on the turn of the last


def beside_a_busy_model(session, seconds):
    idle = statistics.median(small_calls(session, seconds))
    with running(sys.executable, "-c", BUSY, session.target, ends_with_input=False):
        median, p99 = np.percentile(small_calls(session, 2 * seconds), [50, 99])
    print(
        f"\nA map's small call, ms: {1000 * idle:.3f} idle; {1000 * median:.3f}, p99 {1000 * p99:.3f}, beside a model"
    )
    return p99 / idle


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--triton", metavar="PYTHON", help="of an environment with nvidia-pytriton and onnxruntime")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=2)
    options = parser.parse_args()
    enter_own_network()
    with contextlib.ExitStack() as stack:

        def start(*command, **how):
            return stack.enter_context(running(*command, **how))

        def actors(python, *arguments):
            return remote(start(python, HERE / "peers" / "actors.py", ACTORS, *arguments)[0])

        write_policy(path := Path(stack.enter_context(tempfile.TemporaryDirectory()), "policy.onnx"))
        serve = sys.executable, "-m", "tensorsession_server", "serve", "--json", "--listen", "127.0.0.1:0"
        target = json.loads(start(*serve, ends_with_input=False)[1])["listening"]
        session = stack.enter_context(ts.connect(target))
        batched = stack.enter_context(session.load_model(path, shared_name="batched", max_batch=64))
        stack.enter_context(session.load_model(path, shared_name="unbatched"))
        ways = {
            LOCAL: in_process(path),
            BATCHED: actors(sys.executable, "ours", target, "batched", "auto"),
            OVER_TCP: actors(sys.executable, "ours", target, "batched", "tcp"),
            UNBATCHED: actors(sys.executable, "ours", target, "unbatched", "auto"),
        }
        if options.triton:
            start(options.triton, HERE / "peers" / "triton_server.py", path, TRITON_PORT)
            ways[TRITON] = actors(options.triton, "triton", f"127.0.0.1:{TRITON_PORT}")
        rates, latencies = compare(ways, options.rounds, options.seconds)
        before, _, after = batched.stats(), ways[BATCHED](ACTORS, options.seconds), batched.stats()
        rows = (after.total_rows - before.total_rows) / (after.total_batches - before.total_batches)
        print(f"\nWith {ACTORS} clients the mean batch has {rows:.1f} rows.")
        slowdown = beside_a_busy_model(session, options.seconds)

    def ratio(figures, over, under):
        return statistics.median(np.divide(figures[over], figures[under]))

    results = [("rows a second, batched / unbatched", ratio(rates, BATCHED, UNBATCHED), 3, np.greater_equal)]
    for way in (BATCHED, OVER_TCP) if options.triton else ():
        results.append((f"rows a second, {way} / Triton", ratio(rates, way, TRITON), 2, np.greater_equal))
        results.append((f"latency, {way} / Triton", ratio(latencies, way, TRITON), 0.5, np.less_equal))
    results.append(("small calls' p99 beside a model / idle median", slowdown, 10, np.less))
    for name, value, goal, meets in results:
        print(f"{name}: {value:.2f}; the target of {goal} is {'met' if meets(value, goal) else 'MISSED'}")
    sys.exit(not all(meets(value, goal) for _, value, goal, meets in results))


if __name__ == "__main__":
    main()
