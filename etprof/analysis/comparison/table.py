"""One row a variant: its summary, and its ratios to baselines that the columns name."""

import math
from collections.abc import Mapping
from typing import Any

import pandas as pd

from etprof.analysis import clocks
from etprof.analysis.layers import NAN, median
from etprof.analysis.summary import ratio
from etprof.analysis.tables import Tables
from etprof.records.measurement import DEVICE, ESTIMATE, HOST

# Keys of `Measurement.timings` and `.facts` that `etprof.compare` adds.
COMPILED, QUANTIZED_EAGER, QUANTIZED_COMPILED, ET_FP32 = (
    "compiled",
    "quantized_eager",
    "quantized_compiled",
    "et_fp32",
)
FP32_BYTES, TORCH_QUANTIZED = "fp32_pte_bytes", "torch_quantized_macs_pct"

Variants = Mapping[str, Tables | str]  # a failed variant is its cause

_FIRST = ["et_ms", "speedup", "speedup_vs_fp32", "sqnr_db", "pte_bytes", "size_vs_fp32", "error"]
_TEXT = ["error", "recipe", "backend", "times", "fp32_variant"]
_CLASSIFIER = ["top1_agreement", "top1_accuracy", "top5_accuracy"]
_UNLISTED = "(built for reference)"


def succeeded(variants: Variants) -> dict[str, Tables]:
    return {name: each for name, each in variants.items() if isinstance(each, Tables)}


def table(variants: Variants) -> pd.DataFrame:
    good = succeeded(variants)
    rows = [
        _row(name, good) if name in good else {"error": each} for name, each in variants.items()
    ]
    frame = pd.DataFrame(rows, pd.Index(list(variants), name="variant"))
    frame = frame.reindex(
        columns=list(dict.fromkeys([*_FIRST, *frame.columns, *_TEXT, "estimated"]))
    )
    texts = {
        column: frame[column].astype(object).where(frame[column].notna(), "") for column in _TEXT
    }
    return frame.assign(**texts, estimated=frame["estimated"].eq(True))


def _row(name: str, good: Mapping[str, Tables]) -> dict[str, Any]:
    own, first = good[name], next(iter(good.values()))
    summary, recipe = own.summary, own.measurement.recipe
    ms = {side: median(samples) for side, samples in own.measurement.timings.items()}
    compiled, eager_q, compiled_q = (
        ms.get(side, NAN) for side in (COMPILED, QUANTIZED_EAGER, QUANTIZED_COMPILED)
    )
    et_ms = summary["et_ms"] if own.untraced else NAN

    fp32 = _fp32_for(name, good)
    if fp32:
        versus_fp32, fp32_bytes = _speedup(own, good[fp32]), good[fp32].summary["pte_bytes"]
    else:
        versus_fp32, fp32_bytes = ratio(ms.get(ET_FP32, NAN), et_ms), summary.get(FP32_BYTES, NAN)
    row = {
        "recipe": recipe.label if recipe.base else "",
        "backend": recipe.backend or "",
        "times": own.origin,
        "fp32_variant": fp32 or _UNLISTED * (FP32_BYTES in summary),
        "speedup_vs_fp32": versus_fp32,
        "speedup_vs_first": _speedup(own, first),
        "size_vs_fp32": ratio(summary["pte_bytes"], fp32_bytes),
        "compression_vs_fp32": ratio(fp32_bytes, summary["pte_bytes"]),
        "compression_ratio": summary.get("compression_ratio", NAN),  # Arm's, of the TOSA graph
        "compiled_ms": compiled,
        "speedup_vs_compiled": ratio(compiled, et_ms),
        "quantized_eager_ms": eager_q,
        "quantized_eager_speedup": ratio(summary["torch_ms"], eager_q),
        "quantized_compiled_ms": compiled_q,
        "quantized_compiled_speedup": ratio(compiled, compiled_q),
        TORCH_QUANTIZED: summary.get(TORCH_QUANTIZED, NAN),
    }
    worst = {column: own.outputs[column].min() for column in _CLASSIFIER if column in own.outputs}
    return worst | summary | row


def _speedup(own: Tables, baseline: Tables) -> float:
    alike = own.untraced and baseline.untraced
    alike &= own.clock == baseline.clock
    return ratio(baseline.summary["et_ms"], own.summary["et_ms"]) if alike else NAN


def _fp32_for(name: str, good: Mapping[str, Tables]) -> str:
    """The fp32 variant of the same model: one timed in turn with it, else on the same machine, else the first."""
    own = good[name]
    floats = [
        each
        for each, other in good.items()
        if other.measurement.recipe.base == "fp32" and _same(own, other)
    ]

    def distance(each: str) -> tuple[bool, bool]:
        return own.clock != good[each].clock, not clocks.in_turns(
            own.measurement, good[each].measurement
        )

    return min(floats, key=distance, default="")


def _same(one: Tables, other: Tables) -> bool:
    """Whether two profiles are of one float model, on inputs of one size."""
    if one is other or clocks.in_turns(one.measurement, other.measurement):
        return True
    work = [
        {(call.id, call.shape, call.macs) for call in each.measurement.calls if call.macs > 0}
        for each in (one, other)
    ]
    return one.title == other.title and work[0] == work[1]


def notes(variants: Variants) -> list[str]:
    """Why a ratio is missing, or is less sure than it looks."""
    good, found = succeeded(variants), []
    reasons = {
        ESTIMATE: "The times of {} are estimates, not measurements, and give no speed-up.",
        DEVICE: "The times of {} come from a dump, which does not say what device wrote it, and give no speed-up.",
    }
    for origin, sentence in reasons.items():
        if names := [name for name, each in good.items() if each.origin == origin]:
            found.append(sentence.format(_listed(names)))
    hosted = {name: each for name, each in good.items() if each.origin == HOST}
    apart = []
    for name, each in list(hosted.items())[1:]:
        first = next(iter(hosted))
        if changes := clocks.machine_changes(hosted[first].measurement, each.measurement):
            found.append(
                f"{_listed([first, name])} were timed on different machines or thread counts ({changes}), "
                "so their times are not set against each other."
            )
        elif not clocks.in_turns(hosted[first].measurement, each.measurement):
            apart.append(name)
    if apart:
        found.append(
            f"{_listed([next(iter(hosted)), *apart])} were timed in separate runs, so their ratios include the "
            "machine's drift. etprof.check allows for it."
        )
    if good and all(math.isnan(_row(name, good)["size_vs_fp32"]) for name in good):
        found.append("No variant is an fp32 program, so nothing is set against fp32.")
    return found


def variant_notes(variants: Variants) -> list[str]:
    """The variants' own notes, each once, and named where not all have it."""
    good = succeeded(variants)
    owners: dict[str, list[str]] = {}
    for name, each in good.items():
        for note in dict.fromkeys(each.notes):
            owners.setdefault(note, []).append(name)
    return [
        note if len(names) == len(good) else f"{_listed(names)}: {note}"
        for note, names in owners.items()
    ]


def _listed(names: list[str]) -> str:
    quoted = [f'"{name}"' for name in names]
    return " and ".join(filter(None, [", ".join(quoted[:-1]), quoted[-1]]))
