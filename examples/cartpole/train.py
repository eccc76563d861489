"""Solves Gymnasium's CartPole-v1. Actor processes stage rollouts, and a learner publishes weights for them."""

import argparse
import contextlib
import multiprocessing

import gymnasium
import numpy as np

import tensorsession as ts

ENVIRONMENT, POLICY = "CartPole-v1", 0  # the policy's key in the map of weights
EPISODES_PER_STEP, MOST_STEPS = 10, 200
DISCOUNT, STEP_DIVERGENCE, DAMPING = 0.99, 0.01, 0.01


def open_maps(session):
    return [session.staging_map(container="cartpole", shared_name=name) for name in ("weights", "rollouts")]


def chance_of_right(obs, w):
    return 0.5 + 0.5 * np.tanh(obs @ w / 2)


def play(env, w, seed):
    """One episode."""
    random = np.random.default_rng(seed)
    obs, _ = env.reset(seed=int(random.integers(2**31)))
    steps, over = [], False
    while not over:
        action = int(random.random() < chance_of_right(obs, w))
        next_obs, reward, fell, timed_out, _ = env.step(action)
        steps.append((obs, action, reward))
        obs, over = next_obs, fell or timed_out
    return dict(zip(("obs", "action", "reward"), map(np.array, zip(*steps, strict=True)), strict=True))


def act(target, episodes, seed):
    """Plays its share of the episodes with each version of the weights, until the learner closes their map."""
    with ts.connect(target) as session, gymnasium.make(ENVIRONMENT) as env, contextlib.suppress(ts.errors.OutOfRange):
        weights, rollouts = open_maps(session)
        version = 0
        while True:
            latest = weights.peek_newer(POLICY, version)
            version, w, step = latest.version, latest.item["w"], int(latest.item["step"])
            for episode in episodes:
                rollouts.put(episode, play(env, w, [seed, step, episode]))


def improve(w, batch):
    """One step of the natural policy gradient, against a least-squares baseline."""
    obs, action = (np.concatenate([rollout[name] for rollout in batch]).astype(float) for name in ("obs", "action"))
    rewards = [rollout["reward"] for rollout in batch]
    returns = np.concatenate([np.convolve(r[::-1], DISCOUNT ** np.arange(len(r)))[: len(r)][::-1] for r in rewards])
    time = np.concatenate([np.arange(len(r)) / 100 for r in rewards])
    features = np.column_stack([obs, obs**2, np.vander(time, 4)])
    advantage = returns - features @ np.linalg.lstsq(features, returns)[0]

    score = obs * (action - chance_of_right(obs, w))[:, None]
    gradient = score.T @ advantage / len(obs)
    # Undamped, it leaps along whatever the batch hardly varied, such as the cart's position early on.
    direction = np.linalg.solve(score.T @ score / len(obs) + DAMPING * np.eye(len(w)), gradient)
    return w + direction * np.sqrt(2 * STEP_DIVERGENCE / (gradient @ direction + 1e-12))


def learn(weights, rollouts):
    """Returns whether the last 100 episodes reached the environment's own threshold."""
    w, scores, threshold = np.zeros(4), [], gymnasium.spec(ENVIRONMENT).reward_threshold
    for step in range(MOST_STEPS):
        weights.put(POLICY, {"w": w, "step": step}, replace=True)
        batch = [rollouts.pop(episode, timeout=60)[1] for episode in range(EPISODES_PER_STEP)]
        scores += [rollout["reward"].sum() for rollout in batch]
        mean = np.mean(scores[-100:])
        print(f"step {step}: mean return {mean:.1f}", flush=True)
        if len(scores) >= 100 and mean >= threshold:
            print(f"solved after {len(scores)} episodes: the last 100 average {mean:.1f}, and {threshold:g} is enough")
            return True
        w = improve(w, batch)
    return False


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("server", nargs="?", help="HOST:PORT; by default it starts a private server")
    parser.add_argument("--actors", type=int, default=2, choices=range(1, EPISODES_PER_STEP + 1))
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with ts.connect(options.server) as session:
        weights, rollouts = open_maps(session)
        weights.clear()  # of an earlier run
        rollouts.clear()
        shares = [range(first, EPISODES_PER_STEP, options.actors) for first in range(options.actors)]
        spawn = multiprocessing.get_context("spawn")
        actors = [spawn.Process(target=act, args=(session.target, each, options.seed), daemon=True) for each in shares]
        for actor in actors:
            actor.start()
        solved = learn(weights, rollouts)
        weights.close()
        for actor in actors:
            actor.join()
    if not solved:
        raise SystemExit(f"not solved in {MOST_STEPS} steps")


if __name__ == "__main__":
    main()
