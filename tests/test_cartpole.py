"""examples/cartpole, run as a user would."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

gymnasium = pytest.importorskip("gymnasium")

EXAMPLE = Path(__file__).parents[1] / "examples" / "cartpole" / "train.py"


def test_the_published_weights_solve_cartpole(server, session):
    finished = subprocess.run([sys.executable, EXAMPLE, server.target], capture_output=True, text=True)
    assert (finished.returncode, finished.stderr) == (0, "")

    _, policy = session.staging_map(container="cartpole", shared_name="weights").peek(0, timeout=0)
    env = gymnasium.make_vec("CartPole-v1", 100)
    obs, _ = env.reset(seed=1)
    returns, going = np.zeros(100), np.ones(100, bool)
    while going.any():
        obs, reward, fell, timed_out, _ = env.step((obs @ policy["w"] > 0).astype(int))
        returns += reward * going
        going &= ~(fell | timed_out)
    assert returns.mean() >= gymnasium.spec("CartPole-v1").reward_threshold
