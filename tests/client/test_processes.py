"""Forks, pickles, exits and dropped sessions."""

import gc
import pickle
import subprocess
import sys
import textwrap

import numpy as np
import pytest

import tensorsession as ts
from support.access import TOKENS, write_token_file
from support.tools import released_client

TRANSPORTS = ["local", "tcp", "stream"]


@pytest.fixture
def program(tmp_path):
    def run(source, *arguments, before=""):
        opening = f"{before}\nimport multiprocessing, os, sys\nimport numpy as np\nimport tensorsession as ts\n"
        (script := tmp_path / "program.py").write_text(opening + textwrap.dedent(source))
        done = subprocess.run([sys.executable, script, *arguments], capture_output=True, text=True, timeout=100)
        assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
        return done.stdout.strip()

    return run


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_forked_child_that_leaves_its_blocks_ends_nothing_of_its_parents_and_frees_its_own(
    server, program, transport
):
    source = """
        with ts.connect(sys.argv[1], transport=sys.argv[2]) as session:
            jobs = session.staging_map()
            jobs.put_many(dict.fromkeys(range(5), 1))
            loop = jobs.items(prefetch=2)
            next(loop)
            with session.put(7) as handle, session.tensor_array("int8", 3) as array, jobs.take():
                if not (child := os.fork()):
                    own = session.put(np.ones(100)), session.tensor_array("int8")
                    sys.exit(int(session.get(handle) != 7))
                assert os.waitpid(child, 0)[1] == 0
                assert (session.get(handle), array.size()) == (7, 3)
                assert (session.stats().handles, session.stats().tensor_arrays) == (1, 1)
            loop.close()
            print(jobs.size())
    """
    assert program(source, server.target, transport) == "3"


@pytest.mark.parametrize("start", ["fork", "spawn", "forkserver"])
def test_a_pool_takes_maps_as_arguments_with_their_token(start_server, tmp_path, program, start):
    server = start_server("--token-file", write_token_file(tmp_path), "--no-local-lane")
    source = """
        def double(maps):
            with maps[0].take() as [(key, item)]:
                return maps[1].put(key, 2 * item)

        if __name__ == "__main__":
            session = ts.connect(sys.argv[1], token=sys.argv[2])
            inbox, outbox = session.staging_map(), session.staging_map(shared_name="out", ordered=True)
            inbox.put_many({key: key for key in range(6)})
            with multiprocessing.get_context(sys.argv[3]).Pool(2) as pool:
                pool.map(double, [(inbox, outbox)] * 6)
            print([int(item) for _, item in outbox.pop_many(6)], session.stats().sessions)
    """
    assert program(source, server.target, TOKENS["ada"], start) == "[0, 2, 4, 6, 8, 10] 1"


def test_a_pickled_shared_map_has_no_token_and_outlives_its_session(start_server, tmp_path, monkeypatch):
    server = start_server("--token-file", write_token_file(tmp_path))
    with ts.connect(server.target, token=TOKENS["ada"]) as session:
        jobs = session.staging_map(shared_name="jobs", capacity=3)
        jobs.put(1, 5)
        shared, private = pickle.dumps(jobs), pickle.dumps(session.staging_map())
    assert TOKENS["ada"].encode() not in shared
    monkeypatch.setenv("TENSORSESSION_TOKEN", TOKENS["ada"])
    with pytest.raises(ts.errors.NotFound, match="closed"):
        pickle.loads(private).size()
    assert (pickle.loads(shared).pop(), pickle.loads(shared).stats().capacity) == ((1, 5), 3)


@pytest.mark.parametrize("ending", ["pass", "session.close()"])
@pytest.mark.parametrize("transport", TRANSPORTS)
def test_submitted_puts_arrive_before_a_worker_ends_and_a_blocked_pop_does_not_hold_it(
    session, program, transport, ending
):
    source = f"""
        def work():
            session = ts.connect(sys.argv[1], transport=sys.argv[2])
            jobs = session.staging_map(shared_name="jobs")
            session.submit(jobs.pop, -1)
            for key in range(40):
                session.submit(jobs.put, key, np.ones(2**17 * (key % 2)))
            {ending}

        worker = multiprocessing.get_context("fork").Process(target=work)
        worker.start()
        worker.join()
    """
    program(source, session.target, transport)
    assert (session.staging_map(shared_name="jobs").size(), session.stats().sessions) == (40, 1)


def test_a_session_ends_once_it_and_all_that_it_made_are_dropped(session, wait_until):
    kept = ts.connect(session.target).put(3)
    ts.connect(session.target).staging_map().put(0, np.ones(100))
    wait_until(lambda: (gc.collect(), session.stats().sessions)[1] == 2)
    assert session.stats().held_bytes == kept.dtype.itemsize
    del kept
    wait_until(lambda: (gc.collect(), session.stats().sessions)[1] == 1)


def test_the_client_works_over_tcp_without_posix_names(server, program):
    as_on_windows = """
import asyncio, ctypes, mmap, multiprocessing, os, secrets, select, socket, ssl, subprocess, sys
import google.protobuf.message, grpc, ml_dtypes, numpy
sys.modules["resource"] = sys.modules["fcntl"] = None
del mmap.PROT_READ, os.register_at_fork, os.sched_getaffinity, select.poll
del socket.CMSG_SPACE, socket.MSG_DONTWAIT, socket.MSG_NOSIGNAL, socket.SCM_RIGHTS, socket.TCP_KEEPIDLE
sys.platform = "win32"
"""
    source = """
        with ts.connect(sys.argv[1]) as session:
            large = session.submit(session.put, np.ones(40 * 2**20, np.uint8)).result()
            print(session.transport, session.get(large).sum() == 40 * 2**20)
    """
    assert program(source, server.target, before=as_on_windows) == "tcp True"


def test_the_released_client_works_with_this_server(server, program, tmp_path):
    released_client(tmp_path)
    source = """
        assert ts.__file__.startswith(sys.argv[2])
        for transport in ("auto", "unary"):
            with ts.connect(sys.argv[1], transport=transport) as session:
                jobs, x = session.staging_map(shared_name=transport), ts.placeholder("float64")
                for size in (3, 3, 3, 2**20):
                    jobs.put(None, {"a": {"b": np.ones(size)}, "text": "words"})
                    item = jobs.pop()[1]
                    assert (item["a"]["b"].sum(), item["text"]) == (size, b"words")
                    (kept,) = session.run([ts.keep(x + 1)], {x: item["a"]["b"]}).outputs
                    assert session.get(kept).sum() == 2 * size
                jobs.put_many([(None, (np.full(2, key), np.int8(1))) for key in range(300)])
                with jobs.take(100) as items:
                    assert items[99][1][0].tolist() == [99, 99]
                jobs.close()
                print(session.transport, len(list(jobs)))
    """
    old = str(tmp_path / "client")
    printed = program(source, server.target, old, before=f"import sys; sys.path.insert(0, {old!r})")
    assert printed.split() == ["stream", "200", "unary", "200"]
