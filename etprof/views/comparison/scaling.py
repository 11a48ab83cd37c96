"""The chart and the tables of one program at several thread counts or input sizes."""

import math
from collections.abc import Callable, Iterable, Mapping

from etprof.analysis.comparison.scaling import Scaling, SizeScaling, ThreadScaling
from etprof.analysis.comparison.scaling.times import Layer
from etprof.analysis.comparison.tables import ComparisonTables
from etprof.views.charts import shapes
from etprof.views.charts.shapes import Axis, Chart, Dot, Line, Panels
from etprof.views.grids import Column, Grid, sort_key
from etprof.views.wording import known, shortened, show

_LAYER_COLOURS = ("local", "drift", "portable", "peak", "memory")
_NOT_VARIED = "This needs a comparison that was made with several threads= or with inputs=."
_VERDICTS = {True: "yes", False: "no"}

Series = dict[str, dict[str, float]]  # by colour, a value for each variant


def chart(comparison: ComparisonTables, with_layers: bool = True) -> Panels:
    """The whole run on the left, and the costliest layers on the right."""
    scaling = comparison.scaling_analysis
    if scaling is None:
        return Panels("Scaling", _NOT_VARIED)
    whole = {"delegate": {name: run.ms for name, run in scaling.runs.items()}}
    legend = {"delegate": "Whole run, ExecuTorch"}
    if all(known(each.summary["speedup"]) for each in scaling.variants.values()):
        whole["torch"] = {name: each.summary["torch_ms"] for name, each in scaling.variants.items()}
        legend["torch"] = "Whole run, PyTorch"
    if not all(run.ms > 0 for run in scaling.runs.values()):
        return Panels("Scaling", "The program has no times.")

    timed = [layer for layer in scaling.layers if layer.times[scaling.last].ms > 0]
    timed.sort(key=lambda layer: -layer.times[scaling.last].ms)
    layers = dict(zip(_LAYER_COLOURS, timed)) if with_layers else {}
    if isinstance(scaling, ThreadScaling):
        return _by_threads(scaling, whole, layers, legend)
    return _by_size(scaling, whole, layers, legend)


def _by_threads(
    scaling: ThreadScaling, whole: Series, layers: Mapping[str, Layer], legend: dict[str, str]
) -> Panels:
    counts = scaling.positions
    ticks = [(each, str(each)) for each in counts.values()]
    x = Axis("Threads", min(counts.values()) - 0.25, max(counts.values()) + 0.25, ticks)
    y = shapes.axis("Whole run (ms)", 0, 1.1 * max(_values(whole)))
    charts = [_lines(whole, counts, x, y, "ms", legend)]
    caption = f"Recommended: {scaling.recommended}." if scaling.recommended else ""

    speedups = {}
    for colour, layer in layers.items():
        if known(speedup := scaling.speedup(layer, scaling.last)):
            speedups[colour] = {name: scaling.speedup(layer, name) for name in counts}
            legend[colour] = f"{shortened(_title(layer), 36)}\n({speedup:.2f}× with {scaling.last})"
    if speedups:
        ideal = [(each, each / counts[scaling.first]) for each in counts.values()]
        highest = max(*_values(speedups), ideal[-1][1])
        y = shapes.axis(f"Layer's speed-up over {scaling.first}", 0, 1.1 * highest)
        guide = Line("limit", ideal, dotted=True)
        charts.append(_lines(speedups, counts, x, y, "speedup", legend, guides=[guide]))
        caption += " The layers are the costliest, from traced runs. The dotted line is a speed-up "
        caption += "in proportion to the threads."
    return Panels("Time by thread count", caption=caption.strip(), legend=legend, charts=charts)


def _by_size(
    scaling: SizeScaling, whole: Series, layers: Mapping[str, Layer], legend: dict[str, str]
) -> Panels:
    places = {name: math.log10(max(size, 1)) for name, size in scaling.positions.items()}
    ticks = [(places[name], f"{size:,}") for name, size in scaling.positions.items()]
    margin = 0.06 * (max(places.values()) - min(places.values())) or 0.5
    low, high = min(places.values()) - margin, max(places.values()) + margin
    x = Axis("Input size", low, high, _spread_out(ticks, (high - low) / 7))

    by_layer = {}
    for colour, layer in layers.items():
        by_layer[colour] = {name: time.ms for name, time in layer.times.items()}
        legend[colour] = shortened(_title(layer), 36)
        if known(exponent := scaling.exponent(layer.times).value):
            legend[colour] += f"\n(exponent {exponent:z.2f})"
    every_time = _values(whole | by_layer)  # one scale, so that slopes compare across the panels
    charts = [
        _lines(series, places, x, _log_axis(label, every_time), "ms", legend, math.log10)
        for label, series in (("Whole run (ms)", whole), ("Layer (ms)", by_layer))
        if series
    ]
    caption = f"Size is {scaling.meaning}. Both axes are logarithmic, so a slope is an exponent."
    if by_layer:
        caption += f" The layers are the costliest at {scaling.last}, from traced runs."
    return Panels("Time by input size", caption=caption, legend=legend, charts=charts)


def _title(layer: Layer) -> str:
    """A kernel that is tied to no layer has only a number, so add its operator."""
    return f"{layer.name} {layer.op}" if layer.name.startswith("(unmatched)#") else layer.name


def _values(series: Series) -> list[float]:
    return [value for own in series.values() for value in own.values() if value > 0]


def _spread_out(ticks: list[tuple[float, str]], gap: float) -> list[tuple[float, str]]:
    """Drop each tick that is too close to the one before it for both labels to fit."""
    kept = ticks[:1]
    for tick in ticks[1:]:
        if tick[0] - kept[-1][0] >= gap:
            kept.append(tick)
    return kept


def _log_axis(label: str, values: list[float]) -> Axis:
    """An axis whose positions are the logarithms of the values."""
    low, high = math.log10(min(values)) - 0.2, math.log10(max(values)) + 0.2
    factors = (1, 2, 5) if high - low < 2.5 else (1,)
    powers = range(math.floor(low), math.ceil(high))
    round_values = [factor * 10.0**power for power in powers for factor in factors]
    ticks = [(math.log10(each), f"{each:g}") for each in round_values]
    return Axis(label, low, high, [tick for tick in ticks if low <= tick[0] <= high])


def _lines(
    series: Series,
    positions: Mapping[str, float],
    x: Axis,
    y: Axis,
    unit: str,
    legend: Mapping[str, str],
    height_of: Callable[[float], float] = float,
    guides: Iterable[Line] = (),
) -> Chart:
    lines, dots = list(guides), []
    for number, (colour, values) in enumerate(series.items()):
        # Each series has smaller dots than the one under it, so that equal layers all show.
        scale = 0.8 + 0.3 * (len(series) - 1 - number)
        own = []
        for name, value in values.items():
            if value > 0:
                tip = f"{legend[colour].splitlines()[0]}\n{name}: {show(unit, value)}"
                own.append(Dot(colour, positions[name], height_of(value), tip, scale=scale))
        lines.append(Line(colour, [(dot.x, dot.y) for dot in own]))
        dots += own
    return Chart(x=x, y=y, lines=lines, dots=dots)


def layer_grid(scaling: Scaling | None, top: int | None = None) -> Grid:
    """Each layer's time in every variant and how it scales, the costliest first."""
    if scaling is None:
        return Grid([], [])
    table = scaling.table.sort_values("last_ms", ascending=False, kind="stable").iloc[:top]
    layers = {layer.name: layer for layer in scaling.layers}
    columns = [Column("Layer", numeric=False)]
    cells = [[(_title(layers[layer]), "") for layer in table["layer"]]]

    def add(heading: str, values: Iterable[float], write: Callable[[float], str]) -> None:
        columns.append(Column(heading, numeric=True))
        cells.append([(write(each) if known(each) else "", sort_key(each)) for each in values])

    for name in scaling.variants:
        times = [layers[layer].times[name].ms for layer in table["layer"]]
        add(shortened(name, 24), times, lambda ms: show("ms", ms))
    add(f"Share, {shortened(scaling.last, 24)}", table["last_pct"], lambda pct: show("pct", pct))
    if isinstance(scaling, SizeScaling):
        add("Exponent", table["exponent"], "{:z.2f}".format)
        add("Exponent of MACs", table["macs_exponent"], "{:z.2f}".format)
    else:
        add("Speed-up", table["speedup"], lambda speedup: show("speedup", speedup))
        columns.append(Column("Speeds up", numeric=False))
        cells.append([(_VERDICTS.get(each, "unclear"), "") for each in table["speeds_up"].tolist()])
    return Grid(columns, list(zip(*cells)))
