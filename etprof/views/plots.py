"""`profile.plot`: each chart as a matplotlib figure."""

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from etprof.analysis.tables import Tables
from etprof.views import rows, sources, verdict
from etprof.views.charts import accuracy, footprint, timing
from etprof.views.charts.shapes import Bars, Chart
from etprof.views.drawing import checked, draw


class Plots:
    """Each method returns a `Figure`: a new one, or that of `ax`. `top=None` shows every row."""

    def __init__(self, tables: Tables) -> None:
        self._tables = tables

    def latency(
        self, by: str = "layer", depth: int | None = 1, top: int | None = 15, ax: Axes | None = None
    ) -> Figure:
        """ExecuTorch next to PyTorch, slowest first, by "layer", "module" (down to `depth`), "op" or "category"."""
        return self._draw(
            timing.latency(self._tables, rows.of(self._tables), by, depth, checked(top)), ax, True
        )

    def error(self, ax: Axes | None = None) -> Figure:
        """Accumulated and local SQNR, in run order."""
        return self._draw(accuracy.error(self._tables, rows.of(self._tables)), ax)

    def timeline(self, ax: Axes | None = None) -> Figure:
        """A typical run: the runtime's kernels above PyTorch's operators."""
        return self._draw(timing.timeline(self._tables), ax, True)

    def memory(self, ax: Axes | None = None) -> Figure:
        """The arena's planned tensors over time, and which are live at the peak. For an NPU, its SRAM."""
        return self._draw(footprint.memory(self._tables), ax)

    def weights(
        self, depth: int | None = 1, top: int | None = 15, ax: Axes | None = None
    ) -> Figure:
        """The float model's weights, by module."""
        return self._draw(
            footprint.weights(self._tables, rows.of(self._tables), depth, checked(top)), ax
        )

    def quantization(self, ax: Axes | None = None, top: int | None = 20) -> Figure:
        """Each tensor's values against its quantization range, for the `top` that quantization harms most."""
        return self._draw(accuracy.quantization(self._tables, checked(top)), ax)

    def sensitivity(self, ax: Axes | None = None, top: int | None = 15) -> Figure:
        """By module, the output's SQNR with only it quantized, and with only it in float."""
        return self._draw(accuracy.sensitivity(self._tables, checked(top)), ax)

    def tradeoff(self, ax: Axes | None = None, simulated: bool | None = None) -> Figure:
        """What `tune` tried: accuracy against time, or with `simulated=True` against the MACs kept in float."""
        return self._draw(accuracy.tradeoff(self._tables, simulated), ax)

    def _draw(self, chart: Chart | Bars, ax: Axes | None, per_layer: bool = False) -> Figure:
        tables = self._tables
        source = sources.per_layer_source(tables) if per_layer else tables.timing_source
        return draw(chart, verdict.subject(tables), source, ax)

    def __repr__(self) -> str:
        return "Plots: " + ", ".join(
            f".{name}()" for name in vars(Plots) if not name.startswith("_")
        )
