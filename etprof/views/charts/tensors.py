"""Charts that compare a layer's output in the float model with its output on the runtime."""

import math

import numpy as np

from etprof.analysis.accuracy.metrics import Noise
from etprof.analysis.words import count
from etprof.views.charts.accuracy import decibel_axis
from etprof.views.charts.shapes import Axis, Chart, Dot, Line, axis
from etprof.views.wording import known, show

_BINS = 48
_CHANNELS = 768  # more dots than this cannot be told apart, and slow the page
_NOT_FINITE = "The tensors hold no finite value."


def histograms(reference: np.ndarray, actual: np.ndarray) -> Chart:
    title = "Values"
    sides = {"torch": reference, "delegate": actual}
    finite = {colour: values[np.isfinite(values)].astype(float) for colour, values in sides.items()}
    both = np.concatenate(list(finite.values()))
    if not both.size:
        return Chart(title, _NOT_FINITE)
    x = axis("Value", float(both.min()), float(both.max()))
    edges = np.linspace(x.low, x.high, _BINS + 1)
    corners = edges.repeat(2)[1:-1].tolist()  # each bin's left edge, and then its right
    lines = []
    for colour, values in finite.items():
        counts, _ = np.histogram(values, edges)
        heights = np.log10(1 + counts).repeat(2).tolist()
        lines.append(Line(colour, list(zip(corners, heights))))

    tallest = max(height for line in lines for _, height in line.points)
    powers = axis("", 0, 1.1 * tallest, whole=True)
    marked = [0, *(10**power for power, _ in powers.ticks if power)]
    ticks = [(math.log10(1 + amount), f"{amount:,.0f}") for amount in marked]
    caption = "On the first sample."
    if lost := reference.size + actual.size - both.size:
        caption += f" Left out: {count(lost, 'value')} of NaN or infinity."
    return Chart(
        title,
        caption=caption,
        legend={"torch": "Float model", "delegate": "Runtime"},
        x=x,
        y=Axis("Count (log scale)", 0, powers.high, ticks),
        lines=lines,
        inches=1.6,
    )


def channels(reference: np.ndarray, actual: np.ndarray, op: str) -> Chart:
    """Chart the SQNR of each channel.

    Channels are axis 1 of an image, and otherwise the last axis.
    """
    title = "Error per channel"
    if reference.ndim < 2 or not reference.size or reference.shape != actual.shape:
        return Chart(title, "The tensor has no channel axis.")
    is_image = reference.ndim > 3 or any(word in op for word in ("conv", "pool", "batch"))
    along = 1 if is_image else reference.ndim - 1
    size = reference.shape[along]
    if size > 8 * _CHANNELS:
        return Chart(title, f"Axis {along} has {size:,} channels, which is too many to draw.")
    found = []
    reference, actual = np.moveaxis(reference, along, 0), np.moveaxis(actual, along, 0)
    for channel in range(size):
        noise = Noise()
        noise.add(reference[channel], actual[channel])
        if known(noise.sqnr_db):
            found.append((noise.sqnr_db, channel))
    if not found:
        return Chart(title, _NOT_FINITE)

    shown = sorted(found)[:_CHANNELS]
    y, place = decibel_axis(sqnr for sqnr, _ in shown)
    dots = [
        Dot("drift", channel, place(sqnr), f"channel {channel}: {show('db', sqnr)}")
        for sqnr, channel in shown
    ]
    caption = f"On the first sample. The worst is {dots[0].tip}."
    if len(shown) < len(found):
        caption += f" Only the worst {len(shown)} are drawn."
    return Chart(
        title,
        caption=caption,
        legend={"drift": "SQNR of one channel"},
        x=axis(f"Channel (axis {along})", -0.5, size - 0.5, whole=True),
        y=y,
        dots=dots,
        inches=1.6,
    )
