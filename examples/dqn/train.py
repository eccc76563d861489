"""Solves Gymnasium's CartPole-v1 by DQN. Actor processes write steps, and a learner samples them by priority."""

import argparse
import contextlib
import itertools
import multiprocessing

import gymnasium
import numpy as np
import threadpoolctl

import tensorsession as ts

ENVIRONMENT = "CartPole-v1"
SIZES = 4, 64, 64, 2
SCALE = np.float32([1, 1, 5, 1])  # so that each observation has about the same range
DISCOUNT, RETURN_STEPS = 0.99, 5
BATCH, LEARNING_RATE, TARGET_EVERY, PUBLISH_EVERY, TEST_EVERY, MOST_UPDATES = 128, 1e-3, 50, 25, 100, 100_000


def open_state(session):
    replay = session.replay_buffer(
        "replay",
        container="dqn",
        capacity=50_000,
        sampler="prioritized",
        min_size=1000,
        samples_per_insert=32,  # so that the result does not depend on which side has the faster machine
        tolerance=4096,
    )
    return replay, session.staging_map(container="dqn", shared_name="weights")


def forward(layers, obs):
    """The output of each layer. The last has the value of each action."""
    outputs = [obs * SCALE]
    for depth, (w, b) in enumerate(layers, 1):
        total = outputs[-1] @ w + b
        outputs.append(total if depth == len(layers) else np.maximum(total, 0))
    return outputs


def gradients(layers, outputs, upstream):
    found = []
    for (w, _), inputs in zip(layers[::-1], outputs[-2::-1], strict=True):
        found.append((inputs.T @ upstream, upstream.sum(0)))
        upstream = upstream @ w.T * (inputs > 0)
    return found[::-1]


def act(target, seed, exploration):
    """Plays with the latest weights until the learner closes the buffer."""
    random = np.random.default_rng(seed)
    with ts.connect(target) as session, gymnasium.make(ENVIRONMENT) as env:
        replay, weights = open_state(session)
        with contextlib.suppress(ts.errors.FailedPrecondition), replay.writer() as writer:
            while True:
                obs, _ = env.reset(seed=int(random.integers(2**31)))
                for time in itertools.count():
                    if time % 50 == 0:
                        layers = weights.peek(0)[1]
                    explores = random.random() < exploration
                    action = int(random.integers(2) if explores else forward(layers, obs)[-1].argmax())
                    writer.append({"obs": obs, "action": action, "alive": True})
                    obs, _, fell, timed_out, _ = env.step(action)
                    if fell or timed_out:
                        break
                for _ in range(RETURN_STEPS if fell else 0):  # so that a window can begin at each real step
                    writer.append({"obs": obs, "action": 0, "alive": False})
                writer.end_episode()


def score(layers, episodes):
    """The mean return with no exploration."""
    env = gymnasium.make_vec(ENVIRONMENT, episodes)
    obs, returns, going = env.reset(seed=0)[0], np.zeros(episodes), np.ones(episodes, bool)
    while going.any():
        obs, reward, fell, timed_out, _ = env.step(forward(layers, obs)[-1].argmax(1))
        returns += reward * going
        going &= ~(fell | timed_out)
    return returns.mean()


def errors_of(layers, target_layers, windows):
    """Of double Q-learning over several steps. Each step that is alive has a reward of 1."""
    rows, first, last = np.arange(BATCH), windows["obs"][:, 0], windows["obs"][:, -1]
    discounted = windows["alive"] * DISCOUNT ** np.arange(RETURN_STEPS + 1)
    later = forward(target_layers, last)[-1][rows, forward(layers, last)[-1].argmax(1)]
    wanted = (1 - DISCOUNT) * discounted[:, :-1].sum(1) + discounted[:, -1] * later
    outputs = forward(layers, first)
    return outputs, outputs[-1][rows, windows["action"][:, 0]] - wanted


def learn(replay, weights, seed):
    """Returns whether the policy reached the environment's own threshold over 100 episodes."""
    random, threshold = np.random.default_rng(seed), gymnasium.spec(ENVIRONMENT).reward_threshold
    shapes = itertools.pairwise(SIZES)
    layers = [(random.normal(0, rows**-0.5, (rows, columns)), np.zeros(columns)) for rows, columns in shapes]
    flat = [array for layer in layers for array in layer]
    means, squares = ([np.zeros_like(array) for array in flat] for _ in range(2))
    weights.put(0, layers, replace=True)
    samples = replay.batches(BATCH, window=RETURN_STEPS + 1, beta=0.4, timeout=120)
    for update, sample in zip(range(MOST_UPDATES), samples, strict=False):
        if update % TARGET_EVERY == 0:
            target_layers = [(w.copy(), b.copy()) for w, b in layers]
        outputs, errors = errors_of(layers, target_layers, sample.data)
        replay.set_priorities(sample.keys, np.abs(errors) + 1e-4)
        upstream = np.eye(2)[sample.data["action"][:, 0]] * (sample.weights * errors)[:, None] / BATCH
        found = itertools.chain(*gradients(layers, outputs, upstream))
        for array, gradient, mean, square in zip(flat, found, means, squares, strict=True):  # Adam
            mean += 0.1 * (gradient - mean)
            square += 0.001 * (gradient**2 - square)
            array -= LEARNING_RATE * mean / (np.sqrt(square / (1 - 0.999 ** (update + 1))) + 1e-8)
        if update % PUBLISH_EVERY == 0:
            weights.put(0, layers, replace=True)
        if update % TEST_EVERY == 0:
            print(f"update {update}: mean return {(mean_return := score(layers, 4)):.1f}", flush=True)
            if mean_return >= threshold and score(layers, 100) >= threshold:
                weights.put(0, layers, replace=True)
                print(f"solved after {replay.stats().total_added} steps: 100 episodes average {threshold:g} or more")
                return True
    return False


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("server", nargs="?", help="HOST:PORT; by default it starts a private server")
    parser.add_argument("--actors", type=int, default=2, choices=range(1, 17))
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    threadpoolctl.threadpool_limits(1)  # the products are small, and the actors need the cores
    with ts.connect(options.server) as session:
        replay, weights = open_state(session)
        replay.clear()  # of an earlier run
        weights.clear()
        spawn = multiprocessing.get_context("spawn")
        actors = [
            spawn.Process(target=act, args=(session.target, [options.seed, number], exploration), daemon=True)
            for number, exploration in enumerate(np.geomspace(0.4, 0.05, options.actors))
        ]
        for actor in actors:
            actor.start()
        solved = learn(replay, weights, options.seed)
        replay.close()
        for actor in actors:
            actor.join()
    if not solved:
        raise SystemExit(f"not solved in {MOST_UPDATES} updates")


if __name__ == "__main__":
    main()
