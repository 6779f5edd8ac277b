"""The page in Chromium, at desktop and phone widths."""

import os
import shutil

import pytest

from bench.publish import RECORDED
from tests.reports import HOSTILE, hostile_run
from tests.support import SAMPLES
from triton_gemm.cli import main

# For each chart: its width, its smallest text in pixels, and any text that leaves its frame.
CHARTS = """[...document.querySelectorAll("figure svg")].map(svg => {
  const frame = svg.getBoundingClientRect(), texts = [...svg.querySelectorAll("text")];
  const outside = box => box.left < frame.left - 2 || box.right > frame.right + 2
    || box.top < frame.top - 2 || box.bottom > frame.bottom + 2;
  const size = text => parseFloat(getComputedStyle(text).fontSize) * svg.getScreenCTM().a;
  return {
    width: svg.checkVisibility() ? frame.width : 0,
    smallest: Math.min(...texts.map(size)),
    marks: svg.querySelectorAll("[clip-path]").length,
    clipped: texts.filter(text => outside(text.getBoundingClientRect())).map(t => t.textContent),
  };
})"""


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if chromium is None:
        required = os.environ.get("CI") or os.environ.get("REQUIRE_BROWSER")
        (pytest.fail if required else pytest.skip)("needs Chromium on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.mark.parametrize("name", ["recorded", "every part", "hostile"])
def test_the_page_fits_needs_nothing_and_runs_nothing(name, browser, tmp_path):
    sample = SAMPLES / "results-v4.json"
    results = {"recorded": RECORDED, "every part": sample}.get(name, tmp_path / "hostile.json")
    if name == "hostile":
        hostile_run(results)
    assert main(["report", str(results), f"--against={sample}", f"--out={tmp_path}"]) == 0
    address = (tmp_path / "report.html").as_uri()

    # Without the page's own policy, which would hide a failure to escape.
    page = browser.new_page(bypass_csp=True, offline=True)
    requests, errors = [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: errors.append(message.text))
    page.on("pageerror", errors.append)
    page.goto(address)
    for width in (1280, 375):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        charts = page.evaluate(CHARTS)
        assert len(charts) >= 8
        for chart in charts:
            assert 300 < chart["width"] <= width
            assert chart["smallest"] >= 9
            assert chart["marks"]
            assert not chart["clipped"]

    assert requests == [address]
    assert not errors
    assert page.locator("script, img, i, a:not([href^='#'])").count() == 0
    assert page.evaluate("window.hit") is None
    if name == "hostile":
        assert HOSTILE.partition("\n")[0] in page.inner_text("h1")
        assert page.locator("svg text", has_text=HOSTILE[:20]).count() > 1
    if name == "recorded":
        folded = page.locator(".table:has(details)").first
        assert not folded.locator("tr").last.is_visible()
        folded.locator("summary").click()
        assert folded.locator("tr").last.is_visible()
    page.close()
