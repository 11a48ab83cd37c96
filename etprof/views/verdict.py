"""The sentences and headline figures that open a report: speed, slowest layers and accuracy."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from etprof.analysis import clocks, interface
from etprof.analysis.accuracy import quality
from etprof.analysis.generation import phase
from etprof.analysis.layers import UNACCOUNTED, total
from etprof.analysis.summary import ratio
from etprof.analysis.tables import Tables
from etprof.analysis.words import count, listed
from etprof.records.measurement import CALIBRATION, DEVICE, ESTIMATE, EXAMPLE, HOST, REMOTE
from etprof.views import coverage, rows, sources
from etprof.views.rows import Row
from etprof.views.wording import duration, known, label, show

RUINED = "The output is ruined."
_SAME_SPEED = 1.05
_NOTABLE_DB = 1  # a part of an output is named if its SQNR is this much below the whole's
_LISTED_CALLS = 16
_PLAIN_FIGURES = (
    "pte_bytes",
    "peak_rss_bytes",
    "arena_bytes",
    "measured_cycles",
    "sram_peak_bytes",
    "flash_bytes",
    "ram_bytes",
)
_SETTINGS = ("memory_mode", "system_config")


@dataclass(frozen=True)
class Figure:
    label: str
    value: str
    remark: str = ""


def build(tables: Tables) -> str:
    """Describe how the program was built: its recipe and backend, as far as they are known."""
    recipe, method = tables.recipe.named(), tables.measurement.method
    backend = recipe.backend
    if method and not backend:
        delegates = [each.backend for each in method.instructions if each.delegated]
        backend = ", ".join(dict.fromkeys(delegates))
    parts = [recipe.label if recipe.base else "", backend, *map(tables.summary.get, _SETTINGS)]
    if machine := clocks.device(tables.measurement):
        parts.append(machine.address)
    return " · ".join(str(part) for part in parts if part)


def subject(tables: Tables) -> str:
    return " · ".join(filter(None, [tables.title, build(tables)]))


def headline(tables: Tables) -> list[Figure]:
    """Return the main figures of the summary, leaving out those that were not measured."""
    summary = tables.summary
    how = sources.trace_kind(tables)
    if tables.untraced and not summary["emulated"]:
        how = "untraced median" if clocks.timed_apart(tables.measurement) else "median"
    if sources.is_lower_bound(tables):
        how += ", at least"
    torch_how = how if known(summary["speedup"]) else "on the host"
    output = "worst output" if len(tables.outputs) > 1 else "higher is closer"
    wanted = {  # summary key: (label, remark)
        "et_ms": ("ExecuTorch", how + margin(summary, "et", ", {}")),
        "et_cycles": ("Cycles", "traced" if tables.origin == HOST else how),
        "torch_ms": ("PyTorch eager", torch_how + margin(summary, "torch", ", {}")),
        "speedup": ("Speed-up", f"over {_eager_name(tables)}"),
        "kl": ("KL divergence", "nats per token, over both phases"),
        "sqnr_db": ("Output SQNR", output),
        "part_sqnr_db": ("Worst part", "of a joined output"),
        "delegated_pct": ("Delegated", "of kernel time"),
        **{key: (label(key), "") for key in _PLAIN_FIGURES},
    }
    # An ETDump records no memory use, so the peak comes from where etprof ran the program.
    if tables.origin == DEVICE:
        device = tables.measurement.device
        where = device.address if device else "the host"
        wanted["peak_rss_bytes"] = (label("peak_rss_bytes"), f"on {where}")
    if is_ruined(tables):
        wanted["speedup"] = ("Speed-up", "with a ruined output")
        accuracy = {key: wanted[key] for key in ("kl", "sqnr_db", "part_sqnr_db")}
        wanted = accuracy | wanted
    if tables.origin in (ESTIMATE, REMOTE):
        del wanted["torch_ms"], wanted["speedup"]
    return [
        Figure(name, show(key, summary[key]), remark)
        for key, (name, remark) in wanted.items()
        if known(summary.get(key))
    ]


def margin(summary: Mapping[str, Any], time: str, form: str = " {}") -> str:
    """The 95% margin of a time such as "et" or "torch", as in " ±1.2%". "" if there is none."""
    pct = 100 * ratio(summary[f"{time}_margin_ms"], summary[f"{time}_ms"])
    if not pct > 0:
        return ""
    return form.format(f"±{max(pct, 0.1):.1f}%" if pct < 10 else f"±{pct:.0f}%")


def sentences(tables: Tables, table: Sequence[Row]) -> dict[str, str]:
    """Return one sentence for each topic.

    Accuracy comes first if it is poor. `table` is `rows.of(tables)`.
    """
    found = {
        "Speed": _speed(tables),
        "Cost": _cost(tables, table),
        "Backends": coverage.sentence(tables),
        "Accuracy": _accuracy(tables),
        "Target": _target(tables),
    }
    if method := tables.measurement.method:
        found |= interface.describe(tables.measurement, method, brief=True)
    if _is_poor(tables):
        found = {"Accuracy": found["Accuracy"]} | found
    return {topic: sentence for topic, sentence in found.items() if sentence}


def _speed(tables: Tables) -> str:
    summary = tables.summary
    time = summary[f"et_{tables.unit}"]
    if not known(time):
        return "The runtime was not timed."
    took = duration(time, tables.unit) + margin(summary, "et")
    if tables.origin == ESTIMATE:
        if tables.unit == "ms" and known(summary["et_cycles"]):
            took += f" ({duration(summary['et_cycles'], 'cycles')})"
        text = f"One run is estimated at {took}; this is not a measurement."
    elif tables.origin == DEVICE:
        text = f"One run takes {took} in the dump, with tracing on."
    elif machine := clocks.device(tables.measurement):
        where = f"on the {machine.processor} at {machine.address}"
        if machine.emulated:
            return f"An emulated run takes {took} {where}; real hardware's time was not measured."
        return f"ExecuTorch takes {took} a run {where}."
    else:
        return f"ExecuTorch takes {took}{_against_eager(tables)}."
    if untimed := sources.untimed_kernels(tables):
        text += f" That leaves out {count(untimed, 'kernel')} whose time is unknown, not zero."
    return text


def _eager_name(tables: Tables) -> str:
    """Name the PyTorch baseline, with its precision if it is not float.

    The precision matters because PyTorch emulates most quantized operators, which is slow.
    """
    if precision := tables.summary.get("reference_precision"):
        return f"the same {precision} model in PyTorch eager"
    return "PyTorch eager"


def _against_eager(tables: Tables) -> str:
    """Finish the sentence on speed by comparing with PyTorch eager.

    It calls one side faster only if the interquartile ranges of their run times do not overlap.
    """
    speedup, timings = tables.summary["speedup"], tables.measurement.timings
    if not known(speedup) or speedup <= 0:
        return " a run"
    took = show("ms", tables.summary["torch_ms"]) + margin(tables.summary, "torch")
    eager = f"{_eager_name(tables)} ({took})"
    factor = max(speedup, 1 / speedup)
    if factor < _SAME_SPEED:
        return f", about the same as {eager}"
    low, high = np.nanpercentile(timings["et"], [25, 75])
    eager_low, eager_high = np.nanpercentile(timings["torch"], [25, 75])
    if low <= eager_high and eager_low <= high:
        return f"; the runs vary too much to tell it from {eager}"
    return f", {factor:.2f}× {'faster' if speedup > 1 else 'slower'} than {eager}"


def _cost(tables: Tables, table: Sequence[Row]) -> str:
    timed = [row for row in rows.ranked(table, "time") if row.time > 0 and row.layer != UNACCOUNTED]
    if not timed:
        return sources.resolution(tables)
    whole = total(row.time for row in table)
    kind = {ESTIMATE: "estimated", DEVICE: "dump's"}.get(tables.origin, "traced")
    if tables.summary["emulated"]:
        kind = "emulated"
    lead = "By estimate, the" if sources.splits_by_estimate(tables) else "The"
    top = ", then ".join(f"{row.name} ({show('pct', 100 * row.time / whole)})" for row in timed[:3])
    text = f"{lead} costliest in the {kind} run is {top}."
    portable = sum(row.parts.get("portable", 0) for row in table) / whole
    if portable >= 0.05:
        text += f" Portable kernels, outside any delegate, take {portable:.0%} of the run."
    return text + unaccounted_remark(table, whole, "run")


def unaccounted_remark(table: Sequence[Row], whole: float, run_name: str) -> str:
    """Say how much of the time no kernel accounts for, if that is over a tenth."""
    share = sum(row.time for row in table if row.layer == UNACCOUNTED) / whole
    return f" {share:.0%} of the {run_name} is outside any timed kernel." if share > 0.1 else ""


def _is_poor(tables: Tables) -> bool:
    if phase.is_phase(tables):
        return phase.kl_of(tables) >= phase.HURT_KL
    return tables.weakest.sqnr_db < quality.POOR_DB


def is_ruined(tables: Tables) -> bool:
    if phase.is_phase(tables):
        return phase.kl_of(tables) >= phase.RUINED_KL
    return tables.weakest.sqnr_db < quality.RUINED_DB


def _accuracy(tables: Tables) -> str:
    sqnr = tables.weakest.sqnr_db
    if not known(sqnr):
        return "The output's error was not measured."
    if phase.is_phase(tables):
        return _accuracy_of_phase(tables)
    text = f"{closeness(tables)}{_describe_inputs(tables)}{_grade(sqnr)}{_top1(tables)}"
    if sqnr >= quality.ROUNDING_DB:
        return text
    lead = f"{RUINED} " if is_ruined(tables) else ""
    return f"{lead}{text}{quality.blame(tables.layers)}"


def _accuracy_of_phase(tables: Tables) -> str:
    """Describe the accuracy of a language model's prefill or decode phase.

    Both phases are graded by the same KL divergence; the SQNR only helps to find the layer at
    fault.
    """
    kl, sqnr = phase.kl_of(tables), tables.weakest.sqnr_db
    text = (
        f"{phase.grade(kl)} Over both phases, the KL divergence from float is {show('kl', kl)} "
        f"nats per token. The logits of {tables.summary['phase']} have an SQNR of "
        f"{show('db', sqnr)}."
    )
    if sqnr < quality.ROUNDING_DB:
        text += quality.blame(tables.layers)
    return text.strip()


def _describe_inputs(tables: Tables) -> str:
    """Say which inputs the SQNR was measured on.

    For a model with state, also say how the SQNR changes from call to call.
    """
    measurement, summary = tables.measurement, tables.summary
    output = next(each for each in measurement.outputs if each.name == tables.weakest.output)
    number = int(output.metrics.get("samples", 1))
    if summary.get("inputs_made_up") and measurement.error_source in ("", EXAMPLE):
        inputs = "made-up inputs"
    elif measurement.error_source == EXAMPLE:
        inputs = "the example input alone"
    elif measurement.error_source == CALIBRATION:
        inputs = f"{number} calibration {'batch' if number == 1 else 'batches'}"
    else:
        inputs = count(number, "sample")
    if summary.get("inputs_blank"):
        inputs += ", where an input holds one value throughout"
    if not output.in_order or number < 2:
        return f" It was measured on {inputs}."

    text = f" That is the worst of {number} calls in a row, with the state carried, on {inputs}."
    if tables.weakest.sqnr_db >= quality.ROUNDING_DB:
        return text
    if number <= _LISTED_CALLS:
        figures = [f"{each:z.0f}" for each in output.by_sample]
        return f"{text} Call by call it reads {listed(figures)} dB."
    first, last = (show("db", output.by_sample[place]) for place in (0, -1))
    return f"{text} The first call reads {first} and the last {last}; `by_sample` has them all."


def _grade(sqnr: float) -> str:
    if not math.isfinite(sqnr):
        return ""
    if sqnr >= quality.GOOD_DB:
        grade = f"from {quality.GOOD_DB} dB it is good"
    elif sqnr >= quality.POOR_DB:
        grade = f"{quality.POOR_DB} to {quality.GOOD_DB} dB is fair, so check it on your task"
    else:
        grade = f"under {quality.POOR_DB} dB it is poor"
    return f" SQNR is the signal-to-quantization-noise ratio: {grade}."


def _top1(tables: Tables) -> str:
    """Describe the top-1 agreement of the outputs that are known to be class scores."""
    known_scores = [each.metrics for each in tables.measurement.outputs if each.class_scores]
    if not known_scores:
        return ""
    worst = min(known_scores, key=lambda metrics: metrics["top1_agreement"])
    text = f" Top-1 agreement is {show('agreement', worst['top1_agreement'])}"
    if "samples" in worst:
        text += f" on {count(int(worst['samples']), 'sample')}"
    return f"{text}."


def closeness(tables: Tables) -> str:
    """Say how close the outputs are to the reference. Call it only if the error was measured."""
    sqnr, weakest, measurement = tables.summary["sqnr_db"], tables.weakest, tables.measurement
    output = "The worst output" if len(tables.outputs) > 1 else "The output"
    if is_ruined(tables) and len(tables.outputs) == 1:
        output = "It"
    reference = "the float model" if measurement.errors or measurement.eager else "the reference"
    if "reference_precision" in tables.summary:
        reference = _eager_name(tables)
    if weakest.sqnr_db == math.inf:
        return f"Every output equals that of {reference} exactly."
    if weakest.sqnr_db >= quality.ROUNDING_DB:
        return f"{output} matches {reference} to rounding ({show('db', sqnr)} SQNR)."
    for each in measurement.outputs:
        if each.metrics.get("shared_nan"):
            subject = quality.Reading(each.name).subject
            return f"{subject} contains NaN in both {reference} and the program."
    if any(each.metrics.get("non_finite") for each in measurement.outputs):
        return f"{output} has NaN or infinity that {reference} does not."
    if sqnr == -math.inf:
        return f"{output} is all zero in {reference}, but not in the program."
    if weakest.part and weakest.sqnr_db < sqnr - _NOTABLE_DB:
        whole = next(each for each in measurement.outputs if each.name == weakest.output)
        return (
            f"{weakest.subject} has an SQNR of {show('db', weakest.sqnr_db)} against {reference}, "
            f"though the whole reads {show('db', whole.metrics['sqnr_db'])}."
        )
    return f"{output} has an SQNR of {show('db', sqnr)} against {reference}."


def _target(tables: Tables) -> str:
    met, target = tables.summary.get("target_met"), show("db", tables.summary.get("min_sqnr_db"))
    if met is None or tables.summary.get("optimized"):  # the headline of `optimize` says it all
        return ""
    if not quality.is_quantized(tables.measurement):
        outcome = "is met, but nothing" if met else "is not met, although nothing"
        return f"The target of {target} {outcome} is quantized: the whole model is in float."
    kept = listed(tables.recipe.keep_float or ["no module"])
    outcome = "is met" if met else "is not met. This is the best that was found"
    return f"The target of {target} {outcome}, with {kept} in float."


def program(tables: Tables) -> dict[str, dict[str, str]]:
    """Describe each method of the .pte: its inputs, outputs, delegates, operators and memory."""
    if not tables.program:
        return {}
    described = {}
    for method in tables.program.methods:
        steps = [each for each in method.instructions if not each.control]
        described[method.name] = {
            **interface.describe(tables.measurement, method),
            "Delegates": _tally(each.name for each in steps if each.delegated),
            "Operators": _tally(each.name for each in steps if not each.delegated),
            "Arena": show("bytes", method.arena_bytes),
        }
        if method.scratch_bytes:
            described[method.name]["Delegate scratch"] = show("bytes", method.scratch_bytes)
            described[method.name]["Total RAM"] = show("bytes", method.ram_bytes)
    return described


def _tally(names: Iterable[str]) -> str:
    return ", ".join(f"{name} ×{times}" for name, times in Counter(names).most_common()) or "none"


def weights(tables: Tables) -> str:
    if not tables.program:
        return ""
    size, held = show("bytes", tables.program.bytes), show("bytes", tables.program.weight_bytes)
    text = f"The program is {size}, with {held} of weights."
    if tables.program.needs_ptd:
        text += " More are in a .ptd file."
    return text
