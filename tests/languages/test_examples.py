"""The programs in examples/, built as their README says, against a real server."""

import os
import re
import shutil
import socket
from pathlib import Path

import numpy as np
import pytest

import tensorsession as ts
from support.tools import PROGRAMS, ROOT, TOOLS, missing, require, run_tool

pytestmark = pytest.mark.timeout(900)  # the first C++ build

EXAMPLES = ROOT / "examples"
DEBIAN_GOPATH = Path("/usr/share/gocode")
PRINTED = re.search(r"All four print:\s+```\n(.*?)```", (EXAMPLES / "README.md").read_text(), re.DOTALL)[1]


def copy_of(language, destination):
    """Two levels below a folder with protos/ in it, as in the checkout."""
    (destination.parents[1]).mkdir(parents=True, exist_ok=True)
    (destination.parents[1] / "protos").symlink_to(ROOT / "protos")
    built = shutil.ignore_patterns("node_modules", "tensorsession", "go.sum")
    return shutil.copytree(EXAMPLES / language, destination, ignore=built)


def build_go(scratch):
    require("go", "protoc", "protoc-gen-go", "protoc-gen-go-grpc")
    source = copy_of("go", scratch / "src/example")
    packaged = (DEBIAN_GOPATH / "src/google.golang.org/grpc").is_dir()
    env = {"GO111MODULE": "off", "GOPATH": f"{scratch}:{DEBIAN_GOPATH}"} if packaged else {}
    run_tool("go", "generate", "main.go", cwd=source, env=env)
    if not packaged:
        run_tool("go", "mod", "tidy", cwd=source)
    run_tool("go", "build", "-o", "tour", cwd=source, env=env)
    return [source / "tour"]


def build_node(scratch):
    require("node")
    if not (TOOLS / "node/node_modules").is_dir():
        missing("gRPC for Node")
    source = copy_of("node", scratch / "examples/node")
    (source / "node_modules").symlink_to(TOOLS / "node/node_modules")
    return ["node", source / "main.js"]


def build_grpcurl(scratch):
    require("grpcurl", "jq", "protoc")
    return [shutil.copy(EXAMPLES / "grpcurl/tour.sh", scratch)]  # far from any .proto file


def build_cpp(_):
    require("cmake", "c++", "grpc_cpp_plugin")
    build = TOOLS / "cpp-example"  # kept, as the generated code is slow to compile
    run_tool("cmake", "-S", EXAMPLES / "cpp", "-B", build, f"-DCMAKE_PREFIX_PATH={PROGRAMS}")
    run_tool("cmake", "--build", build, "--parallel", min(os.cpu_count(), 4))
    return [build / "tour"]


BUILDERS = {"go": build_go, "node": build_node, "grpcurl": build_grpcurl, "cpp": build_cpp}


@pytest.fixture(scope="module", params=BUILDERS)
def example(request, tmp_path_factory):
    return BUILDERS[request.param](tmp_path_factory.mktemp(request.param))


def test_it_does_the_tour_and_python_gets_its_item(example, server, session, threads, wait_until):
    results = session.staging_map(shared_name="results")
    consumer = threads.submit(results.pop)
    wait_until(lambda: results.stats().waiting_consumers == 1)
    sessions = session.stats().sessions

    assert run_tool(*example, server.target).stdout == PRINTED

    _, item = consumer.result(timeout=10)
    assert list(item) == ["y"]
    np.testing.assert_array_equal(item["y"], np.array([[19, 22], [43, 50]], np.float32), strict=True)
    scratch = session.staging_map(shared_name="scratch").stats()
    assert (scratch.total_put, scratch.total_popped, scratch.size) == (1, 0, 0)
    assert session.stats().sessions == sessions


def test_it_sends_its_token_and_reports_a_refusal(example, start_server, tmp_path):
    token = "a-token-that-is-long-enough"
    (tmp_path / "tokens").write_text(f"lab {token}\n")
    guarded = start_server("--token-file", tmp_path / "tokens")

    refused = run_tool(*example, guarded.target, check=False)
    admitted = run_tool(*example, guarded.target, env={"TENSORSESSION_TOKEN": token})

    assert refused.returncode != 0 and "token" in refused.stderr
    assert admitted.stdout == PRINTED
    with ts.connect(guarded.target, token=token) as session:
        assert session.staging_map(shared_name="results").size() == 1


def test_it_says_when_there_is_no_server(example):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        failed = run_tool(*example, f"127.0.0.1:{deaf.getsockname()[1]}", check=False)

    assert (failed.returncode, failed.stdout) == (1, "")
    assert "connect" in failed.stderr.lower()
