import subprocess
import sys

import psutil

pytest_plugins = ["pytester"]


def test_each_test_gets_an_empty_server_that_ends_with_it(pytester):
    pytester.makepyfile(
        """
        import pathlib, psutil, pytest

        @pytest.mark.parametrize("turn", [0, 1])
        def test_mine(ts_session, turn):
            import tensorsession as ts

            (server,) = psutil.Process().children()
            pathlib.Path(f"{server.pid}.pid").touch()
            with ts.connect(ts_session.target) as producer:
                producer.staging_map(shared_name="jobs").put(1, [2, 3])
            assert ts_session.staging_map(shared_name="jobs").peek(1)[1].tolist() == [2, 3]
        """
    )

    pytester.runpytest_subprocess().assert_outcomes(passed=2)

    assert [psutil.pid_exists(int(path.stem)) for path in pytester.path.glob("*.pid")] == [False, False]


def test_a_run_that_does_not_use_it_loads_nothing_heavy(pytester):
    pytester.makepyfile(
        """
        import sys

        def test_mine(pytestconfig):
            assert pytestconfig.pluginmanager.has_plugin("tensorsession")
            assert not {"tensorsession", "grpc", "google.protobuf"} & set(sys.modules)
        """
    )
    pytester.runpytest_subprocess().assert_outcomes(passed=1)


def test_the_frameworks_are_optional():
    program = """
import sys, tensorsession
assert not {"torch", "jax", "pyarrow", "pytest"} & set(sys.modules)
sys.modules["torch"] = None  # as if it were not installed
import tensorsession.torch
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stderr.endswith("tensorsession.torch needs PyTorch: pip install torch\n")
