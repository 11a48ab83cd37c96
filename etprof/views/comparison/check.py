"""Formats the result of `etprof.check` for a terminal or a test report."""

import math
from collections.abc import Iterator, Sequence

from etprof.analysis.check.changes import FAILED, NON_FINITE, PASSED, UNDECIDED, Change
from etprof.analysis.words import count
from etprof.views.wording import LABELS, layer_label, printable, show

NAMES = LABELS | {
    "et_ms": "Time",
    "encoder_ms": "Encoder",
    "prefill_ms": "Prefill",
    "sram_peak_bytes": "SRAM",
    "kl": "KL divergence",
    NON_FINITE: "NaN or infinite values",
}
_MAX_LAYERS = 5
_MARKS = {PASSED: "ok  ", UNDECIDED: "?   ", FAILED: "FAIL"}
_CANNOT_TELL = (
    "CANNOT TELL: the times are too noisy for this limit. "
    "Profile both again on an idle machine, and raise runs=."
)


def text(judged: Sequence[tuple[Change, float]], notes: Sequence[str]) -> str:
    outcomes = [change.outcome(limit) for change, limit in judged]
    if failed := outcomes.count(FAILED):
        lines = [f"FAILED: {failed} of {count(len(judged), 'limit')} exceeded"]
    else:
        lines = [_CANNOT_TELL if UNDECIDED in outcomes else "Passed"]
    lines += [line for change, limit in judged for line in _lines(change, limit)]
    return "\n".join(map(printable, [*lines, *(f"Note: {note}" for note in notes)]))


def _lines(change: Change, limit: float) -> Iterator[str]:
    figure, outcome = change.figure, change.outcome(limit)
    values = f"{show(figure, change.baseline)} to {show(figure, change.new)}"
    if change.noise:
        values = f"median {values}"
    if figure == NON_FINITE:
        remark = "none are allowed"
    else:
        remark = {"sqnr_db": _decibels, "kl": _nats}.get(figure, _percent)(change, limit)
    if change.change > limit and outcome != FAILED:
        remark += "; over it, but within the noise"
    yield f"  {_MARKS[outcome]}  {NAMES[figure]}: {values} ({remark})"
    for layer, part in list(change.layers.items())[:_MAX_LAYERS]:
        yield f"          {layer_label(layer)}: {_layer_change(figure, part)}"
    if len(change.layers) > _MAX_LAYERS:
        yield f"          and {count(len(change.layers) - _MAX_LAYERS, 'more layer')}"


def _decibels(change: Change, limit: float) -> str:
    amount = "no change beyond float32's rounding"
    if change.change:
        way = "a rise" if change.change < 0 else "a drop"
        amount = f"{way} of {show('drop_db', abs(change.change))}"
    return f"{amount}, limit {limit:g} dB"


def _nats(change: Change, limit: float) -> str:
    return f"{change.change:+z.3g} nats per token, limit {limit:g}"


def _percent(change: Change, limit: float) -> str:
    amount = f"{change.change:+z.1f}%" if math.isfinite(change.change) else "no finite ratio"
    if change.noise:
        amount += f" ± {change.noise:.1f}%"
        if change.figure == "decode_tokens_per_s":
            amount += " in the time per token"
        if not math.isnan(change.drift):
            amount += " after allowing for the machine"
    return f"{amount}, limit {limit:g}%"


def _layer_change(figure: str, part: float) -> str:
    if figure in ("sqnr_db", "kl"):
        return f"its own SQNR {'fell' if part > 0 else 'rose'} by {show('drop_db', abs(part))}"
    if figure == "pte_bytes":
        return f"{show('bytes', abs(part))} {'more' if part > 0 else 'less'} of float weights"
    if figure == "sram_peak_bytes":
        return f"{show('bytes', part)} is in use while it runs"
    if figure == "arena_bytes":
        return f"holds {show('bytes', part)} at the peak"
    if math.isinf(part):
        return "not counted"
    return f"{'adds' if part > 0 else 'saves'} {abs(part):.1f}% of the baseline's total"
