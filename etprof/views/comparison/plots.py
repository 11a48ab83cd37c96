"""`comparison.plot`: each chart as a matplotlib figure."""

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from etprof.analysis.comparison.tables import ComparisonTables
from etprof.records.measurement import HOST
from etprof.views.comparison import charts, content, scaling
from etprof.views.drawing import checked, draw


class Plots:
    """A comparison's plots. Each method returns a new matplotlib `Figure`, or the figure of `ax`.

    Calling this object draws `scaling` for thread counts and sizes, and otherwise `tradeoff`.
    """

    def __init__(self, comparison: ComparisonTables) -> None:
        self._comparison = comparison

    def tradeoff(self, ax: Axes | None = None) -> Figure:
        """Each variant's accuracy against its time, with area for its size.

        Each source of times has a panel of its own: this machine, a dump, an estimate.

        Args:
            ax: The axes to draw the first panel on, in place of a new figure.

        Example:
            etprof.compare(model, x, recipes=["fp32", "int8"]).plot.tradeoff()
        """
        chart = charts.tradeoff(self._comparison, most_panels=1 if ax else None)
        return draw(chart, self._comparison.title, ax=ax)

    def scaling(self, ax: Axes | None = None) -> Figure:
        """Time against thread count or input size: of the whole run, and of the costliest layers.

        Args:
            ax: The axes to draw the whole run on, in place of a new figure.

        Example:
            etprof.compare(model, x, threads=[1, 2]).plot.scaling()
        """
        comparison = self._comparison
        chart = scaling.chart(comparison, with_layers=ax is None)
        return draw(chart, comparison.title, content.sources(comparison), ax)

    def __call__(self, ax: Axes | None = None) -> Figure:
        return self.scaling(ax) if self._comparison.scaling_analysis else self.tradeoff(ax)

    def latency(self, top: int | None = 8, ax: Axes | None = None) -> Figure:
        """Each variant's time by layer, the costliest first.

        Args:
            top: How many layers to show. None shows all.
            ax: The axes to draw on, in place of a new figure.

        Example:
            comparison.plot.latency(top=5).savefig("latency.png")
        """
        comparison = self._comparison
        # The bars do not say where their times came from. Adding the caption about the host to an
        # estimate or a dump would mislead.
        first = comparison.succeeded.get(comparison.baseline)
        source = content.sources(comparison) if first and first.origin == HOST else ""
        return draw(charts.latency(comparison, checked(top)), comparison.title, source, ax)

    def error(self, ax: Axes | None = None) -> Figure:
        """Each variant's accumulated SQNR, layer by layer.

        Args:
            ax: The axes to draw on, in place of a new figure.

        Example:
            comparison.plot.error()
        """
        return draw(charts.error(self._comparison), self._comparison.title, ax=ax)

    def __repr__(self) -> str:
        return "Plots: .tradeoff(), .latency(), .error(), .scaling()"
