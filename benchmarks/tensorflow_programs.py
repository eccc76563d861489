"""Times ordinary TensorFlow programs on this server and on TensorFlow's own, and prints Markdown tables.

The programs are those of benchmarks/programs/, whose results are also compared with a local session's, and the
examples of examples/tensorflow/. TensorFlow's server listens on every interface, so all of this runs in a network
namespace that has only loopback.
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
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import psutil

from isolation import enter_own_network

EXAMPLES = {path.name: path for path in sorted((Path(__file__).parents[1] / "examples" / "tensorflow").glob("*.py"))}
OUR_SERVER = ["-m", "tensorsession_server", "serve", "--json", "--listen", "127.0.0.1:0"]
THEIR_SERVER = """
import json, tensorflow as tf
server = tf.distribute.Server.create_local_server()
print(json.dumps({"listening": server.target.removeprefix("grpc://")}), flush=True)
server.join()
"""
CHECKED_STEPS, ROUNDS = 6, 7
# The most that a result may differ from a local session's, as a share of its largest element.
TOLERANCE = 2e-3


@dataclass
class Server:
    process: subprocess.Popen
    address: str = field(init=False)

    def wait(self):
        self.address = "grpc://" + json.loads(self.process.stdout.readline())["listening"]

    def cpu_seconds(self):
        return sum(psutil.Process(self.process.pid).cpu_times()[:2])


@contextlib.contextmanager
def serving(*arguments):
    with subprocess.Popen([sys.executable, *arguments], stdout=subprocess.PIPE, text=True) as process:
        try:
            yield Server(process)
        finally:
            process.terminate()


class Trial:
    """A program in one session."""

    def __init__(self, session, step, folder):
        self.session, self.step, self.folder = session, step, tempfile.mkdtemp(dir=folder)
        self.random = np.random.default_rng(0)
        self.seconds, self.cpu_seconds = [], 0.0
        step.prepare(session, self.folder)
        self.results = np.array([self.advance() for _ in range(CHECKED_STEPS)])
        self.seconds.clear()

    def advance(self):
        feeds = self.step.feeds(self.random)
        start = time.perf_counter()
        result, _ = self.session.run([self.step.result, self.step.updates], feeds)
        self.step.finish(self.session, self.folder)
        self.seconds.append(time.perf_counter() - start)
        return result

    def time(self, server, seconds):
        before, end = server.cpu_seconds(), time.perf_counter() + seconds
        while time.perf_counter() < end:
            self.advance()
        self.cpu_seconds += server.cpu_seconds() - before


@contextlib.contextmanager
def built(name):
    """The program's step, with its graph as the default."""
    import keras
    import tensorflow.compat.v1 as tf

    from programs import PROGRAMS

    build, classic = PROGRAMS[name]
    keras.utils.set_random_seed(0)
    if classic:
        tf.disable_control_flow_v2()
        tf.disable_resource_variables()
    try:
        with tf.Graph().as_default():
            tf.set_random_seed(0)
            yield build()
    finally:
        tf.enable_control_flow_v2()
        tf.enable_resource_variables()


def time_program(name, servers, folder, seconds):
    """Prints the program's row. Returns the ratio of the median steps, and whether its results are right."""
    import tensorflow.compat.v1 as tf

    with built(name) as step, contextlib.ExitStack() as stack:
        initialize, trials = tf.global_variables_initializer(), []
        for address in ("", *(server.address for server in servers)):
            session = stack.enter_context(tf.Session(address, config=tf.ConfigProto(isolate_session_state=True)))
            session.run(initialize)
            trials.append(Trial(session, step, folder))
        local, ours, theirs = trials
        for _ in range(ROUNDS):
            for trial, server in zip((ours, theirs), servers, strict=True):
                trial.time(server, seconds / ROUNDS)
    error = np.abs(ours.results - local.results).max() / np.abs(local.results).max()
    here, there = (statistics.median(trial.seconds) for trial in (ours, theirs))
    times = [here, there, *(trial.cpu_seconds / len(trial.seconds) for trial in (ours, theirs))]
    cells = [f"{1000 * seconds:.2f}" for seconds in times]
    row(f"`{name}`", *cells[:2], f"{here / there:.2f}", *cells[2:], f"{error:.0e}")
    return here / there, error <= TOLERANCE


def time_example(name, servers, repeats):
    example = runpy.run_path(str(EXAMPLES[name]))["main"]

    def timed(server):
        with contextlib.redirect_stdout(io.StringIO()) as output:
            example(server.address)
        result, seconds = re.fullmatch(r"(.*) after (\S+) s", output.getvalue().splitlines()[-1]).groups()
        return float(seconds), result

    by_server = list(zip(*([timed(server) for server in servers] for _ in range(repeats)), strict=True))
    here, there = (statistics.median(seconds for seconds, _ in runs) for runs in by_server)
    row(f"`{name}`", f"{here:.2f}", f"{there:.2f}", f"{here / there:.2f}", *(runs[-1][1] for runs in by_server))


def row(*cells):
    print("|", " | ".join(cells), "|", flush=True)


def heading(*cells):
    row(*cells)
    print("|---" * len(cells) + "|")


def measure(options, folder):
    """Returns the names of the programs that failed, or that gave other results than a local session."""
    with serving(*OUR_SERVER, "--files-dir", folder) as ours, serving("-c", THEIR_SERVER) as theirs:
        import tensorflow.compat.v1 as tf

        from programs import PROGRAMS

        tf.logging.set_verbosity(tf.logging.ERROR)
        names = options.names or [*PROGRAMS, *EXAMPLES]
        if unknown := set(names) - {*PROGRAMS, *EXAMPLES}:
            sys.exit(f"there is no program {min(unknown)}; choose from {', '.join([*PROGRAMS, *EXAMPLES])}")
        servers, ratios, failed = (ours, theirs), [], []
        for server in servers:
            server.wait()
        if programs := [name for name in names if name in PROGRAMS]:
            heading("Program", "Here, ms", "TensorFlow, ms", "Ratio", "CPU here, ms", "CPU there, ms", "Difference")
        for name in programs:
            try:
                ratio, is_right = time_program(name, servers, folder, options.seconds)
                ratios.append(ratio)
            except tf.errors.OpError as error:
                row(f"`{name}`", error.message.splitlines()[-1][:200])
                is_right = False
            failed += [] if is_right else [name]
        if ratios:
            print(f"\nThe median ratio is {statistics.median(ratios):.2f}, and the highest is {max(ratios):.2f}.\n")
        if examples := [name for name in names if name in EXAMPLES]:
            heading("Example", "Here, s", "TensorFlow, s", "Ratio", "Result here", "Result there")
        for name in examples:
            time_example(name, servers, options.repeats)
        return failed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="programs, such as ppo, and examples, such as train_rnn.py (all)")
    parser.add_argument("--seconds", type=float, default=2, help="how long a program is timed on each server")
    parser.add_argument("--repeats", type=int, default=3, help="runs of an example on each server; the median is shown")
    options = parser.parse_args()
    if options.repeats < 1 or options.seconds <= 0:
        parser.error("--repeats and --seconds must be positive")
    enter_own_network()
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    with tempfile.TemporaryDirectory() as folder:
        if failed := measure(options, folder):
            sys.exit(f"not a local session's results: {', '.join(failed)}")
