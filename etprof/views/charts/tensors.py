"""A layer's float and runtime tensors, against each other."""

import numpy as np

from etprof.analysis.metrics import Noise
from etprof.views.charts.accuracy import decibel_axis
from etprof.views.charts.shapes import Axis, Chart, Dot, Line, axis
from etprof.views.wording import count, known, show

_BINS = 48
_CHANNELS = 768  # more dots than this cannot be told apart, and slow the page


def histograms(reference: np.ndarray, actual: np.ndarray) -> Chart:
    title = "Values"
    sides = {"torch": reference, "delegate": actual}
    finite = {colour: values[np.isfinite(values)].astype(float) for colour, values in sides.items()}
    both = np.concatenate(list(finite.values()))
    if not both.size:
        return Chart(title, "The tensors hold no finite value.")
    x = axis("Value", float(both.min()), float(both.max()))
    edges, lines = np.linspace(x.low, x.high, _BINS + 1), []
    for colour, values in finite.items():
        heights = np.log10(1 + np.histogram(values, edges)[0])
        lines.append(
            Line(colour, list(zip(edges.repeat(2)[1:-1].tolist(), heights.repeat(2).tolist())))
        )
    y = axis(
        "Count", 0, 1.1 * max(height for line in lines for _, height in line.points), whole=True
    )
    ticks = [
        (0.0, "0"),
        *((float(np.log10(1 + 10**power)), f"{10**power:,.0f}") for power, _ in y.ticks if power),
    ]
    lost = reference.size + actual.size - both.size
    return Chart(
        title,
        caption="On the first sample."
        + f" Left out: {count(lost, 'value')} of NaN or infinity." * bool(lost),
        x=x,
        y=Axis("Count (log scale)", y.low, y.high, ticks),
        legend={"torch": "Float model", "delegate": "Runtime"},
        lines=lines,
        inches=1.6,
    )


def channels(reference: np.ndarray, actual: np.ndarray, op: str) -> Chart:
    """Convolutions and pooling keep their channels on axis 1. Elsewhere a 4-D tensor is taken for an image too."""
    title = "Error per channel"
    if reference.ndim < 2 or not reference.size or reference.shape != actual.shape:
        return Chart(title, "The tensor has no channel axis.")
    along = (
        1
        if reference.ndim > 3 or any(word in op for word in ("conv", "pool", "batch"))
        else reference.ndim - 1
    )
    pairs = zip(*(np.moveaxis(side, along, 0) for side in (reference, actual)))
    if reference.shape[along] > 8 * _CHANNELS:
        return Chart(
            title,
            f"Axis {along} has {reference.shape[along]:,} channels, which is too many to draw.",
        )
    found = []
    for number, (expected, got) in enumerate(pairs):
        noise = Noise()
        noise.add(expected, got)
        if known(noise.sqnr_db):
            found.append((noise.sqnr_db, number))
    if not found:
        return Chart(title, "The tensors hold no finite value.")
    shown = sorted(found)[:_CHANNELS]
    y, place = decibel_axis(sqnr for sqnr, _ in shown)
    some = f" Only the worst {len(shown)} are drawn." * (len(shown) < len(found))
    return Chart(
        title,
        caption=f"On the first sample. The worst is channel {shown[0][1]}: {show('db', shown[0][0])}.{some}",
        x=axis(f"Channel (axis {along})", -0.5, reference.shape[along] - 0.5, whole=True),
        y=y,
        legend={"drift": "SQNR of one channel"},
        dots=[
            Dot("drift", number, place(sqnr), f"channel {number}: {show('db', sqnr)}")
            for sqnr, number in shown
        ],
        inches=1.6,
    )
