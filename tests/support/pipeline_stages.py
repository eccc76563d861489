"""A stage of the pipeline in tests/pipelines/test_faults.py: `python pipeline_stages.py STAGE SEED TARGET`."""

import random
import sys

import numpy as np

import tensorsession as ts

GROUP_SIZE = 4


def open_maps(session):
    rules = {"durable": True, "max_attempts": 50, "dead_letter": "failed"}
    return (
        session.staging_map(shared_name="prompts", **rules),
        session.staging_map(shared_name="rollouts", capacity=4000, consumer_groups=["score", "train"], **rules),
        session.staging_map(shared_name="results", durable=True),
    )


def response_to(numbers):
    return np.multiply.outer(numbers, [3, 5, 7])


def generate(prompts, rollouts, results, chance):
    with prompts.take_batch(chance.choice((3, 50, 300)), min_count=1) as batch:
        numbers = batch.data
        batch.put_batch(rollouts, {"n": numbers, "prompt": numbers // GROUP_SIZE, "response": response_to(numbers)})


def score(prompts, rollouts, results, chance):
    with rollouts.take_batch(
        chance.choice((3, 50, 300)), min_count=1, consumer_group="score", fields=["response"]
    ) as batch:
        batch.add_fields({"reward": batch.data["response"].sum(1)})
        if chance.random() < 0.1:
            batch.give_back(chance.choice(batch.keys))


def train(prompts, rollouts, results, chance):
    wanted = {"consumer_group": "train", "fields": ["n", "reward"], "group_by": "prompt", "group_size": GROUP_SIZE}
    with rollouts.take_batch(chance.choice((4, 64, 256)), min_count=1, **wanted) as batch:
        totals = batch.data["reward"].reshape(-1, GROUP_SIZE).sum(1).repeat(GROUP_SIZE)
        batch.put_batch(results, batch.data | {"total": totals})  # under new keys, so that a second copy would show


def main(stage, seed, target):
    work, chance, maps = globals()[stage], random.Random(seed), None
    while True:
        try:
            if maps is None:
                maps = open_maps(ts.connect(target, timeout=None, reconnect_timeout=None, close_on_exit=False))
            work(*maps, chance)
        except ts.errors.Aborted as error:
            if error.reason not in ("TAKE_ENDED", "SESSION_RESTORED", "SERVER_RESTARTED"):
                raise


if __name__ == "__main__":
    main(*sys.argv[1:])
