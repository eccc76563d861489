"""Clients that are interrupted, killed, frozen or forked."""

import signal
import subprocess
import sys

import pytest


@pytest.fixture
def client(server, transport):
    """Starts a client process, in whose program `session` is connected and `jobs` is a shared map."""
    processes = []

    def start(program, options=""):
        opening = f"""
import os, signal, sys, threading, numpy as np, tensorsession as ts
signal.signal(signal.SIGINT, signal.default_int_handler)
session = ts.connect({server.target!r}, transport={transport!r}, {options})
jobs = session.staging_map(shared_name="jobs")
"""
        command = [sys.executable, "-u", "-c", opening + program]
        processes.append(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True))
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.communicate()


def test_ctrl_c_ends_a_blocked_call_and_the_session_goes_on(session, client, wait_until):
    process = client("""
handle = session.put(5)
try:
    jobs.pop()
except KeyboardInterrupt:
    while session.stats().waiters:
        pass
    jobs.put(1, handle)
    print(jobs.pop(timeout=30)[1])
""")
    wait_until(lambda: session.stats().waiters == 1)
    process.send_signal(signal.SIGINT)
    assert process.communicate(timeout=60)[0] == "5\n"
    assert (session.stats().sessions, session.stats().held_bytes) == (1, 0)  # it closed its session on exit


def test_a_killed_client_loses_its_waiters_and_takes_at_once_and_its_session_with_its_lease(
    session, client, wait_until
):
    jobs = session.staging_map(shared_name="jobs", capacity=2)
    jobs.put_many({1: 1, 2: 2})
    program = """
handle = session.put(np.ones(100))
session.submit(jobs.put, 3, np.ones(1000))
with jobs.take(count=2):
    jobs.pop(9)
"""
    process = client(program, options="lease=3")
    wait_until(lambda: session.stats().waiters == 2)
    process.kill()
    wait_until(lambda: session.stats().waiters == 0)
    assert jobs.pop_many(2, timeout=30) == [(1, 1), (2, 2)]
    wait_until(lambda: session.stats().sessions == 1)
    assert session.stats().held_bytes == 0


def test_a_frozen_client_carries_on_when_it_wakes(session, client):
    process = client("handle = session.put(7); print('held'); input(); print(session.get(handle))")
    assert process.stdout.readline() == "held\n"
    process.send_signal(signal.SIGSTOP)
    assert session.stats().held_bytes == 8
    process.send_signal(signal.SIGCONT)
    assert process.communicate("go\n", timeout=60)[0] == "7\n"


def test_a_forked_child_goes_on_and_never_closes_the_session(client):
    process = client("""
handle = session.put(np.arange(4))
child = os.fork()
if not child:
    print(session.get(handle) * 2)
    del handle
    session.close()
    os._exit(0)
print(os.waitpid(child, 0)[1], session.get(handle))
""")
    assert process.communicate(timeout=60)[0] == "[0 2 4 6]\n0 [0 1 2 3]\n"
