"""A real browser."""

import contextlib
import os
import shutil

import pytest

from support.tools import missing


@contextlib.contextmanager
def chromium():
    webdriver = pytest.importorskip("selenium.webdriver")
    program, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (program and driver):
        missing("chromium and chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = program
    quiet = "gpu", "quic", "background-networking", "component-update", "sync", "dev-shm-usage"
    for flag in ("--headless", "--no-first-run", "--no-proxy-server", *(f"--disable-{each}" for each in quiet)):
        options.add_argument(flag)
    if os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        yield browser


def set_screen(browser, width, height=800):
    screen = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": width <= 768}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
