"""Defines a search's goal, and checks whether a measured program meets it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from etprof.analysis.accuracy import quality
from etprof.analysis.accuracy.sample_noise import held_to_target
from etprof.lowering.built_program import Built

# What a search can minimize: the measured time, or the share of the MACs that stay in float.
TIME, FLOAT_MACS = "time", "float_macs"


@dataclass(frozen=True)
class Goal:
    """What to minimize, and lower limits on metrics. With no limits, nothing is searched."""

    minimize: str
    at_least: Mapping[str, float] = field(default_factory=dict)

    @property
    def min_sqnr_db(self) -> float:
        return self.at_least["sqnr_db"]


def worst_sqnr_db(built: Built) -> float:
    """Return the lowest SQNR among outputs, parts of concatenated outputs and outlier samples."""
    outputs = built.measurement.outputs
    found = [reading.sqnr_db for reading in quality.readings(outputs)]
    for output in outputs:
        found.append(held_to_target(output.metrics["sqnr_db"], output.by_sample, output.in_order))
    return min((each for each in found if not math.isnan(each)), default=math.inf)


def judge(best: Built, goal: Goal) -> Built:
    """Record whether the goal was met, with notes on how that was judged."""
    target_db = goal.min_sqnr_db
    sqnr_db, notes = worst_sqnr_db(best), []
    is_met = bool(sqnr_db >= target_db)
    if not is_met:
        notes.append(
            f"The target of {target_db:g} dB was not met. "
            f"This is the best found, at {sqnr_db:.1f} dB."
        )
    if sqnr_db < quality.weakest(best.measurement.outputs).sqnr_db:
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
    best = best.with_fields(notes=(*notes, *best.measurement.notes))
    return best.with_facts(target_met=is_met, min_sqnr_db=float(target_db))
