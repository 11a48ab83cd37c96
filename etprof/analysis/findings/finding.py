from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from etprof.analysis.tables import Tables

SEVERITIES = ("error", "warning", "info")


@dataclass(frozen=True)
class Finding:
    code: str
    severity: str
    layer: str
    module: str
    message: str  # the evidence, in numbers
    fix: str
    cost: float  # the percentage of run time, or the decibels, that it costs


Rule = Callable[["Tables"], Iterable[Finding]]
