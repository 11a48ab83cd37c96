"""`pipeline.plot`: each chart as a matplotlib figure."""

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from etprof.analysis.pipeline.tables import PipelineTables
from etprof.views import plots, verdict
from etprof.views.drawing import draw
from etprof.views.pipeline import charts


class Plots:
    """A pipeline's plots. Each part has a profile's plots too, as in `run["head"].plot`."""

    def __init__(self, run: PipelineTables) -> None:
        self._run = run

    def latency(self, ax: Axes | None = None) -> Figure:
        """Each part's time next to PyTorch's, and the time that stays in PyTorch.

        Args:
            ax: The axes to draw on, in place of a new figure.

        Example:
            run.plot.latency()
        """
        run = self._run
        return draw(charts.times(run), verdict.subject(run.whole), run.timing_source, ax)

    def __repr__(self) -> str:
        return plots.list_methods(self)
