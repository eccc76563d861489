"""The commands that call a server."""

import contextlib
import json
import os
import pty
import re
import signal
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from click.testing import CliRunner

import tensorsession as ts
from support.access import TOKENS, unary
from support.graphs import const, graph, node, shape
from support.servers import COMMAND, run_cli
from tensorsession.v1.session_pb2 import CloseSessionRequest
from tensorsession_server.cli import main


@pytest.fixture
def cli(server, tmp_path, monkeypatch):
    """Runs a command in this process, which is quicker than in a new one, and checks its exit code."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TENSORSESSION_SERVER", server.target)
    monkeypatch.setenv("GRPC_VERBOSITY", "NONE")  # which the command would leave set

    def run(*arguments, code=0):
        result = CliRunner().invoke(main, [*map(str, arguments)], catch_exceptions=False)
        assert result.exit_code == code, result.output
        if code:
            (line,) = result.stderr.splitlines()
            return line
        return json.loads(result.stdout) if "--json" in arguments else result.stdout

    return run


@contextlib.contextmanager
def on_terminal(*arguments):
    """Gives the process, and a function that reads its screen until some text has come."""
    ours, theirs = pty.openpty()
    with subprocess.Popen([*COMMAND, *map(str, arguments)], stdout=theirs, stderr=theirs) as process:
        os.close(theirs)

        def read_until(text):
            seen = b""
            while text.encode() not in seen:
                seen += os.read(ours, 4096)
            return seen.decode()

        try:
            yield process, read_until
        finally:
            process.kill()
            os.close(ours)


def test_help_imports_neither_numpy_nor_grpc():
    program = """
import sys
from tensorsession_server.cli import main
for command in ([], *([name] for name in main.commands)):
    main([*command, "--help"], standalone_mode=False)
print(sorted({"numpy", "grpc", "google.protobuf"} & set(sys.modules)))
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert result.stdout.endswith("\n[]\n") and "--tls-ca" in result.stdout


def test_bash_completes_commands_and_options():
    script = f"""
eval "$({sys.executable} -m tensorsession_server completion bash)"
COMP_WORDS=(tensorsession get --pe) COMP_CWORD=2
_tensorsession_completion tensorsession; echo "${{COMPREPLY[@]}}"
"""
    environment = os.environ | {"PATH": os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]}
    assert subprocess.run(["bash", "-c", script], capture_output=True, text=True, env=environment).stdout == "--peek\n"


def test_ls_shows_names_as_text_and_json_has_numbers(cli, session):
    name = "red\x1b[31m\nname"
    session.staging_map(shared_name=name, capacity=4).put(1, np.zeros(256, np.float32))
    with session.put(np.zeros((2, 3), np.int16)):
        text, listing = cli("ls"), cli("ls", "--json")
    assert r"$'red\x1b[31m\x0aname'    1/4     1     0  1 KiB" in text
    assert f"{session.id[-8:]}  int16  (2, 3)  12 bytes" in text and session.id not in text
    stats = listing["maps"][0]["stats"]
    assert "float32[256]" in text and stats["fields"] == [{"name": "", "dtype": "float32", "shape": [256]}]
    assert [stats[field] for field in ("shared_name", "held_bytes", "capacity", "memory_limit")] == [
        name,
        1024,
        4,
        None,
    ]


def test_top_on_a_terminal_follows_the_server_until_ctrl_c(server, session):
    with on_terminal("top", "--server", server.target, "--interval", "50ms") as (process, read_until):
        read_until("SESSION")
        session.submit(session.staging_map(shared_name="jobs").pop)
        assert "PUTS/S" in read_until("an item in map jobs")
        process.send_signal(signal.SIGINT)
        read_until("\x1b[?1049l")
        assert process.wait(30) == 0


def test_top_prints_a_json_line_for_each_update(server):
    result = run_cli("top", "--server", server.target, "--json", "--count", 2, "--interval", "1ms")
    assert [json.loads(line)["tenant"] for line in result.stdout.splitlines()] == ["default", "default"]


def test_an_npy_file_goes_through_a_map(cli, session):
    tensor = np.asfortranarray(np.arange(600_000, dtype=">i4").reshape(3, -1))
    np.save("in.npy", tensor)
    assert cli("put", "in.npy", "--map", "jobs", "--key", -4, "--json") == {"key": -4, "bytes": 2_400_000}
    jobs = session.staging_map(shared_name="jobs")
    assert np.array_equal(jobs.peek(-4, timeout=0)[1], tensor)
    cli("get", "peeked.NPY", "--map", "jobs", "--key", -4, "--peek")
    assert jobs.size() == 1
    assert cli("get", "out.npy", "--map", "jobs", "--key", -4, "--json")["key"] == -4
    assert jobs.size() == 0
    assert np.array_equal(np.load("out.npy"), tensor) and np.array_equal(np.load("peeked.NPY"), tensor)


def test_an_npz_file_is_a_nested_dict(cli, session):
    np.savez_compressed("in.npz", **{"obs/pixels": np.eye(2), "words": np.array([b"a", b"bc"]), "none": np.zeros(0)})
    key = cli("put", "in.npz", "--map", "jobs", "--json")["key"]
    assert session.staging_map(shared_name="jobs").peek(key)[1]["obs"]["pixels"].tolist() == [[1, 0], [0, 1]]
    cli("get", "out.npz", "--map", "jobs")
    with np.load("in.npz") as before, np.load("out.npz") as after:
        assert {name: after[name].tolist() for name in after} == {name: before[name].tolist() for name in before}


def test_a_safetensors_file_goes_through_handles(server, tmp_path):
    tensors = {"w": np.arange(6).reshape(2, 3).astype(ml_dtypes.bfloat16), "step": np.array(7)}
    safetensors.numpy.save_file(tensors, tmp_path / "in.safetensors")
    put = json.loads(run_cli("put", tmp_path / "in.safetensors", "--server", server.target, "--json").stdout)
    handles = [f"--handle={name}={handle}" for name, handle in put["handles"].items()]
    run_cli("get", tmp_path / "out.safetensors", "--server", server.target, "--session", put["session_id"], *handles)
    unary(server, CloseSessionRequest(session_id=put["session_id"]))
    assert (tmp_path / "out.safetensors").read_bytes() == (tmp_path / "in.safetensors").read_bytes()


@pytest.mark.parametrize("flags", [(), ("--key", 1)])
@pytest.mark.parametrize(
    ("item", "file", "cause"),
    [
        ((np.zeros(1), np.zeros(1)), "out.npy", "holds one tensor"),
        (np.zeros(1, ml_dtypes.bfloat16), "out.npz", "no bfloat16"),
        (np.array([b"a\0"], object), "out.npy", "zero byte"),
        (np.array([b"a"], object), "out.safetensors", "no string"),
        ({"__metadata__": np.zeros(1)}, "out.safetensors", "__metadata__"),
        ({"a\0b": np.zeros(1)}, "out.npz", "cannot hold the name"),
    ],
)
def test_an_item_that_cannot_be_written_stays_in_the_map(cli, session, item, file, cause, flags):
    jobs = session.staging_map(shared_name="jobs")
    jobs.put(1, item)
    assert cause in cli("get", file, "--map", "jobs", *flags, code=1)
    assert (jobs.size(), os.listdir()) == (1, [])


def test_put_replaces_and_get_waits_for_a_newer_version(cli):
    where, version = ("--map", "weights", "--key", 0), 0
    for value in (1, 2):
        np.save("in.npy", value)
        cli("put", "in.npy", *where, "--replace")
        version = cli("get", "out.npy", *where, "--peek", "--newer-than", version, "--json")["version"]
        assert np.load("out.npy") == value
    assert "newer than" in cli("get", "out.npy", *where, "--peek", "--newer-than", version, "--timeout", 0, code=3)
    assert "needs --peek" in cli("get", "out.npy", *where, "--newer-than", 0, code=2)
    assert "--key" in cli("put", "in.npy", "--map", "weights", "--replace", code=2)


def test_waiting_in_vain_exits_with_3(cli, session):
    assert "timeout" in cli("get", "out.npy", "--map", "jobs", "--timeout", 0, code=3)
    session.staging_map(shared_name="jobs").close()
    assert "closed and empty" in cli("get", "out.npy", "--map", "jobs", code=3)


def test_a_file_that_needs_pickle_is_refused(cli):
    objects = np.array([{"a": 1}], object)
    np.save("objects.npy", objects)
    np.savez("objects.npz", x=objects)
    for file in ("objects.npy", "objects.npz"):
        assert "needs pickle" in cli("put", file, "--map", "jobs", code=2)


def test_every_file_cut_short_gets_one_line(cli, tmp_path):
    np.save("a.npy", np.arange(9))
    np.savez("a.npz", x=np.arange(9))
    safetensors.numpy.save_file({"x": np.arange(9)}, "a.safetensors")
    for whole in list(tmp_path.iterdir()):
        for length in range(0, whole.stat().st_size, 7):
            (tmp_path / "short").write_bytes(whole.read_bytes()[:length])
            assert "short" in cli("put", "short", "--map", "jobs", code=2)
    assert "No such file" in cli("put", "missing.npy", code=2)


@pytest.mark.parametrize(
    "arguments",
    [
        "get out.npy",
        "get out.txt --map jobs",
        "get missing/out.npy --map jobs",
        "get out.npy --map jobs --peek",
        "put in.npy --key 1",
        "top --interval 0",
        "ls --server a:b:c",
        "run graph.pb",
    ],
)
def test_bad_options_get_one_line(cli, arguments):
    assert cli(*arguments.split(), code=2).startswith("Error: ")


def test_put_and_get_draw_a_bar_on_a_terminal(server, tmp_path):
    np.save(tmp_path / "a.npy", np.zeros(1000))
    for command, label in (("put", "Sending"), ("get", "Receiving")):
        with on_terminal(command, tmp_path / "a.npy", "--map", "jobs", "--server", server.target) as (process, read):
            assert label in read("100%")
            assert process.wait(30) == 0


def test_run_takes_a_json_graph_and_json_feeds(cli, tmp_path):
    nodes = [
        {"name": "x", "op": "Placeholder", "attr": {"dtype": {"type": "DT_FLOAT"}}},
        {"name": "y", "op": "Reciprocal", "input": ["x"]},
    ]
    (tmp_path / "graph.json").write_text(json.dumps({"node": nodes}))
    outputs = cli("run", "graph.json", "--feed", "x=[2, 0]", "--fetch", "y", "--json")["outputs"]
    assert outputs == {"y": {"dtype": "float32", "shape": [2], "values": [0.5, "Infinity"]}}
    assert cli("run", "graph.json", "--feed", "x=[4]", "--fetch", "y") == "y: float32 (1,)\n[0.25]\n"
    assert "'z'" in cli("run", "graph.json", "--fetch", "z", code=1)
    assert "not JSON" in cli("run", "graph.json", "--feed", "x=[1,", "--fetch", "y", code=2)


def test_run_initializes_reads_files_and_writes_them(cli, tmp_path):
    float64 = np.dtype("float64")
    nodes = node("v", "VariableV2", dtype=float64, shape=shape(())), const("two", 2.0), node("i", "Assign", "v", "two")
    product = node("x", "Placeholder", dtype=float64), node("y", "Mul", "x", "v")
    (tmp_path / "graph.pb").write_bytes(graph(*nodes, *product))
    np.savez("feeds.npz", x=np.arange(3.0), other=np.zeros(1))
    cli("run", "graph.pb", "--init=i", "--feed=x=feeds.npz", "--fetch=y", "-o", "y.npy", "--timeline=trace.json")
    assert np.load("y.npy").tolist() == [0, 2, 4]
    assert "y" in [event["name"] for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]]


def test_clear_empties_a_map_and_makes_none(cli, session):
    jobs = session.staging_map(shared_name="jobs", container="team")
    jobs.put(1, np.zeros(2))
    assert "no such map or replay buffer: 'jobs'; did you mean team/jobs?" in cli("clear", "jobs", code=1)
    cleared = cli("clear", "jobs", "--container", "team", "--json")
    assert cleared == {"found": True, "dropped_items": 1, "dropped_bytes": 16}
    assert (jobs.size(), len(session.stats().maps)) == (0, 1)


def test_a_replay_buffer_is_in_ls_and_top_and_can_be_cleared(cli, session):
    replay = session.replay_buffer("steps", container="team", capacity=10)
    replay.add_batch({"reward": np.zeros(7)})
    replay.sample(3)
    assert re.search(r"team/steps +7/10 +7 +3 .* uniform +reward float64\[\]", cli("ls"))
    assert re.search(r"SAMPLED/S.*\nteam/steps +7/10 +0 +0 ", cli("top", "--count", 2, "--interval", "1ms"))
    assert cli("ls", "--json")["replay_buffers"][0]["total_sampled"] == 3
    assert "is a replay buffer" in cli("get", "out.npy", "--map", "team/steps", code=1)
    assert cli("clear", "team/steps", "--json")["dropped_items"] == 7
    assert (replay.stats().size, session.stats().maps) == (0, ())
    replay.delete()


def test_ls_says_who_is_blocked_puts_that_first_and_filters(cli, server, session, wait_until):
    for number in range(5):
        session.staging_map(shared_name=f"large-{number}").put(0, np.zeros(1000))
    with ts.connect(server.target, name="actor-7") as actor:
        waiting = actor.submit(actor.staging_map(shared_name="Empty").pop)
        wait_until(lambda: session.stats().waiters == 1)
        text = cli("ls", "--limit", 1)
        assert "\nEmpty " in text and re.search(rf"actor-7: \S+ on \S+, pid {os.getpid()} +an item in map Empty", text)
        assert [each["stats"]["shared_name"] for each in cli("ls", "EMP", "--json")["maps"]] == ["Empty"]
        assert [each["client"]["name"] for each in cli("ls", "actor-7", "--json")["sessions"]] == ["actor-7"]
        waiting.cancel()


def test_what_ls_prints_can_be_pasted_into_a_shell(cli, session):
    names = "work", "work ", "a b", "it's", "$HOME*", "-x", "é\n\u200b\\", "x" * 200, "team/work", "b/c"
    places = [("", name) for name in names] + [("team", "work"), ("team", "a b"), ("a/b", "c"), ("a", "b/c")]
    maps = [session.staging_map(shared_name=name, container=container) for container, name in places]
    for number, staging in enumerate(maps):
        staging.put_batch(np.full(100 - number, number))

    rows = cli("ls").split("\n\n")[1].splitlines()[1:]

    assert len(rows) == len(maps)
    for row in rows:
        printed, count = re.match(r"(.*?)  +(\d+) ", row).groups()
        words = subprocess.check_output(["bash", "-c", f"printf '%s\\0' {printed}"]).decode().split("\0")[:-1]
        cli("get", "out.npy", "--map", *words)
        assert np.load("out.npy") == 100 - int(count)
        cli("put", "out.npy", "--map", *words)
        assert cli("clear", *words, "--json")["dropped_items"] == int(count)
    assert len(session.stats().maps) == len(maps)
    assert "write c --container a/b" in cli("clear", "a/b/c", code=2).replace(" or ", "; write ")


@pytest.mark.parametrize("flags", ["", "--key 0", "--key 0 --peek", "--key 0 --peek --newer-than 0"])
def test_get_makes_no_map_and_offers_the_near_names(cli, session, flags):
    session.staging_map(shared_name="weights").put(0, np.ones(3))
    for more, code in (([], 1), (["--timeout", "10ms"], 3)):
        refusal = cli("get", "w.npy", "--map", "wieghts", *flags.split(), *more, code=code)
        assert "no such map: 'wieghts'; did you mean weights?" in refusal
    assert [each.shared_name for each in session.stats().maps] == ["weights"]


def test_names_are_found_on_every_shard(cli, shards):
    with ts.connect(shards.target) as session:
        for number in range(6):
            session.staging_map(shared_name=f"jobs-{number}", container="team" if number else "").put_batch(np.zeros(2))
    for name in ("jobs-0", *(f"team/jobs-{number}" for number in range(1, 6))):
        cli("get", "out.npy", "--map", name, "--server", shards.target)
        assert cli("clear", name, "--server", shards.target, "--json")["dropped_items"] == 1
    assert "did you mean jobs-0" in cli("clear", "jbos-0", "--server", shards.target, code=1)


def test_get_may_start_before_its_producer(server, session, tmp_path):
    with on_terminal("get", tmp_path / "a.npy", "--map", "later", "--server", server.target) as (process, read_until):
        read_until("no such map yet")
        assert not session.stats().maps
        session.staging_map(shared_name="later").put(0, np.arange(3))
        assert process.wait(30) == 0
    assert np.load(tmp_path / "a.npy").tolist() == [0, 1, 2]


@pytest.mark.parametrize("suffix", ["npy", "npz", "safetensors"])
def test_an_output_file_obeys_the_umask_and_a_replaced_one_keeps_its_mode_and_link(cli, session, tmp_path, suffix):
    session.staging_map(shared_name="jobs").put_batch(np.zeros(2))
    file, link, before = tmp_path / f"out.{suffix}", tmp_path / f"link.{suffix}", os.umask(0o027)
    try:
        cli("get", file, "--map", "jobs")
    finally:
        os.umask(before)
    assert file.stat().st_mode & 0o777 == 0o640
    file.chmod(0o600)
    link.symlink_to(file)
    cli("get", link, "--map", "jobs")
    assert (file.stat().st_mode & 0o777, link.is_symlink()) == (0o600, True)


def test_get_syncs_the_file_and_its_folder_while_the_item_is_still_taken(cli, session, tmp_path, monkeypatch):
    jobs, synced, fsync = session.staging_map(shared_name="jobs"), [], os.fsync
    jobs.put(0, np.zeros(1))

    def watched(descriptor):
        fsync(descriptor)
        synced.append((os.fstat(descriptor).st_ino, os.path.exists("out.npy"), jobs.stats().taken))

    monkeypatch.setattr(os, "fsync", watched)
    cli("get", "out.npy", "--map", "jobs")
    assert synced == [(os.stat("out.npy").st_ino, False, 1), (tmp_path.stat().st_ino, True, 1)]


def test_a_numpy_file_may_have_any_name_and_others_are_told_why_not(cli, tmp_path):
    np.savez("a.npz", x=np.arange(3))
    os.rename("a.npz", "renamed.npy")
    assert cli("put", "renamed.npy", "--map", "jobs", "--json")["bytes"] == 24
    safetensors.numpy.save_file({"x": np.arange(9)}, "model.bin")
    assert "must end in .safetensors" in cli("put", "model.bin", "--map", "jobs", code=2)


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "latin-1"])
@pytest.mark.parametrize("name", ["graph.pbtxt", "graph"])
def test_a_text_graph_in_another_encoding_is_told_to_be_utf_8(cli, tmp_path, name, encoding):
    (tmp_path / name).write_text('# é\nnode { name: "x" op: "NoOp" }', encoding)
    assert "UTF-8" in cli("check", name, code=2)


def test_snapshot_saves_what_a_crash_would_lose(cli, start_server, tmp_path):
    assert "--state-dir" in cli("snapshot", code=1)
    first = start_server("--state-dir", tmp_path / "state")
    np.save("a.npy", np.arange(3))
    cli("put", "a.npy", "--map", "jobs", "--server", first.target)
    assert cli("snapshot", "--server", first.target, "--json") == {"saved": True}
    first.kill()
    with ts.connect(start_server("--state-dir", tmp_path / "state").target) as session:
        assert session.staging_map(shared_name="jobs").pop(timeout=0)[1].tolist() == [0, 1, 2]


def test_commands_authenticate(cli, guarded, monkeypatch):
    assert "needs a token" in cli("ls", "--server", guarded.target, code=1)
    monkeypatch.setenv("TENSORSESSION_TOKEN", TOKENS["bob"])
    assert cli("ls", "--server", guarded.target, "--json")["tenant"] == "bob"
    assert cli("ls", "--server", guarded.target, "--token-file", guarded.token_file, "--json")["tenant"] == "ada"


def test_health_finds_the_server_by_its_own_setting_and_misses_one_that_has_gone(cli, start_server, monkeypatch):
    server = start_server()
    monkeypatch.delenv("TENSORSESSION_SERVER")
    monkeypatch.setenv("TENSORSESSION_LISTEN", server.target.replace("127.0.0.1", "0.0.0.0"))
    assert cli("health") == ""
    server.stop()
    assert f"no tensorsession server answers at {server.target}" in cli("health", code=1)
