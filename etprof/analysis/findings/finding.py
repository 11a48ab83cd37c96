"""The `Finding` record, and the functions that rules share to build one."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import pandas as pd

from etprof import delegates
from etprof.analysis.attribution.calls import places
from etprof.analysis.evidence import Evidence
from etprof.records.program import PORTABLE
from etprof.records.recipe import CUSTOM, Recipe

SEVERITIES = ("error", "warning", "info")
WORTH_PCT, _LARGE_PCT = 5, 15  # shares of the traced run: worth a finding, and worth a warning


class Cure(NamedTuple):
    """The advice of a finding, and the recipe that applies it, if there is one."""

    fix: str
    recipe: Recipe | None = None


@dataclass(frozen=True)
class Finding:
    code: str
    severity: str
    message: str  # the evidence, in numbers
    fix: str
    cost: float = 0.0  # the percentage of run time, or the decibels of SQNR, that the problem costs
    layer: str = ""  # "" for a finding about the whole model
    recipe: Recipe | None = None  # the profile's recipe, with the fix applied
    others: tuple[str, ...] = ()  # the other layers that it is about
    # The rest is for accuracy findings, whose recipes are simulated. See accuracy/tried_recipes.py.
    alternatives: tuple[Cure, ...] = ()  # fixes to try if `recipe` falls short, cheapest first
    otherwise: str = ""  # advice that applies whichever recipe is offered, or if none is
    expected_sqnr_db: float = math.nan  # the worst output's SQNR, simulated with `recipe`
    is_refuted: bool = False  # whether its recipes were simulated and none helped

    def trying(self, alternatives: Iterable[Cure], otherwise: str = "") -> "Finding":
        return replace(self, alternatives=tuple(alternatives), otherwise=otherwise)

    def naming(self, others: Iterable[str]) -> "Finding":
        return replace(self, others=tuple(others))

    def as_row(self) -> dict[str, Any]:
        """Return the finding as a table row. `layers` lists all its layers, the main one first."""
        row = dict(vars(self))
        del row["alternatives"], row["is_refuted"]
        layers = filter(None, (self.layer, *row.pop("others")))
        fix = " ".join(filter(None, (self.fix, row.pop("otherwise"))))
        return row | {"fix": fix, "layers": tuple(dict.fromkeys(layers))}


Rule = Callable[[Evidence], Iterable[Finding]]


def run_name(evidence: Evidence) -> str:
    return "the emulated run" if evidence.summary["emulated"] else "the run"


def costliest(findings: Iterable[Finding], most: int | None) -> list[Finding]:
    return sorted(findings, key=lambda finding: -finding.cost)[:most]


def share_of_run(evidence: Evidence, times: pd.Series) -> float:
    """Return the percentage of the traced run that `times` add up to."""
    whole = evidence.layers[f"et_{evidence.unit}"].sum()
    return 100 * times.sum() / whole if whole else 0.0


def time_severity(share: float) -> str:
    return "warning" if share >= _LARGE_PCT else "info"


def name_layers(layers: pd.Series, op: str) -> str:
    return f"{len(layers)} {op} layers" if len(layers) > 1 else layers.iloc[0]


def tune_code(evidence: Evidence) -> str:
    """Return the `etprof.tune` call for the profile's recipe, as Python source."""
    recipe = evidence.recipe.code
    if recipe == "etprof.Recipe('int8')":  # the default
        return "etprof.tune(model, args, calibration=data)"
    return f"etprof.tune(model, args, calibration=data, recipe={recipe})"


def tune_advice(evidence: Evidence) -> str:
    return f"{tune_code(evidence)} searches for the modules to keep in float."


def _readers(evidence: Evidence) -> list[delegates.DelegateReader]:
    names = sorted(set(evidence.kernels["backend"]) - {PORTABLE})
    return [delegates.reader_for(name) for name in names]


def has_fixed_scales(evidence: Evidence) -> bool:
    """Whether the program's backend lacks dynamic quantization."""
    return evidence.summary["estimated"] or any(each.fixed_scales for each in _readers(evidence))


def suggest_recipe(evidence: Evidence, advice: str, base: str = "", **more: Any) -> Cure:
    """Return the profile's recipe with a new `base` or with `more` added, and the advice for it.

    The recipe's code replaces the last `{}` in `advice`.
    """
    recipe = evidence.recipe.adding(**more)
    if base or recipe.base is None:
        recipe = recipe.with_base(base or "fp32")
    before, _, after = advice.rpartition("{}")
    foreign = [reader.title for reader in _readers(evidence) if not reader.is_built]
    if foreign and recipe.named().backend not in (None, CUSTOM):
        code = replace(recipe, backend=CUSTOM).code
        return Cure(
            f"{before}recipe={code}{after} There is no recipe for this: etprof cannot build for "
            f"{foreign[0]} without your partitioner."
        )
    return Cure(f"{before}recipe={recipe.code}{after}", recipe)


def dynamic_scales(evidence: Evidence) -> list[Cure]:
    """Suggest dynamic int8, if the model is mostly Linear layers and the backend supports it."""
    macs = evidence.layers.groupby("op")["macs"].sum()
    mostly_linear = macs.get("linear", 0) > macs.sum() / 2
    if evidence.recipe.format.is_dynamic_int8 or not mostly_linear or has_fixed_scales(evidence):
        return []
    return [
        suggest_recipe(
            evidence,
            "Use dynamic quantization, which computes scales for each input: {}.",
            base="int8-dynamic",
        )
    ]


def kept_macs_pct(evidence: Evidence, recipe: Recipe) -> float:
    """Return the percentage of the model's MACs that the recipe keeps in float."""
    calls = [call for call in evidence.measurement.calls if call.macs > 0]
    kept = sum(call.macs for call in calls if recipe.keeps(call.module, call.id))
    return 100 * kept / sum(call.macs for call in calls) if kept else 0.0


def places_of(evidence: Evidence, calls: Iterable[str]) -> list[str]:
    known = places(evidence.measurement.calls)
    return [known.get(call, call) for call in calls]
