"""Runs tests/on_ray in a network of its own. `python benchmarks/isolation.py -m pytest tests/on_ray` does the same."""

import shutil
import subprocess
import sys

import pytest

from support.servers import run_cli
from support.tools import ROOT

ISOLATED = [sys.executable, ROOT / "benchmarks/isolation.py"]


@pytest.mark.timeout(1800)
@pytest.mark.long
@pytest.mark.parametrize("name", ["local_ray", "several_nodes", "own_networks"])
def test_on_ray(name):
    path = ROOT / f"tests/on_ray/test_{name}.py"
    if name == "own_networks" and not (shutil.which("ip") and shutil.which("nsenter")):
        pytest.skip("needs ip, from iproute2, and nsenter")
    may_mount = "import subprocess; subprocess.run(['unshare', '--mount', 'true'], check=True)"
    trial = subprocess.run([*ISOLATED, "-c", may_mount], capture_output=True, text=True)
    if trial.returncode:
        pytest.skip(f"needs network and mount namespaces: {trial.stderr.splitlines()[-1]}")
    assert subprocess.run([*ISOLATED, "-m", "pytest", "-q", path], cwd=ROOT).returncode == 0


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--listen", "0.0.0.0:8470"], "anyone who can reach"),
        (["--listen", "65535"], "more ports"),
        (["--metrics-listen", "8471"], "ports 8470 to 8471"),
        (["--listen", "0", "--advertise", "9000"], "a port other than 0"),
        (["--max-memory", "lots"], "--max-memory"),
    ],
)
def test_bad_flags_are_refused_before_ray_starts(flags, cause):
    refused = run_cli("cluster", "up", "--shards", 2, *flags)
    assert (refused.returncode, refused.stderr.count("\n")) == (2, 1) and cause in refused.stderr
