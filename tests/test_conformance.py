"""The calls recorded from TensorFlow, replayed through its own client against a real server."""

import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest

CORPUS = Path(__file__).resolve().parents[2] / "shared" / "conformance"

pytestmark = [
    pytest.mark.skipif(
        not (CORPUS / "replay.py").exists(), reason="../shared/conformance is not beside the repository"
    ),
    pytest.mark.skipif(not importlib.util.find_spec("tensorflow"), reason="the replay tool needs tensorflow-cpu"),
    pytest.mark.timeout(900),
]


@pytest.mark.parametrize(
    ("cases", "least"),
    [("core", 1.0), *(pytest.param(name, 0.97, marks=pytest.mark.long) for name in ("state", "control", "math"))],
)
def test_recorded_cases_pass(start_server, cases, least):
    server = start_server()  # its own, since the cases leave their containers behind
    arguments = [f"grpc://{server.target}", CORPUS / f"{cases}.jsonl.gz", "--min-pass", str(least)]

    replay = subprocess.run([sys.executable, CORPUS / "replay.py", *arguments], capture_output=True, text=True)

    print(replay.stdout)  # `pytest -s` shows the count, and each case that failed
    assert replay.returncode == 0, replay.stdout[-5000:] + replay.stderr[-2000:]
    assert replay.stdout.splitlines()[-1].startswith("passed ")
