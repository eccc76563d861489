"""The examples that learn, run as a user would."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tensorsession as ts

EXAMPLES = Path(__file__).parents[1] / "examples"


def run(name, *arguments, python=sys.executable):
    command = [python, EXAMPLES / name / "train.py", *map(str, arguments)]
    finished = subprocess.run(command, capture_output=True, text=True)
    assert finished.returncode == 0 and "Traceback" not in finished.stderr, finished.stderr
    return finished.stdout


def mean_return(choose):
    env = pytest.importorskip("gymnasium").make_vec("CartPole-v1", 100)
    obs, _ = env.reset(seed=1)
    returns, going = np.zeros(100), np.ones(100, bool)
    while going.any():
        obs, reward, fell, timed_out, _ = env.step(choose(obs))
        returns += reward * going
        going &= ~(fell | timed_out)
    return returns.mean()


def test_the_published_weights_solve_cartpole(server, session):
    pytest.importorskip("gymnasium")
    run("cartpole", server.target)
    _, policy = session.staging_map(container="cartpole", shared_name="weights").peek(0, timeout=0)
    assert mean_return(lambda obs: (obs @ policy["w"] > 0).astype(int)) >= 475


@pytest.mark.long
@pytest.mark.timeout(600)
def test_actors_and_a_prioritized_learner_solve_cartpole(start_server):
    pytest.importorskip("gymnasium")
    target, forward = start_server().target, runpy.run_path(EXAMPLES / "dqn" / "train.py")["forward"]
    assert "solved after" in run("dqn", target)
    with ts.connect(target) as session:
        _, layers = session.staging_map(container="dqn", shared_name="weights").peek(0, timeout=0)
    assert mean_return(lambda obs: forward(layers, obs)[-1].argmax(1)) >= 400  # in episodes that it has not seen


@pytest.mark.long
@pytest.mark.timeout(600)
def test_a_language_model_trains_on_every_group_though_its_scorer_dies(start_server):
    python = EXAMPLES.parent / ".tools" / "transformers" / "bin" / "python"
    if not python.exists():
        pytest.skip("needs transformers, which scripts/install-tools installs")
    try:
        wanted = ["config.json", "model.safetensors", "tokenizer.json"]
        pytest.importorskip("huggingface_hub").snapshot_download("distilbert/distilgpt2", allow_patterns=wanted)
    except Exception as error:
        pytest.skip(f"cannot download distilbert/distilgpt2: {error}")
    printed = run("rollouts", start_server().target, "--prompts", 4, "--kill-scorer", python=python)
    assert sorted(re.findall(r"(?m)^prompt (\d+):", printed)) == ["0", "1", "2", "3"] and "scorer died" in printed
