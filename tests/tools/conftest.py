"""A page of headless Chromium, which can reach nothing but this machine."""

import importlib.util
import shutil

import pytest

PATIENCE = 180  # Seconds. Only a failure waits this long.
BROWSERS = ("chromium", "chromium-browser", "google-chrome")
ON_THIS_MACHINE = ("--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")


@pytest.fixture
def page(missing):
    chromium = next(filter(None, map(shutil.which, BROWSERS)), None)
    if not (chromium and all(map(importlib.util.find_spec, ("playwright", "jupyterlab")))):
        missing("needs Chromium on PATH, and Playwright from `make extras`")
    from playwright import sync_api

    sync_api.expect.set_options(timeout=1000 * PATIENCE)
    with sync_api.sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=ON_THIS_MACHINE)
        page = browser.new_page(viewport={"width": 700, "height": 900})
        page.set_default_timeout(1000 * PATIENCE)
        page.on("dialog", lambda dialog: dialog.accept())
        yield page
        browser.close()
