"""The graph of a report: its detail, the keyboard, print, and two builds on one graph."""

import io
from dataclasses import replace

import handmade
import pytest
from front_ends import box
from playwright.sync_api import expect
from pypdf import PdfReader

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("width", [390, 800, 1280])
def test_a_picked_box_stays_in_view_until_escape_or_close(visit, width):
    page = visit(handmade.fan(), viewport={"width": width, "height": 800})
    box(page, "wide").click()
    costliest, detail = box(page, "branch11"), page.locator(".beside aside")
    expect(costliest).to_be_in_viewport(ratio=0.99)
    costliest.click()
    expect(detail.get_by_role("heading", name="wide.branch11")).to_be_in_viewport()
    expect(costliest).to_be_in_viewport(ratio=0.99)
    text = detail.inner_text()
    assert text.index("13.0 ms") < text.index("Findings that name it")
    page.keyboard.press("Escape")
    expect(detail).to_be_hidden()
    costliest.click()
    detail.get_by_role("button", name="Close").click()
    expect(detail).to_be_hidden()


def test_tab_and_space_drive_the_graph_and_the_sort(visit):
    page = visit(handmade.fan())
    page.get_by_role("radio", name="time").focus()
    for key in ("Tab", "Tab", "Space", "Space"):
        page.keyboard.press(key)
    expect(page.locator(".beside aside h3")).to_contain_text("wide.branch11")

    heading = page.locator("#layer-table").get_by_role("button", name="PyTorch")
    heading.focus()
    scrolled = page.evaluate("scrollY")
    page.keyboard.press("Space")
    expect(page.locator("#layer-table td").first).to_contain_text("head")
    assert page.evaluate("scrollY") == scrolled


def test_a_wide_level_prints_whole(visit):
    page = visit(handmade.fan(6))
    box(page, "wide").click()
    text = "".join(sheet.extract_text() for sheet in PdfReader(io.BytesIO(page.pdf())).pages)
    assert text.count("from stem") == 6
    page.set_viewport_size({"width": 718, "height": 1000})  # A4, less its margins
    page.emulate_media(media="print")
    places = [each.bounding_box() for each in page.locator(".box:visible").all()]
    assert len(places) == 6 and all(0 <= at["x"] <= 718 - at["width"] for at in places)


@pytest.mark.parametrize("scripts", [True, False])
def test_and_six_more_opens_the_rest_of_a_findings_layers(visit, scripts):
    norms = handmade.chain(["stem", *(f"m{number}.norm" for number in range(13))])
    page = visit(replace(norms, errors=(), outputs=()), java_script_enabled=scripts)
    finding = page.locator(".finding", has_text="and 6 more").first
    assert finding.get_by_role("link").count() == 7
    finding.get_by_text("and 6 more").click()
    assert finding.get_by_role("link").count() == 13


@pytest.mark.parametrize("scripts", [True, False])
def test_each_variant_has_a_graph_of_its_changes(visit, scripts):
    variants = {"a": handmade.chain(), "b": handmade.chain(), "c": handmade.outlier()}
    page = visit(variants, java_script_enabled=scripts)
    first, second = page.locator("details:has(.graph)").all()
    second.locator("summary").click()
    second.get_by_role("radio", name="error").check()
    assert "41.0 dB → 30.0 dB" in box(second, "head").inner_text()
    assert "5.00 ms → 5.00 ms" in box(first, "head").inner_text()
    box(second, "head").click()
    detail = second.locator("aside") if scripts else page.locator("tr:target")
    assert all(part in detail.inner_text() for part in ("head:conv2d#0", "30.0 dB"))
