"""Programs beyond Python, from PATH or from scripts/install-tools."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

RELEASE = "d5257bc"
ROOT = Path(__file__).parents[2]
TOOLS = ROOT / ".tools"
PROGRAMS = TOOLS / "programs"
_PATH = os.pathsep.join([str(PROGRAMS / "bin"), str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)])


def missing(what):
    """Skips the test, or fails it where the tools are meant to be there."""
    give_up = pytest.fail if os.environ.get("TENSORSESSION_REQUIRE_TOOLS") == "1" else pytest.skip
    give_up(f"needs {what}; run scripts/install-tools")


def require(*programs):
    if absent := [program for program in programs if not shutil.which(program, path=_PATH)]:
        missing(", ".join(absent))


def path_of(program):
    require(program)
    return shutil.which(program, path=_PATH)


def run_tool(*command, cwd=ROOT, env=None, check=True):
    environment = {**os.environ, "PATH": _PATH, "no_proxy": "127.0.0.1", **(env or {})}
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True)
    assert not (check and done.returncode), f"{command} failed:\n{done.stdout}{done.stderr}"
    return done


def released_client(folder):
    """Unpacks it there, and returns what goes on PYTHONPATH."""
    archive = subprocess.run(["git", "-C", ROOT, "archive", RELEASE, "client"], capture_output=True)
    if archive.returncode:
        pytest.skip(f"needs the git history, with commit {RELEASE}")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return str(folder / "client")
