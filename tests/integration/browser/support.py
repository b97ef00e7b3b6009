"""Airflow's UI in Chromium, signed in."""

import contextlib
import os
import time
from pathlib import Path

from playwright.sync_api import Error, expect

from tests.harness.chromium import chromium
from tests.harness.processes import PATIENCE

PATIENCE_MS = 1000 * min(60, PATIENCE // 4)
# With no GPU, a spinner that turns while a task runs is drawn by the CPU.
_STILL = """
const sheet = new CSSStyleSheet();
sheet.replaceSync("*, ::before, ::after { animation-iteration-count: 1 !important }");
document.adoptedStyleSheets.push(sheet);
"""
LAPTOP = {"width": 1366, "height": 768}


@contextlib.contextmanager
def signed_in(airflow, user="admin"):
    """A page. Leaving fails if a script raised, or if anything was asked of another host."""
    expect.set_options(timeout=PATIENCE_MS)
    problems = []
    with chromium() as browser:
        context = browser.new_context(base_url=airflow.url, viewport=LAPTOP, timezone_id="America/Los_Angeles")
        context.set_default_timeout(PATIENCE_MS)
        context.add_cookies([{"name": "_token", "value": airflow.token(user), "url": airflow.url, "httpOnly": True}])
        context.add_init_script(_STILL)
        page = context.new_page()
        page.on("pageerror", lambda error: problems.append(error))
        ours = (airflow.url, "data:", "blob:")
        page.on("request", lambda request: request.url.startswith(ours) or problems.append(request.url))
        try:
            yield page
        finally:
            with contextlib.suppress(Error):
                page.screenshot(path=airflow.home / f"last-page-{time.time_ns()}.png")  # to see why a test failed
            browser.close()
    assert not problems


def points(page, metric) -> list[int]:
    """How many each line of that chart has."""
    script = "(charts, metric) => charts.find(c => c.dataset.metric === metric)?.data?.map(l => l.x.length) ?? []"
    return page.locator("[data-metric]").evaluate_all(script, metric)


def column(page, title) -> list[str]:
    table = page.get_by_test_id("experiments").locator("table").first
    script = """(table, title) => {
        const at = [...table.tHead.rows[0].cells].findIndex(c => c.querySelector("button")?.firstChild.data === title);
        return at < 0 ? [] : [...table.tBodies[0].rows].map(row => row.cells[at].innerText);
    }"""
    return table.evaluate(script, title)


def photograph(page, name):
    """`SCREENSHOTS=docs/images pytest tests/integration/browser` renews the manual's pictures."""
    if folder := os.environ.get("SCREENSHOTS"):
        page.mouse.move(0, 0)
        page.wait_for_timeout(700)
        page.screenshot(path=Path(folder) / f"{name}.png")
