"""Opens the HTML report in headless Chromium."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from playwright import sync_api

import runner
from runner.perf.bench.results import AblationStep, Engine
from runner.perf.report import page as report
from tests.results import benchmark, steady
from tests.support import Lambda, mlp

pytestmark = pytest.mark.browser

NAME = "</title></script><img src=x onerror=\"document.title='run'\">{{ 7 * 7 }}"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    model = Lambda(lambda m, x: getattr(m, "<b>layer")(x).atan(), **{"<b>layer": mlp()})
    settings = {"cache_dir": folder, "num_iterations": 3, "report": folder / "profile.html"}
    profile = runner.profile(model, (torch.randn(5, 8),), **settings)
    result = benchmark(steady(2), steady(5), model=NAME, verified=False, reason=NAME)
    engines = (*result.engines, Engine("openvino", failure=NAME))
    result = replace(result, engines=engines, ablation=(AblationStep(replace(engines[1], name="none"), None),))
    empty = replace(profile, dispatches=(), timeline=(), gains=())
    (folder / "bench.html").write_bytes(report.render([report.Section(result, profile), report.Section(None, empty)]))
    return folder


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium")
    with sync_api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--host-resolver-rules=MAP * ~NOTFOUND"])


@pytest.fixture
def visit(browser, folder):
    """Opens pages. Any error on a page, and any request beyond the page itself, fails the test."""
    problems, pages = [], []

    def open_page(name, **settings):
        pages.append(page := browser.new_page(**settings))
        page.on("pageerror", lambda error: problems.append(error.message))
        page.on("console", lambda message: problems.append(message.text))
        page.on("request", lambda request: request.is_navigation_request() or problems.append(request.url))
        page.goto(Path(folder, name).as_uri())
        return page

    yield open_page
    for page in pages:
        page.close()
    assert problems == []


def test_names_stay_text(visit):
    page = visit("bench.html")
    assert page.locator("h1").first.inner_text() == NAME and NAME in page.title()
    assert page.locator(".failure").inner_text() == f"failed: {NAME}"
    assert page.locator(".alert").inner_text().endswith(NAME)
    assert "<b>layer.0" in page.locator(".sortable").inner_text()
    assert page.locator("img, b").count() == 0


def test_it_has_the_engines_and_both_charts_even_without_its_script(visit):
    page = visit("bench.html", java_script_enabled=False)
    engines = page.get_by_label("Engines")
    assert engines.locator("tbody th").all_inner_texts() == ["tankrun", "eager", "openvino"]
    ours, eager = (bar.bounding_box()["width"] for bar in engines.locator("rect").all())
    assert eager / ours == pytest.approx(2.5, rel=0.02)
    assert page.get_by_label("Timeline").locator("rect").count() == 3
    frame, dots = page.get_by_label("Roofline").bounding_box(), page.get_by_label("Roofline").locator("circle").all()
    assert len(dots) == 3
    for box in (dot.bounding_box() for dot in dots):
        assert 0 < box["x"] - frame["x"] < frame["width"] and 0 < box["y"] - frame["y"] < frame["height"]


def test_the_table_sorts_and_points_into_the_charts(visit):
    page = visit("profile.html")

    def names_after_clicking(column):
        page.get_by_role("button", name=column).first.click()
        return page.locator(".sortable td:nth-child(2)").all_inner_texts()

    assert names_after_clicking("MFLOP") == ["linear_0", "linear_1", "main_dispatch_0"]
    assert names_after_clicking("MFLOP") == ["main_dispatch_0", "linear_1", "linear_0"]
    assert names_after_clicking("dispatch") == ["linear_0", "linear_1", "main_dispatch_0"]
    page.locator(".sortable tbody tr").first.hover()
    assert ["linear_0" in title for title in page.locator("svg .lit title").all_text_contents()] == [True, True]


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_it_follows_the_systems_theme_and_fits_a_phone(scheme, visit):
    page = visit("bench.html", color_scheme=scheme, viewport={"width": 400, "height": 800})

    def is_white():
        return page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(255, 255, 255)"

    assert is_white() == (scheme == "light")
    page.get_by_text("Light or dark").click()
    assert is_white() == (scheme == "dark")
    assert page.evaluate("document.documentElement.scrollWidth") <= 400
