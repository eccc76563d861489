"""`tensorsession demo`, and `tensorsession serve` when it cannot start."""

import re
import socket

import numpy as np
import pytest

from support.servers import run_cli

X = np.random.default_rng(0).normal(size=(300, 2, 2))
Y = np.where(X[:, 0, 0] > 0, "right", "left")


def accuracy_of(done):
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.endswith("The server holds 0 bytes\n")
    return float(re.search(r"Test accuracy: ([\d.]+)%", done.stdout)[1])


def assert_one_line(done, cause):
    assert done.returncode in (1, 2)
    assert done.stdout == ""
    assert re.fullmatch(r"Error: .*\n", done.stderr), done.stderr
    assert cause in done.stderr


def test_the_demo_learns_the_digits():
    pytest.importorskip("sklearn")
    assert accuracy_of(run_cli("demo")) > 90


def test_the_demo_learns_a_users_data_on_a_users_server(tmp_path, start_server):
    path = tmp_path / "my data.npz"
    np.savez_compressed(path, X=X, Labels=Y)
    assert accuracy_of(run_cli("demo", path, "--producers", 1, "--server", start_server().target)) > 85


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "does not exist"),
        (b"x,y\n1,2\n", "not an .npz"),
        ({"pixels": X}, "named x and y"),
        ({"x": X, "y": Y[1:]}, "one label for each"),
        ({"x": X, "y": np.zeros((300, 0))}, "one label for each"),
        ({"x": X, "y": np.zeros(300)}, "1 different labels"),
        ({"x": X * np.nan, "y": Y}, "NaN"),
        ({"x": X.astype(object), "y": Y}, "cannot read"),
    ],
    ids=["missing", "text", "names", "lengths", "no labels", "one class", "nan", "pickled"],
)
def test_a_bad_file_gets_one_clear_line(tmp_path, content, cause):
    path = tmp_path / "data.npz"
    if isinstance(content, bytes):
        path.write_bytes(content)
    elif content:
        np.savez(path, **content)
    done = run_cli("demo", path)

    assert_one_line(done, cause)
    assert done.returncode == 2


def test_a_port_in_use_gets_one_clear_line():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert_one_line(run_cli("serve", "--listen", f"localhost:{taken.getsockname()[1]}"), "in use")


@pytest.mark.parametrize(
    ("flag", "value"),
    [
        ("--max-memory", "lots"),
        ("--max-sessions", "0"),
        ("--max-run-time", "5 fortnights"),
        ("--max-message-size", "0"),
        ("--listen", "localhost:99999"),
    ],
)
def test_a_bad_flag_value_gets_one_clear_line(flag, value):
    assert_one_line(run_cli("serve", "--listen", "127.0.0.1:0", flag, value), flag)
