"""Teaches distilgpt2 to write cheerfully, by a pipeline of three processes: generate, score and train.

The stages share one map. The generator puts groups of 8 responses to a prompt, the scorer adds a reward to each, and
the trainer takes whole groups and publishes new weights. With --kill-scorer the scorer dies again and again, and the
trainer still gets every group once, with its own rewards.
"""

import argparse
import contextlib
import itertools
import multiprocessing
import os
import re

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import tensorsession as ts

MODEL = "distilbert/distilgpt2"
GROUP_SIZE, NEW_TOKENS, LEARNING_RATE = 8, 12, 1e-3
PROMPTS = "The film was", "My day has been", "The food here is", "I think that the book is", "The weather is"
CHEERFUL = {"amazing", "awesome", "beautiful", "best", "fantastic", "fun", "good", "great", "happy", "love", "nice"}


def open_maps(session):
    """The container in braces keeps them on one shard of a cluster, as commits with outputs need."""
    here, failures = {"container": "{rollouts}", "python_types": True}, {"max_attempts": 8, "dead_letter": "failed"}
    return (
        session.staging_map(shared_name="prompts", **failures, **here),
        session.staging_map(
            shared_name="rollouts", consumer_groups=["reward", "train"], capacity=3 * GROUP_SIZE, **failures, **here
        ),
        session.staging_map(shared_name="weights", **here),
    )


def load_policy():
    """Only the last block is trained, which is enough here, and quick on a CPU."""
    torch.set_num_threads(1)
    model = AutoModelForCausalLM.from_pretrained(MODEL).eval().requires_grad_(False)
    return model, model.transformer.h[-1].requires_grad_(True)


def reward_of(text):
    return float(len(CHEERFUL.intersection(re.findall(r"\w+", text.lower()))))


def generate(target):
    (model, trained), tokenizer = load_policy(), AutoTokenizer.from_pretrained(MODEL)
    torch.manual_seed(0)
    with ts.connect(target) as session, contextlib.suppress(ts.errors.OutOfRange):
        prompts, rollouts, weights = open_maps(session)
        while True:
            with prompts.take() as items:
                ((prompt_id, prompt),) = items
                latest = weights.peek(0)[1]
                trained.load_state_dict({name: torch.from_numpy(value) for name, value in latest["block"].items()})
                start = tokenizer(prompt, return_tensors="pt")
                lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
                for tokens in model.generate(
                    **start, **lengths, do_sample=True, num_return_sequences=GROUP_SIZE, pad_token_id=0
                ):
                    rollout = {"prompt_id": prompt_id, "tokens": tokens, "text": tokenizer.decode(tokens)}
                    items.put(rollouts, None, rollout | {"policy_version": latest["version"]})


def score(target, dies):
    with ts.connect(target) as session, contextlib.suppress(ts.errors.OutOfRange):
        _, rollouts, _ = open_maps(session)
        while True:
            with rollouts.take(4, consumer_group="reward", fields=["text"]) as items:
                for key, item in items:
                    items.add_fields(key, {"reward": reward_of(item["text"])})
                if dies and items.attempts[0] == 1 and items[0][0] % 3 == 0:
                    os._exit(1)


def supervise_scorer(target, dies):
    while True:
        (scorer := multiprocessing.get_context("fork").Process(target=score, args=(target, dies))).start()
        scorer.join()
        if not scorer.exitcode:
            return
        print("the scorer died, and starts again", flush=True)


def train(rollouts, weights, steps):
    """Raises the chance of each response that did better than the rest of its group."""
    model, trained = load_policy()
    optimizer = torch.optim.Adam(trained.parameters(), LEARNING_RATE)
    wanted = {"consumer_group": "train", "group_by": "prompt_id", "group_size": GROUP_SIZE}
    for step in range(steps):
        weights.put(0, {"block": trained.state_dict(), "version": step}, replace=True)
        with rollouts.take_batch(GROUP_SIZE, fields=["prompt_id", "tokens", "text", "reward"], **wanted) as batch:
            tokens, rewards = torch.from_numpy(batch.data["tokens"]), torch.tensor(batch.data["reward"])
            logits = model(tokens[:, :-1], logits_to_keep=NEW_TOKENS).logits
            chances = logits.log_softmax(-1).gather(-1, tokens[:, -NEW_TOKENS:, None]).mean((1, 2))
            optimizer.zero_grad()
            ((rewards.mean() - rewards) * chances).mean().backward()
            optimizer.step()
        assert batch.data["reward"] == [reward_of(text) for text in batch.data["text"]]
        best = batch.data["text"][rewards.argmax()]
        print(f"prompt {batch.data['prompt_id'][0]}: mean reward {rewards.mean():.2f}, best {best!r}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("server", nargs="?", help="HOST:PORT; by default it starts a private server")
    parser.add_argument("--prompts", type=int, default=24)
    parser.add_argument("--kill-scorer", action="store_true")
    options = parser.parse_args()
    with ts.connect(options.server) as session:
        prompts, rollouts, weights = open_maps(session)
        for staging in (prompts, rollouts, weights):  # of an earlier run
            staging.clear()
        prompts.put_many(zip(range(options.prompts), itertools.cycle(PROMPTS)))
        prompts.close()
        spawn = multiprocessing.get_context("spawn")
        stages = [
            spawn.Process(target=generate, args=(session.target,)),
            spawn.Process(target=supervise_scorer, args=(session.target, options.kill_scorer)),
        ]
        for stage in stages:
            stage.start()
        try:
            train(rollouts, weights, options.prompts)
            rollouts.close()
            for stage in stages:
                stage.join()
        finally:
            for stage in stages:
                stage.terminate()


if __name__ == "__main__":
    main()
