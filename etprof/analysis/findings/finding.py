"""What a rule finds, and the parts that rules build their findings from."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from etprof.analysis.evidence import Evidence
from etprof.records.recipe import CUSTOM, DEFAULT_BACKEND

SEVERITIES = ("error", "warning", "info")


@dataclass(frozen=True)
class Finding:
    code: str
    severity: str
    message: str  # the evidence, in numbers
    fix: str
    cost: float = 0.0  # the percentage of run time, or the decibels, that it costs
    layer: str = ""  # "" for a finding about the whole model


Rule = Callable[[Evidence], Iterable[Finding]]


def costliest(findings: Iterable[Finding], most: int | None) -> list[Finding]:
    return sorted(findings, key=lambda finding: -finding.cost)[:most]


def recipe_code(evidence: Evidence, *modules: str, **options: object) -> str:
    """The code for the profile's recipe, with `modules` kept in float and `options` set too."""
    recipe = evidence.measurement.recipe
    arguments = ["your_quantizer" if recipe.base == CUSTOM else repr(recipe.base)]
    if recipe.backend not in (None, DEFAULT_BACKEND, CUSTOM):
        arguments.append(f"backend={recipe.backend!r}")
    if kept := list(dict.fromkeys([*recipe.keep_float, *modules])):
        arguments.append(f"keep_float={kept}")
    if options := {**recipe.options, **options}:
        arguments.append(f"options={options}")
    return f"etprof.Recipe({', '.join(arguments)})"
