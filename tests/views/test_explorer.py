import handmade
import numpy as np
import pytest
from explorers import App

from etprof import EtprofError
from etprof.analysis.tables import Tables
from etprof.views import explorer, rows
from etprof.views.charts import tensors
from etprof.views.explorer import detail

VALUES = np.arange(1.0, 25).reshape(1, 3, 2, 4)


def missing(layer):
    raise EtprofError("Reading the layer's tensors", "the file is gone")


def opened(measurement, tab="Latency", tensors=missing):
    return App(explorer.explore(Tables(measurement), tensors), tab)


def test_it_drills_from_a_module_to_its_layers_and_back():
    app = opened(handmade.chain())
    app.choose("Group by", "Module")
    app.click("block")
    assert app.names() == ["block.0 (2) ▸", "block.1.conv:conv2d#0"]
    app.click("block.0")
    assert app.names() == ["block.0.norm:layer_norm#0", "block.0.conv:conv2d#0"]
    app.press("← Back")
    assert app.names()[0] == "block.0 (2) ▸"


def test_a_search_narrows_a_group_only_while_it_lasts():
    app = opened(handmade.chain())
    app.search("BLOCK")
    app.choose("Group by", "Operator")
    app.click("conv2d")
    assert len(app.names()) == 2
    app.search("")
    assert len(app.names()) == 4
    app.search("absent")
    assert "Nothing in conv2d matches" in app.html()


def test_it_sorts_and_pages():
    app = opened(handmade.chain([f"m{number}" for number in range(25)]), "Error")
    assert app.names()[0] == "m24:conv2d#0"
    app.choose("Sort by", "Run order")
    app.press("Next")
    assert app.names() == [f"m{number}:conv2d#0" for number in range(10, 20)]


def test_back_returns_to_the_page_that_was_left():
    app = opened(handmade.chain([f"m{number}.{part}" for number in range(25) for part in "ab"]))
    app.choose("Group by", "Module")
    app.press("Next")
    second_page = app.names()
    app.click(second_page[3])
    app.press("← Back")
    assert app.names() == second_page


def test_a_finding_shows_on_every_layer_that_it_names():
    app = opened(handmade.outlier(), "Error")
    assert app.html().count('class="mark error"') == 2
    for layer in ("stem", "block.0.conv"):
        app.click(layer)
        assert "outlier-range" in app.detail() and "channel 3" in app.detail()
        assert "keep_float" in app.detail()


def test_a_picked_layer_shows_its_tensors_or_why_not():
    with_tensors, without = (
        opened(handmade.chain(), tensors=lambda layer: (VALUES, VALUES + 1)),
        opened(handmade.chain()),
    )
    for app in (with_tensors, without):
        app.click("head")
    assert "The worst is channel 0" in with_tensors.detail()
    assert "the file is gone" in without.detail()


@pytest.mark.parametrize("case", handmade.CASES)
def test_every_row_of_every_kind_has_a_detail(case):
    tables = Tables(handmade.CASES[case]())
    app = opened(tables.measurement)
    for tab in ("Overview", "Graph", "Latency", "Error", "Timeline"):
        app.press(tab)
        assert app.html()
    for row in rows.of(tables):
        panel = detail.render(tables, row, missing)
        assert "Kernels" in panel and "<img" not in panel


def test_a_backends_own_columns_are_in_the_detail():
    app = opened(handmade.estimated())
    app.click("head")
    assert all(part in app.detail() for part in ("SRAM", "3.00 KiB", "ExecuTorch (estimate)"))


@pytest.mark.parametrize(
    "values",
    [
        np.zeros((2, 2)),
        np.array(3),
        np.ones((2, 3), bool),
        np.full((2, 2), np.nan),
        np.zeros((0, 4)),
    ],
)
def test_odd_tensors_are_drawn_or_explained(values):
    for chart in (tensors.histograms(values, values), tensors.channels(values, values, "add")):
        assert chart.why or (chart.x.high > chart.x.low and (chart.lines or chart.dots))


def test_the_search_takes_a_findings_code_and_a_folded_name():
    app = opened(handmade.outlier())
    app.search("outlier-range")
    assert sorted(app.names()) == ["block.0.conv:conv2d#0", "stem:conv2d#0"]
    app = opened(handmade.transformer(2))
    app.search("layers.*.norm")
    assert sorted(app.names()) == [f"layers.{block}.norm:layer_norm#0" for block in range(2)]
