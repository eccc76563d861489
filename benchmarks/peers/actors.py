"""`actors.py COUNT SYSTEM ADDRESS [SHARED_NAME]` is that many processes, which each ask a policy, a row at a time.

For each line "CLIENTS SECONDS" that it reads, it prints a line of JSON: each call's duration, and the last answer.
"""

import json
import multiprocessing
import sys
import time

import numpy as np

OBSERVATION = np.random.default_rng(1).random((1, 256), np.float32)


def triton(address):
    from tritonclient import grpc

    client = grpc.InferenceServerClient(address)

    def ask():
        given = grpc.InferInput("observation", OBSERVATION.shape, "FP32").set_data_from_numpy(OBSERVATION)
        return client.infer("policy", [given]).as_numpy("logits")

    return ask


def ours(address, shared_name, transport):
    import tensorsession as ts

    session, observation = ts.connect(address, transport=transport, timeout=60), ts.placeholder("float32")
    fetches = [session.load_model(shared_name=shared_name)(observation=observation)["logits"]]
    return lambda: session.run(fetches, {observation: OBSERVATION}).outputs[0]


def act(pipe, system, *arguments):
    ask = globals()[system](*arguments)
    while True:
        durations, answer = [], ask()
        pipe.send("ready")
        end = pipe.recv()
        while (began := time.monotonic()) < end:
            answer = ask()
            durations.append(time.monotonic() - began)
        pipe.send((durations, answer.tolist()))


def main():
    count, system, *arguments = sys.argv[1:]
    __import__("tensorsession" if system == "ours" else "tritonclient.grpc")  # once, before the forks
    pipes = []
    for _ in range(int(count)):
        pipe, theirs = multiprocessing.Pipe()
        multiprocessing.get_context("fork").Process(target=act, args=(theirs, system, *arguments), daemon=True).start()
        theirs.close()
        pipes.append(pipe)
    for pipe in pipes:
        pipe.recv()
    print("ready", flush=True)
    for line in sys.stdin:
        clients, seconds = line.split()
        end = time.monotonic() + float(seconds)
        for pipe in pipes[: int(clients)]:
            pipe.send(end)
        results = [(pipe.recv(), pipe.recv())[0] for pipe in pipes[: int(clients)]]
        print(json.dumps([[each for durations, _ in results for each in durations], results[0][1]]), flush=True)


if __name__ == "__main__":
    main()
