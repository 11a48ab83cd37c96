import handmade
import ipywidgets as widgets
import numpy as np
import pytest

from etprof import EtprofError
from etprof.analysis.tables import Tables
from etprof.views import explorer, rows
from etprof.views.charts import tensors
from etprof.views.explorer import detail

VALUES = np.arange(1.0, 25).reshape(1, 3, 2, 4)


def missing(layer):
    raise EtprofError("Reading the layer's tensors", "the file is gone")


class App:
    """Drives one tab of the explorer through its widgets."""

    def __init__(self, measurement, tab="Latency", tensors=missing):
        _, bar, body, _, self.picker = explorer.explore(Tables(measurement), tensors).children
        self.tab, side = body.children
        self.detail = side.children[1]
        next(button for button in bar.children if button.description == tab).click()

    def shown(self, kind, under=None):
        for child in getattr(under or self.tab, "children", ()):
            if child.layout.display != "none":
                yield from [child] if isinstance(child, kind) else self.shown(kind, child)

    def names(self):
        found = (button.description for button in self.shown(widgets.Button))
        return [name for name in found if name not in ("← Back", "Previous", "Next")]

    def click(self, start):
        next(
            button for button in self.shown(widgets.Button) if button.description.startswith(start)
        ).click()

    def choose(self, description, label):
        next(
            each for each in self.shown(widgets.Dropdown) if each.description == description
        ).label = label

    def search(self, words):
        next(self.shown(widgets.Text)).value = words


def test_it_drills_from_a_module_to_its_layers_and_back():
    app = App(handmade.chain())
    app.choose("Group by", "Module")
    app.click("block")
    assert app.names() == ["block.0  (2) ▸", "block.1.conv:conv2d#0"]
    app.click("block.0")
    assert app.names() == ["block.0.norm:layer_norm#0", "block.0.conv:conv2d#0"]
    app.click("← Back")
    assert app.names()[0] == "block.0  (2) ▸"


def test_a_search_narrows_a_group_only_while_it_lasts():
    app = App(handmade.chain())
    app.search("BLOCK")
    app.choose("Group by", "Operator")
    app.click("conv2d")
    assert len(app.names()) == 2
    app.search("")
    assert len(app.names()) == 4
    app.search("absent")
    assert any("Nothing in conv2d matches" in panel.value for panel in app.shown(widgets.HTML))


def test_it_sorts_and_pages():
    app = App(handmade.chain([f"m{number}" for number in range(25)]), "Error")
    assert app.names()[0] == "m24:conv2d#0"
    app.choose("Sort by", "Run order")
    app.click("Next")
    assert app.names() == [f"m{number}:conv2d#0" for number in range(10, 20)]


def test_back_returns_to_the_page_that_was_left():
    app = App(handmade.chain([f"m{number}.{part}" for number in range(25) for part in "ab"]))
    app.choose("Group by", "Module")
    app.click("Next")
    second_page = app.names()
    app.click(second_page[3])
    app.click("← Back")
    assert app.names() == second_page


def test_a_finding_shows_on_every_layer_that_it_names():
    app = App(handmade.outlier(), "Error")
    marks = [each.value for each in app.shown(widgets.HTML) if 'class="mark error"' in each.value]
    assert len(marks) == 2
    for layer in ("stem", "block.0.conv"):
        app.click(layer)
        assert "outlier-range" in app.detail.value and "channel 3" in app.detail.value
        assert "keep_float" in app.detail.value


def test_a_picked_layer_shows_its_tensors_or_why_not():
    with_tensors, without = (
        App(handmade.chain(), tensors=lambda layer: (VALUES, VALUES + 1)),
        App(handmade.chain()),
    )
    for app in (with_tensors, without):
        app.click("head")
    assert "The worst is channel 0" in with_tensors.detail.value
    assert "the file is gone" in without.detail.value


@pytest.mark.parametrize("case", handmade.CASES)
def test_every_row_of_every_kind_has_a_detail(case):
    tables = Tables(handmade.CASES[case]())
    for tab in ("Overview", "Graph", "Latency", "Error", "Timeline"):
        assert list(App(tables.measurement, tab).shown(widgets.HTML))
    for row in rows.of(tables):
        panel = detail.render(tables, row, missing)
        assert "Kernels" in panel and "<img" not in panel


def test_a_backends_own_columns_are_in_the_detail():
    app = App(handmade.estimated())
    app.click("head")
    assert all(part in app.detail.value for part in ("SRAM", "3.00 KiB", "ExecuTorch (estimate)"))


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
