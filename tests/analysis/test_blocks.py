"""Repeated blocks read as one, in any model."""

from functools import cache

import ipywidgets as widgets
import pytest
from explorers import App
from models import randn
from torch import nn

import etprof
from etprof.analysis.blocks import Blocks
from etprof.records.graph import Call
from etprof.views import rows
from etprof.views.charts import blocks

DEPTH = 6


def blocks_of(*layers):
    return Blocks(Call(layer, *layer.split(":"), node="") for layer in layers)


def test_siblings_that_do_much_the_same_are_blocks_at_any_depth():
    parts = ["a:conv2d", "b:conv2d", ":add"]
    layers = [
        f"s.{i}.{j}.{part}".replace(".:", ":") for i in (0, 1) for j in (0, 10) for part in parts
    ]
    found = blocks_of(*layers, "s.1.0.shortcut:conv2d", "s.2.pool:mean")
    assert found.fold("s.1.10.a:conv2d#0") == "s.*.*.a:conv2d#0"
    assert found.fold("s.1.0.shortcut") == "s.*.*.shortcut" and found.holding("s.1.0.a") == "s.1"
    assert found.fold("s.2.pool") == "s.2.pool" and not found.holding("s.2.pool")


def test_the_parts_of_a_sequential_are_no_blocks():
    found = blocks_of("mlp.0:linear", "mlp.1:relu", "mlp.2:linear", "only.0.a:linear")
    assert found.most_repeats == 0 and found.fold("mlp.2") == "mlp.2"


@cache
def stack():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.up, self.down = nn.Linear(32, 64), nn.Linear(64, 32)

        def forward(self, x):
            return x + self.down(self.up(x))

    model = nn.Sequential()
    model.layers = nn.Sequential(*(Block() for _ in range(DEPTH)))
    model.head = nn.Linear(32, 4)
    return etprof.profile(model.eval(), randn(8, 32), recipe="int8-dynamic", runs=3)


def test_folding_sums_the_blocks_and_loses_nothing():
    profile = stack()
    folded, layers = profile.by_module(fold=True).set_index("module"), profile.layers
    ups = layers[layers["module"].str.endswith(".up") & layers["kind"].eq("layer")]
    up = folded.loc["layers.*.up"]
    assert (up["layers"], up["macs"]) == (DEPTH, DEPTH * 8 * 32 * 64)
    assert up["local_sqnr_db"] == ups["local_sqnr_db"].min()
    assert folded["et_ms"].sum() == pytest.approx(layers["et_ms"].sum())
    assert {"layers.*", "head"} < set(profile.by_module(2, fold=True)["module"]) | {""}


def test_the_error_plot_has_a_point_for_each_block_and_a_line_for_each_kind():
    profile = stack()
    chart = blocks.error(profile, rows.of(profile), fold=True)
    layers = profile.layers.set_index("layer")
    assert [name for _, name in chart.x.ticks] == [*(f"layers.{n}" for n in range(DEPTH)), "head"]
    lines = {chart.legend[line.colour]: [y for _, y in line.points] for line in chart.lines}
    ends = [*(f"layers.{n}:add#0" for n in range(DEPTH)), "head:linear#0"]
    assert lines["SQNR so far"] == layers.loc[ends, "sqnr_db"].tolist()
    downs = [f"layers.{n}.down:linear#0" for n in range(DEPTH)]
    assert lines["down"] == layers.loc[downs, "local_sqnr_db"].tolist()


def test_the_report_and_the_explorer_fold_many_blocks_by_themselves(tmp_path):
    profile = stack()
    assert "with all blocks summed" in profile.to_html(tmp_path / "report.html").read_text()
    app = App(profile.explore(), "Latency")
    app.search("up linear")
    assert app.names() == [f"layers.*.up:linear#0 ({DEPTH}) ▸"]
    app.click("layers.*.up")
    first = app.names()[0]
    assert first in [f"layers.{n}.up:linear#0" for n in range(DEPTH)]
    app.click(first)
    assert f"<h3>{first}</h3>" in app.detail()
    app.controls(widgets.Checkbox)[0].value = False
    assert "*" not in app.names()[0]
