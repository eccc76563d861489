"""The status page, in a real browser."""

import os
import re
import signal
import socket
from urllib.parse import urlsplit

import numpy as np
import pytest

import tensorsession as ts
from support.access import TOKENS, fetch, write_token_file
from support.browser import chromium, set_screen
from support.graphs import const, graph, node, shape
from support.servers import run_cli
from tensorsession_server.monitoring.readings import rate

MARKUP = """</td><script>document.title="ran"</script><img src=x>"&amp;"""


class Tab:
    def __init__(self, browser):
        self.browser, self.script = browser, browser.execute_script

    def open(self, server, path="", token=None):
        self.browser.get(server.announcement["status_page"].replace("//", f"//x:{token}@" if token else "//") + path)

    def texts(self, selector):
        """In one step, as the page may change between two."""
        return self.script("return [...document.querySelectorAll(arguments[0])].map(e => e.innerText.trim())", selector)

    def text(self, selector):
        return "\n".join(self.texts(selector))

    def click(self, selector):
        self.browser.find_element("css selector", selector).click()


@pytest.fixture(scope="module")
def browser():
    with chromium() as running:
        yield running


@pytest.fixture
def tab(browser):
    set_screen(browser, 1280)
    browser.get_log("browser")
    yield Tab(browser)
    browser.get("about:blank")


@pytest.fixture
def watched(start_server):
    return start_server("--metrics-listen", "127.0.0.1:0")


@pytest.fixture
def learner(watched):
    with ts.connect(watched.target, name="learner", reconnect_timeout=0) as session:
        yield session


def test_a_stalled_pipeline_is_shown_with_names_as_text(guarded, tab, wait_until):
    with ts.connect(guarded.target, token=TOKENS["ada"], name=MARKUP) as ada:
        jobs = ada.staging_map(shared_name=MARKUP, capacity=1)
        jobs.put(0, np.zeros(100_000))
        blocked = ada.submit(jobs.put, 1, np.zeros(1))
        wait_until(lambda: ada.stats().waiters == 1)

        tab.open(guarded, "?paused", TOKENS["ada"])

        who, what, _, why = tab.texts("#who-is-blocked td")
        assert who.splitlines()[0] == f"{MARKUP} {ada.id[-8:]}"
        assert who.endswith(f" on {socket.gethostname()}, pid {os.getpid()}")
        assert what == f"room in map '{MARKUP}'" and "nothing has ever been popped" in why
        assert MARKUP in tab.text("#maps") and MARKUP in tab.text(".legend")
        assert (tab.browser.title, tab.texts("body script, img")) == ("tensorsession: ada", [])
        assert tab.browser.find_element("css selector", ".areas polygon").size["width"] > 0

        tab.click("#pause")
        jobs.pop()
        blocked.result(30)
        wait_until(lambda: "No call is blocked" in tab.text("#who-is-blocked"))
        tab.click("#maps a")
        wait_until(lambda: tab.text("#subject h2") == f"'{MARKUP}'")
        assert [entry for entry in tab.browser.get_log("browser") if "favicon" not in entry["message"]] == []


def test_totals_are_true_and_blocked_and_busy_maps_are_shown_among_many(watched, learner, tab, wait_until):
    for number in range(200):
        learner.staging_map(shared_name=f"idle-{number}").put_batch(np.zeros((2, 1000)))
    busy, full = learner.staging_map(shared_name="z-busy"), learner.staging_map(shared_name="z-full", capacity=1)
    busy.put_batch(np.zeros(500))
    busy.pop_batch(500)
    full.put(0, np.zeros(1))
    learner.submit(full.put, 1, np.zeros(1))
    learner.submit(learner.staging_map(shared_name="z-starved").pop)
    wait_until(lambda: learner.stats().waiters == 2)

    tab.open(watched)

    assert "203 with 401 items" in tab.texts(".figure")
    shown = tab.texts("#maps .title")
    assert shown[:2] == ["z-full", "z-starved"] and "z-busy" in shown and len(shown) == 50
    tab.browser.find_element("name", "filter").send_keys("IDLE-19")
    wait_until(lambda: tab.texts("#maps .title") == ["idle-19", *(f"idle-19{digit}" for digit in range(10))])
    assert "203 with 401 items" in tab.texts(".figure")
    tab.open(watched)
    tab.click("#maps .more a")
    wait_until(lambda: len(tab.texts("#maps .title")) == 203)


def test_a_refresh_keeps_the_selection_and_the_scroll_position(watched, learner, tab, wait_until):
    maps = [learner.staging_map(shared_name=f"map-{number:02}", capacity=1) for number in range(45)]
    tab.open(watched)
    tab.script("scrollTo(0, 700); getSelection().selectAllChildren(document.querySelectorAll('#maps bdi')[30])")
    for moved in (maps[30], maps[35]):  # both rows go to the top
        moved.put(0, np.zeros(1))
        learner.submit(moved.put, 1, np.zeros(1))
    top_of_row = "return Math.round(document.querySelector('[data-key$=map-20]').getBoundingClientRect().top)"
    before = tab.script(top_of_row)

    wait_until(lambda: tab.texts("#maps .title")[:3] == ["map-30", "map-35", "map-00"])

    assert tab.script("return getSelection().toString()") == "map-30"
    assert abs(tab.script(top_of_row) - before) < 5 and tab.script("return scrollY") >= 700


@pytest.mark.long
def test_the_last_figures_outlast_a_hang_and_a_stop(watched, learner, start_server, tab, wait_until):
    learner.staging_map(shared_name="before").put(0, np.zeros(1))
    tab.open(watched)

    watched.process.send_signal(signal.SIGSTOP)
    try:
        wait_until(lambda: "does not answer. These figures are" in tab.text("#notice"))
    finally:
        watched.process.send_signal(signal.SIGCONT)
    wait_until(lambda: not tab.text("#notice"))

    watched.stop()
    wait_until(lambda: "does not answer" in tab.text("#notice"))
    assert tab.texts("#maps .title") == ["before"]
    again = start_server("--metrics-listen", urlsplit(watched.announcement["status_page"]).netloc)
    with ts.connect(again.target) as session:
        session.staging_map(shared_name="after")
        wait_until(lambda: tab.texts("#maps .title") == ["after"] and not tab.text("#notice"))


@pytest.mark.long
def test_a_stuck_event_loop_fails_the_health_check_and_the_page_says_so(
    start_server, tmp_path, threads, tab, wait_until
):
    stuck = tmp_path / "stuck"
    (tmp_path / "sitecustomize.py").write_text(f"""
import os, signal, time

def stick(*_):
    open({str(stuck)!r}, "w").close()
    while os.path.exists({str(stuck)!r}):
        time.sleep(0.05)

signal.signal(signal.SIGUSR1, stick)
""")
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    server = start_server("--metrics-listen", "127.0.0.1:0", env=os.environ | {"PYTHONPATH": path})
    server.process.send_signal(signal.SIGUSR1)
    wait_until(stuck.exists)
    try:
        health = threads.submit(fetch, server, "healthz")
        tab.open(server)
        assert "stuck or too busy" in tab.text("main") and health.result(60).status == 503
    finally:
        stuck.unlink()
    wait_until(lambda: "No call is blocked" in tab.text("main") and "stuck" not in tab.text("body"))


def test_a_map_has_a_view_with_its_fields_users_and_history(watched, learner, tab, wait_until):
    with ts.connect(watched.target, name="actor-7") as actor:
        rollouts = actor.staging_map(shared_name="rollouts", container="team", capacity=10**9)
        rollouts.put_batch({"obs": np.zeros((40, 3), np.float32)})
        with learner.staging_map(shared_name="rollouts", container="team").take(4):
            tab.open(watched)
            tab.click("#maps a")
            wait_until(lambda: tab.text("#subject h2") == "team/rollouts")

            assert tab.texts("#fields dl > *") == ["obs", "float32[3]"]
            assert tab.texts("#settings dl > *") == ["capacity", "1000000000"]
            assert tab.text("#producers bdi") == "actor-7"
            assert (tab.text("#consumers bdi"), tab.text("#consumers [data-label=Taken]")) == ("learner", "4")
            points = tab.script("return document.querySelector('#history polyline').getAttribute('points')")
            assert points.endswith("600.0,0.0")  # the top of the chart, however large the capacity
        rollouts.delete()
        wait_until(lambda: "no such map" in tab.text("main"))


def test_a_maps_view_and_ls_have_its_consumer_groups(watched, learner, tab):
    rollouts = learner.staging_map(shared_name="rollouts", consumer_groups=["reward", "train"])
    rollouts.put_batch({"x": np.arange(5)})
    with rollouts.take(2, consumer_group="reward"):
        tab.open(watched, "map?name=rollouts")
        listed = run_cli("ls", "--server", watched.target).stdout

    columns = ".title", "[data-label=Backlog]", "[data-label=Taken]"
    assert [tab.texts(f"#consumer-groups {each}") for each in columns] == [["reward", "train"], ["3", "5"], ["2", "0"]]
    assert re.search(r"\nreward +rollouts +3 +\S+ +2 +0\n", listed)


def test_replay_buffers_and_shared_variables_are_shown(watched, learner, tab, wait_until):
    learner.replay_buffer("steps", capacity=100, sampler="prioritized").add_batch({"reward": np.zeros(7)})
    variable = node("v", "VariableV2", dtype=np.float32, shape=shape(256), shared_name="weights")
    learner.extend(graph(variable, const("ones", np.ones(256), np.float32), node("set", "Assign", "v", "ones")))
    learner.run([], targets=["set"])

    tab.open(watched)

    assert tab.texts("#resources td") == ["weights", "variable", "256", "1 KiB"]
    assert "Shared variables\n1 KiB" in tab.text("#memory-by-kind") and "weights 1 KiB" in tab.texts(".legend li")
    cells = tab.texts("#replay-buffers td")
    assert (cells[0], cells[1], cells[-1]) == ("steps", "7 / 100", "prioritized")
    tab.click("#replay-buffers a")
    wait_until(lambda: tab.texts("#fields dl > *") == ["reward", "float64[]"])


def test_every_cell_fits_a_narrow_screen_and_names_differ(watched, learner, tab, wait_until):
    names = "work", "work ", "work\u200b", *("x" * 300 + middle + "x" * 300 for middle in "ab")
    for name in names:
        learner.submit(learner.staging_map(shared_name=name, capacity=10**12).pop)
    wait_until(lambda: learner.stats().waiters == len(names))
    spilling = """return [...document.querySelectorAll('body *')].filter(e => e.getBoundingClientRect().right >
        arguments[0] + 1 || (e.matches('td') && e.scrollWidth > e.clientWidth + 1)).map(e => e.outerHTML)"""

    for path in (f"map?name={names[-1]}&paused", "?paused"):
        tab.open(watched, path)
        for width in (360, 768, 1024):
            set_screen(tab.browser, width)
            assert tab.script(spilling, width) == []
    assert len(set(tab.texts("#maps .title"))) == len(names)


def test_another_tenant_can_sign_in_beside_the_anonymous_one(start_server, tmp_path, tab, wait_until):
    flags = "--token-file", write_token_file(tmp_path), "--anonymous-tenant", "guests"
    server = start_server("--metrics-listen", "127.0.0.1:0", *flags)
    tab.open(server)
    assert tab.text("#about b") == "guests"
    link = tab.browser.find_element("link text", "Sign in as another tenant").get_dom_attribute("href")

    tab.open(server, link, TOKENS["bob"])  # as if typed in the browser's dialog
    tab.open(server)

    assert tab.text("#about b") == "bob"
    with ts.connect(server.target, token=TOKENS["bob"]) as bob:
        bob.staging_map(shared_name="of-bob")
        wait_until(lambda: tab.texts("#maps .title") == ["of-bob"])


@pytest.mark.parametrize("period", [2, 8, 30, 90])
def test_a_rate_is_steady_between_batches_and_ends_with_them(period):
    times = list(range(0, 1000, 2))
    totals = [min(time, 540) // period * period * 100 for time in times]

    def rate_at(index):
        return rate(times[index - 150 : index], totals[index - 150 : index])

    assert {rate_at(index) for index in range(150, 270)} == {100}
    assert rate_at(270 + period + 8) == 0
