"""The manual's shell commands, as they are written."""

import contextlib
import os
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import click
import numpy as np
import pytest
import safetensors.numpy
import yaml
from google.protobuf import text_format

from support.access import write_token_file
from support.graphs import const, graph, node, shape
from support.tools import PROGRAMS, ROOT, require
from tensorsession.v1.graph_pb2 import GraphDef
from tensorsession_server.cli import main

PAGES = [ROOT / "README.md", ROOT / "examples/README.md", *sorted(ROOT.glob("docs/*.md"))]
ISOLATED = [sys.executable, ROOT / "benchmarks/isolation.py"]
PRELUDE = ROOT / "tests/support/recipes.sh"
# These need an engine, a Kubernetes or root. Other tests check the files that they name.
ELSEWHERE = re.compile(r"docker compose|kubectl|sudo")


def commands(page):
    blocks = re.findall(r"(?ms)^```(sh|console)\n(.*?)^```", page.read_text().replace("\\\n", ""))
    return [(kind, line) for kind, text in blocks for line in text.splitlines()]


def recipes(name):
    return [line for kind, line in commands(ROOT / "docs" / name) if kind == "sh" and not ELSEWHERE.match(line)]


@pytest.fixture
def run(tmp_path):
    """Runs lines of shell, in a network of loopback alone, with the server's folders under `tmp_path`."""
    if subprocess.run([*ISOLATED, "-c", ""], capture_output=True).returncode:
        pytest.skip("needs a network namespace")
    path = os.pathsep.join([str(Path(sys.executable).parent), str(PROGRAMS / "bin"), os.environ["PATH"]])
    environment = os.environ | {"PATH": path, "HOME": str(tmp_path), "CHECKOUT": str(ROOT)}

    def relocated(text):
        return re.sub(r"(?<=[ =])/(?=(data|etc|srv|var)/)", f"{tmp_path}/", text)

    image = re.findall(r"TENSORSESSION_\w+=\S+", (ROOT / "docker/Dockerfile").read_text())
    (tmp_path / "image.env").write_text(relocated("\n".join(image) + "\n"))

    def run_lines(*lines):
        (tmp_path / "script").write_text(f"source {shlex.quote(str(PRELUDE))}\nset -x\n" + relocated("\n".join(lines)))
        command = [*ISOLATED, "-c", "import os; os.execvp('bash', ['bash', 'script'])"]
        with (tmp_path / "log").open("w") as log:
            shell = subprocess.Popen(
                command, cwd=tmp_path, env=environment, stdout=log, stderr=log, start_new_session=True
            )
        try:
            assert shell.wait(240) == 0, (tmp_path / "log").read_text()[-3000:]
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)

    return run_lines


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_command_in_the_manual_has_flags_that_exist(page):
    for _, line in commands(page):
        if line.startswith(("tensorsession ", "$ tensorsession ")) and "$(" not in line:
            command, words = main, shlex.split(line.removeprefix("$ ").partition(" >")[0], comments=True)[1:]
            while isinstance(command, click.Group):
                command = command.commands[words.pop(0)]
            command.make_context(line, words)


@pytest.mark.long
@pytest.mark.timeout(300)
def test_the_docker_recipes_start_a_server_that_admits_their_clients(run):
    run(*recipes("deployment.md"))


@pytest.mark.long
@pytest.mark.timeout(300)
def test_the_kubernetes_manifest_starts_a_server_that_admits_its_secret(run):
    _, stateful_set = yaml.safe_load_all((ROOT / "docker/kubernetes.yaml").read_text())
    (container,) = stateful_set["spec"]["template"]["spec"]["containers"]
    (secret,) = re.findall(r"--from-literal=token=(.*)", (ROOT / "docs/deployment.md").read_text())
    run(
        f"export TENSORSESSION_TOKEN={secret}",
        'mkdir -p /etc/tensorsession; printf %s "$TENSORSESSION_TOKEN" > /etc/tensorsession/token',
        "docker run " + " ".join(f"-e {each['name']}={each['value']}" for each in container["env"]),
        "tensorsession ls",
    )


@pytest.mark.long
@pytest.mark.timeout(300)
def test_every_serve_command_starts_and_stops(run, tmp_path):
    require("openssl")
    write_token_file(tmp_path)
    (tmp_path / "srv/models").mkdir(parents=True)
    lines = [line for page in PAGES for kind, line in commands(page) if kind == "sh"]
    certificate = [line for line in lines if line.startswith("openssl req")]
    run(*certificate, "cp server.pem ca.pem", *(line for line in lines if line.startswith("tensorsession serve")))


@pytest.mark.long
@pytest.mark.timeout(300)
def test_the_command_lines_page_runs_from_top_to_bottom(run, tmp_path):
    require("jq")
    tf = pytest.importorskip("tensorflow")
    float32, ones = np.dtype("float32"), np.ones((1, 2), np.float32)
    np.save(tmp_path / "batch.npy", ones)
    for name in ("batch", "w"):
        np.savez(tmp_path / name, x=ones)
    safetensors.numpy.save_file({"w": 3 * ones}, tmp_path / "weights.safetensors")
    x, variable = node("x", "Placeholder", dtype=float32), node("v", "VariableV2", dtype=float32, shape=shape(()))
    (tmp_path / "model.pb").write_bytes(graph(x, node("y", "Neg", "x")))
    training = graph(
        x, variable, const("two", 2, float32), node("init", "Assign", "v", "two"), node("loss", "Mul", "x", "v")
    )
    (tmp_path / "train.pbtxt").write_text(text_format.MessageToString(GraphDef.FromString(training)))
    with tf.Graph().as_default(), tf.compat.v1.Session() as local:
        images = tf.compat.v1.placeholder(tf.float32)
        tf.compat.v1.saved_model.simple_save(
            local, str(tmp_path / "saved_model"), {"images": images}, {"scores": images + 1}
        )

    run("start_server tensorsession serve", *recipes("cli.md"))

    assert [np.load(tmp_path / name).tolist() for name in ("w.npy", "y.npy")] == [[[3, 3]], [[-1, -1]]]
    assert np.load(tmp_path / "scores.npz")["scores"].tolist() == [[2, 2]]
