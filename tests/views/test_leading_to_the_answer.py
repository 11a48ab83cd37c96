"""What a screen must say, so that a reader is led to the right layer."""

import itertools
import json
import math
from dataclasses import replace

import frozen
import handmade
import pytest

import etprof
from etprof import Comparison, Profile
from etprof.records.measurement import Event
from etprof.records.recipe import Recipe
from etprof.views import grids, rows, verdict
from etprof.views.charts import accuracy, footprint, shapes
from etprof.views.comparison import charts, history
from etprof.views.wording import show


@pytest.mark.parametrize(
    ("ms", "text"),
    [
        (2810, "2.81 s"),
        (999.7, "1.00 s"),
        (0.25, "0.250 ms"),
        (0.05, "50.0 µs"),
        (969e-6, "969 ns"),
    ],
)
def test_a_time_has_a_unit_that_fits(ms, text):
    assert show("et_ms", ms) == text


def test_throughput_is_a_matrix_layers_macs_over_its_time():
    layers = Profile(handmade.chain()).layers.set_index("layer")["gmacs_per_s"]
    assert layers["block.0.conv:conv2d#0"] == pytest.approx(1e3 / 2e-3 / 1e9)
    assert math.isnan(layers["block.0.norm:layer_norm#0"])


@pytest.mark.parametrize(("sqnr", "grade"), [(35, "good"), (25, "fair"), (17, "poor")])
def test_the_verdict_spells_out_sqnr_and_grades_it(sqnr, grade):
    measurement = handmade.chain()
    metrics = {"sqnr_db": sqnr, "top1_agreement": 0.75, "samples": 4}
    output = replace(measurement.outputs[0], metrics=metrics, class_scores=True)
    profile = Profile(replace(measurement, outputs=(output,)))
    sentence = verdict.sentences(profile, rows.of(profile))["Accuracy"]
    assert "signal-to-quantization-noise ratio" in sentence and f"is {grade}" in sentence
    assert "Top-1 agreement is 75.0% on 4 samples" in sentence


def test_the_error_chart_labels_the_culprit_and_is_level_between_layers():
    profile = Profile(handmade.outlier())
    chart = accuracy.error(profile, rows.of(profile))
    assert [dot.tag for dot in chart.dots if dot.tag] == ["block.0.conv:conv2d#0"]  # not the head
    points = chart.lines[0].points
    assert all(a[0] == b[0] or a[1] == b[1] for a, b in itertools.pairwise(points))


@pytest.mark.parametrize("kind", ["int8", "tune", "ethos-u", "dump"])
def test_a_findings_layers_hold_every_layer_in_its_message(kind):
    profile = etprof.load(frozen.FOLDER / "version-1" / f"{kind}.json")
    for finding in profile.findings.itertuples():
        words = {word.strip(".,") for word in finding.message.split()}
        assert words & set(profile.layers["layer"]) <= set(finding.layers)


def test_a_modules_bare_name_always_means_all_of_it():
    table = rows.of(Profile(handmade.chain(["net", "net.a", "net.b", "head"])))
    times = {row.name: row.time for row in rows.grouped(table, "module", 2)}
    assert "net" not in times and times["net (own layers)"] == 1 and times["head"] == 4


def test_runs_that_were_held_up_do_not_become_unaccounted_time():
    """Each run loses 20 ms, at another kernel."""
    measurement = handmade.chain()
    trace, runs = measurement.trace, range(5)
    events = [
        replace(each, durations=tuple(each.durations[1] + 20 * (run == n) for run in runs))
        for n, each in enumerate(trace.events)
    ]
    trace = replace(trace, events=tuple(events), totals=(36.0,) * 5)
    profile = Profile(replace(measurement, trace=trace, timings={}))
    assert profile.layers.set_index("layer")["et_ms"]["(unaccounted)"] == pytest.approx(0.5)
    assert "fallback" in set(profile.findings["code"])
    assert profile.summary["et_ms"] == pytest.approx(36)
    assert any("interrupted" in note and "56%" in note for note in profile.notes)


def test_a_program_alone_says_what_was_not_measured_and_counts_its_scratch(tmp_path):
    measurement = handmade.never_run()
    method = measurement.method
    steps = tuple(replace(step, scratch_bytes=1024) for step in method.instructions)
    program = replace(measurement.program, methods=(replace(method, instructions=steps),))
    profile = Profile(replace(measurement, program=program))
    page = profile.to_html(tmp_path / "report.html").read_text()
    assert "speed and accuracy were not measured" in page and "No rule found" not in page
    assert profile.summary["ram_bytes"] == 2048 + 1024 and "Total RAM" in page
    assert rows.of(profile)[0].time_text("ms") == "unknown"


def test_kernels_of_one_name_are_told_apart():
    dump = handmade.dump()
    events = tuple(Event(n, "native_call_convolution.out", handmade.runs(100)) for n in (3, 5))
    names = [
        row.name
        for row in rows.of(Profile(replace(dump, trace=replace(dump.trace, events=events))))
    ]
    assert names[:2] == [f"native_call_convolution.out at {n}" for n in (3, 5)]


def test_sram_comes_early_and_its_chart_shows_the_peak_over_the_budget():
    measurement = handmade.estimated()
    facts = {"sram_peak_bytes": 4096, "sram_budget": 3500}  # every layer's bar is 3072
    profile = Profile(replace(measurement, facts=facts))
    assert "SRAM" in [column.heading for column in grids.layers(profile).columns[:5]]
    chart = footprint.memory(profile)
    peak, budget = (line.points[0][1] for line in chart.lines)
    assert max(box.height for box in chart.boxes) < budget < peak < chart.y.high
    assert "head:conv2d#0" in [name for _, name in chart.x.ticks]


def test_the_tags_of_neighbouring_dots_do_not_overlap():
    places = [(10, 20), (12, 20), (14, 21), (80, 20), (10, 70)]
    dots = [shapes.Dot("local", x, y, tag=f"block.{x}.{y}:linear#0") for x, y in places]
    chart = shapes.Chart(x=shapes.axis("", 0, 100), y=shapes.axis("", 0, 100), dots=dots)
    assert [chart.tag_line(dot) for dot in dots] == [1, 2, 0, 0, 0]


@pytest.mark.parametrize("x, height", [(10, 44), (45, 50), (90, 46), (32, 50)])
def test_a_long_tag_is_written_below_the_dots_that_it_would_cover(x, height):
    places = [(15, 47), (20, 44), (25, 10), (40, 38), (80, 46), (95, 42)]
    others = [shapes.Dot("drift", *place) for place in places]
    tagged = shapes.Dot("drift", x, 50, tag="encoder.layer.0.output:linear#0")
    chart = shapes.Chart(
        x=shapes.axis("", 0, 100), y=shapes.axis("", 0, 100), dots=[*others, tagged]
    )
    assert chart.tag_height(tagged) == height


def test_the_chosen_trial_counts_modules_and_layers_apart():
    measurement = handmade.tuned()
    chosen = replace(measurement.trials[1], keep_float=("stem", "head:linear#0"))
    chart = accuracy.tradeoff(Profile(replace(measurement, trials=(chosen,))))
    assert [dot.tag for dot in chart.dots if dot.tag] == ["1 module and 1 layer in float"]


def test_estimates_for_several_npus_share_a_scale():
    variants = {
        name: Profile(replace(handmade.estimated(hz), recipe=Recipe("int8", name)))
        for name, hz in (("ethos-u55-128", 1e6), ("ethos-u85-256", 2e6))
    }
    [panel] = charts.tradeoff(Comparison(variants)).charts
    assert sorted(dot.x for dot in panel.dots) == [6.25, 12.5]


def test_findings_lead_every_view_of_a_comparison():
    comparison = Comparison({"a": Profile(handmade.chain()), "b": Profile(handmade.outlier())})
    for view in (repr(comparison), comparison._repr_html_(), comparison.to_markdown()):
        assert view.index("outlier-range") < view.index("Variant")


def test_a_history_names_the_layer_and_plots_each_figure_that_it_reports(tmp_path):
    for name, measurement in (("1", handmade.chain()), ("2", handmade.outlier())):
        Profile(measurement).save(tmp_path / f"{name}.json")
    found = etprof.history(tmp_path)
    chart = history.chart(found.table)
    assert "block.0.conv:conv2d#0" in repr(found) and "block.0.conv:conv2d#0" in chart.caption
    assert "Arena (KiB)" in [panel.y.label for panel in chart.charts]


def test_an_empty_export_says_so(tmp_path):
    profile = Profile(handmade.never_run())
    with pytest.warns(UserWarning, match="trace is empty. The program was not run"):
        profile.to_chrome_trace(tmp_path / "trace.json")
    with pytest.warns(UserWarning, match="'trials' is empty"):
        profile.to_csv(tmp_path / "trials.csv", "trials")


def test_an_estimates_trace_keeps_pytorch_off_its_axis(tmp_path):
    trace = Profile(handmade.estimated()).to_chrome_trace(tmp_path / "trace.json")
    assert {event["pid"] for event in json.loads(trace.read_text())["traceEvents"]} == {1}
