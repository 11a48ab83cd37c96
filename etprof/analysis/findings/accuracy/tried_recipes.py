"""Chooses the recipe for an accuracy finding, by the simulated SQNR of each candidate.

`search/cures/recipe_checks.py` runs the simulations listed in `Trials.wanted` while it has the
model.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from etprof.analysis.accuracy import quality
from etprof.analysis.evidence import Evidence
from etprof.analysis.findings.accuracy.corrections import corrections_for
from etprof.analysis.findings.finding import Cure, Finding, kept_macs_pct
from etprof.records.measurement import SimulatedRecipe
from etprof.records.recipe import Recipe

_LEAST_GAIN_DB = 1
_NEAR_BEST_DB = 3  # a cheaper recipe is preferred to one that is at most this much better
# A correction costs nothing at run time, so this share of the gain that is wanted is enough.
_ENOUGH_FOR_A_CORRECTION = 0.75
# A simulation that is this far from the runtime has missed the cause of the error.
_MOST_DISAGREEMENT_DB = 6
# This fault is in the delegate, so no simulation shows it. Its recipe always removes it.
_BACKEND_FAULT = "backend-mismatch"


class _Tried(NamedTuple):
    cure: Cure
    sqnr_db: float


class Trials:
    """Picks recipes by their gain over the baseline: the simulation of the profile's own recipe."""

    def __init__(self, evidence: Evidence, simulated: Sequence[SimulatedRecipe]) -> None:
        self._evidence = evidence
        self._results = {each.code: each for each in simulated}
        self._baseline = self._results.get(evidence.recipe.code)
        # The recipes that still need to be simulated for the findings seen so far, most urgent
        # first.
        self.wanted: list[Recipe] = []

    def settle(self, finding: Finding) -> Finding:
        """Return the finding with the recipe to offer and the SQNR that it should reach."""
        tried = self._tried(finding)
        if not any(map(self._is_enough, tried)):
            self._ask_for_more(finding)
        if tried and finding.code == _BACKEND_FAULT:
            return self._offer(finding, tried[0], self._evidence.weakest.sqnr_db)
        if gaining := list(filter(self._gains, tried)):
            assert self._baseline
            best_db = max(each.sqnr_db for each in gaining)
            wanted_db = min(quality.GOOD_DB, best_db - _NEAR_BEST_DB)
            cheapest = next(each for each in gaining if self._reaches(each, wanted_db))
            return self._offer(finding, cheapest, self._baseline.sqnr_db)
        if not finding.recipe:
            return finding
        if any(each.cure.recipe == finding.recipe for each in tried):
            return self._refute(finding, max(each.sqnr_db for each in tried))
        own = self._results.get(finding.recipe.code)
        reason = own.failure if own else self._why_no_baseline()
        return replace(finding, fix=f"{finding.fix} This recipe was not tried, because {reason}.")

    def _candidates(self, finding: Finding) -> list[Cure]:
        corrections = corrections_for(self._evidence, finding.code)
        return [*corrections, Cure(finding.fix, finding.recipe), *finding.alternatives]

    def _ask_for_more(self, finding: Finding) -> None:
        recipes = [cure.recipe for cure in self._candidates(finding) if cure.recipe]
        waiting = [recipe for recipe in recipes if recipe.code not in self._results]
        if finding.code == _BACKEND_FAULT or not self._why_no_baseline():
            self.wanted += waiting
        elif waiting and self._baseline is None:
            self.wanted.append(self._evidence.recipe)

    def _tried(self, finding: Finding) -> list[_Tried]:
        """Return the finding's candidates that have a simulated SQNR, cheapest first."""
        if finding.code != _BACKEND_FAULT and self._why_no_baseline():
            return []
        tried = []
        for cure in self._candidates(finding):
            result = self._results.get(cure.recipe.code) if cure.recipe else None
            if result and not result.failure:
                tried.append(_Tried(cure, result.sqnr_db))
        return tried

    def _why_no_baseline(self) -> str:
        """Return why gains cannot be judged, worded to follow "because", or "" if they can."""
        if self._baseline is None:
            return "this result has no simulation of the float model"
        if self._baseline.failure:
            return self._baseline.failure
        simulated_db, measured_db = self._baseline.sqnr_db, self._evidence.weakest.sqnr_db
        # With an error that is larger than the signal, the exact figure is a matter of chance.
        both_ruined = max(simulated_db, measured_db) < 0
        if not both_ruined and abs(quality.fall(simulated_db, measured_db)) > _MOST_DISAGREEMENT_DB:
            return (
                f"a simulation does not reproduce the error: it gives {_decibels(simulated_db)} "
                f"where the runtime gives {_decibels(measured_db)}"
            )
        return ""

    def _gains(self, tried: _Tried) -> bool:
        if self._baseline is None:
            return False
        return quality.fall(tried.sqnr_db, self._baseline.sqnr_db) >= _LEAST_GAIN_DB

    def _is_enough(self, tried: _Tried) -> bool:
        return self._gains(tried) and self._reaches(tried, quality.GOOD_DB)

    def _reaches(self, tried: _Tried, wanted_db: float) -> bool:
        assert self._baseline and tried.cure.recipe
        if tried.sqnr_db >= wanted_db:
            return True
        is_correction = set(tried.cure.recipe.corrections) > set(self._evidence.recipe.corrections)
        if not is_correction or tried.sqnr_db < quality.POOR_DB:
            return False
        before_db = max(self._baseline.sqnr_db, 0)
        return tried.sqnr_db - before_db >= _ENOUGH_FOR_A_CORRECTION * (wanted_db - before_db)

    def _offer(self, finding: Finding, tried: _Tried, before_db: float) -> Finding:
        fix, recipe = tried.cure
        assert recipe
        fix += (
            f" Simulated on this model, the recipe takes the output from {_decibels(before_db)} "
            f"to {_decibels(tried.sqnr_db)}"
        )
        if share := round(kept_macs_pct(self._evidence, recipe)):
            fix += f", with {share}% of the MACs in float"
        return replace(finding, fix=f"{fix}.", recipe=recipe, expected_sqnr_db=tried.sqnr_db)

    def _refute(self, finding: Finding, best_db: float) -> Finding:
        assert self._baseline
        fix = (
            "There is no recipe for this: those that were simulated on this model gain nothing. "
            f"The best takes the output from {_decibels(self._baseline.sqnr_db)} to "
            f"{_decibels(best_db)}."
        )
        return replace(finding, fix=fix, recipe=None, is_refuted=True)


def _decibels(sqnr_db: float) -> str:
    if sqnr_db > quality.ROUNDING_DB:
        return f"over {quality.ROUNDING_DB} dB"
    return "−∞ dB" if sqnr_db == -math.inf else f"{sqnr_db:z.1f} dB"
