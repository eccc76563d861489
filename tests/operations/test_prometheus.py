"""The dashboard's queries and the alert rules, on a real Prometheus that scrapes a real server."""

import contextlib
import json
import re
import socket
import subprocess
import urllib.parse
import urllib.request

import numpy as np
import pytest
import yaml

import tensorsession as ts
from support.access import TOKENS, fetch, write_token_file
from support.onnx_models import graph, model_of, node, tensor
from support.tools import ROOT, path_of

FOLDER = ROOT / "monitoring"
RULES = {rule["alert"]: rule for rule in yaml.safe_load((FOLDER / "alerts.yaml").read_text())["groups"][0]["rules"]}
DASHBOARD = json.loads((FOLDER / "grafana-dashboard.json").read_text())


@pytest.fixture
def watched(start_server, tmp_path):
    return start_server("--metrics-listen", "0", "--token-file", write_token_file(tmp_path), "--max-memory", "1GiB")


@pytest.fixture
def prometheus(watched, tmp_path, wait_until):
    """Gives a function that asks its API. It runs the shipped files, with the server's address, and quicker."""
    program, address = path_of("prometheus"), urllib.parse.urlsplit(watched.announcement["status_page"]).netloc
    settings = (FOLDER / "prometheus.yaml").read_text().replace("localhost:8471", address).replace("15s", "1s")
    (tmp_path / "prometheus.yaml").write_text(settings + "global: {evaluation_interval: 500ms}\n")
    (tmp_path / "token").write_text(TOKENS["ada"] + "\n")
    (tmp_path / "alerts.yaml").write_text(re.sub(r"> \d00\n", "> 0.1\n", (FOLDER / "alerts.yaml").read_text()))
    with socket.create_server(("127.0.0.1", 0)) as free:
        listen = f"127.0.0.1:{free.getsockname()[1]}"
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(path, **query):
        with opener.open(f"http://{listen}/api/v1/{path}?{urllib.parse.urlencode(query)}", timeout=30) as reply:
            return json.load(reply)["data"]

    def scraping():
        assert process.poll() is None, (tmp_path / "log").read_text()
        with contextlib.suppress(OSError):
            return ask("query", query="tensorsession_build_info")["result"]

    command = [program, "--config.file=prometheus.yaml", f"--web.listen-address={listen}"]
    with (tmp_path / "log").open("w") as log, subprocess.Popen(command, cwd=tmp_path, stderr=log) as process:
        try:
            wait_until(scraping, 90)
            yield ask
        finally:
            process.kill()


@pytest.mark.long
@pytest.mark.timeout(400)
def test_every_panel_has_data_and_every_alert_fires_for_its_cause(watched, prometheus, wait_until):
    def alerts():
        active = prometheus("alerts")["alerts"]
        assert not [each for each in active if re.search(r"  | \.|error expanding", each["annotations"]["summary"])]
        return {each["labels"]["alertname"] for each in active}

    def has_data(query):
        query = re.sub(r"\$(instance|tenant)", ".*", query).replace("$__rate_interval", "5m")
        return bool(prometheus("query", query=query)["result"])

    with ts.connect(watched.target, token=TOKENS["ada"], reconnect_timeout=0) as session:
        model = session.load_model(
            model_of(graph([node("Neg", ["x"], ["y"])], [tensor("x")], [tensor("y")])).SerializeToString()
        )
        model(x=np.ones(2, np.float32))
        session.replay_buffer("steps").add_batch(np.zeros(3))
        full = session.staging_map(shared_name="full", capacity=1)
        full.put(0, np.zeros(1))
        failing = session.staging_map(shared_name="failing", max_attempts=1, dead_letter="failed")
        wait_until(lambda: has_data("rate(tensorsession_map_dead_lettered_total[1m])"), 60)
        assert alerts() == set()

        session.submit(full.put, 1, np.zeros(1))
        session.submit(session.staging_map(shared_name="empty").pop)
        session.staging_map(shared_name="shared", consumer_groups=["train"]).put(0, np.zeros(1))
        failing.put(0, np.zeros(1))
        with contextlib.suppress(KeyError), failing.take():
            raise KeyError
        room = int(0.93 * 2**30) - session.stats().used_bytes
        held = session.run([ts.keep(ts.ops.raw("Fill", np.array([room]), np.uint8(1)))])

        def all_but_one_fire():
            fetch(watched, "metrics")
            with pytest.raises(ts.errors.ResourceExhausted):
                session.staging_map(shared_name="tiny", memory_limit=1).put(0, np.zeros(9))
            return alerts() == RULES.keys() - {"TensorsessionDown"}

        wait_until(all_but_one_fire, 60)
        queries = [target["expr"] for panel in DASHBOARD["panels"] for target in panel.get("targets", ())]
        wait_until(lambda: all(map(has_data, queries)), 60)
        for variable in DASHBOARD["templating"]["list"][1:]:
            metric, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", variable["query"]).groups()
            assert has_data(f'{metric}{{{label}!=""}}')
        del held

        watched.kill()
        wait_until(lambda: "TensorsessionDown" in alerts(), 60)


def test_the_dashboard_and_the_rules_name_only_metrics_that_are_served(guarded):
    page = fetch(guarded, "metrics", {"Authorization": f"Bearer {TOKENS['ada']}"}).text
    named = re.findall(r"(tensorsession_\w+?)(?:_bucket|_sum|_count)?\b", json.dumps([DASHBOARD, RULES]))
    assert named and set(named) <= set(re.findall(r"# TYPE (\w+)", page))
