"""The headline of `optimize` or `tune`: the goal, the gain, each change, and the recipe."""

import math
from dataclasses import dataclass

from etprof.analysis.accuracy import confidence, quality
from etprof.analysis.tables import Tables
from etprof.analysis.words import listed
from etprof.records.goal import FLOAT_MACS, MEMORY, SIZE, SQNR, TIME, Goal, Limit, memory_figure
from etprof.records.measurement import Trial
from etprof.views.grids import Grid
from etprof.views.wording import known, label, show

_STOPPED = {
    "time limit": "The search reached its time limit",
    "interrupted": "The search was stopped",
}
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
    goal = _goal_of(tables)
    for name in _further_figures(chosen):
        figures[_heading(name)] = [show(name, trial.figures.get(name)) for trial in both]
    if chosen is not trials[0] and _moved_to_cpu(tables, *both):
        figures[time][1] = f"≥ {figures[time][1]}"
    is_lossy = quality.is_quantized(tables.measurement) or chosen.sqnr_db < quality.ROUNDING_DB
    parts = [
        *tables.measurement.interface_changes,
        _verdict(tables, goal, chosen),
        *(confidence.sentences(tables.measurement) if is_lossy else ()),
        _incomplete_search(tables),
        _advice_to_ship_float(tables, goal),
        _gain(tables, goal, *both),
    ]
    sentence = " ".join(filter(None, parts))
    return Gains(sentence, Grid.of_texts(figures), _changes(trials, chosen), tables.recipe.code)


def _heading(name: str) -> str:
    """A user's metric must not take the place of a column that the tables always have."""
    taken = ("Program", "Time", "SQNR", "Size", "Change", "Speed-up", "Outcome")
    return f"Metric {name}" if label(name) in taken else label(name)


def _goal_of(tables: Tables) -> Goal:
    """Results of the first release have only a target for the SQNR."""
    if tables.measurement.goal:
        return tables.measurement.goal
    minimize = TIME if tables.summary.get("optimized") else FLOAT_MACS
    return Goal(minimize, {SQNR: tables.summary["min_sqnr_db"]})


def _figures_of(trial: Trial) -> dict[str, float]:
    return {SQNR: trial.sqnr_db} | trial.figures


def _further_figures(trial: Trial) -> list[str]:
    """The goal's figures, except those that always have a column."""
    return [name for name in trial.figures if name not in (SQNR, "et_ms", "pte_bytes")]


def _verdict(tables: Tables, goal: Goal, chosen: Trial) -> str:
    figures, is_met = _figures_of(chosen), tables.summary.get("target_met")
    limits = goal.limits if is_met else goal.missed(figures) or goal.limits
    stated = [_describe_limit(each, figures.get(each.name, math.nan)) for each in limits]
    return f"The goal is {'met' if is_met else 'not met'}: {'; '.join(stated)}."


def _describe_limit(limit: Limit, value: float) -> str:
    reached, bound = show(limit.name, value), show(limit.name, limit.bound)
    if reached == bound and value != limit.bound:  # rounding would hide which is larger
        reached, bound = f"{value:.7g}", f"{limit.bound:.7g}"
    name = "the SQNR" if limit.name == SQNR else limit.name
    reached = reached if known(value) else "unknown"
    return f"{name} is {reached}, and must be at {'least' if limit.is_lower else 'most'} {bound}"


def _moved_to_cpu(tables: Tables, before: Trial, after: Trial) -> bool:
    """Whether work left the NPU, and so its estimate. An unknown share counts as a move."""
    return tables.summary["estimated"] and not after.float_macs_pct <= before.float_macs_pct


def _advice_to_ship_float(tables: Tables, goal: Goal) -> str:
    summary, trials = tables.summary, tables.measurement.trials
    if goal.minimize == FLOAT_MACS or not (
        tables.recipe.is_all_float32 and summary.get("target_met")
    ):
        return ""
    if _incomplete_search(tables):
        return "So far, fp32 is the best."
    if goal.min_sqnr_db >= quality.ROUNDING_DB:
        return "Ship fp32: this goal allows no loss of accuracy, which rules out other formats."
    if any(trial.reason.startswith("Not tried") for trial in trials):
        return "This is fp32, because other number formats need real data to be tried."
    better = {TIME: "is faster", SIZE: "is smaller", MEMORY: "takes less memory"}[goal.minimize]
    return f"Ship fp32: no other number format that was tried both meets the goal and {better}."


def _incomplete_search(tables: Tables) -> str:
    if stopped := tables.summary.get("stopped"):
        return f"{_STOPPED.get(stopped, 'The search ended early')}, so a better program may exist."
    failed = [trial for trial in tables.measurement.trials[1:] if trial.unmeasured]
    if not failed:
        return ""
    return (
        f"The search is incomplete: the runs of {listed([trial.change for trial in failed])} "
        "failed, so a better program may exist. `trials` has the cause."
    )


def _gain(tables: Tables, goal: Goal, before: Trial, after: Trial) -> str:
    is_complete = not _incomplete_search(tables)
    if before.chosen:
        if not tables.summary.get("target_met"):
            return "No change came closer to the target, so this is the starting program."
        if not is_complete:
            return "This is the starting program."
        if goal.minimize == TIME:
            return "There was little to gain: etprof found no change that is measurably faster."
        if goal.minimize == FLOAT_MACS:
            return "The recipe meets the target as it is."
        return "This is the starting program."
    if before.unmeasured and known(before.sqnr_db):
        return "The starting program's last runs failed, so the whole gain was not measured."
    if not known(before.sqnr_db):
        return f"The starting recipe does not run, and this one does. {before.reason}".strip()

    changes = _ratios(tables, goal, before, after)
    text = f"Against the starting point, it {listed(changes)}."
    if goal.missed(_figures_of(before)):
        text = f"Against the starting point, which missed the target, it {listed(changes)}."
    elif goal.minimize == TIME and is_complete and before.et_ms < _NOTABLE_SPEEDUP * after.et_ms:
        text = f"There was little to gain. {text}"
    if _moved_to_cpu(tables, before, after):
        text += (
            " The layers that stay in float moved to the CPU, whose time the NPU's estimate leaves "
            "out. So the two times give no speed-up, and this program may be much slower."
        )
    if after.sqnr_db < min(before.sqnr_db, quality.ROUNDING_DB):
        text += f" The cost is that its SQNR falls to {show('db', after.sqnr_db)}."
    return text


def _ratios(tables: Tables, goal: Goal, before: Trial, after: Trial) -> list[str]:
    """Phrases on time, size and memory, beginning with what the goal minimizes."""
    phrases = {SIZE: f"is {after.pte_bytes / before.pte_bytes:.2f}× the size"}
    if not tables.summary["estimated"] and before.et_ms > 0 and after.et_ms > 0:
        speedup = before.et_ms / after.et_ms
        phrases[TIME] = f"is {speedup:.2f}× as fast"
        if speedup < 1:
            phrases[TIME] = f"takes {1 / speedup:.2f}× as long"
        if tables.summary["emulated"]:
            phrases[TIME] += " on an emulator"
    memory = memory_figure(after.figures)
    if goal.minimize == MEMORY and before.figures.get(memory, 0) > 0:
        phrases[MEMORY] = f"takes {after.figures[memory] / before.figures[memory]:.2f}× the memory"
    return [phrases[cost] for cost in sorted(phrases, key=lambda cost: cost != goal.minimize)]


def _changes(trials: tuple[Trial, ...], chosen: Trial) -> Grid:
    """Build the table of the changes that were tried, without those that were only simulated."""
    shown = [trial for trial in trials[1:] if known(trial.sqnr_db) or trial.reason]
    columns = {
        "Change": [trial.change for trial in shown],
        "Speed-up": [show("speedup", trial.speedup) for trial in shown],
        "SQNR": [show("db", trial.sqnr_db) for trial in shown],
        **{
            _heading(name): [show(name, trial.figures.get(name)) for trial in shown]
            for name in _further_figures(chosen)
        },
        "Size": [show("bytes", trial.pte_bytes) for trial in shown],
        "Outcome": [_outcome(trial) for trial in shown],
    }
    return Grid.of_texts(columns, last_is_text=True)


def _outcome(trial: Trial) -> str:
    return f"{'Kept' if trial.kept else 'Not kept'}. {trial.reason}".strip()
