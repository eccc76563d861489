"""What can be checked of the deployment files without an engine or a cluster."""

import json
import re
import shlex

import pytest
import yaml

from support.tools import ROOT, require, run_tool
from tensorsession_server.cli.cluster import up
from tensorsession_server.cli.serve import serve


def test_the_workflow_is_valid():
    require("actionlint")
    assert run_tool("actionlint", *(ROOT / ".github/workflows").iterdir()).stdout == ""


def test_the_shell_scripts_are_clean():
    require("shellcheck")
    scripts = [
        "scripts/install-tools",
        "scripts/check-protocol",
        "examples/grpcurl/tour.sh",
        "tests/support/recipes.sh",
    ]
    assert run_tool("shellcheck", *scripts).stdout == ""


def test_compose_publishes_to_this_host_alone():
    require("docker-compose")
    command = "docker-compose", "--file", "docker/compose.yaml", "--profile", "sidecar", "config", "--format", "json"
    services = json.loads(run_tool(*command).stdout)["services"]
    assert [(port["host_ip"], port["published"]) for port in services["server"]["ports"]] == [
        ("127.0.0.1", "8470"),
        ("127.0.0.1", "8480"),
    ]
    assert services["sidecar"]["network_mode"] == "service:server"


@pytest.mark.parametrize("name", ["Dockerfile", "kubernetes.yaml"])
def test_the_server_knows_each_setting(name):
    settings = set(re.findall(r"TENSORSESSION_\w+", (ROOT / "docker" / name).read_text()))
    assert settings and settings <= {parameter.envvar for parameter in serve.params}


def test_the_kuberay_manifest_agrees_with_the_command_that_it_runs():
    kinds = {each["kind"]: each["spec"] for each in yaml.safe_load_all((ROOT / "docker/kuberay.yaml").read_text())}
    flags = up.make_context("up", shlex.split(kinds["RayJob"]["entrypoint"])[3:]).params
    (workers,) = kinds["RayCluster"]["workerGroupSpecs"]
    mounts = [mount["mountPath"] for mount in workers["template"]["spec"]["containers"][0]["volumeMounts"]]
    first = flags["listen"].port

    assert mounts == [flags["state_dir"], flags["token_file"].rpartition("/")[0]]
    assert workers["replicas"] == flags["shards"]
    assert kinds["Service"]["ports"][0]["port"] == first
    assert kinds["NetworkPolicy"]["ingress"][-1]["ports"] == [
        {"port": port, "endPort": port + flags["shards"] - 1} for port in (first, flags["direct_listen"].port)
    ]
