"""The comparison table: a row for each variant, with its summary and its ratios to baselines."""

import math
from collections.abc import Hashable, Iterator, Mapping

import pandas as pd

from etprof.analysis import clocks
from etprof.analysis.layers import NAN, Cells, median
from etprof.analysis.summary import ratio
from etprof.analysis.tables import Tables
from etprof.analysis.words import listed
from etprof.records.measurement import DEVICE, ESTIMATE, HOST, REMOTE, Measurement

# Keys of `Measurement.timings` and `.facts` that `etprof.compare` adds.
COMPILED, ET_FP32 = "compiled", "et_fp32"
QUANTIZED_EAGER, QUANTIZED_COMPILED = "quantized_eager", "quantized_compiled"
FP32_BYTES, TORCH_QUANTIZED = "fp32_pte_bytes", "torch_quantized_macs_pct"

Variants = Mapping[str, Tables | str]  # a variant that failed is stored as its error message

_FIRST = ["et_ms", "speedup", "speedup_vs_fp32", "sqnr_db", "pte_bytes", "size_vs_fp32", "error"]
_TEXT = ["error", "recipe", "backend", "times", "fp32_variant"]
_CLASSIFIER = ["top1_agreement", "top1_accuracy", "top5_accuracy"]
_UNLISTED = "(built for reference)"
_NO_SPEEDUP = {
    ESTIMATE: "The times of {} are estimates, not measurements, and give no speed-up.",
    DEVICE: "The times of {} come from a dump, which does not say what device wrote it, and give "
    "no speed-up.",
}


def succeeded(variants: Variants) -> dict[str, Tables]:
    return {name: each for name, each in variants.items() if isinstance(each, Tables)}


def variant_table(variants: Variants) -> pd.DataFrame:
    good = succeeded(variants)
    rows = [
        _row(name, good) if name in good else {"error": each} for name, each in variants.items()
    ]
    frame = pd.DataFrame(rows, pd.Index(list(variants), name="variant"))
    columns = dict.fromkeys([*_FIRST, *frame.columns, *_TEXT, "estimated"])
    frame = frame.reindex(columns=list(columns))
    for column in _TEXT:
        frame[column] = frame[column].astype(object).where(frame[column].notna(), "")
    return frame.assign(estimated=frame["estimated"].eq(True))


def _row(name: str, good: Mapping[str, Tables]) -> Cells:
    own, first = good[name], next(iter(good.values()))
    summary, recipe = own.summary, own.measurement.recipe
    compiled, quantized_eager, quantized_compiled, et_fp32 = (
        median(own.measurement.timings.get(side, ()))
        for side in (COMPILED, QUANTIZED_EAGER, QUANTIZED_COMPILED, ET_FP32)
    )
    et_ms = summary["et_ms"] if own.untraced and not summary["emulated"] else NAN
    host_ms = et_ms if own.origin == HOST else NAN

    if fp32 := _fp32_for(name, good):
        versus_fp32, fp32_bytes = _speedup(own, good[fp32]), good[fp32].summary["pte_bytes"]
    else:
        versus_fp32, fp32_bytes = ratio(et_fp32, et_ms), summary.get(FP32_BYTES, NAN)
        fp32 = _UNLISTED if FP32_BYTES in summary else ""
    row = {
        "recipe": recipe.label if recipe.base else "",
        "backend": recipe.backend or "",
        "times": own.origin,
        "fp32_variant": fp32,
        "speedup_vs_fp32": versus_fp32,
        "speedup_vs_first": _speedup(own, first),
        "size_vs_fp32": ratio(summary["pte_bytes"], fp32_bytes),
        "compression_vs_fp32": ratio(fp32_bytes, summary["pte_bytes"]),
        "compression_ratio": summary.get("compression_ratio", NAN),  # as Arm defines it, for TOSA
        "compiled_ms": compiled,
        "speedup_vs_compiled": ratio(compiled, host_ms),
        "quantized_eager_ms": quantized_eager,
        "quantized_eager_speedup": ratio(summary["torch_ms"], quantized_eager),
        "quantized_compiled_ms": quantized_compiled,
        "quantized_compiled_speedup": ratio(compiled, quantized_compiled),
        TORCH_QUANTIZED: summary.get(TORCH_QUANTIZED, NAN),
    }
    worst = {column: own.outputs[column].min() for column in _CLASSIFIER if column in own.outputs}
    return worst | summary | row


def _speedup(own: Tables, baseline: Tables) -> float:
    """Return the speed-up, if both times are untraced or both were traced on the same device."""
    are_alike = (own.untraced and baseline.untraced) or own.origin == REMOTE
    are_comparable = clocks.comparable(own.measurement, baseline.measurement)
    if are_alike and are_comparable and not own.summary["emulated"]:
        return ratio(baseline.summary["et_ms"], own.summary["et_ms"])
    return NAN


def _fp32_for(name: str, good: Mapping[str, Tables]) -> str:
    """Return the name of the fp32 variant of the same model, or "" if there is none.

    If there are several, prefer one whose runs were interleaved with this variant's, then one from
    the same machine, then the first.
    """
    own = good[name]
    floats = [
        each
        for each, other in good.items()
        if other.measurement.recipe.format.is_float32 and _same_model(own, other)
    ]

    def closeness(each: str) -> tuple[bool, bool]:
        other = good[each]
        return own.clock == other.clock, clocks.interleaved(own.measurement, other.measurement)

    return max(floats, key=closeness, default="")


def _same_model(one: Tables, other: Tables) -> bool:
    """Whether two profiles are of the same float model, with inputs of the same size."""
    if clocks.varied_together(one.measurement, other.measurement):
        return one is other
    if clocks.interleaved(one.measurement, other.measurement):
        return True
    return one.title == other.title and _matrix_work(one) == _matrix_work(other)


def _matrix_work(tables: Tables) -> set[object]:
    return {(call.id, call.shape, call.macs) for call in tables.measurement.calls if call.macs > 0}


def ratio_notes(good: Mapping[str, Tables]) -> Iterator[str]:
    """Yield notes on why a ratio is missing, or is less reliable than it looks."""
    for origin, sentence in _NO_SPEEDUP.items():
        if names := [name for name, each in good.items() if each.origin == origin]:
            yield sentence.format(_quoted(names))
    yield from _device_notes(good)
    if on_host := {name: each.measurement for name, each in good.items() if each.origin == HOST}:
        yield from _host_notes(on_host)
    is_of_recipes = not all(each.measurement.varied for each in good.values())
    if is_of_recipes and all(math.isnan(_row(name, good)["size_vs_fp32"]) for name in good):
        yield "No variant is an fp32 program, so nothing is compared with fp32."


def _device_notes(good: Mapping[str, Tables]) -> Iterator[str]:
    by_clock: dict[Hashable, list[str]] = {}
    for name, each in good.items():
        if each.origin == REMOTE:
            by_clock.setdefault(each.measurement.varied or each.clock, []).append(name)
    for names in by_clock.values():
        first, *others = (good[name].measurement for name in names)
        if clocks.emulated(first):
            yield f"The times of {_quoted(names)} are an emulator's, and give no speed-up."
            continue
        yield (
            f"The times of {_quoted(names)} come from a device. They are not compared with "
            "PyTorch's times, or with times from any other machine."
        )
        if not all(clocks.interleaved(first, other) for other in others):
            yield (
                f"{_quoted(names)} were timed in separate runs, so their ratios include any "
                "drift in the device's speed."
            )


def _host_notes(on_host: Mapping[str, Measurement]) -> Iterator[str]:
    first, *others = on_host
    apart = []
    for name in others:
        if clocks.varied_together(on_host[first], on_host[name]):
            continue
        if changes := clocks.machine_changes(on_host[first], on_host[name]):
            yield (
                f"{_quoted([first, name])} were timed on different machines or thread counts "
                f"({changes}), so their times are not compared."
            )
        elif doubt := clocks.machine_doubt(on_host[first], on_host[name]):
            yield f"{_quoted([first, name])} {doubt}. Their times are not compared."
        elif not clocks.interleaved(on_host[first], on_host[name]):
            apart.append(name)
    if apart:
        yield (
            f"{_quoted([first, *apart])} were timed in separate runs, so their ratios include the "
            "machine's drift. etprof.check allows for it."
        )


def variant_notes(good: Mapping[str, Tables]) -> Iterator[str]:
    """Yield each variant's note once, naming the variants that have it unless all do."""
    owners: dict[str, list[str]] = {}
    for name, each in good.items():
        for note in dict.fromkeys(each.notes):
            owners.setdefault(note, []).append(name)
    for note, names in owners.items():
        yield note if len(names) == len(good) else f"{_quoted(names)}: {note}"


def _quoted(names: list[str]) -> str:
    return listed([f'"{name}"' for name in names])
