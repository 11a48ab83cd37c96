import io
from dataclasses import replace

import frozen
import handmade
import pytest
from front_ends import box
from pypdf import PdfReader

import etprof

pytestmark = pytest.mark.slow


def listed(page):
    return page.locator("#layer-table tbody tr:visible td:first-child").all_inner_texts()


def test_a_heading_sorts_both_ways_with_unmeasured_rows_last_and_then_restores_run_order(visit):
    page = visit(handmade.chain())
    in_run_order, heading = (
        listed(page),
        page.locator("#layer-table").get_by_role("button", name="PyTorch"),
    )
    layers = [handmade.layer_id(module) for module in handmade.MODULES]
    heading.click()
    assert listed(page)[:5] == layers[::-1]  # 10 ms is above 8 ms, which text order would get wrong
    heading.click()
    assert listed(page)[:5] == layers
    heading.click()
    assert listed(page) == in_run_order


def test_infinities_sort_to_the_ends(visit):
    page = visit(handmade.extreme())
    page.locator("#layer-table").get_by_role("button", name="SQNR", exact=True).click()
    assert listed(page)[:3] == ["stem:conv2d#0", "block.0.conv:conv2d#0", "block.1.conv:conv2d#0"]


def test_the_filter_keeps_rows_with_every_word(visit):
    page = visit(handmade.chain())
    page.fill("#layer-table-filter", "BLOCK conv2d")
    assert listed(page) == ["block.0.conv:conv2d#0", "block.1.conv:conv2d#0"]


@pytest.mark.parametrize("scripts", [True, False])
def test_the_module_tree_folds(visit, scripts):
    page = visit(handmade.chain(), java_script_enabled=scripts)
    leaf = page.locator(".tree").get_by_text("norm:layer_norm#0")
    assert len(listed(page)) == 8
    assert not leaf.is_visible()
    page.locator(".tree details details summary").click()
    assert leaf.is_visible()
    page.locator(".tree > details > summary", has_text="block").click()
    assert not leaf.is_visible()


def test_a_hostile_name_is_text(visit):
    page = visit(handmade.CASES["hostile"]())
    assert handmade.layer_id(handmade.HOSTILE) in listed(page)
    assert page.locator("img").count() == 0


@pytest.mark.parametrize("case", ["hostile", "estimate", "never run"])
def test_a_phone_needs_no_sideways_scrolling(visit, case):
    page = visit(handmade.CASES[case](), viewport={"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_dark_mode_is_dark_but_prints_on_white(visit):
    page = visit(handmade.chain(), color_scheme="dark")
    background = "getComputedStyle(document.documentElement).backgroundColor"
    assert page.evaluate(background) == "rgb(21, 24, 29)"
    page.emulate_media(media="print")
    assert page.evaluate(background) == "rgb(255, 255, 255)"


def in_view(locator):
    top = locator.bounding_box()["y"]
    return 0 <= top < locator.page.viewport_size["height"]


@pytest.mark.parametrize("scripts", [True, False])
def test_the_graph_opens_one_level_at_a_time_and_changes_its_colours(visit, scripts):
    page = visit(handmade.transformer(), java_script_enabled=scripts)
    box(page, "layers.* ×30").dblclick()
    assert page.locator(".box:visible").count() == 30
    box(page, "layers.7").click()
    box(page, "mlp").wait_for()
    assert "portable" not in box(page, "norm").inner_text()
    page.get_by_label("backend").check()
    assert "portable" in box(page, "norm").inner_text()
    page.locator(".trail:visible").get_by_text("Net").click()
    assert page.locator(".box:visible").count() == 3


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_no_text_overflows_its_box(visit, scheme):
    page = visit(handmade.CASES["hostile"](), color_scheme=scheme)
    too_wide = "boxes => boxes.filter(box => box.scrollWidth > box.clientWidth).length"
    assert page.locator(".box:visible").evaluate_all(too_wide) == 0


@pytest.mark.parametrize("edge", ["start", "end"])
def test_a_layer_picked_in_the_graph_shows_its_finding_and_figures_in_view(visit, edge):
    page = visit(handmade.outlier(), viewport={"width": 1280, "height": 800})
    box(page, "stem").click(trial=True)  # waits until the level has opened and takes clicks
    box(page, "stem").evaluate("(box, edge) => box.scrollIntoView({ block: edge })", edge)
    box(page, "stem").click()
    detail = page.locator("#picked")
    assert in_view(detail)
    assert all(part in detail.inner_text() for part in ("outlier-range", "1.00 ms", "net.py:0"))


@pytest.mark.parametrize("scripts", [True, False])
def test_one_click_leads_from_a_finding_to_its_layer_and_one_back(visit, scripts):
    page = visit(handmade.outlier(), java_script_enabled=scripts)
    if scripts:
        page.fill("#layer-table-filter", "layer_norm")
    page.locator("#finding-0").get_by_role("link", name="block.0.conv").click()
    row = page.locator("tr:target")
    assert "block.0.conv:conv2d#0" in row.inner_text() and in_view(row)
    row.locator(".mark").click()
    assert in_view(page.locator("#finding-0:target"))


def test_names_and_headings_stay_in_sight_and_sorting_shows_the_top_rows(visit):
    page = visit(handmade.transformer(4))
    table = page.locator("#layer-table")
    name, window = table.locator("tr:nth-child(90) td").first, table.locator("..")
    name.scroll_into_view_if_needed()
    window.evaluate("window => window.scrollLeft = 500")
    corner, heading = window.bounding_box(), table.locator("th").first.bounding_box()
    assert window.evaluate("window => window.scrollLeft") > 0
    assert (name.bounding_box()["x"], heading["y"]) == pytest.approx(
        (corner["x"], corner["y"]), abs=1
    )
    table.get_by_role("button", name="Share").click()
    assert window.evaluate("window => window.scrollTop") == 0


def test_the_filter_and_the_rows_agree_after_back(visit):
    page = visit(handmade.chain())
    page.fill("#layer-table-filter", "layer_norm")
    page.goto("about:blank")
    page.go_back()
    page.wait_for_timeout(300)
    is_filtered = page.input_value("#layer-table-filter") == "layer_norm"
    assert len(listed(page)) == (1 if is_filtered else 8)


def test_a_filter_for_portable_finds_mixed_layers(visit):
    measurement = handmade.chain()
    events = list(measurement.trace.events)
    events[3] = replace(events[3], call=events[2].call)
    page = visit(replace(measurement, trace=replace(measurement.trace, events=tuple(events))))
    page.fill("#layer-table-filter", "portable")
    assert listed(page) == ["block.0.conv:conv2d#0"]


def test_print_repeats_the_headings_and_marks_a_filter(visit):
    page = visit(handmade.transformer(8))
    page.fill("#layer-table-filter", "conv2d")
    sheets = [sheet.extract_text() for sheet in PdfReader(io.BytesIO(page.pdf())).pages]
    assert any('filtered by "conv2d"' in sheet.replace("ﬁ", "fi") for sheet in sheets)
    with_rows = [sheet for sheet in sheets if sheet.count("xnnpack") > 10]
    assert len(with_rows) > 1 and all("Backend" in sheet for sheet in with_rows)


def test_a_comparison_leads_with_findings_and_its_table_sorts(visit):
    page = visit({"a": handmade.outlier(), "b": handmade.chain()})
    finding, table = (
        page.locator(".finding", has_text="outlier-range").first,
        page.locator("#variant-table"),
    )
    assert finding.bounding_box()["y"] < table.bounding_box()["y"]
    finding.locator("summary").click()
    assert "net.py:0" in finding.inner_text()
    table.get_by_role("button", name="SQNR").click()
    assert table.locator("td:first-child").all_inner_texts() == ["b", "a"]
    assert page.locator("img").count() == 0


def released(kind):
    return etprof.load(frozen.FOLDER / "version-1" / f"{kind}.json")


@pytest.mark.parametrize("kind", ["optimize", "comparison", "generation"])
def test_each_kind_of_report_fits_a_phone(visit, kind):
    page = visit(released(kind), viewport={"width": 390, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    too_wide = "tables => tables.filter(table => table.scrollWidth > table.clientWidth).length"
    assert page.locator(".plain").evaluate_all(too_wide) == 0


def test_a_long_prompt_is_printed_whole(visit):
    run = released("generation")
    prompt = "\n".join(f"line{number}" for number in range(30))
    answers = tuple(replace(each, prompt_text=prompt) for each in run.transcript.answers)
    page = visit(type(run)(run.prefill, run.decode, replace(run.transcript, answers=answers)))
    is_cut = "prompt => prompt.scrollHeight > prompt.clientHeight"
    assert page.locator(".prompt div").first.evaluate(is_cut)
    page.emulate_media(media="print")
    assert not page.locator(".prompt div").first.evaluate(is_cut)


def test_the_filter_takes_a_findings_code_and_a_folded_name(visit):
    page = visit(handmade.outlier())
    page.fill("#layer-table-filter", "outlier-range")
    assert listed(page) == ["stem:conv2d#0", "block.0.conv:conv2d#0"]
    page.fill("#layer-table-filter", "block.*.conv")
    assert listed(page) == ["block.0.conv:conv2d#0", "block.1.conv:conv2d#0"]
    page.fill("#layer-table-filter", "(transpose")
    assert listed(page) == ["(transpose)#0"]
