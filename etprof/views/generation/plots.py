"""`generation.plot`: each chart as a matplotlib figure."""

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from etprof.analysis.generation.tables import GenerationTables
from etprof.errors import EtprofError
from etprof.views import plots, verdict
from etprof.views.charts.shapes import Titled
from etprof.views.drawing import draw
from etprof.views.generation import charts


class Plots:
    """A language model's plots. Each method returns a new `Figure`, or the figure of `ax`."""

    def __init__(self, run: GenerationTables) -> None:
        self._run = run

    def steps(self, ax: Axes | None = None) -> Figure:
        """A decode step's time against its position, next to PyTorch's.

        Args:
            ax: The axes to draw on, in place of a new figure.

        Example:
            run.plot.steps()
        """
        return self._draw(charts.steps(self._run), ax, self._run.timing_source)

    def divergence(self, ax: Axes | None = None) -> Figure:
        """Each new token's KL divergence from the float model, and where the top token changed.

        Args:
            ax: The axes to draw on, in place of a new figure.

        Example:
            run.plot.divergence()
        """
        return self._draw(charts.divergence(self._run), ax)

    def latency(
        self, phase: str = "decode", top: int | None = 15, ax: Axes | None = None
    ) -> Figure:
        """ExecuTorch's time next to PyTorch's by kind of layer, with all blocks summed.

        Args:
            phase: "decode", "prefill" or, if the model has one, "encoder".
            top: How many rows to show. None shows all.
            ax: The axes to draw on, in place of a new figure.

        Example:
            run.plot.latency("prefill")
        """
        return self._of(phase).latency(top=top, ax=ax, fold=True)

    def error(self, phase: str = "decode", ax: Axes | None = None) -> Figure:
        """The accumulated SQNR after each block, and the local SQNR of each kind of layer.

        Args:
            phase: "decode", "prefill" or, if the model has one, "encoder".
            ax: The axes to draw on, in place of a new figure.

        Example:
            run.plot.error()
        """
        return self._of(phase).error(ax, fold=True)

    def memory(self, ax: Axes | None = None) -> Figure:
        """The measured peak memory, next to the sizes of the weights, KV cache and logits.

        Args:
            ax: The axes to draw on, in place of a new figure.

        Example:
            run.plot.memory()
        """
        return self._draw(charts.memory(self._run), ax)

    def _of(self, phase: str) -> plots.Plots:
        if phase not in self._run.phases:
            advice = " or ".join(f'"{name}"' for name in reversed(self._run.phases))
            raise EtprofError("Plotting", f"phase is {phase!r}", advice)
        return plots.Plots(self._run.phases[phase])

    def _draw(self, chart: Titled, ax: Axes | None, source: str = "") -> Figure:
        return draw(chart, verdict.subject(self._run.decode), source, ax)

    def __repr__(self) -> str:
        return plots.list_methods(self)
