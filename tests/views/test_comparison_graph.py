"""Two builds on one graph. In `handmade.chain`, the five layers take 1 to 5 ms."""

from dataclasses import replace

import handmade
import pytest
import torch
from torch import nn

import etprof
from etprof import Comparison, Profile
from etprof.views.charts.shapes import paint
from etprof.views.comparison import content, graph
from etprof.views.wording import show

RED, BLUE = paint("local"), paint("delegate")


def page_values(before, after):
    comparison = Comparison({"before": Profile(before), "after": Profile(after)})
    return graph.for_page(comparison, "after", content.differences(comparison, "after"), "layers")


def boxes(before, after):
    levels = page_values(before, after)["levels"]
    return {box.part.name: box for level in levels for box, _ in level.boxes}


def retimed(**times):
    """`chain`, with other times for the layers whose id starts with these words."""
    measurement = handmade.chain()
    transpose, *events = measurement.trace.events
    for word, time in times.items():
        events = [
            replace(event, durations=handmade.runs(time)) if event.call.startswith(word) else event
            for event in events
        ]
    return replace(measurement, trace=replace(measurement.trace, events=(transpose, *events)))


def test_a_slower_box_is_red_a_faster_one_blue_and_an_unchanged_one_clear():
    found = boxes(handmade.chain(), retimed(block=1, head=7))
    assert found["block"].texts["time"] == "−6.00 ms · 9.00 ms → 3.00 ms"
    assert found["head:conv2d#0"].texts["time"] == "+2.00 ms · 5.00 ms → 7.00 ms"
    assert found["block"].fills["time"].startswith(BLUE)
    assert found["head:conv2d#0"].fills["time"].startswith(RED)
    assert found["stem:conv2d#0"].fills["time"].endswith("00")


def test_a_layer_that_improved_does_not_hide_one_that_was_ruined():
    block = boxes(handmade.chain(), handmade.outlier())["block"]
    assert block.texts["error"] == "local 42.0 dB → 12.0 dB"
    assert block.fills["error"].startswith(RED)


def test_layers_that_only_the_first_variant_fused_are_one_box_with_their_whole_time():
    model = nn.Sequential(nn.Conv2d(4, 4, 3), nn.ReLU(), nn.Conv2d(4, 4, 1)).eval()
    recipes = {"fused": "fp32", "apart": etprof.Recipe("fp32", backend="portable")}
    compared = etprof.compare(
        model, torch.randn(1, 4, 16, 16), recipes=recipes, runs=3, errors=False
    )
    fused, apart = compared["fused"], compared["apart"]
    found = boxes(fused.measurement, apart.measurement)
    assert list(found) == ["0:conv2d#0", "2:conv2d#0"]
    times = apart.layers.set_index("layer")["et_ms"]
    both = times["0:conv2d#0"] + times["1:relu#0"]
    assert found["0:conv2d#0"].texts["time"].endswith(f"→ {show('ms', both)}")


def test_times_of_different_clocks_are_not_subtracted():
    before, after = handmade.chain(), handmade.estimated()
    texts = {box.texts["time"] for box in boxes(before, after).values()}
    assert texts == {"change in time unknown"}
    assert page_values(before, after)["first"] == "error"


def test_a_layer_that_the_model_lost_is_counted_in_the_caption():
    shorter = handmade.chain(handmade.MODULES[:-1])
    assert "the time changed by −5.00 ms" in page_values(handmade.chain(), shorter)["caption"]


@pytest.mark.parametrize("case", handmade.CASES)
def test_every_kind_of_profile_is_drawn_or_explained_on_either_side(case):
    other = handmade.CASES[case]()
    assert page_values(other, handmade.chain())["levels"]
    assert bool(page_values(handmade.chain(), other)["why"]) == (not other.calls)
