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
import socket
import statistics
import subprocess
import sys
from pathlib import Path

EXAMPLES = Path(__file__).resolve().parents[1] / "examples" / "tensorflow"
NAMES = ("train_convnet", "train_rnn", "share_staging_area", "frozen_keras")
OUR_SERVER = ["-m", "tensorsession_server", "serve", "--json", "--listen", "127.0.0.1:0"]
THEIR_SERVER = """
import json, tensorflow as tf
server = tf.distribute.Server.create_local_server()
print(json.dumps({"listening": server.target.removeprefix("grpc://")}), flush=True)
server.join()
"""


def run_isolated(repeats):
    unshare = ["unshare", "-n"] if os.geteuid() == 0 else ["unshare", "-rn"]
    script = 'ip link set lo up && exec "$@"'
    again = [sys.executable, __file__, "--repeats", str(repeats), "--isolated"]
    try:
        return subprocess.run([*unshare, "sh", "-c", script, "sh", *again]).returncode
    except FileNotFoundError:
        return "this benchmark needs Linux, with the programs unshare and ip"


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
    if subprocess.check_output(["ip", "-o", "link", "show", "up"]).count(b"\n") != 1:
        return f"--isolated needs a namespace with only loopback up, but this one has {socket.if_nameindex()}"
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
    return 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=1, help="runs on each server, in turn; the median is shown")
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.repeats < 1:
        parser.error("--repeats must be 1 or more")
    sys.exit(measure(options.repeats) if options.isolated else run_isolated(options.repeats))
