"""The report's page, in a real browser."""

import importlib.util
import shutil

import pytest
import torch

import uopc

sync_api = pytest.importorskip("playwright.sync_api")
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="needs chromium")

HOSTILE = "</code></pre></script><img src=x onerror=alert(1)>{{ 7*7 }}\"'&lt;"
MODEL = f"""
import torch

def model(x, weight):
    for _ in range(3):
        x = (x * weight).softmax(-1)  # {HOSTILE}
        x = torch.special.airy_ai(x)
    torch._dynamo.graph_break()
    return x.cumsum(0).cumsum(1)
"""


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    path = tmp_path_factory.mktemp("page") / "<b>&.py"
    path.write_text(MODEL)
    spec = importlib.util.spec_from_file_location("hostile_model", path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    module.model.__name__ = "</title>" + HOSTILE
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("uopc.tools.report.measure.measure_seconds_per_call", lambda *_: 1e-3)
        patch.setattr("uopc.tools.report.limits.measure_bandwidth", lambda *_: 1e8)
        return uopc.explain(module.model, torch.randn(40, 67), torch.randn(67), measure=True)


@pytest.fixture(scope="module")
def browser():
    with sync_api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def page(browser):
    """Fails its test on any script error, dialog or request for another file."""
    page, problems = browser.new_page(), []
    for event in ("pageerror", "dialog", "console"):
        page.on(event, lambda problem: problems.append(problem))
    page.on("request", lambda request: request.is_navigation_request() or problems.append(request.url))
    yield page
    page.close()
    assert not problems


def test_the_page_shows_each_step_and_escapes_text(report, page, tmp_path):
    page.goto(report.save(tmp_path / "report.html").as_uri())
    panel, code, kernel = page.locator("article:visible"), page.locator("pre:visible"), report.kernels[0]
    assert page.locator("h1").inner_text() == "</title>" + HOSTILE and not page.locator("img").count()
    assert page.locator(".step").count() == 8 and page.locator("path").count() == 6
    assert "Graph break" in page.locator(".note").inner_text()
    assert page.locator("#slowest .link").all_inner_texts() == [step.name for step, _, _ in report.slowest()]

    page.locator(".step").first.click()
    assert HOSTILE in panel.inner_text() and "<b>&.py:6" in panel.inner_text()
    assert "of the limit" in panel.inner_text() and page.locator(".step.same").count() == 3
    for tab, text in {"source": kernel.source, "schedule": kernel.schedule, **kernel.stages}.items():
        page.locator(f"[data-tab={tab}]:visible").click()
        assert text.strip() in code.text_content()
        assert code.locator("span").count()

    page.locator(".step").first.press("ArrowDown")
    assert "no lowering rule" in panel.inner_text() and not code.count() and page.locator("path.linked").count() == 2
    panel.locator(".link").click()
    assert panel.locator("h2").inner_text() == kernel.name
    page.locator("#filter").fill("not fused with")
    assert page.locator(".step:not(.filtered)").count() == 1
    assert report.kernels[-1].boundaries[0] in panel.inner_text()


def test_the_page_is_isolated_inside_a_notebook(report, page):
    page.set_content(f"<h1>Notebook</h1>{report._repr_html_()}{report._repr_html_()}")
    first, second = (page.locator("iframe").nth(index).content_frame for index in (0, 1))
    first.locator(".step").last.click()
    assert "cumsum" in first.locator("article:visible h2").inner_text()
    assert "softmax" in second.locator("article:visible h2").inner_text()
    assert page.evaluate("getComputedStyle(document.body).display") == "block"
