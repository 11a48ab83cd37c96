import handmade
import matplotlib
import pytest
from matplotlib.figure import Figure
from matplotlib.text import Text

from etprof import EtprofError
from etprof.results.profile import Profile

PLOTS = [
    "latency",
    "error",
    "timeline",
    "memory",
    "weights",
    "quantization",
    "sensitivity",
    "tradeoff",
]
# These show no times, so their captions do not say where the times come from.
WITHOUT_TIMES = {"error", "memory", "weights", "quantization", "sensitivity"}


def words(figure):
    return " ".join(" ".join(each.get_text().split()) for each in figure.findobj(Text))


# For each case, the plots that have marks. The others must say why they have none.
PROFILED = set(PLOTS) - {"sensitivity", "tradeoff"}
WITH_MARKS = {
    "chain": PROFILED,
    "one layer": PROFILED,
    "hostile": set(PLOTS),
    "tuned": set(PLOTS),
    "estimate": PROFILED,
    "estimate in cycles": PROFILED,
    "dump": {"latency", "timeline"},
    "dump in cycles": {"latency", "timeline"},
    "never run": {"memory"},
    "fused attention": PROFILED,
    "extreme": PROFILED,
    "outlier": PROFILED,
    "empty": set(),
}


def has_marks(ax):
    """Bars of some length, boxes or dots. An axis or a line with no points is no mark."""
    bars = [bar for container in ax.containers for bar in container if bar.get_width() > 0]
    return bool(
        bars or any(each.get_paths() and len(each.get_offsets()) for each in ax.collections)
    )


@pytest.mark.parametrize("case", handmade.CASES)
def test_a_plot_has_marks_where_there_is_data_and_else_says_why(case):
    profile = Profile(handmade.CASES[case]())
    for name in PLOTS:
        figure = getattr(profile.plot, name)()
        (ax,) = figure.axes
        assert has_marks(ax) == (name in WITH_MARKS[case]), name
        if name not in WITH_MARKS[case]:
            (why,) = ax.texts
            assert why.get_text().endswith("."), name
        assert (profile.timing_source in words(figure)) == (name not in WITHOUT_TIMES), name


def test_the_plot_of_an_npus_sram_says_that_it_is_an_estimate():
    assert "(estimate)" in words(Profile(handmade.CASES["estimate"]()).plot.memory())


@pytest.mark.parametrize("name", PLOTS[:-1])
def test_a_hostile_name_is_drawn_as_text(name):
    figure = getattr(
        Profile(handmade.tuned((handmade.HOSTILE, "=1+1", handmade.HOSTILE + "2"))).plot, name
    )()
    assert figure._repr_png_().startswith(b"\x89PNG")  # as mathtext, the name would not parse
    assert handmade.HOSTILE in words(figure)


def test_latency_bars_are_as_long_as_the_times_and_the_rest_is_counted():
    figure = Profile(handmade.chain()).plot.latency(by="module", top=2)
    (ax,) = figure.axes
    assert [label.get_text() for label in ax.get_yticklabels()] == ["block", "head"]
    # Delegate, portable and PyTorch for the block; then delegate and PyTorch for the head.
    assert [bar.get_width() for bar in ax.patches] == [6, 3, 18, 5, 10]
    assert "Not shown: 3 more, with 2.00 ms (12.5%)" in words(figure)


@pytest.mark.parametrize("name", ["latency", "timeline"])
def test_an_estimate_does_not_share_an_axis_with_pytorch(name):
    (ax,) = getattr(Profile(handmade.estimated(None)).plot, name)().axes
    assert ax.get_xlabel() == "Estimated time (cycles)"
    assert not any("PyTorch" in entry.get_text() for entry in ax.get_legend().texts)


def test_pytorchs_fused_operators_are_owned_up_to():
    assert "PyTorch spends 7.00 ms in operators" in words(
        Profile(handmade.fused_attention()).plot.latency()
    )


def test_infinities_have_ticks_of_their_own():
    (ax,) = Profile(handmade.extreme()).plot.error().axes
    ticks = dict(zip((label.get_text() for label in ax.get_yticklabels()), ax.get_yticks()))
    drift = [ticks["exact"], 30, ticks["−∞"], ticks["−∞"]]
    assert list(ax.collections[0].get_offsets()[:4, 1]) == drift


@pytest.mark.parametrize("case", ["tuned", "empty"])
def test_plots_draw_on_the_users_axes(case):
    figure, profile = Figure((12, 12)), Profile(handmade.CASES[case]())
    for name, ax in zip(PLOTS, figure.subplots(4, 2).flat):
        assert getattr(profile.plot, name)(ax=ax) is figure
    figure.draw_without_rendering()
    assert len(figure.axes) == len(PLOTS)


def test_the_users_settings_and_open_figures_are_untouched():
    from matplotlib import pyplot

    before = matplotlib.rcParams.copy(), pyplot.get_fignums()
    Profile(handmade.chain()).plot.latency()._repr_png_()
    assert (matplotlib.rcParams.copy(), pyplot.get_fignums()) == before


@pytest.mark.parametrize("options", [{"by": "kernel"}, {"by": "module", "depth": -1}, {"top": 0}])
def test_bad_options_are_refused(options):
    with pytest.raises(EtprofError, match=list(options)[-1]):
        Profile(handmade.chain()).plot.latency(**options)
