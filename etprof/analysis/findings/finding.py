"""What a rule finds, and the parts that rules build their findings from."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import pandas as pd

from etprof.analysis.evidence import Evidence
from etprof.records.recipe import CUSTOM, DEFAULT_BACKEND

SEVERITIES = ("error", "warning", "info")
WORTH_PCT, _LARGE_PCT = 5, 15  # of the traced run


@dataclass(frozen=True)
class Finding:
    code: str
    severity: str
    message: str  # the evidence, in numbers
    fix: str
    cost: float = 0.0  # the percentage of run time, or the decibels, that it costs
    layer: str = ""  # "" for a finding about the whole model


Rule = Callable[[Evidence], Iterable[Finding]]


def run_name(evidence: Evidence) -> str:
    return "the emulated run" if evidence.summary["emulated"] else "the run"


def costliest(findings: Iterable[Finding], most: int | None) -> list[Finding]:
    return sorted(findings, key=lambda finding: -finding.cost)[:most]


def share_of_run(evidence: Evidence, times: pd.Series) -> float:
    """The percentage of the traced run that `times` add up to."""
    whole = evidence.layers[f"et_{evidence.unit}"].sum()
    return 100 * times.sum() / whole if whole else 0.0


def time_severity(share: float) -> str:
    return "warning" if share >= _LARGE_PCT else "info"


def name_layers(layers: pd.Series, op: str) -> str:
    return f"{len(layers)} {op} layers" if len(layers) > 1 else layers.iloc[0]


def tune_code(evidence: Evidence) -> str:
    """The call that tunes the profile's recipe."""
    recipe = recipe_code(evidence)
    if recipe == "etprof.Recipe('int8')":  # the default
        return "etprof.tune(model, args, calibration=data)"
    return f"etprof.tune(model, args, calibration=data, recipe={recipe})"


def recipe_code(evidence: Evidence, *modules: str, base: str = "", **options: object) -> str:
    """The code for the profile's recipe, with `modules` kept in float and the rest set too."""
    recipe = evidence.measurement.recipe
    chosen = base or recipe.base
    arguments = ["your_quantizer" if chosen == CUSTOM else repr(chosen)]
    if recipe.backend not in (None, DEFAULT_BACKEND, CUSTOM):
        arguments.append(f"backend={recipe.backend!r}")
    if kept := list(dict.fromkeys([*recipe.keep_float, *modules])):
        arguments.append(f"keep_float={kept}")
    if options := {**recipe.options, **options}:
        arguments.append(f"options={options}")
    if recipe.passes:
        arguments.append("passes=your_passes")
    return f"etprof.Recipe({', '.join(arguments)})"
