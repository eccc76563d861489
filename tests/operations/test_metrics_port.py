"""Metrics, and who may read the metrics port."""

import base64
import re
import socket
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

import tensorsession as ts
from support.access import TOKENS, bearer, fetch
from support.servers import run_cli


def basic(password):
    return {"Authorization": "Basic " + base64.b64encode(f"anyone:{password}".encode()).decode()}


def scrape(server, tenant):
    families = text_string_to_metric_families(fetch(server, "metrics", bearer(TOKENS[tenant])).text)
    return {
        (
            sample.name.removeprefix("tensorsession_"),
            *(value for _, value in sorted(sample.labels.items())),
        ): sample.value
        for family in families
        for sample in family.samples
    }


@pytest.fixture
def ada(guarded):
    with ts.connect(guarded.target, token=TOKENS["ada"]) as session:
        yield session


def test_there_is_no_metrics_port_unless_asked_for(server):
    assert list(server.announcement) == ["listening", "direct"]


def test_a_metrics_port_in_use_is_one_line(guarded):
    result = run_cli("serve", "--listen", "0", "--metrics-listen", guarded.target)
    assert result.returncode == 1
    assert re.fullmatch("Error: cannot listen .* in use; choose another with --metrics-listen\n", result.stderr)


def test_metrics_follow_the_tenants_state_and_calls(guarded, ada, wait_until):
    name = 'a "name"\\\nin two lines'
    jobs = ada.staging_map(shared_name=name, capacity=2)
    jobs.put_many({1: np.zeros(10), 2: np.zeros(10)})
    jobs.pop()
    with pytest.raises(ts.errors.DeadlineExceeded):
        jobs.pop(9, timeout=0.01)
    ada.submit(jobs.peek, 9)
    wait_until(lambda: ada.stats().waiters == 1)

    metrics = scrape(guarded, "ada")

    figures = "items", "capacity_items", "held_bytes", "puts_total", "pops_total", "waiting_consumers"
    assert [metrics[f"map_{figure}", name, "localhost", "ada"] for figure in figures] == [1, 2, 80, 2, 1, 1]
    assert [metrics[figure, "ada"] for figure in ("held_bytes", "sessions", "waiters")] == [80, 1, 1]
    assert [metrics["calls_total", "MapPop", status, "ada"] for status in ("OK", "DEADLINE_EXCEEDED")] == [1, 1]
    assert metrics["call_seconds_count", "MapPop", "ada"] == 2
    assert not [key for key in scrape(guarded, "bob") if "ada" in key or name in key]


def test_metrics_follow_a_replay_buffer(guarded, ada, wait_until):
    replay = ada.replay_buffer("steps", container="team", capacity=3)
    replay.add_batch(np.zeros((2, 10)))
    replay.add_batch(np.zeros((3, 10)))
    replay.sample(4)
    ada.submit(ada.replay_buffer("empty").sample, 1)
    wait_until(lambda: ada.stats().waiters == 1)

    metrics = scrape(guarded, "ada")

    figures = "items", "added_total", "sampled_total", "evicted_total", "retired_total", "waiting_samplers"
    assert [metrics[f"replay_{figure}", "steps", "team", "ada"] for figure in figures] == [3, 5, 4, 2, 0, 0]
    assert metrics["replay_held_bytes", "steps", "team", "ada"] == replay.stats().held_bytes > 0
    assert metrics["replay_waiting_samplers", "empty", "localhost", "ada"] == 1
    assert metrics["blocked_seconds", "replay buffer", "empty", "localhost", "consumer", "ada"] > 0


def test_a_producer_that_retries_is_blocked_from_its_first_try_until_it_succeeds(guarded, ada):
    jobs = ada.staging_map(shared_name="retried", capacity=1)
    jobs.put(0, np.zeros(1))
    for _ in range(5):
        with pytest.raises(ts.errors.DeadlineExceeded):
            jobs.put(1, np.zeros(1), timeout=0.05)
    key = "blocked_seconds", "map", "retried", "localhost", "producer", "ada"

    assert scrape(guarded, "ada")[key] > 0.2
    assert "has timed out 5 times; the map has no room" in fetch(guarded, "", basic(TOKENS["ada"])).text

    jobs.pop()
    jobs.put(1, np.zeros(1), timeout=0)
    assert key not in scrape(guarded, "ada")


def test_a_malformed_request_is_refused_and_not_logged(guarded):
    address = urlsplit(guarded.announcement["status_page"])
    with socket.create_connection((address.hostname, address.port)) as connection:
        connection.sendall(f"GET / HTTP/1.1\r\nAuthorization Bearer {TOKENS['ada']}\r\n\r\n".encode())
        assert b" 400 " in connection.recv(100)
    assert TOKENS["ada"] not in guarded.log()


def test_the_manual_lists_every_metric(guarded):
    served = set(re.findall(r"# TYPE tensorsession_(\w+)", fetch(guarded, "metrics", basic(TOKENS["ada"])).text))
    manual = (Path(__file__).parents[2] / "docs" / "operations.md").read_text()
    table = manual.partition("\n## Metrics")[2].partition("\n## ")[0]
    assert {name for cell in re.findall(r"^\| (`.*?) \|", table, re.M) for name in re.findall(r"\w+", cell)} == served


@pytest.mark.parametrize("path", ["", "metrics"])
def test_pages_need_a_token(guarded, path):
    for headers in ({}, basic("wrong"), bearer("wrong"), {"Authorization": "Basic ?"}, {"Authorization": "Basic /w=="}):
        page = fetch(guarded, path, headers)
        assert (page.status, page.headers["WWW-Authenticate"]) == (401, 'Basic realm="tensorsession"')
    assert [fetch(guarded, path, send(TOKENS["ada"])).status for send in (basic, bearer)] == [200, 200]
    assert fetch(guarded, "healthz")[:2] == (200, "serving\n")


def test_a_tenants_page_has_only_its_own(guarded, ada):
    ada.staging_map(shared_name="of-ada").put(None, np.zeros(3))
    hers, his = (fetch(guarded, "", basic(TOKENS[tenant])) for tenant in ("ada", "bob"))
    assert "of-ada" in hers.text and ada.id[-8:] in hers.text and ada.id not in hers.text
    assert "of-ada" not in his.text and ada.id[-8:] not in his.text
    assert hers.headers["Content-Security-Policy"].startswith("default-src 'none'; style-src 'self';")


@pytest.mark.parametrize(
    ("host", "status"),
    [("localhost:9", 200), ("[::1]:9", 200), ("LOCALHOST", 200), ("other.test", 421), ("127.0.0.1.other.test", 421)],
)
def test_on_loopback_only_loopback_names_are_answered(guarded, host, status):
    assert fetch(guarded, "", {"Host": host, **basic(TOKENS["ada"])}).status == status
