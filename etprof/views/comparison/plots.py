"""`comparison.plot`: each chart as a matplotlib figure."""

from collections import defaultdict

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from etprof.analysis.comparison import clocks
from etprof.analysis.comparison.tables import ComparisonTables
from etprof.records.measurement import DEVICE, ESTIMATE, HOST
from etprof.views import drawing
from etprof.views.charts.shapes import Chart
from etprof.views.comparison import canvas, content
from etprof.views.wording import known, shortened, show

_AREA, _LEAST_AREA = 520, 14  # in square points


class Plots:
    """Each method returns a `Figure`: a new one, or that of `ax`. Calling this object draws `tradeoff`."""

    def __init__(self, comparison: ComparisonTables) -> None:
        self._comparison = comparison
        self._styles = {
            name: canvas.style(number) for number, name in enumerate(comparison.succeeded)
        }

    def tradeoff(self, ax: Axes | None = None) -> Figure:
        """Accuracy against time, with area for size. Each source of times has a panel; `ax` gets the first."""
        comparison, title = self._comparison, "Speed, accuracy and size"
        good, by_clock = comparison.succeeded, defaultdict(list)
        for name, each in good.items():
            if known(content.time_of(each)) and known(each.summary["sqnr_db"]):
                by_clock[clocks.clock(each)].append(name)
        if not by_clock:
            return drawing.draw(
                Chart(title, "No variant has both a time and an SQNR."), comparison.title, "", ax
            )
        panels = list(by_clock.values())[: 1 if ax else None]
        shown = [name for name in good if any(name in panel for panel in panels)]
        missing = [name for name in comparison.variants if name not in shown]
        caption = f"Up and left is better. A mark's area is the program's size. {content.sources(comparison)}"
        caption += f" Not shown: {', '.join(missing)}." * bool(missing)
        made = (
            ax.figure.figure if ax else canvas.figure(f"{title}: {comparison.title}", caption, 4.2)
        )
        axes = [ax] if ax else list(made.subplots(1, len(panels), squeeze=False, sharey=True)[0])
        height = canvas.sqnr_axis(axes[0], (good[name].summary["sqnr_db"] for name in shown))
        sizes = {name: size for name in shown if known(size := good[name].summary["pte_bytes"])}
        for panel, names in zip(axes, panels):
            canvas.tidy(panel, self._clock_label(names[0]), "Output SQNR (dB)" * (panel is axes[0]))
            for name in sorted(names, key=lambda name: -sizes.get(name, 0)):
                area = max(_AREA * sizes.get(name, 0) / max(sizes.values(), default=1), _LEAST_AREA)
                point = content.time_of(good[name]), height(good[name].summary["sqnr_db"])
                panel.scatter(
                    *point,
                    area,
                    self._styles[name]["color"],
                    alpha=0.85,
                    edgecolors="white",
                    zorder=3,
                )
                number = str(shown.index(name) + 1)
                offset = (area**0.5 / 2 + 2, 0)
                panel.annotate(
                    number, point, offset, textcoords="offset points", va="center", fontsize=8.5
                )
            panel.set_xlim(0, 1.15 * max(content.time_of(good[name]) for name in names) or 1)
        entries = [
            (self._entry(n, name), self._styles[name] | {"marker": "o"})
            for n, name in enumerate(shown, 1)
        ]
        canvas.legend(axes[-1], entries)
        return made

    __call__ = tradeoff

    def _entry(self, number: int, name: str) -> str:
        tables = self._comparison.succeeded[name]
        figures = [
            content.time_text(tables),
            *(show(key, tables.summary[key]) for key in ("sqnr_db", "pte_bytes")),
        ]
        return f"{number}  {shortened(name, 40)}\n{', '.join(figures)}"

    def _clock_label(self, name: str) -> str:
        tables = self._comparison.succeeded[name]
        threads = tables.environment.get("threads")
        sources = {
            ESTIMATE: f"estimate for {tables.measurement.recipe.backend}",
            DEVICE: "a device's dump",
        }
        source = sources.get(clocks.origin(tables), f"host, {threads} thread{'s' * (threads != 1)}")
        return f"Time ({tables.unit}), {source}"

    def latency(self, top: int | None = 8, ax: Axes | None = None) -> Figure:
        """Each variant's time for the `top` costliest layers."""
        comparison = self._comparison
        chart = content.latency(comparison, drawing.checked(top))
        # The bars carry no remark, so beside an estimate or a dump `sources` would pass them off as the host's.
        first = comparison.succeeded.get(comparison.baseline)
        source = content.sources(comparison) if first and clocks.origin(first) == HOST else ""
        return drawing.draw(chart, comparison.title, source, ax)

    def error(self, ax: Axes | None = None) -> Figure:
        """Each variant's accumulated SQNR, layer by layer."""
        comparison, title = self._comparison, "Error by layer"
        rows = comparison.layers.dropna(subset="sqnr_db")
        if rows.empty:
            return drawing.draw(
                Chart(title, "No variant has per-layer errors."), comparison.title, "", ax
            )
        measured = set(rows["layer"])
        layers = [layer for layer in comparison.layers["layer"].unique() if layer in measured]
        place = {layer: index for index, layer in enumerate(layers)}
        caption = "Each layer's output against the float model's, in graph order. Higher is better."
        ax = ax or canvas.figure(f"{title}: {comparison.title}", caption, 4.6).add_subplot()
        canvas.tidy(ax, "", "SQNR (dB)")
        height = canvas.sqnr_axis(ax, rows["sqnr_db"])
        for name, own in rows.groupby("variant", sort=False):
            size = 4 if len(layers) < 80 else 1.5
            ax.plot(
                own["layer"].map(place),
                own["sqnr_db"].map(height),
                markersize=size,
                lw=1.2,
                **self._styles[name],
            )
        canvas.name_places(
            ax, [shortened(layer, 30) for layer in layers], 24, rotation=45, fontsize=7.5
        )
        canvas.legend(
            ax, [(shortened(name, 40), self._styles[name]) for name in rows["variant"].unique()]
        )
        return ax.figure.figure

    def __repr__(self) -> str:
        return "Plots: .tradeoff(), .latency(), .error()"
