"""The chart of a pipeline: its time by part."""

from etprof.analysis.pipeline.tables import PipelineTables
from etprof.records.measurement import HOST
from etprof.records.pipeline import REST
from etprof.views.charts.shapes import Bar, Bars
from etprof.views.wording import known, show

_LEGEND = {"delegate": "On ExecuTorch", "overhead": "Stays in PyTorch", "torch": "PyTorch eager"}


def times(run: PipelineTables) -> Bars:
    title, drawn = "Time by part", []
    for part, row in run.parts.sort_values("et_ms", ascending=False).iterrows():
        if not known(row.et_ms):
            continue
        text = show("ms", row.et_ms)
        if known(row.et_pct):
            text += f" · {show('pct', row.et_pct)}"
        bars = [Bar({"overhead" if part == REST else "delegate": row.et_ms}, text)]
        if run.whole.origin == HOST and part != REST:
            bars.append(Bar({"torch": row.torch_ms}, show("ms", row.torch_ms)))
        drawn.append((str(part), bars))
    if not drawn:
        return Bars(title, "The parts were not timed.")
    colours = {colour for _, bars in drawn for bar in bars for colour in bar.parts}
    return Bars(
        title,
        caption="Each bar sums all of the calls that the first input makes.",
        legend={colour: name for colour, name in _LEGEND.items() if colour in colours},
        label="Estimated time (ms)" if run.summary["estimated"] else "Time (ms)",
        rows=drawn,
    )
