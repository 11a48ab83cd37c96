import handmade
import pytest

from etprof.results.profile import Profile

pytestmark = pytest.mark.slow


@pytest.fixture
def visit(browser, tmp_path):
    """Opens a report. The test fails on a logged error, a dialog or a request."""
    trouble = []

    def opened(measurement, **options):
        address = Profile(measurement).to_html(tmp_path / "report.html").as_uri()
        page = browser.new_page(**options)
        page.on("console", lambda message: message.type == "error" and trouble.append(message.text))
        page.on("pageerror", lambda error: trouble.append(error))
        page.on("dialog", lambda dialog: (trouble.append(dialog.message), dialog.dismiss()))
        page.on("request", lambda request: request.url != address and trouble.append(request.url))
        page.goto(address)
        return page

    yield opened
    for context in browser.contexts:
        context.close()
    assert not trouble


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
