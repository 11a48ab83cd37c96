"""`profile.plot`: each chart as a matplotlib figure."""

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from etprof.analysis import rollups
from etprof.analysis.tables import Tables
from etprof.views import rows, sources, verdict
from etprof.views.charts import accuracy, blocks, footprint, timing
from etprof.views.charts.shapes import Titled
from etprof.views.drawing import checked, draw
from etprof.views.graph import drawing as graph_drawing


class Plots:
    """A profile's plots. Each method returns a new matplotlib `Figure`, or the figure of `ax`."""

    def __init__(self, tables: Tables) -> None:
        self._tables = tables

    def latency(
        self,
        by: str = "layer",
        depth: int | None = 1,
        top: int | None = 15,
        ax: Axes | None = None,
        fold: bool = False,
    ) -> Figure:
        """ExecuTorch's time next to PyTorch's, slowest first.

        Args:
            by: What a row is: a "layer", a "module", an "op" or a "category".
            depth: With `by="module"`, how many levels of a name to keep. None keeps all.
            top: How many rows to show. None shows all.
            ax: The axes to draw on, in place of a new figure.
            fold: Whether to sum repeated blocks, as `by_module` does.

        Example:
            profile.plot.latency(by="module", depth=2).savefig("latency.png")
        """
        table, depth = self._rows(depth, fold)
        chart = timing.latency(self._tables, table, by, depth, checked(top))
        return self._draw(chart, ax, sources.per_layer_source(self._tables))

    def error(self, ax: Axes | None = None, fold: bool | None = None) -> Figure:
        """Each layer's accumulated and local SQNR, in run order.

        Args:
            ax: The axes to draw on, in place of a new figure.
            fold: True shows one point for each repeated block, and a line for each kind of layer
                in it. None does so for a model of over 250 layers.

        Example:
            profile.plot.error()
        """
        return self._draw(blocks.error(self._tables, rows.of(self._tables), fold), ax)

    def graph(self, module: str = "", by: str | None = None, ax: Axes | None = None) -> Figure:
        """One level of the model: its modules and layers as boxes, and the data flow between them.

        Args:
            module: The module to look into. The default is the whole model.
            by: What the boxes show: "time", "error" or "backend". None is time, if it is known.
            ax: The axes to draw on, in place of a new figure.

        Example:
            profile.plot.graph("layer1.0", by="error")
        """
        return graph_drawing.draw(self._tables, module, by, ax)

    def timeline(self, ax: Axes | None = None) -> Figure:
        """A typical run: the runtime's kernels above PyTorch's operators.

        Args:
            ax: The axes to draw on, in place of a new figure.

        Example:
            profile.plot.timeline()
        """
        return self._draw(timing.timeline(self._tables), ax, sources.per_layer_source(self._tables))

    def memory(self, ax: Axes | None = None) -> Figure:
        """The arena's tensors over time, and the measured peak. For an NPU, its SRAM by layer.

        Args:
            ax: The axes to draw on, in place of a new figure.

        Example:
            profile.plot.memory()
        """
        return self._draw(footprint.peak_and_plan(self._tables), ax)

    def weights(
        self,
        depth: int | None = 1,
        top: int | None = 15,
        ax: Axes | None = None,
        fold: bool = False,
    ) -> Figure:
        """The float model's weights by module, largest first.

        Args:
            depth: How many levels of a module's name to keep. None keeps all.
            top: How many modules to show. None shows all.
            ax: The axes to draw on, in place of a new figure.
            fold: Whether to sum repeated blocks, as `by_module` does.

        Example:
            profile.plot.weights(depth=2, top=10)
        """
        table, depth = self._rows(depth, fold)
        return self._draw(footprint.weights(self._tables, table, depth, checked(top)), ax)

    def quantization(self, ax: Axes | None = None, top: int | None = 20) -> Figure:
        """Each tensor's values against its quantization range.

        Args:
            ax: The axes to draw on, in place of a new figure.
            top: How many tensors to show, of those that quantization harms most. None shows all.

        Example:
            etprof.profile(model, x, recipe="int8").plot.quantization(top=5)
        """
        return self._draw(accuracy.quantization(self._tables, checked(top)), ax)

    def sensitivity(self, ax: Axes | None = None, top: int | None = 15) -> Figure:
        """For each module, the output SQNR when it alone is quantized, and when it alone is not.

        Args:
            ax: The axes to draw on, in place of a new figure.
            top: How many modules to show, the most sensitive first. None shows all.

        Example:
            etprof.sensitivity(model, x).plot.sensitivity()
        """
        return self._draw(accuracy.sensitivity(self._tables, checked(top)), ax)

    def tradeoff(self, ax: Axes | None = None, simulated: bool | None = None) -> Figure:
        """What `optimize` or `tune` tried: the accuracy of each trial against its cost.

        Args:
            ax: The axes to draw on, in place of a new figure.
            simulated: True shows every trial, against the MACs kept in float. False shows those
                that were timed, against their time. None picks time if two trials were timed.

        Example:
            etprof.tune(model, x, min_sqnr_db=30).plot.tradeoff()
        """
        chart = accuracy.tradeoff(self._tables, simulated)
        return self._draw(chart, ax, self._tables.timing_source)

    def _rows(self, depth: int | None, fold: bool) -> tuple[list[rows.Row], int | None]:
        table = rows.of(self._tables)
        if fold:
            return rows.folded(table, self._tables.blocks), rollups.folded_depth(depth)
        return table, depth

    def _draw(self, chart: Titled, ax: Axes | None, source: str = "") -> Figure:
        return draw(chart, verdict.subject(self._tables), source, ax)

    def __repr__(self) -> str:
        return list_methods(self)


def list_methods(plots: object) -> str:
    names = [f".{name}()" for name in vars(type(plots)) if not name.startswith("_")]
    return f"Plots: {', '.join(names)}"
