"""What a rule finds, and the parts that rules build their findings from."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import pandas as pd

from etprof import delegates
from etprof.analysis import search
from etprof.analysis.evidence import Evidence
from etprof.records.program import PORTABLE
from etprof.records.recipe import CUSTOM, Recipe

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
    recipe: Recipe | None = None  # the profile's own, with the fix applied
    others: tuple[str, ...] = ()  # the other layers that it is about

    def naming(self, others: Iterable[str]) -> "Finding":
        return replace(self, others=tuple(others))

    def as_row(self) -> dict[str, Any]:
        """In the table, `layers` holds every layer that it is about, its main one first."""
        row = dict(vars(self))
        layers = filter(None, (self.layer, *row.pop("others")))
        return row | {"layers": tuple(dict.fromkeys(layers))}


class Cure(NamedTuple):
    fix: str
    recipe: Recipe | None = None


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
    recipe = evidence.recipe.code
    if recipe == "etprof.Recipe('int8')":  # the default
        return "etprof.tune(model, args, calibration=data)"
    return f"etprof.tune(model, args, calibration=data, recipe={recipe})"


def _readers(evidence: Evidence) -> list[delegates.DelegateReader]:
    names = sorted(set(evidence.kernels["backend"]) - {PORTABLE})
    return [delegates.reader_for(name) for name in names]


def has_fixed_scales(evidence: Evidence) -> bool:
    """Whether the program's backend lacks dynamic quantization."""
    return evidence.summary["estimated"] or any(each.fixed_scales for each in _readers(evidence))


def cured(evidence: Evidence, advice: str, base: str = "", **more: Any) -> Cure:
    """The profile's recipe with another base, or with `more` added, in the `{}` of `advice`."""
    recipe = evidence.recipe.adding(**more)
    if base or recipe.base is None:
        recipe = replace(recipe, base=base or "fp32", dynamic=())
    before, _, after = advice.rpartition("{}")
    foreign = [reader.title for reader in _readers(evidence) if not reader.is_built]
    if foreign and recipe.named().backend not in (None, CUSTOM):
        code = replace(recipe, backend=CUSTOM).code
        return Cure(
            f"{before}recipe={code}{after} There is no recipe for this: etprof cannot build for "
            f"{foreign[0]} without your partitioner."
        )
    return Cure(f"{before}recipe={recipe.code}{after}", recipe)


def places_of(evidence: Evidence, calls: Iterable[str]) -> list[str]:
    places = search.places(evidence.measurement.calls)
    return [places.get(call, call) for call in calls]
