"""Reads the figures that a goal limits from a measured program, and judges the result."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from etprof.analysis.accuracy import confidence, quality
from etprof.analysis.accuracy.metrics import Metric, takes_label
from etprof.analysis.accuracy.sample_noise import held_to_target
from etprof.analysis.evidence import Evidence
from etprof.lowering.built_program import Built
from etprof.records.goal import FLOAT_MACS, MEMORY, SIZE, SQNR, TIME, Goal, memory_figure
from etprof.records.measurement import Measurement, Output

# The summary's figures that can have a limit, each with the cost that a search lowers to meet it.
SUMMARY_FIGURES = {
    **dict.fromkeys(["et_ms", "traced_ms", "et_cycles", "speedup", "torch_ms"], TIME),
    **dict.fromkeys(["delegated_pct", "attributed_pct", "partitions", "crossing_bytes"], TIME),
    **dict.fromkeys(["pte_bytes", "weight_bytes", "flash_bytes", "load_ms"], SIZE),
    **dict.fromkeys(["quantized_macs_pct", "compression_ratio", "npu_partitions"], SIZE),
    **dict.fromkeys(["cpu_operators", "portable_operators"], SIZE),
    **dict.fromkeys(["peak_rss_bytes", "arena_bytes", "peak_bytes", "scratch_bytes"], MEMORY),
    **dict.fromkeys(["ram_bytes", "sram_peak_bytes"], MEMORY),
}
PART_SQNR = "part_sqnr_db"
_FROM_LABELS = ("top1_accuracy", "top5_accuracy", "float_top1_accuracy", "float_top5_accuracy")
TOP_K = ("top1_agreement", *_FROM_LABELS)
# The columns of `outputs` that say nothing of the program's accuracy.
_ABOUT_THE_DATA = ("samples", "worst_sample", "reference_rms", "shared_nan", *_FROM_LABELS[2:])
OUTPUT_FIGURES = (
    SQNR, PART_SQNR, "worst_sqnr_db", "cosine", "mse", "max_abs_error", "mean_abs_error",
    "max_error", "max_percentage_error", "mean_rel_error", "max_rel_error", "atol", "rtol",
    "non_finite", "samples", "worst_sample", "reference_rms", "shared_nan", *TOP_K,
)  # fmt: skip


def on_accuracy(goal: Goal) -> Goal:
    """The goal with only its limits on the outputs."""

    def of_outputs(bounds: Mapping[str, float]) -> dict[str, float]:
        return {name: bound for name, bound in bounds.items() if name not in SUMMARY_FIGURES}

    return replace(goal, at_least=of_outputs(goal.at_least), at_most=of_outputs(goal.at_most))


def limits_accuracy(goal: Goal) -> bool:
    return any(name not in _ABOUT_THE_DATA for name in on_accuracy(goal).names)


def needs_labels(goal: Goal, metrics: Mapping[str, Metric]) -> bool:
    with_label = [name for name, metric in metrics.items() if takes_label(metric)]
    return any(name in (*_FROM_LABELS, *with_label) for name in goal.names)


def counts_hits(goal: Goal, metrics: Mapping[str, Metric]) -> bool:
    """Whether a limit is on a share of right answers, which only many samples can measure."""
    return needs_labels(goal, metrics) or any(name in TOP_K for name in goal.names)


def worst_sqnr_db(outputs: Sequence[Output]) -> float:
    """Return the lowest SQNR among outputs, parts of concatenated outputs and outlier samples."""
    found = [reading.sqnr_db for reading in quality.readings(outputs)]
    for output in outputs:
        found.append(held_to_target(output.metrics[SQNR], output.by_sample, output.in_order))
    return min((each for each in found if not math.isnan(each)), default=math.inf)


def output_figures(outputs: Sequence[Output], goal: Goal) -> dict[str, float]:
    """The SQNR, and the worst output's value of each figure that the goal limits."""
    figures = {}
    for name in on_accuracy(goal).names:
        values: list[float] = []
        for output in outputs:
            if name == PART_SQNR:
                values += output.parts.values()
            elif name in output.metrics and not _is_undefined(output, name):
                values.append(output.metrics[name])
        if values:
            figures[name] = goal.worst(name, values)
    sqnr_db = quality.weakest(outputs).sqnr_db
    if SQNR in goal.names or math.isnan(sqnr_db):
        sqnr_db = worst_sqnr_db(outputs)
    return figures | {SQNR: sqnr_db}


def _is_undefined(output: Output, name: str) -> bool:
    """An empty or exact output can lack a figure, as a tensor of zeros lacks a cosine."""
    return math.isnan(output.metrics[name]) and not output.metrics[SQNR] < math.inf


def figures_of(measurement: Measurement, goal: Goal) -> dict[str, float]:
    """Every figure that the goal limits, and the memory if that is what it minimizes."""
    figures = output_figures(measurement.outputs, goal)
    summary = Evidence(measurement).summary
    for name in goal.names:
        if name in SUMMARY_FIGURES and name in summary:
            figures[name] = float(summary[name])
    # An NPU's estimate leaves out the layers that run on the CPU, so it cannot meet a time limit.
    if summary["estimated"] and summary["quantized_macs_pct"] < 100:
        figures |= {
            name: math.nan for name in ("et_ms", "traced_ms", "et_cycles") if name in figures
        }
    if goal.minimize == MEMORY:
        name = memory_figure(summary)
        figures[name] = float(summary[name])
    return figures


def shortfalls(goal: Goal, figures: Mapping[str, float]) -> tuple[float, float]:
    """A key that sorts programs by how near they come to the goal. Accuracy counts first."""
    return on_accuracy(goal).shortfall(figures), goal.shortfall(figures)


def judge(best: Built, goal: Goal, held_out: int) -> Built:
    """Record whether the goal was met, with notes on how that was judged."""
    figures = next(trial.figures for trial in best.measurement.trials if trial.chosen)
    notes = []
    sqnr_db = figures[SQNR]
    for limit in goal.missed(figures):
        value = figures.get(limit.name, math.nan)
        target, reached = f"{limit.bound:g} for {limit.name}", f"{value:g}"
        if limit.name == SQNR:
            target, reached = f"{limit.bound:g} dB", f"{value:.1f} dB"
        notes.append(f"The target of {target} was not met. This is the best found, at {reached}.")
    if SQNR in goal.names and sqnr_db < quality.weakest(best.measurement.outputs).sqnr_db:
        notes.append(
            f"One sample reads {sqnr_db:.1f} dB, far below the rest, so the target was judged by "
            "that sample. `by_sample` shows which it is."
        )
    is_all_kept = best.measurement.recipe.keep_float and not quality.is_quantized(best.measurement)
    if is_all_kept and best.measurement.sensitivity:
        notes.append(
            "Nothing is quantized: the search found no module that could be quantized within the "
            "target. `sensitivity` shows how much accuracy each module costs."
        )
    best = best.with_fields(goal=goal).with_facts(target_met=not goal.missed(figures))
    if SQNR in goal.at_least:
        best = best.with_facts(min_sqnr_db=float(goal.min_sqnr_db))
    if goal.minimize != FLOAT_MACS:
        best = best.with_facts(optimized=True, held_out_samples=held_out)
        notes += confidence.sentences(best.measurement)
    return best.with_fields(notes=(*notes, *best.measurement.notes))
