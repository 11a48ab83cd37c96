"""What `optimize` or `tune` gained: before and after, each change, and the recipe to paste."""

import math
from dataclasses import dataclass

from etprof.analysis.tables import Tables
from etprof.analysis.words import listed
from etprof.records.measurement import Trial
from etprof.views.grids import Grid
from etprof.views.wording import known, show

_NOTABLE_SPEEDUP = 1.1


@dataclass(frozen=True)
class Gains:
    sentence: str
    figures: Grid  # before and after
    changes: Grid
    recipe: str


def of(tables: Tables) -> Gains | None:
    trials = tables.measurement.trials
    chosen = next((trial for trial in trials if trial.chosen), None)
    if chosen is None or not trials[0].change:
        return None
    time = "Time"
    if tables.summary["estimated"]:
        time = "Estimated time"
    elif tables.summary["emulated"]:
        time = "Emulated time"
    both = trials[0], chosen
    figures = {
        "Program": ["Before", "After"],
        time: [show("ms", trial.et_ms) for trial in both],
        "SQNR": [show("db", trial.sqnr_db) for trial in both],
        "Size": [show("bytes", trial.pte_bytes) for trial in both],
    }
    if tables.summary["estimated"] and chosen is not trials[0]:
        figures[time][1] = f"≥ {figures[time][1]}"
    parts = [
        *tables.measurement.interface_changes,
        _incomplete_search(trials),
        _sentence(tables, *both),
    ]
    sentence = " ".join(filter(None, parts))
    return Gains(sentence, Grid.of_texts(figures), _changes(trials), tables.recipe.code)


def _incomplete_search(trials: tuple[Trial, ...]) -> str:
    changes = [trial.change for trial in trials[1:] if trial.unmeasured]
    if not changes:
        return ""
    return (
        f"The search is incomplete: the runs of {listed(changes)} failed twice, so a faster "
        "program may exist. Run it again."
    )


def _sentence(tables: Tables, before: Trial, after: Trial) -> str:
    is_optimized = tables.summary.get("optimized")
    is_complete = not any(trial.unmeasured for trial in tables.measurement.trials)
    if before.chosen:
        if not tables.summary.get("target_met"):
            return "No change came closer to the target, so this is the starting program."
        if not is_complete:
            return "This is the starting program."
        if is_optimized:
            return "There was little to gain: etprof found no change that is measurably faster."
        return "The recipe meets the target as it is."
    if before.unmeasured and known(before.sqnr_db):
        return "The starting program's last runs failed, so the whole gain was not measured."
    if tables.summary["estimated"] and known(before.et_ms):
        return (
            "The layers that stay in float moved to the CPU, whose time the NPU's estimate leaves "
            "out. So the two times give no speed-up, and this program may be much slower."
        )
    if not known(before.et_ms):
        return f"The starting recipe does not run, and this one does. {before.reason}".strip()
    speedup = before.et_ms / after.et_ms if after.et_ms else math.nan
    text = f"It is {speedup:.2f}× as fast as the starting point"
    if speedup < 1:
        text = f"It takes {1 / speedup:.2f}× as long as the starting point"
    if tables.summary["emulated"]:
        text += ", on an emulator"
    if before.sqnr_db < tables.summary["min_sqnr_db"]:
        return f"{text}, which missed the target."
    if is_optimized and is_complete and speedup < _NOTABLE_SPEEDUP:
        return f"There was little to gain. {text}."
    return f"{text}."


def _changes(trials: tuple[Trial, ...]) -> Grid:
    """Build the table of the changes that were tried, without those that were only simulated."""
    shown = [trial for trial in trials[1:] if known(trial.sqnr_db) or trial.reason]
    columns = {
        "Change": [trial.change for trial in shown],
        "Speed-up": [show("speedup", trial.speedup) for trial in shown],
        "SQNR": [show("db", trial.sqnr_db) for trial in shown],
        "Size": [show("bytes", trial.pte_bytes) for trial in shown],
        "Outcome": [_outcome(trial) for trial in shown],
    }
    return Grid.of_texts(columns, last_is_text=True)


def _outcome(trial: Trial) -> str:
    return f"{'Kept' if trial.kept else 'Rejected'}. {trial.reason}".strip()
