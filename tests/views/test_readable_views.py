"""Views that a new user must be able to read without the manual."""

import csv
import re
from dataclasses import replace

import frozen
import handmade
import pytest
from language_models import with_kl

import etprof
from etprof import Comparison, Profile
from etprof.analysis import operators
from etprof.delegates.xnnpack import names
from etprof.records.measurement import Event
from etprof.views import report, rows
from etprof.views.comparison import charts, content
from etprof.views.generation import report as generation_report

RELEASED = frozen.FOLDER / "version-1"


@pytest.fixture(scope="module")
def generation():
    return etprof.load(RELEASED / "generation.json")


def with_answer(run, **changes):
    answers = tuple(replace(answer, **changes) for answer in run.transcript.answers)
    return type(run)(run.prefill, run.decode, replace(run.transcript, answers=answers))


def test_history_follows_a_language_models_kl_under_its_labels(generation, tmp_path):
    for number, kl in enumerate([0.01, 0.011, 0.2, 0.02]):
        with_kl(generation, kl).save(tmp_path / f"{number}.json", label=f"v{number}")
    history = etprof.history(tmp_path)
    assert list(history.table["label"]) == ["v0", "v1", "v2", "v3"]
    assert list(history.table["kl"]) == pytest.approx([0.01, 0.011, 0.2, 0.02])
    assert list(history.table["worse"]) == [(), (), ("kl",), ()]
    assert list(history.table["better"]) == [(), (), (), ("kl",)]
    assert "v2: worse: KL divergence" in repr(history)
    assert "KL (nats per token)" in [ax.get_ylabel() for ax in history.plot().axes]


def test_a_comparison_saves_its_label_on_every_variant(tmp_path):
    comparison = Comparison({"a": Profile(handmade.chain()), "b": Profile(handmade.tuned())})
    comparison.save(tmp_path / "both.json", label="v7")
    assert list(etprof.history(tmp_path).table["label"]) == ["v7", "v7"]
    assert "label" not in comparison["a"].environment


def test_a_failed_sram_gate_names_the_layer_at_the_peak():
    def needing(size):
        measurement = handmade.estimated()
        events = list(measurement.trace.events)
        events[2] = replace(events[2], details={"sram_bytes": float(size)})
        trace = replace(measurement.trace, events=tuple(events))
        return Profile(replace(measurement, trace=trace, facts={"sram_peak_bytes": size}))

    text = repr(etprof.check(needing(8192), needing(4096), max_sram_growth=5))
    assert "block.0.conv:conv2d#0: 8.00 KiB is in use" in text and "stem" not in text


def test_every_xnnpack_kernel_that_computes_has_a_category():
    assert {operators.category(name) for name in names.MATRIX_FAMILIES} == {"matrix"}
    others = {name for name in names.FAMILIES if operators.category(name) == "other"}
    assert others == {"convert", names.PACK}


def nine_additions():
    dump = handmade.dump()
    events = tuple(Event(n, "native_call_add.out", handmade.runs(40), 40 * n) for n in range(9))
    return Profile(replace(dump, trace=replace(dump.trace, events=events)))


def test_kernels_that_share_a_row_are_counted():
    profile = nine_additions()
    folded = rows.grouped(rows.folded(rows.of(profile), profile.blocks), "layer")
    assert folded[0].name == "native_call_add.out ×9"
    assert "add ×9 spent 90%" in " ".join(profile.findings["message"])


def test_a_dumps_csv_names_its_kernels(tmp_path):
    with Profile(handmade.dump()).to_csv(tmp_path / "layers.csv").open() as file:
        kernels = [row["kernel"] for row in csv.DictReader(file)]
    assert kernels == ["native_call_add.out", "native_call_mul.out", ""]


def test_variants_at_one_point_all_show():
    comparison = Comparison({name: Profile(handmade.chain()) for name in "abc"})
    dots = charts.tradeoff(comparison).charts[0].dots
    assert [dot.hollow for dot in dots] == [False, True, True]
    assert dots[0].scale < dots[1].scale < dots[2].scale
    assert [dot.tag for dot in dots] == ["", "", "1,2,3"]


def test_language_models_are_compared_by_kl_with_blocks_folded(generation):
    comparison = Comparison({"a": with_kl(generation, 0.01), "b": with_kl(generation, 0.3)})
    chart = charts.tradeoff(comparison).charts[0]
    assert chart.y.label.startswith("KL")
    assert [dot.y for dot in chart.dots] == pytest.approx([0.01, 0.3])


def test_a_comparison_of_many_blocks_sums_them_and_has_whole_names():
    comparison = Comparison({name: Profile(handmade.transformer(6)) for name in "ab"})
    name, bars = charts.latency(comparison, 1).rows[0]
    # The norm is the last of each block's 33 layers, and layer i takes i + 1 ms.
    assert name == "layers.*.norm:layer_norm#0"
    assert bars[0].length == pytest.approx(sum(33 * block + 1 for block in range(1, 7)))
    ticks = [name for _, name in charts.error(comparison).x.ticks]
    assert ticks == ["stem", *(f"layers.{block}" for block in range(6)), "head"]


def test_a_few_explained_columns_lead_the_outputs():
    page = report.page(etprof.load(RELEASED / "int8.json"))
    leading, rest = page.split("<h4>Outputs</h4>")[1].split("Every metric of the outputs")
    headings = re.findall(r"<th(?: [^>]*)?>([^<]+)", leading)
    assert headings[3:] == ["SQNR", "Largest error", "Cosine", "Top-1 agreement"]
    assert "higher is closer" in leading and "10.2%" in rest


def noisy(measurement):
    timings = dict.fromkeys(measurement.timings, (5.0, 10.0, 10.0, 20.0, 30.0))
    return Profile(replace(measurement, timings=timings))


def test_a_noisy_comparison_says_so_once_and_not_of_an_estimate():
    variants = {name: noisy(handmade.chain()) for name in ("one", "two", "three")}
    comparison = Comparison(variants | {"npu": noisy(handmade.estimated())})
    (finding,) = [each for each in content.findings(comparison) if each["code"] == "noisy-timing"]
    assert finding["variant"] == "one" and "of two and three are noisy" in finding["message"]
    assert "noisy-timing" not in set(comparison["npu"].findings["code"])


@pytest.mark.parametrize(("average_ms", "is_flagged"), [(1.05, False), (1.98, True)])
def test_a_token_rate_that_its_steps_contradict_is_flagged(generation, average_ms, is_flagged):
    steady = {"et": ((1.0,) * 5,) * len(generation.transcript.token_times["et"])}
    timings = {"et": (average_ms,) * 5}
    decode = Profile(replace(generation.decode.measurement, timings=timings))
    transcript = replace(generation.transcript, token_times=steady)
    run = type(generation)(generation.prefill, decode, transcript)
    assert ("505 tokens per second is too low" in " ".join(run.findings["message"])) == is_flagged
    assert ("usually takes" in " ".join(run.findings["message"])) == is_flagged


def test_newlines_in_an_answer_are_marked_and_leave_no_blank(generation):
    run = with_answer(generation, prompt_text="a\n\n\nb")
    assert generation_report.answers(run)[0]["prompt"] == "a↵↵↵\nb"


def test_a_layer_of_the_root_module_has_a_readable_label():
    profile = Profile(handmade.chain(("", "head")))
    page = report.page(profile)
    assert "<th>(top level):conv2d#0</th>" in page and "<td>(top level):conv2d#0" in page
    assert ":conv2d#0" in set(profile.layers["layer"])


@pytest.mark.parametrize("plot", ["error", "timeline", "memory", "quantization"])
@pytest.mark.parametrize("value", [True, False, 5])
def test_a_plot_refuses_what_is_not_an_axes(plot, value):
    with pytest.raises(etprof.EtprofError, match=f"ax is {value}"):
        getattr(Profile(handmade.chain()).plot, plot)(value)


@pytest.mark.parametrize("kind", ["int8", "comparison", "generation"])
def test_the_explorers_tabs_are_the_reports_sections_and_each_opens(kind, tmp_path):
    result = etprof.load(RELEASED / f"{kind}.json")
    page = result.to_html(tmp_path / "report.html").read_text()
    headings = re.findall(r"<h2 [^>]+>([^<]+)", page)
    in_other_tabs = ("Findings", "Notes", "Modules", "Layers")
    tabs = result.explore().children[1].children
    expected = ["Overview", *(each for each in headings if each not in in_other_tabs)]
    assert [tab.description for tab in tabs] == expected
    for tab in tabs:
        tab.click()
        assert tab.button_style == "primary"
