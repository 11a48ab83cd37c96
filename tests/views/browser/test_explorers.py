"""The explorers in JupyterLab and in Notebook 7, in a narrow window and a laptop's.

Each combination has one notebook. Its tests run in order, and the last restarts the kernel.
"""

import contextlib
from dataclasses import replace

import handmade
import pytest
from front_ends import box, command, open_tab, wait_until_idle
from playwright.sync_api import expect

from etprof import Profile
from etprof.records.measurement import NO_ERRORS

pytestmark = pytest.mark.slow
expect.set_options(timeout=20_000)

SETUP = """import etprof
outlier, fan, chain = (etprof.load(f"{name}.json") for name in ("outlier", "fan", "chain"))"""
OUTLIER, FAN, FAN_AGAIN, COMPARISON = range(1, 5)
CELLS = [
    SETUP,
    "outlier.explore()",
    "explorer = fan.explore(); explorer",
    "explorer",
    "etprof.Comparison({'before': chain, 'after': outlier}).explore()",
]


@pytest.fixture(
    scope="module",
    params=[("lab", 800), ("lab", 1280), ("notebook", 800), ("notebook", 1280)],
    ids=lambda param: f"{param[0]}-{param[1]}",
)
def page(browser, jupyter, request):
    front_end, width = request.param
    fan = replace(handmade.fan(), errors=(), outputs=(), quantization=(), notes=(NO_ERRORS,))
    saved = {"outlier": handmade.outlier(), "fan": fan, "chain": handmade.chain()}
    for name, measurement in saved.items():
        Profile(measurement).save(jupyter.folder / f"{name}.json")
    name = f"{front_end}-{width}"
    with jupyter.notebook(browser, name, CELLS, front_end, (width, 800)) as page:
        explorer_in(page, COMPARISON)
        yield page


def cell_at(page, number):
    """Scroll to a cell, since the notebook draws only those near the window."""
    scroll = "n => window.jupyterapp.shell.currentWidget.content.scrollToItem(n, 'start')"
    page.evaluate(scroll, number)
    return page.locator(f'.jp-Cell[data-windowed-list-index="{number}"]')


def explorer_in(page, number):
    explorer = cell_at(page, number).locator(".etprof-explorer").first
    explorer.wait_for()
    return explorer


def picked(explorer, name):
    """Return the detail, once it shows this layer with its heading in the window."""
    detail = explorer.locator(".etprof-detail:visible")
    expect(detail.get_by_role("heading", name=name)).to_be_in_viewport()
    return detail


def test_a_finding_leads_to_its_layers_whose_own_figures_lead_and_can_be_read(page):
    explorer = explorer_in(page, OUTLIER)
    explorer.get_by_role("link", name="block.0.conv").click()
    detail = picked(explorer, "block.0.conv")
    text = detail.inner_text()
    assert text.index("2.00 ms") < text.index("The widest is channel 3")
    assert detail.bounding_box()["width"] > 340
    assert detail.get_by_role("cell", name="net.py:1").bounding_box()["height"] < 30
    detail.get_by_role("link", name="stem").click()
    picked(explorer, "stem")
    page.keyboard.press("Escape")
    expect(detail).to_have_count(0)
    assert page.locator(".etprof-stand-in:visible").count() == 0


def test_the_top_row_of_errors_shows_the_finding(page):
    explorer = explorer_in(page, OUTLIER)
    open_tab(explorer, "Error")
    explorer.locator(".etprof-error .etprof-row > button").first.click()
    detail = picked(explorer, "block.0.conv")
    assert "keep_float" in detail.inner_text()
    detail.get_by_role("button", name="Close").click()
    expect(detail).to_have_count(0)


def test_a_double_click_opens_one_level(page):
    explorer = explorer_in(page, OUTLIER)
    open_tab(explorer, "Latency")
    latency = explorer.locator(".etprof-latency")
    latency.get_by_label("Group by").select_option(label="Module")
    latency.get_by_role("button", name="block (3)").dblclick()
    latency.get_by_role("button", name="block.1.conv").click()
    picked(explorer, "block.1.conv")
    assert "in block. " in latency.inner_text()


def test_the_error_tab_says_that_no_errors_were_asked_for(page):
    explorer = explorer_in(page, FAN)
    open_tab(explorer, "Error")
    expect(explorer.get_by_text("made with errors=False")).to_be_visible()


@pytest.fixture(scope="module")
def wide_level(page):
    """Opens the wide level in the first of the fan's two explorers."""
    explorer = explorer_in(page, FAN)
    open_tab(explorer, "Graph")
    box(explorer, "wide").click()
    box(explorer, "branch11").wait_for()


@pytest.mark.usefixtures("wide_level")
def test_a_wide_level_opens_on_its_costliest_box_and_a_picked_box_stays_in_view(page):
    explorer = explorer_in(page, FAN)
    expect(box(explorer, "branch11")).to_be_in_viewport(ratio=0.99)
    box(explorer, "branch10").click()
    picked(explorer, "wide.branch10")
    expect(box(explorer, "branch10")).to_be_in_viewport(ratio=0.99)


@pytest.mark.usefixtures("wide_level")
def test_an_explorer_that_is_shown_twice_has_two_graphs_that_the_keyboard_drives(page):
    second = explorer_in(page, FAN_AGAIN)
    open_tab(second, "Graph")
    second.get_by_role("radio", name="time").click()
    page.keyboard.press("Tab")
    expect(box(second, "stem")).to_be_focused()
    page.keyboard.press("Tab")
    page.keyboard.press("Space")
    expect(box(second, "branch11")).to_be_focused()
    page.keyboard.press("Enter")
    detail = picked(second, "wide.branch11")
    page.keyboard.press("Escape")
    expect(detail).to_have_count(0)
    expect(box(second, "branch11")).to_be_focused()
    second.locator(".trail:visible").get_by_text("Net").click()
    expect(second.locator(".box:visible")).to_have_count(3)
    expect(explorer_in(page, FAN).locator(".box:visible")).to_have_count(12)


def test_a_comparisons_graph_shows_the_change_and_a_variant_has_its_own_explorer(page):
    explorer = explorer_in(page, COMPARISON)
    open_tab(explorer, "Graph")
    explorer.get_by_role("radio", name="error").check()
    expect(box(explorer, "block")).to_contain_text("42.0 dB → 12.0 dB", use_inner_text=True)
    box(explorer, "head").click()
    assert "SQNR, after" in picked(explorer, "head").inner_text()
    open_tab(explorer, "Variants")
    explorer.locator(".etprof-explorer").wait_for()
    open_tab(explorer, "Graph")
    box(explorer.locator(".etprof-explorer"), "stem").click()
    assert "net.py:0" in picked(explorer, "stem").inner_text()


def test_it_works_after_a_reload_and_says_why_it_does_not_after_a_restart(page):
    def save_and_reload():
        command(page, "docmanager:save")
        page.reload()
        wait_until_idle(page)

    # On a busy machine JupyterLab can fail to restore a page's widgets, as the manual says.
    for _ in range(3):
        save_and_reload()
        with contextlib.suppress(AssertionError):
            restored = cell_at(page, OUTLIER).locator(".etprof-explorer").first
            expect(restored).to_be_visible(timeout=20_000)
            break
    explorer = explorer_in(page, OUTLIER)
    open_tab(explorer, "Timeline")
    explorer.get_by_text("Timeline of one run").wait_for()
    assert explorer.get_by_role("status").count() == 0

    page.evaluate("window.jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
    expect(explorer.get_by_role("status")).to_contain_text("kernel was restarted")

    save_and_reload()
    summary = cell_at(page, OUTLIER).locator(".etprof-stand-in")
    expect(summary.get_by_text("needs a running kernel")).to_be_visible()
    assert "outlier-range" in summary.inner_text()
    assert page.get_by_text("Error displaying widget").filter(visible=True).count() == 0


def test_a_click_says_so_when_the_kernel_was_shut_down(browser, jupyter):
    Profile(handmade.chain()).save(jupyter.folder / "stopped.json")
    cells = ["import etprof; etprof.load('stopped.json').explore()"]
    with jupyter.notebook(browser, "stopped", cells) as page:
        explorer = explorer_in(page, 0)
        open_tab(explorer, "Graph")
        box(explorer, "stem").wait_for()
        page.evaluate("window.jupyterapp.shell.currentWidget.sessionContext.shutdown()")
        box(explorer, "stem").click()
        expect(explorer.get_by_role("status")).to_contain_text("cell again")
