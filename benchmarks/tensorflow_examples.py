"""Times each program of examples/tensorflow/ on this server and on TensorFlow's own, and prints a Markdown table.

TensorFlow's server listens on every interface, so all of this runs in a network namespace that has only loopback.
"""

import argparse
import contextlib
import io
import json
import os
import re
import runpy
import statistics
import subprocess
import sys
from pathlib import Path

from isolation import enter_own_network

EXAMPLES = Path(__file__).resolve().parents[1] / "examples" / "tensorflow"
NAMES = ("train_convnet", "train_rnn", "share_staging_area", "frozen_keras")
OUR_SERVER = ["-m", "tensorsession_server", "serve", "--json", "--listen", "127.0.0.1:0"]
THEIR_SERVER = """
import json, tensorflow as tf
server = tf.distribute.Server.create_local_server()
print(json.dumps({"listening": server.target.removeprefix("grpc://")}), flush=True)
server.join()
"""


@contextlib.contextmanager
def serving(*arguments):
    with subprocess.Popen([sys.executable, *arguments], stdout=subprocess.PIPE, text=True) as process:
        try:
            yield "grpc://" + json.loads(process.stdout.readline())["listening"]
        finally:
            process.terminate()


def timed(example, target):
    """The seconds that the example reports, and its result."""
    with contextlib.redirect_stdout(io.StringIO()) as output:
        example(target)
    result, seconds = re.fullmatch(r"(.*) after (\S+) s", output.getvalue().splitlines()[-1]).groups()
    return float(seconds), result


def measure(repeats):
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    with serving(*OUR_SERVER) as ours, serving("-c", THEIR_SERVER) as theirs:
        print("| Example | tensorsession | TensorFlow's server | Result here | Result there |\n|---|---|---|---|---|")
        for name in NAMES:
            example = runpy.run_path(str(EXAMPLES / f"{name}.py"))["main"]
            by_server = list(
                zip(*([timed(example, ours), timed(example, theirs)] for _ in range(repeats)), strict=True)
            )
            times = [f"{statistics.median(seconds for seconds, _ in runs):.2f} s" for runs in by_server]
            print("|", " | ".join([f"`{name}.py`", *times, *(runs[-1][1] for runs in by_server)]), "|", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=1, help="runs on each server, in turn; the median is shown")
    options = parser.parse_args()
    if options.repeats < 1:
        parser.error("--repeats must be 1 or more")
    enter_own_network()
    measure(options.repeats)
