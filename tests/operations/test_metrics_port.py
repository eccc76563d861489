"""Metrics, and the status page in a real browser."""

import base64
import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

import tensorsession as ts
from support.access import TOKENS, bearer, fetch
from support.servers import run_cli

MARKUP = """</td><script>document.title='ran'</script><img src=x>"'&amp;"""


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


@pytest.fixture
def browser():
    webdriver = pytest.importorskip("selenium.webdriver")
    program, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (program and driver):
        pytest.skip("needs chromium and chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = program
    quiet = "gpu", "quic", "background-networking", "component-update", "sync", "dev-shm-usage"
    for flag in ("--headless", "--no-first-run", "--no-proxy-server", *(f"--disable-{each}" for each in quiet)):
        options.add_argument(flag)
    if os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as chromium:
        yield chromium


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


def test_a_browser_shows_a_stalled_pipeline_and_names_as_text(guarded, ada, browser, wait_until):
    jobs = ada.staging_map(shared_name=MARKUP, capacity=1)
    jobs.put(0, np.zeros(100_000))
    blocked = ada.submit(jobs.put, 1, np.zeros(1))
    wait_until(lambda: ada.stats().waiters == 1)

    def text_of(selector):  # in one step, as the page may refresh between two
        return browser.execute_script("return document.querySelector(arguments[0])?.innerText ?? ''", selector)

    browser.get(guarded.announcement["status_page"].replace("//", f"//ada:{TOKENS['ada']}@") + "?paused")

    assert f"{ada.id[-8:]}\troom in map {MARKUP}" in text_of("#who-is-blocked")
    assert "nothing has ever been popped" in text_of("#who-is-blocked")
    assert MARKUP in text_of("#maps") and MARKUP in text_of(".legend")
    assert (browser.title, browser.find_elements("css selector", "script, img")) == ("tensorsession: ada", [])
    assert browser.find_element("tag name", "header").value_of_css_property("display") == "flex"
    assert browser.find_element("css selector", ".areas polygon:last-of-type").size["width"] > 0
    assert [entry for entry in browser.get_log("browser") if "favicon" not in entry["message"]] == []

    browser.find_element("link text", "Resume").click()
    jobs.pop()
    blocked.result(30)
    wait_until(lambda: "No call is blocked" in text_of("#who-is-blocked"))
