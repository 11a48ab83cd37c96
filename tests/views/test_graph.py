import itertools
from dataclasses import replace
from pathlib import Path

import handmade
import models
import networkx as nx
import pytest
import torch
from explorers import App
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch import nn

import etprof
from etprof import EtprofError, Profile
from etprof.analysis.tables import Tables
from etprof.views import rows
from etprof.views.graph.layout import Arrow, Rectangle
from etprof.views.graph.levels import Graph, Level


def graph_of(tables):
    return Graph(tables, rows.of(tables))


def arrows(level, name=lambda part: part.name):
    """By the names of the boxes that it runs between on the page, whether each arrow is dashed."""
    places = [(name(box.part), place) for box, place in level.boxes] + level.ports

    def at(x, y):
        def distance(place):
            across = max(place.x - x, x - place.x - place.width, 0)
            return across + max(place.y - y, y - place.y - place.height, 0)

        return min(places, key=lambda each: distance(each[1]))[0]

    return {(at(*arrow.curve[0]), at(*arrow.head[0])): dashed for arrow, dashed in level.arrows}


class Skipping(nn.Module):
    """The input skips to the add, and the group norm falls out of the delegate."""

    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.Conv2d(4, 4, 1), nn.ReLU(), nn.Conv2d(4, 4, 1))
        self.drop, self.norm, self.last = nn.Dropout(), nn.GroupNorm(2, 4), nn.Conv2d(4, 4, 1)

    def forward(self, x):
        return self.last(self.norm(self.drop(self.first(x)))) + x


@pytest.fixture(scope="module")
def skipping():
    return etprof.profile(Skipping().eval(), torch.randn(1, 4, 16, 16), runs=3, errors=False)


def test_arrows_follow_the_data_and_are_dashed_at_a_partitions_edge(skipping):
    graph = graph_of(skipping)
    level = graph.level(graph.whole)
    assert arrows(level) == {
        ("input", "first"): False,
        ("first", "norm:group_norm#0"): True,
        ("norm:group_norm#0", "last:conv2d#0"): True,
        ("last:conv2d#0", ":add#0"): False,
        ("input", ":add#0"): False,
    }
    assert [title for title, _ in level.frames] == ["XNNPACK 1", "XNNPACK 2"]
    assert arrows(graph.level(graph.find("first"))) == {
        ("input", "first.0:conv2d#0"): False,
        ("first.0:conv2d#0", "first.2:conv2d#0"): False,
        ("first.2:conv2d#0", "to norm:group_norm#0"): True,
    }


def test_a_conversion_is_on_the_side_of_the_layer_where_it_runs(skipping):
    graph = graph_of(skipping)
    (first, _), (second, _) = graph.level(graph.find("first")).boxes
    assert first.above.startswith("+ transpose") and not first.below
    assert second.below.startswith("+ transpose") and not second.above


def test_a_source_is_the_users_own_line_and_never_torchs(skipping):
    sources = skipping.layers.set_index("layer")["source"]
    file, _, text = sources["last:conv2d#0"].split(":")
    assert file == "test_graph.py"
    assert text == " return self.last(self.norm(self.drop(self.first(x)))) + x"
    assert not any("conv.py" in source for source in models.convnet_profile().layers["source"])


def test_a_profile_without_errors_says_that_none_were_asked_for(skipping):
    app = App(skipping.explore(), "Error")
    assert "made with errors=False" in app.html()
    app.send("layer", list(skipping.layers["layer"]).index("last:conv2d#0"))
    assert "made with errors=False" in app.detail() and "float model" not in app.detail()


def test_keys_and_values_reach_the_attention_through_the_cache():
    saved = Path(__file__).parents[1] / "released/version-1/generation.json"
    graph = graph_of(etprof.load(saved).decode)
    attention = "transformer.h.0.attn"
    flows = nx.DiGraph(list(arrows(graph.level(graph.find(attention)))))
    for number in (0, 1):
        assert flows.has_edge(f"{attention}:update_cache#{number}", f"{attention}:custom_sdpa#0")
    assert "input" not in flows  # its views take only a size from the input
    assert [name for name in flows if not flows.out_degree(name)] == ["to transformer.h.0:add#0"]


def test_a_tensor_that_many_boxes_read_has_an_arrow_to_each():
    graph = graph_of(Tables(handmade.fan()))
    level = graph.level(graph.find("wide"))
    branches = [f"wide.branch{number}:conv2d#0" for number in range(12)]
    arriving = {("from stem:conv2d#0", name) for name in branches}
    leaving = {(name, "to head:conv2d#0") for name in branches}
    assert set(arrows(level)) == arriving | leaving
    assert level.costliest.part.name == branches[-1]


def test_thirty_blocks_are_one_box_with_their_time():
    tables = Tables(handmade.transformer())
    graph = graph_of(tables)
    boxes = [box for box, _ in graph.level(graph.whole).boxes]
    assert [box.label for box in boxes] == ["stem:conv2d#0", "layers.* ×30", "head:conv2d#0"]
    assert sum(range(2, 992)) == 491_535 and boxes[1].texts["time"].startswith("492 s")
    assert len(graph.find("layers").parts) == 30


def test_a_finding_marks_its_layers_and_the_boxes_around_them():
    graph = graph_of(Tables(handmade.outlier()))
    marks = {box.part.name: box.severity for box, _ in graph.level(graph.whole).boxes}
    assert marks == {"stem:conv2d#0": "error", "block": "error", "head:conv2d#0": ""}


@st.composite
def tangles(draw):
    """Modules in any order, so that some are entered twice, and each layer reads earlier ones."""
    outer = st.sampled_from(["", "a.", "a.0.", "a.1.", "a.1.b.", "c."])
    modules = [
        f"{each}m{n}" for n, each in enumerate(draw(st.lists(outer, min_size=1, max_size=60)))
    ]
    measurement = handmade.chain(modules)
    calls = list(measurement.calls)
    for place in range(1, len(modules)):
        read = draw(st.sets(st.integers(max(place - 5, 0), place - 1), max_size=2))
        calls[place] = replace(calls[place], inputs=tuple(calls[each].id for each in read))
    return replace(measurement, calls=tuple(calls))


@settings(max_examples=25, phases=[Phase.generate])
@given(tangles())
def test_every_layer_is_in_one_box_and_no_level_has_an_overlap_or_a_cycle(measurement):
    graph = graph_of(Tables(measurement))
    leaves = []
    for group in graph.whole.groups():
        level = graph.level(group)
        leaves += [box.part.name for box, _ in level.boxes if not box.part.parts]
        places = [place for _, place in level.boxes + level.ports]
        for one, other in itertools.combinations(places, 2):
            is_beside = one.x + one.width <= other.x or other.x + other.width <= one.x
            assert is_beside or one.y + one.height <= other.y or other.y + other.height <= one.y
        assert nx.is_directed_acyclic_graph(nx.DiGraph(list(arrows(level, name=id))))
    assert sorted(leaves) == sorted(call.id for call in measurement.calls[:-1])


def test_a_flat_model_of_a_thousand_layers_has_short_levels():
    graph = graph_of(Tables(handmade.chain([f"layer{n}" for n in range(1000)])))
    assert max(len(group.parts) for group in graph.whole.groups()) <= 40


@pytest.mark.parametrize("case", handmade.CASES)
@pytest.mark.parametrize("by", ["time", "error", "backend"])
def test_the_plot_shows_the_layers_or_why_not(case, by):
    profile = Profile(handmade.CASES[case]())
    texts = " ".join(text.get_text() for text in profile.plot.graph(by=by).axes[0].texts)
    assert ("conv2d#0" if profile.calls else "There is no graph") in texts


def test_the_plot_refuses_what_it_does_not_know():
    plot = Profile(handmade.chain()).plot
    with pytest.raises(EtprofError, match="no module 'blok'"):
        plot.graph("blok")
    with pytest.raises(EtprofError, match="by is 'speed'"):
        plot.graph(by="speed")


def test_the_graph_of_an_estimate_says_that_it_is_one(tmp_path):
    page = Profile(handmade.estimated()).to_html(tmp_path / "report.html").read_text()
    graph = page[page.index('<h2 id="graph">') : page.index('<h2 id="latency">')]
    assert "estimates by Vela, not measurements" in graph


def test_a_frames_title_moves_out_of_an_arrows_way():
    arrow = Arrow([(20, 0), (20, 30), (20, 60), (20, 90)], [])
    level = Level(None, 0, 0, [], [], [(arrow, False)], [])
    assert level.title_side("XNNPACK 1", Rectangle(0, 40, 200, 80)) == "right"
    assert level.title_side("XNNPACK 1", Rectangle(30, 40, 200, 80)) == "left"
