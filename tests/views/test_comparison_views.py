import io
from dataclasses import replace

import handmade
import pytest
from explorers import App
from matplotlib.figure import Figure

import etprof
from etprof.views.comparison import charts

FAILURE = etprof.EtprofError("Lowering", f"/home/someone/net.py: {handmade.HOSTILE}")


def compared(**cases):
    return etprof.Comparison(
        {name: etprof.Profile(handmade.CASES[case]()) for name, case in cases.items()}
    )


@pytest.mark.parametrize(
    "names", [list(handmade.CASES), list(handmade.CASES)[::-1], ["dump in cycles", "chain"], []]
)
def test_every_view_names_every_variant(names, tmp_path):
    given = {name: etprof.Profile(handmade.CASES[name]()) for name in names} | {"broken": FAILURE}
    comparison = etprof.Comparison(given)
    page = comparison.to_html(tmp_path / "page.html").read_text()
    for text in (repr(comparison), comparison._repr_html_(), comparison.to_markdown(), page):
        assert all(name in text for name in given)
    comparison.plot.latency().savefig(io.BytesIO())


def test_names_stay_text(tmp_path):
    name = f"_{handmade.HOSTILE} | `x`"
    comparison = etprof.Comparison(
        {"a": compared(a="hostile")["a"], name: compared(a="hostile")["a"], "c": FAILURE}
    )
    for html in (comparison._repr_html_(), comparison.to_html(tmp_path / "page.html").read_text()):
        assert "<img src=x" not in html and "&lt;img src=x" in html and "/home/" not in html
    markdown = comparison.to_markdown(tmp_path / "table.md")
    assert f"| `` _{handmade.HOSTILE} \\| `x` `` |" in markdown and "/home/" not in markdown
    assert all("<img" not in line for line in markdown.splitlines() if line.startswith("<"))
    legend = comparison.plot.error().axes[0].get_legend()
    assert legend.get_texts()[1].get_text().startswith("_<img src=x")


def test_a_name_that_looks_like_a_number_stays_as_it_is():
    comparison = compared(**{"1.10": "chain", "1e3": "chain", "007": "chain"})
    names = [line.split()[0] for line in repr(comparison).splitlines() if "15.0 ms" in line]
    assert names == ["1.10", "1e3", "007"]


def test_each_variant_has_one_colour_of_its_own_in_every_chart():
    names = [f"v{number}" for number in range(12)]
    comparison = compared(**dict.fromkeys(names, "chain"))
    colours = {name: colour for colour, name in charts.error(comparison).legend.items()}
    assert list(colours) == names
    _, bars = charts.latency(comparison, 1).rows[0]
    assert [list(bar.parts) for bar in bars] == [[colours[name]] for name in names]
    (panel,) = charts.tradeoff(comparison).charts
    assert {dot.tip.split()[1].rstrip(":"): dot.colour for dot in panel.dots} == colours


def test_a_dots_area_is_its_programs_size():
    small = handmade.chain()
    large = replace(small, program=replace(small.program, bytes=4 * small.program.bytes))
    comparison = etprof.Comparison({"small": etprof.Profile(small), "large": etprof.Profile(large)})
    (dots,) = comparison.plot.tradeoff().axes[0].collections
    assert dots.get_offsets().tolist() == [[15, 28], [15, 28]]
    assert dots.get_sizes()[0] == pytest.approx(4 * dots.get_sizes()[1])


def test_a_report_draws_its_charts_as_svg(tmp_path):
    page = compared(a="chain", b="chain").to_html(tmp_path / "page.html").read_text()
    assert "<img" not in page
    assert page.count("<circle") == 2 + 2 * len(handmade.MODULES)


def test_an_estimate_is_labelled_and_never_shares_an_axis_with_the_host():
    comparison = compared(host="chain", npu="estimate")
    assert "≥ 12.5 ms (estimate)" in repr(comparison)
    host, npu = comparison.plot().axes
    assert "host" in host.get_xlabel() and "estimate" in npu.get_xlabel()
    assert "another source: npu" in comparison.plot.latency().get_supxlabel()


@pytest.mark.parametrize(
    ("first", "hosted"), [("estimate", False), ("dump", False), ("chain", True)]
)
def test_the_latency_plot_speaks_of_the_host_only_if_it_shows_the_hosts_times(first, hosted):
    caption = " ".join(compared(first=first, second="chain").plot.latency().get_supxlabel().split())
    assert ("measured on the host" in caption) == hosted


def test_plots_draw_into_given_axes():
    plots, figure = compared(a="chain", b="extreme").plot, Figure()
    for draw, ax in zip((plots.tradeoff, plots.latency, plots.error), figure.subplots(3)):
        assert draw(ax=ax) is figure and ax.has_data()


def test_the_explorer_shows_the_variant_that_is_chosen():
    app = App(compared(a="chain", b="tuned", c="hostile").explore(), "Differences")
    app.choose("Variant", "c")
    assert "Time, c" in app.html() and "<img src=x" not in app.html()


def test_a_file_of_the_users_is_not_overwritten(tmp_path):
    (readme := tmp_path / "README.md").write_text("mine")
    with pytest.raises(etprof.EtprofError, match="did not make"):
        compared(a="chain").to_markdown(readme)
    assert readme.read_text() == "mine"
