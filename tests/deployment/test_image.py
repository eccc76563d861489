"""docker/Dockerfile's own steps, in a fresh Debian root, with no Docker engine.

It needs root, debootstrap and iproute2, and it downloads packages, so it runs only with TENSORSESSION_TEST_IMAGE=1.
"""

import json
import os
import secrets
import signal
import sys
from pathlib import Path

import pytest

from support.image import Container, build
from support.tools import TOOLS, require, run_tool

pytestmark = [
    pytest.mark.skipif(os.environ.get("TENSORSESSION_TEST_IMAGE") != "1", reason="needs TENSORSESSION_TEST_IMAGE=1"),
    pytest.mark.timeout(900),
]

SERVER_IP, CLIENT_IP = "192.0.2.1", "192.0.2.2"  # on a link between two namespaces that lead nowhere else


@pytest.fixture(scope="module")
def targets():
    require("debootstrap", "ip", "unshare", "setpriv")
    return build(TOOLS / "image")


@pytest.fixture
def hosts():
    """The names of two network namespaces: the container's, and that of a client on another host."""
    names = [f"tensorsession-{secrets.token_hex(4)}" for _ in range(2)]
    try:
        for name in names:
            run_tool("ip", "netns", "add", name)
        run_tool("ip", "-n", names[0], "link", "add", "eth0", "type", "veth", "peer", "eth0", "netns", names[1])
        for name, address in zip(names, (SERVER_IP, CLIENT_IP), strict=True):
            run_tool("ip", "-n", name, "address", "add", f"{address}/24", "dev", "eth0")
            for link in ("lo", "eth0"):
                run_tool("ip", "-n", name, "link", "set", link, "up")
        yield names
    finally:
        for name in names:
            run_tool("ip", "netns", "delete", name, check=False)


@pytest.fixture
def container(request, targets, hosts, tmp_path):
    container = Container(targets[getattr(request, "param", "")], hosts[0], tmp_path / "volume")
    yield container
    container.kill()


def from_afar(hosts, program, token):
    opening = f"import tensorsession as ts; s = ts.connect('{SERVER_IP}:8470', token={token!r}); "
    return run_tool("ip", "netns", "exec", hosts[1], sys.executable, "-c", opening + program, check=False)


def start(container, wait_until):
    container.start()
    wait_until(lambda: container.process.poll() is not None or container.healthy())
    assert container.process.poll() is None, container.process.communicate()


def stop(container):
    container.server().send_signal(signal.SIGTERM)
    log, _ = container.process.communicate(timeout=30)
    assert container.process.returncode == 0 and "Traceback" not in log, log
    return log


def test_a_first_start_is_guarded_and_state_outlives_a_stop(container, hosts, wait_until):
    assert not container.healthy()
    start(container, wait_until)
    token = container.run("cat", "/data/token").stdout.strip()
    server = container.server()
    assert set(server.uids()) == {10001}
    assert Path(f"/proc/{server.pid}/status").read_text().split("NSpid:")[1].splitlines()[0].split()[-1] == "1"
    assert "Read-only file system" in container.run("touch", "/tmp/file").stderr

    assert "Unauthenticated" in from_afar(hosts, "", "").stderr
    staged = from_afar(hosts, "s.staging_map(shared_name='kept').put(7, [1, 2]); print(s.transport)", token)
    assert staged.stdout == "tcp\n", staged.stderr
    assert token not in stop(container)
    assert not container.healthy()

    start(container, wait_until)
    popped = from_afar(hosts, "print(s.staging_map(shared_name='kept').pop(timeout=0)[1].tolist())", token)
    assert popped.stdout == "[1, 2]\n", popped.stderr
    stop(container)


def test_a_sidecar_gets_the_lane_by_sharing_the_network_alone(container, wait_until):
    start(container, wait_until)
    program = (
        "import numpy as np, tensorsession as ts; s = ts.connect('localhost:8470'); "
        "large = s.get(s.put(np.ones(2**22))); "
        "print(s.transport, large.sum(), 'memfd:tensorsession' in open('/proc/self/maps').read())"
    )

    sidecar = container.run("python", "-c", program)
    listing = container.run("tensorsession", "ls", "--json")

    assert sidecar.stdout == f"local {2.0**22} True\n", sidecar.stderr
    assert json.loads(listing.stdout), listing.stderr
    stop(container)


@pytest.mark.parametrize("container", ["onnx"], indirect=True)
def test_the_onnx_target_runs_a_model_with_a_read_only_root(container, wait_until):
    start(container, wait_until)
    text = '<ir_version: 9, opset_import: ["" : 20]> negate (float[N] x) => (float[N] y) { y = Neg(x) }'
    program = (
        "import numpy as np, onnx, tensorsession as ts; s = ts.connect('localhost:8470'); "
        f"model = s.load_model(onnx.parser.parse_model({text!r}).SerializeToString(), max_batch=8); "
        "print(s.run([model(x=np.ones(2**20))['y']]).outputs[0].sum().item())"
    )
    sidecar = container.run("python", "-c", program)
    assert sidecar.stdout == "-1048576.0\n", sidecar.stderr
    stop(container)
