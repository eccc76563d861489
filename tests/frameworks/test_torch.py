import multiprocessing
import pickle
import re

import ml_dtypes
import numpy as np
import pytest

import tensorsession as ts
from support.nests import Step
from support.tools import ROOT

torch = pytest.importorskip("torch", reason="needs the interop extra")
from tensorsession.torch import ReplayDataset, StagingMapDataset, to_torch  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*fork")

DTYPES = "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 bfloat16 float32 float64 complex64 complex128"


def assert_same(actual, expected):
    assert (actual.dtype, actual.shape, actual.tolist()) == (expected.dtype, expected.shape, expected.tolist())


@pytest.mark.parametrize("name", DTYPES.split())
def test_every_dtype_and_layout_comes_back_the_same(session, name):
    matrix = torch.arange(12).reshape(3, 4).to(getattr(torch, name))
    for tensor in (matrix, matrix.T, matrix[:, ::2], matrix[1, 1], matrix[:0], matrix[0].expand(2, 4)):
        result = session.get(session.put(tensor))
        assert result.dtype.name == name
        assert_same(to_torch(result), tensor)


def test_every_bfloat16_keeps_its_bits(session):
    bits = torch.arange(-(2**15), 2**15).to(torch.int16)
    result = session.get(session.put(bits.view(torch.bfloat16)))
    assert torch.equal(to_torch(result).view(torch.int16), bits)


def test_parameters_and_lazy_views_go_in_by_value(session):
    layer = torch.nn.Linear(3, 2)
    batch = torch.ones(4, 3)
    x = ts.placeholder("float32", (None, 3))
    (y,) = session.run([x @ layer.weight.T + layer.bias], {x: batch}).outputs
    torch.testing.assert_close(to_torch(y), layer(batch))
    assert session.get(session.put(torch.tensor([1 + 2j]).conj())).tolist() == [1 - 2j]
    assert session.get(session.put(torch.ones(1, dtype=torch.bfloat16, requires_grad=True))).tolist() == [1]


@pytest.mark.parametrize(
    "tensor",
    [torch.eye(2).to_sparse(), torch.empty(2, device="meta"), torch.zeros(2, dtype=torch.float8_e5m2)],
    ids=["sparse", "meta", "float8"],
)
def test_a_tensor_that_has_no_plain_form_is_refused(session, tensor):
    with pytest.raises(ts.errors.InvalidArgument, match="this Tensor cannot be read"):
        session.put(tensor)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_tensor_is_read_in_place(dtype):
    tensor = torch.ones(8, dtype=dtype)
    assert ts.Tensor(tensor).numpy().ctypes.data == tensor.data_ptr()


@pytest.mark.parametrize("transport", ["local", "stream", "unary"])
@pytest.mark.parametrize("count", [8, 2**22])
def test_a_result_is_not_copied_and_is_safe_to_change(session, count):
    handle = session.put(torch.ones(count, dtype=torch.bfloat16))
    result = session.get(handle)
    tensor = to_torch(result)
    assert tensor.data_ptr() == result.ctypes.data
    del result

    tensor.add_(1)

    assert tensor.eq(2).all() and to_torch(session.get(handle)).eq(1).all()


def test_what_torch_cannot_share_is_copied():
    frozen = np.frombuffer(np.arange(3, dtype=ml_dtypes.bfloat16).tobytes(), ml_dtypes.bfloat16)
    to_torch(frozen).add_(1)
    assert frozen.tolist() == [0, 1, 2]
    assert to_torch(np.arange(3)[::-1]).tolist() == [2, 1, 0]
    assert to_torch(np.arange(3, dtype=">i4")).tolist() == [0, 1, 2]


def test_a_state_dict_nests_in_an_item(session):
    model, copy = (torch.nn.Sequential(torch.nn.Linear(2, 2)).bfloat16() for _ in range(2))
    checkpoints = session.staging_map()
    checkpoints.put(3, {"model": model.state_dict(), "about": {"name": "first", "loss": torch.tensor(0.5)}})

    key, item = to_torch(checkpoints.pop())

    copy.load_state_dict(item["model"])
    assert_same(copy[0].weight, model[0].weight)
    assert (key, item["about"]) == (3, {"name": b"first", "loss": torch.tensor(0.5)})


def produce(frames, count):
    for key in range(count):
        frames.put(key, {"pixels": torch.full((3,), key, dtype=torch.bfloat16), "about": {"name": f"frame {key}"}})
    frames.close()


@pytest.mark.parametrize(
    ("start", "transport"), [(None, "auto"), ("fork", "local"), ("fork", "stream"), ("spawn", "auto")]
)
def test_a_loader_gets_each_item_once_through_a_map_smaller_than_a_batch(session, threads, start):
    frames = session.staging_map(capacity=2)
    dataset = StagingMapDataset(frames, with_keys=True, timeout=60)
    workers = {"num_workers": 2, "multiprocessing_context": start} if start else {}
    batches = iter(torch.utils.data.DataLoader(dataset, batch_size=4, **workers))
    producer = threads.submit(produce, frames, 101)

    seen = []
    for keys, batch in batches:
        assert_same(batch["pixels"], keys[:, None].expand(-1, 3).bfloat16())
        assert list(batch["about"]["name"]) == [b"frame %d" % key for key in keys]
        seen += keys.tolist()

    producer.result(timeout=10)
    assert sorted(seen) == list(range(101))
    assert session.stats().held_bytes == 0


def test_a_pickled_dataset_keeps_its_credentials_and_leaves_the_session_open(start_server, tmp_path):
    token = "a-token-that-is-long-enough"
    (tmp_path / "tokens").write_text(token)
    with ts.connect(start_server("--token-file", tmp_path / "tokens").target, token=token) as session:
        numbers = session.staging_map(ordered=True)
        numbers.put_many({2: 20, 1: 10})
        numbers.close()

        assert list(pickle.loads(pickle.dumps(StagingMapDataset(numbers)))) == [10, 20]
        assert numbers.size() == 0


@pytest.mark.parametrize(
    ("transport", "workers"), [("auto", {}), ("stream", {"num_workers": 1, "multiprocessing_context": "fork"})]
)
def test_a_dataset_gives_up_after_its_timeout(session, workers):
    with pytest.raises(ts.errors.DeadlineExceeded):
        list(torch.utils.data.DataLoader(StagingMapDataset(session.staging_map(), timeout=0), **workers))


@pytest.mark.parametrize("transport", ["local", "stream"])
def test_a_killed_worker_stops_waiting_for_items(session, wait_until):
    frames = session.staging_map()
    worker = multiprocessing.get_context("fork").Process(target=list, args=[StagingMapDataset(frames)])
    worker.start()
    try:
        wait_until(lambda: frames.stats().waiting_consumers == 1)
    finally:
        worker.kill()
        worker.join()

    wait_until(lambda: frames.stats().waiting_consumers == 0)
    frames.put(1, 10)
    assert frames.size() == 1


def test_a_dataset_needs_a_map():
    with pytest.raises(ts.errors.InvalidArgument, match="needs a map"):
        StagingMapDataset("frames")


def test_the_manual_runs(server, capsys):
    section = (ROOT / "docs/frameworks.md").read_text().partition("\n## PyTorch\n")[2].partition("\n## ")[0]
    names = {}
    for block in re.findall(r"```py\n(.*?)```", section, re.DOTALL):
        exec(block.replace("localhost:8470", server.target), names)
    names["session"].close()
    assert sum(map(int, re.findall(r"Size\(\[(\d+), 4\]\)", capsys.readouterr().out))) == 64


def test_a_model_and_its_optimizer_go_on_from_a_map(session):
    def trained(model, optimizer):
        optimizer.zero_grad()
        model(torch.arange(12.0).reshape(4, 3)).square().sum().backward()
        optimizer.step()
        return model.state_dict()

    def made():
        model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3))
        return model, torch.optim.AdamW(model.parameters(), lr=0.1, betas=(0.8, 0.9))

    staging, (model, optimizer), (copy, resumed) = session.staging_map(python_types=True), made(), made()
    staging.put(0, {"model": trained(model, optimizer), "optimizer": optimizer.state_dict()})
    state = to_torch(staging.pop()[1])
    copy.load_state_dict(state["model"])
    resumed.load_state_dict(state["optimizer"])

    assert resumed.state_dict()["param_groups"] == optimizer.state_dict()["param_groups"]
    torch.testing.assert_close(trained(copy, resumed), trained(model, optimizer), rtol=0, atol=0)


def test_a_tensordict_keeps_its_batch_size(session):
    tensordict = pytest.importorskip("tensordict", reason="needs the interop extra")
    data = tensordict.TensorDict({"obs": torch.ones(9, 2, 3), "next": {"reward": torch.zeros(9, 2)}}, [9, 2])
    staging = session.staging_map()
    staging.put_batch(data)
    assert staging.pop()[1]["next"]["reward"].shape == (2,)

    ts.register_item_type(tensordict.TensorDict)
    assert staging.pop()[1].batch_size == (2,)
    batch = to_torch(staging.pop_batch(7).data)
    assert batch.batch_size == batch["next"].batch_size == (7, 2) and (batch == data[2:]).all()


def test_a_dataset_yields_padded_batches_of_records(session):
    staging = session.staging_map(shared_name="ragged")
    staging.put_many([(None, Step(np.ones(length, np.int32), 0.5)) for length in (1, 3, 2)])
    staging.close()
    loader = torch.utils.data.DataLoader(StagingMapDataset(staging, batch_size=2, pad=-1), None, num_workers=1)
    batches = [(data.obs.tolist(), lengths.obs.tolist()) for data, lengths in loader]
    assert batches == [([[1, -1, -1], [1, 1, 1]], [1, 3]), ([[1, 1]], [2])]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_data_loader_samples_a_replay_buffer_until_it_is_used_up(session, workers):
    replay = session.replay_buffer("r", sampler="shuffle", max_times_sampled=1)
    replay.add_batch({"x": torch.arange(40)})
    replay.close()
    samples = list(torch.utils.data.DataLoader(ReplayDataset(replay, 8), batch_size=None, num_workers=workers))
    assert sorted(torch.cat([sample.data["x"] for sample in samples]).tolist()) == list(range(40))
    assert {type(sample.weights) for sample in samples} == {torch.Tensor}
