"""New weights for all of a model's users, on one server, across restarts, and in a cluster."""

import asyncio
import re
import threading

import numpy as np
import pytest

import tensorsession as ts
from support.onnx_models import ENDLESS, WEIGHTS, accumulator, graph, model_of, node, tensor, troublemaker
from support.proxy import Proxy
from support.restarts import StoringServer
from support.shards import RunningShards
from tensorsession import errors

X = np.array([[1, 2, 3]], np.float32)


def weights(scale):
    return accumulator(scale * WEIGHTS).SerializeToString()


def answer(session, model):
    """The scale of the weights that answered, and the version that the result names."""
    outputs = model({"state.in": [[0, 0]]}, x=X)
    y, version = session.run([outputs["y"], outputs.version]).outputs
    return (y / (X @ WEIGHTS)).mean().item(), version.item()


@pytest.mark.parametrize("max_batch", [None, 8])
def test_calls_go_on_during_updates_and_each_names_the_version_that_made_it(server, session, threads, max_batch):
    learner, started = session.load_model(weights(1), max_batch=max_batch), threading.Barrier(4)
    models = session.stats().models

    def act(transport):
        with ts.connect(server.target, transport=transport) as actor:
            model = actor.load_model(weights(1))
            answers = [answer(actor, model)]
            started.wait(60)
            while answers[-1][1] < 3:
                answers.append(answer(actor, model))
            return answers

    actors = [threads.submit(act, transport) for transport in ("auto", "stream", "unary")]
    started.wait(60)
    assert [learner.update(weights(2)), session.submit(learner.update, weights(3)).result()] == [2, 3]
    assert answer(session, learner) == (3, 3)
    for answers in (actor.result(60) for actor in actors):
        assert answers == sorted(answers) and all(scale == version for scale, version in answers)
    assert (session.stats().models, learner.stats().version) == (models, 3)


def test_a_call_that_has_begun_keeps_the_old_version_until_it_ends(session, wait_until):
    content = troublemaker().SerializeToString()
    model = session.load_model(content)
    idle = session.stats().used_bytes
    endless = session.submit(session.run, [model(ENDLESS)["y"]])
    wait_until(lambda: session.stats().used_bytes > idle + 2**24)
    assert model.update(content) == 2
    assert session.run([model(a=[8], b=[2]).version]).outputs[0] == 2 and not endless.done()
    endless.cancel()
    wait_until(lambda: session.stats().used_bytes < idle + 2**23)


def test_a_failed_update_keeps_the_old_version(session, wait_until):
    def unlike(change):
        change((model := accumulator()).graph)
        return model.SerializeToString()

    model = session.load_model(weights(1), max_batch=4)
    before = session.stats().used_bytes
    for content, reason, message in [
        (weights(2)[:-30], "MALFORMED_MODEL", "no ONNX model"),
        (accumulator(np.ones((4, 2), np.float32)).SerializeToString(), "INCOMPATIBLE_MODEL", "(None, 4), and was"),
        (unlike(lambda graph: graph.output.pop()), "INCOMPATIBLE_MODEL", "no output 'state.out'"),
        (unlike(lambda graph: graph.input.append(tensor("z"))), "INCOMPATIBLE_MODEL", "another input, 'z'"),
        (unlike(lambda graph: graph.output[0].CopyFrom(tensor("y", [1, 2]))), "NO_BATCH_AXIS", "output 'y'"),
    ]:
        with pytest.raises(errors.InvalidArgument, match=re.escape(message)) as raised:
            model.update(content)
        assert raised.value.reason == reason
    with pytest.raises(errors.DeadlineExceeded, match="the update passed"):
        model.update(weights(2), timeout=0.01)
    with pytest.raises(errors.InvalidArgument, match="either"):
        model.update()
    assert answer(session, model) == (1, 1)
    wait_until(lambda: session.stats().used_bytes < before + 2**20)


def test_a_load_gives_the_weights_that_it_names_unless_it_has_a_shared_name(session, other):
    with pytest.raises(errors.NotFound, match="give a source"):
        other.load_model(shared_name="policy")
    plain, named = session.load_model(weights(1)), session.load_model(weights(1), shared_name="policy")
    plain.update(weights(2))
    named.update(weights(3))

    assert answer(other, other.load_model(weights(1))) == (1, 1)
    assert answer(other, other.load_model(weights(2))) == (2, 2)
    assert answer(other, other.load_model(weights(1), shared_name="policy")) == (3, 2)
    assert answer(other, other.load_model(shared_name="policy")) == (3, 2)


def test_an_update_whose_connection_breaks_is_applied_once(server, session, wait_until):
    model = session.load_model(weights(1))
    idle = session.stats().used_bytes
    with Proxy(server.target) as proxy, ts.connect(proxy.target, transport="stream") as far:
        update = far.submit(far.load_model(weights(1)).update, weights(2))
        wait_until(lambda: session.stats().used_bytes > idle + 2**20 or update.done())
        proxy.cut()
        assert update.result(60) == 2
    assert answer(session, model) == (2, 2)


def test_aio_updates_by_unary_calls(server, tmp_path):
    (tmp_path / "new.onnx").write_bytes(weights(2))

    async def main():
        async with ts.aio.connect(server.target, transport="unary") as session:
            model = await session.load_model(weights(1))
            version = await model.update(tmp_path / "new.onnx")
            return version, (await session.run([model({"state.in": 0}, x=X)["y"]])).outputs[0].tolist()

    assert asyncio.run(main()) == (2, (2 * X @ WEIGHTS).tolist())


def test_versions_settings_and_sharing_survive_a_restart(tmp_path):
    (tmp_path / "named.onnx").write_bytes(weights(5))
    server = StoringServer(tmp_path / "state", "--model-dir", tmp_path)
    try:
        with ts.connect(server.target, reconnect_timeout=60) as one, ts.connect(server.target) as two:
            policy = one.load_model(name="named.onnx", shared_name="policy", max_batch=4, max_delay=0.001)
            same, frozen = two.load_model(shared_name="policy"), two.load_model(weights(2))
            policy.update(weights(2))
            server.restart("--model-dir", tmp_path)

            stats = same.stats()
            assert (stats.shared_name, stats.version, stats.max_batch, stats.max_delay) == ("policy", 2, 4, 0.001)
            assert (answer(two, same), one.stats().models) == ((2, 2), 2)
            policy.update(name="named.onnx")
            assert (answer(two, same), answer(two, frozen)) == ((5, 3), (2, 1))
            for model in (policy, same, frozen):
                model.close()
            assert (one.stats().models, one.stats().held_bytes) == (0, 0)
    finally:
        server.stop()


def test_an_update_reaches_every_shard_and_a_late_shard_gets_the_latest(shards):
    zero, one, two = (running.target for running in shards.servers)
    with ts.connect(zero) as learner, ts.connect(one) as actor, ts.connect(two) as late:
        policy = learner.load_model(weights(1), shared_name="policy", max_batch=4)
        plain, theirs = learner.load_model(weights(7)), actor.load_model(weights(7))
        copy = actor.load_model(shared_name="policy")
        assert (policy.update(weights(2)), plain.update(weights(8))) == (2, 2)
        assert (answer(actor, copy), answer(actor, theirs)) == ((2, 2), (8, 2))

        joined = late.load_model(weights(1), shared_name="policy")
        assert answer(late, joined) == (2, 2)
        assert (joined.stats().max_batch, joined.stats().total_calls) == (4, 2)

        with ts.connect(two, session_id=actor.id, transport="unary") as forwarded:
            assert forwarded.load_model(shared_name="policy").update(weights(3)) == 3
        assert [answer(learner, policy), answer(actor, copy), answer(late, joined)] == [(3, 3)] * 3


def test_an_update_that_fails_on_one_shard_changes_none(wait_until):
    def negation(shape):
        return model_of(graph([node("Neg", ["x"], ["y"])], [tensor("x")], [tensor("y", shape)])).SerializeToString()

    shards = RunningShards(2)
    try:
        with ts.connect(shards.target) as here, ts.connect(shards.servers[1].target, reconnect_timeout=0) as there:
            model, batched = here.load_model(negation(None)), there.load_model(negation(None), max_batch=2)
            before = here.stats().used_bytes
            with pytest.raises(errors.InvalidArgument, match=r"on shard 1.*first axis.*nothing changed"):
                model.update(negation([1]))
            assert (model.stats().version, batched.stats().version) == (1, 1)
            wait_until(lambda: here.stats().used_bytes < before + 2**20)

            shards.kill(1)
            with pytest.raises(errors.Unavailable, match="shard 1"):
                model.update(negation(["n"]))
            assert here.run([model(x=[1]).version]).outputs[0] == 1
    finally:
        shards.stop()
