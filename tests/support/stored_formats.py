"""The directories in tests/durability/format_N, and what each format added to `every_state`.

To write the fixture of a new format, add its pair here, and in tests/ run `python -m support.stored_formats`.
"""

import importlib.util
import json
from pathlib import Path

import numpy as np
import pytest

import tensorsession as ts
from support import every_state
from support.graphs import const, graph, node
from support.restarts import StoringServer
from support.shards import RunningShards
from tensorsession._protocol.tensors import encode_tensor
from tensorsession.v1.model_pb2 import LoadModelRequest
from tensorsession_server.storage.segment import FORMAT

FIXTURES = Path(__file__).parents[1] / "durability"
HAS_ONNX = all(map(importlib.util.find_spec, ("onnx", "onnxruntime")))
CLUSTER_MAPS = {
    "a": {},
    "b": {"durable": True},
    "spread": {"partitioned": True},
    "durably spread": {"partitioned": True, "durable": True},
}


def fill_2(session, stub, folder):
    """Versions of map items, a model that a client sent, and one from `folder`, which is the --model-dir."""
    from support.onnx_models import WEIGHTS, accumulator

    versions = {}
    for name in ("weights", "durable weights"):
        weights = session.staging_map(shared_name=name, durable=name != "weights")
        weights.put_many({0: 1.0, 1: 1.0})
        weights.put(0, 2.0, replace=True)
        versions[name] = [weights.peek_newer(key).version for key in (0, 1)]
    (folder / "named.onnx").write_bytes(accumulator(-WEIGHTS).SerializeToString())
    sent = LoadModelRequest(session_id=session.id)
    encode_tensor(np.frombuffer(accumulator().SerializeToString(), np.uint8), sent.content)
    nodes = [const("row", [[1, 2, 3]], np.float32), const("state", 0, np.float32)]
    for name, request in {"sent": sent, "named": LoadModelRequest(session_id=session.id, name="named.onnx")}.items():
        nodes += (
            const(f"{name}/model", stub.LoadModel(request).model.encode(), object),
            node(name, "CallModel", f"{name}/model", "row", "state", input_names=["x", "state.in"], output_names=["y"]),
        )
    session.extend(graph(*nodes))
    return {"versions": versions}


def check_2(session, known):
    for name, versions in known["versions"].items():
        weights = session.staging_map(shared_name=name)
        assert [weights.peek_newer(key, timeout=0).version for key in (0, 1)] == versions
        assert weights.pop_many(2, timeout=0) == [(0, 2.0), (1, 1.0)]
        weights.put(0, 3.0)
        assert weights.peek_newer(0).version > versions[0]
    assert session.stats().models == 2
    if not HAS_ONNX:
        pytest.skip("all is there, but to call the models needs the onnx extra")
    assert [each.tolist() for each in session.run(["sent", "named"]).outputs] == [[[16, 22]], [[-16, -22]]]


def nest(step):
    return {"obs": {"a/b": np.int8([step, 1]), 3: "text"}, "info": (None, [], step + 0.5)}


def fill_3(session):
    """Nests, chunks of both kinds with gaps, items that share a tensor, a map that may spill, replay buffers,
    and consumer groups."""
    shared = session.put(np.arange(9000, dtype=np.int16))
    for name in ("chunks", "durable chunks"):
        chunks = session.staging_map(shared_name=name, durable=name != "chunks", spill=name != "chunks")
        chunks.put_batch({"x": np.arange(40, dtype=np.int16), "word": [str(row) for row in range(40)]})
        chunks.pop(3), chunks.pop_many(2)
        chunks.put_many([(100 + step, np.arange(step % 3, dtype=np.int8)) for step in range(520)])
        chunks.put(-1, nest(7))
        session.staging_map(shared_name=f"shared {name}", durable=name != "chunks").put_many({0: shared, 1: shared})
    session.delete_session_tensor(shared)
    for durable in (False, True):
        replay = session.replay_buffer(f"replay {durable}", durable=durable, sampler="max_priority", capacity=30)
        with replay.writer() as writer:
            for step in range(40):
                writer.append({"step": step}, priority=step % 35)
        rules = {"consumer_groups": ["score", "train"], "max_attempts": 5, "dead_letter": f"failed {durable}"}
        rollouts = session.staging_map(shared_name=f"rollouts {durable}", durable=durable, **rules)
        rollouts.put_batch({"x": np.arange(20)})
        rollouts.put(20, {"x": 20})
        with rollouts.take(21, consumer_group="score") as items:
            for key, _ in items:
                items.add_fields(key, {"y": -key})
            items.give_back(4)


def check_3(session):
    for name in ("chunks", "durable chunks"):
        chunks = session.staging_map(shared_name=name, python_types=True)
        assert chunks.stats().spill == (name != "chunks")
        batch, rows = chunks.pop_batch(37, timeout=0), [2, *range(4, 40)]
        assert batch.keys.tolist() == batch.data["x"].tolist() == list(map(int, batch.data["word"])) == rows
        unlike = [(key, item.tolist()) for key, item in chunks.pop_many(520, timeout=0)]
        assert unlike == [(100 + step, list(range(step % 3))) for step in range(520)]
        np.testing.assert_equal(chunks.pop(timeout=0), (-1, nest(7)))
        held = session.stats().held_bytes
        assert session.staging_map(shared_name=f"shared {name}").pop(timeout=0)[1].tolist() == list(range(9000))
        assert session.stats().held_bytes == held
    for durable in (False, True):
        replay = session.replay_buffer(f"replay {durable}")
        assert replay.sample(2, window=3, timeout=0).data["step"].tolist() == [[34, 35, 36], [33, 34, 35]]
        replay.delete()
        rollouts = session.staging_map(shared_name=f"rollouts {durable}")
        with rollouts.take(consumer_group="score", timeout=0) as items:
            assert (items, items.attempts) == ([(4, {"x": 4})], [2])
        with rollouts.take_batch(20, consumer_group="train", fields=["x", "y"], timeout=0) as batch:
            assert not (batch.data["x"] + batch.data["y"]).any()
        rollouts.delete()


def write_fixture():
    folder = FIXTURES / f"format_{FORMAT}"
    folder.mkdir()  # one that exists is never written again
    server = StoringServer(folder / "state", "--model-dir", folder)
    try:
        with ts.connect(server.target, close_on_exit=False) as session:
            fill_3(session)
            known = fill_2(session, server.stub(), folder) | every_state.fill(session, server.stub())
    finally:
        server.stop()
    (folder / "known.json").write_text(json.dumps(known, indent=1) + "\n")


def write_cluster_fixture():
    folder = FIXTURES / f"format_{FORMAT}" / "cluster"
    folder.mkdir()
    cluster = RunningShards(2, state_dir=folder)
    try:
        with ts.connect(cluster.servers[1].target, close_on_exit=False) as session:
            known = {"session": session.id, "handle": session.put(np.arange(3)).export()}
            for name, settings in CLUSTER_MAPS.items():
                session.staging_map(shared_name=name, **settings).put_many([(key, -key) for key in range(6)])
    finally:
        cluster.stop()
    (folder / "known.json").write_text(json.dumps(known, indent=1) + "\n")


if __name__ == "__main__":
    write_fixture()
    write_cluster_fixture()
    for reserve in FIXTURES.rglob("journal.reserve"):  # a megabyte of zeros
        reserve.unlink()
