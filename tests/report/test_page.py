import os
import shutil

import pytest
from playwright.sync_api import sync_playwright

import rematlab
from rematlab.report.page import write_report
from rematlab.results.cell_row import settings_row
from tests.helpers import cell, frame, made_up_grid, made_up_row

HOSTILE = '<img src=x onerror="document.title=1">$\\frac{$'


@pytest.fixture(scope="module")
def browser():
    path = (
        shutil.which("chromium")
        or shutil.which("chromium-browser")
        or shutil.which("google-chrome")
    )
    if not path:
        assert not os.environ.get("CI"), "CI must install Chromium"
        pytest.skip("Chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


def open_report(browser, folder, rows):
    page, problems = browser.new_page(viewport={"width": 1200, "height": 800}), []
    page.on("pageerror", problems.append)
    page.on("request", lambda r: r.url.startswith(("file:", "data:")) or problems.append(r.url))
    page.goto(write_report(frame(rows), folder).as_uri())
    assert problems == []
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    assert page.locator("h2").first.inner_text() == "Answer"
    return page


def test_the_table_sorts_by_value_with_unknowns_last(browser, tmp_path):
    rows = [made_up_row(cell(policy={"name": f"p{mib}"}), mib, [1, 1.1]) for mib in (900, 2048, 30)]
    rows.insert(0, settings_row(cell()) | {"status": "timeout", "reason": "too slow"})
    page = open_report(browser, tmp_path, rows)
    for expected in (["p30", "p900", "p2048", "full"], ["p2048", "p900", "p30", "full"]):
        page.locator("#table th button").nth(3).click()
        assert page.locator("#table td:nth-child(2)").all_inner_texts() == expected
    assert "too slow" in page.inner_text("#failed")


def test_a_warning_can_be_read_without_scrolling_sideways(browser, tmp_path):
    warning = "a long warning, " * 12 + "that ends"
    rows = [
        made_up_row(cell(policy=name), 10, [1, 1.1], warnings=warning, estimated_step_s=1)
        for name in ("dots_with_no_batch_dims", "full")
    ]
    rows.append(made_up_row(cell(policy="none"), 20, [1, 1.1]))
    text = open_report(browser, tmp_path, rows).locator("#warnings td:last-child")
    box = text.bounding_box()
    assert text.inner_text() == warning
    assert box["width"] > 500 and box["x"] + box["width"] <= 1200


def test_on_a_phone_the_map_is_on_the_first_screen(browser, tmp_path, monkeypatch):
    monkeypatch.setattr("rematlab.report.page.drawings", lambda *_: [])
    policies = ["none", "dots_with_no_batch_dims"]
    rows = made_up_grid(models=["vit_t", "vit_s"], policies=policies, devices=[1, 2, 4, 8])
    for row in rows:
        row |= {"warnings": f"all have this | noisy: rounds differ by 2{row['devices']}%"}
        row |= {"status": "oom"} if (row["policy"], row["devices"]) == ("none", 1) else {}
    page = open_report(browser, tmp_path, rows)
    page.set_viewport_size({"width": 390, "height": 660})
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    places = page.locator("#map strong")
    assert places.all_inner_texts() == [policies[1], *["none"] * 3] * 2
    for box in (place.bounding_box() for place in places.all()):
        assert box["x"] + box["width"] <= 390 and box["y"] + box["height"] <= 660
    assert "changes with the device count" in page.inner_text("#findings")
    assert page.inner_text("body").count("all have this") == 1
    assert page.locator("#warnings tbody tr").count() == 1
    assert "vit_s, 8 devices: none (28%)" in page.inner_text("#warnings")


def test_one_cell_with_a_hostile_name_stays_text(browser, tmp_path):
    one = cell({"name": HOSTILE, "base": "dummy"}, {"name": HOSTILE})
    page = open_report(browser, tmp_path, [made_up_row(one, 10, [1.0])])
    assert page.title() == "rematlab report"
    assert page.inner_text("#answers strong") == HOSTILE


def test_splits_are_given_in_the_plan_s_words_which_stay_text(browser, tmp_path):
    split = {"operation": "exp", "shape": [8192, 4], "axis": 0, "pieces": 16, "what": HOSTILE}
    rows = [
        made_up_row(cell(policy={"name": "pieces", "splits": [split]}), 10, [1.2]),
        made_up_row(cell(policy="none"), 90, [1.0]),
    ]
    page, words = open_report(browser, tmp_path, rows), f"split the 8,192 {HOSTILE} into 16 pieces"
    assert page.locator("#splits td:last-child").all_inner_texts() == [words]
    assert words in page.inner_text("#answers") and page.title() == "rematlab report"


def test_a_run_in_which_nothing_worked_still_has_a_report(browser, tmp_path):
    rows = [settings_row(cell()) | {"status": "unsupported", "reason": "needs 9 devices"}]
    assert "needs 9 devices" in open_report(browser, tmp_path, rows).inner_text("#answers")


@pytest.mark.slow
def test_500_cells_can_be_filtered(browser, tmp_path):
    models = ["vanilla", "vit_t", "vit_s", "vit_b", "vit_l"]
    rows = made_up_grid(models=models, devices=[1, 2, 4, 8, 16], seq_len=[64, 128, 256, 512, 1024])
    page = open_report(browser, tmp_path, rows)
    assert page.locator("#table tbody tr").count() == 500
    assert "the first 24 of 125 scenarios" in page.inner_text("#figures")
    page.fill("[data-filters=answers]", "vit_s seq_len 1024")
    assert page.locator("#answers tbody:visible").count() == 5
    assert {"growth_params", "growth_devices", "growth_seq_len"} < {
        path.stem for path in (tmp_path / "figures").iterdir()
    }


def test_the_public_figures_draw_the_rows_they_are_given():
    summary = frame([made_up_row(cell(devices=n), 100 / n, [2.0, 2.0]) for n in (1, 2)])
    points = [line.get_xydata().tolist() for line in rematlab.plot_pareto(summary).axes[1].lines]
    assert [[50, 2]] in points
    bars = rematlab.plot_memory_parts(summary).axes[0].patches
    assert [bar.get_width() for bar in bars] == pytest.approx([10, 20, 10, 60], rel=1e-4)
    assert rematlab.plot_overhead(summary).axes[0].patches[0].get_width() == pytest.approx(1 / 3)
    growth = rematlab.plot_growth(summary, "devices").axes[0].lines[0]
    assert growth.get_xydata().tolist() == [[1, 100], [2, 50]]
    dots = rematlab.plot_predicted_memory(summary).axes[0].lines[-1].get_xydata()
    assert dots[0].tolist() == pytest.approx([100, 103], rel=1e-4)
