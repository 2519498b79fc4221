"""The report in headless Chromium."""

import html

import folders
import needs
import pytest
from folders import evaluation, group, steps
from playwright.sync_api import sync_playwright

from ripo_jax.reporting import report

MARKUP = '</script><img src=x onerror="window.ran = true">'
OFFLINE = "--disable-gpu --disable-quic --disable-background-networking --disable-component-update --disable-sync"


@pytest.fixture(scope="module")
def browser():
    path = needs.browser()
    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=path, args=OFFLINE.split())


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    """Two experiments. In the second, every text that a user or a model supplies is markup."""
    folder = tmp_path_factory.mktemp("browser")
    metrics = steps(reward=[0.1, 0.3], seconds=[1, 2])
    rows = [*group(0, [1, 1]), *group(1, [0, 1], "a Needle"), *group(2, [0, 0], "half a pair: \ud83d")]
    plain = folders.write(folder / "plain", metrics=metrics, rollouts={1: rows}, evaluations=[evaluation(2, [0, 1])])
    marked = folders.write(
        folder / '"><img src=x>',
        metrics=metrics,
        rollouts={2: group(0, [1, 0], MARKUP, MARKUP, MARKUP)},
        evaluations=[evaluation(2, [0, 1], MARKUP, temperature=MARKUP)],
        objective={"name": "<img src=x>", MARKUP: MARKUP},
        model={"path": MARKUP},
    )
    report.write([plain, marked], folder / "page.html")
    return folder / "page.html"


@pytest.fixture
def page(browser):
    # Without the page's own policy, which would hide a failure to escape.
    with browser.new_context(offline=True, bypass_csp=True) as context:
        yield context.new_page()


def test_markup_stays_text(page, file):
    page.goto(file.as_uri())
    assert page.locator("img").count() == 0 and page.evaluate("window.ran") is None
    shown = page.locator('.group[data-step="2"]')
    shown.locator("summary").click()
    assert shown.locator(".text").all_inner_texts() == [MARKUP] * 4
    assert "<img src=x>" in page.locator("#plot-time svg text").all_text_contents()


def test_the_same_markup_runs_if_it_is_not_escaped(page, file, tmp_path):
    (tmp_path / "unescaped.html").write_text(html.unescape(file.read_text()))
    page.goto((tmp_path / "unescaped.html").as_uri())
    assert page.locator("img").count() > 0 and page.evaluate("window.ran") is True


def test_filters_and_the_legend_work_under_the_pages_policy_and_nothing_is_fetched(browser, file):
    with browser.new_context(offline=True) as context:
        page = context.new_page()
        events = []
        page.on("request", lambda request: events.append(request.url))
        page.on("console", lambda message: events.append(message.text))
        page.on("pageerror", events.append)
        page.goto(file.as_uri())

        def scores():
            return [text.strip() for text in page.locator(".group:visible .score").all_inner_texts()]

        assert scores() == ["1 of 2 right", "2 of 2 right", "1 of 2 right", "0 of 2 right"]
        page.select_option("#filter-run", label="plain")
        assert scores() == ["2 of 2 right", "1 of 2 right", "0 of 2 right"]
        page.select_option("#filter-outcome", "wrong")
        assert scores() == ["0 of 2 right"]
        page.select_option("#filter-outcome", "")
        page.fill("#filter-text", "needle")
        assert scores() == ["1 of 2 right"] and page.inner_text("#matches") == "Showing 1 of 4"

        page.click('[data-series="0"]')
        lines = page.locator('#plot-reward [id$="-mean"]').all()
        assert [line.is_visible() for line in lines] == [False, True]
        assert events == [file.as_uri()]
