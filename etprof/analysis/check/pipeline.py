"""How a pipeline's figures changed from a baseline."""

import math
from dataclasses import replace

from etprof.analysis.check.changes import Change, Changes, worst_first
from etprof.analysis.pipeline.evidence import PipelineEvidence
from etprof.analysis.words import listed
from etprof.errors import EtprofError
from etprof.records.measurement import HOST


class PipelineChanges:
    """Checks the whole, in which each part is a layer. SQNR is checked in each part too."""

    def __init__(self, new: PipelineEvidence, old: PipelineEvidence) -> None:
        self._new, self._old = new, old
        self._whole = Changes(new.whole, old.whole)
        self._parts = {
            name: Changes(profile, old.profiles[name])
            for name, profile in new.profiles.items()
            if name in old.profiles
        }
        self._lost = [part for part in old.recipes if part not in new.recipes]

    def of(self, figure: str, limit: float) -> Change:
        if figure == "sqnr_db":
            return self._sqnr(limit)
        # On this machine the time of a part that stays in PyTorch still counts.
        if self._lost and not (figure == "et_ms" and self._new.whole.origin == HOST):
            cause = f"{figure} leaves out {listed(self._lost)}, which the baseline has as a part"
            raise EtprofError("Checking", cause, "a baseline with the same parts")
        return self._whole.of(figure, limit)

    def _sqnr(self, limit: float) -> Change:
        """The largest drop, whether in the final result or in a part."""
        was, now = self._old.summary["sqnr_db"], self._new.summary["sqnr_db"]
        found = []
        if self._new.changed_outputs and not self._old.changed_outputs and len(self._old.outputs):
            remark = "The result now has another shape or text than in PyTorch, so it fails."
            found.append(Change("sqnr_db", was, now, math.inf, remark=remark))
        elif not (math.isnan(was) or math.isnan(now)) or not self._parts:
            found.append(self._whole.of("sqnr_db", limit))
        for name, changes in self._parts.items():
            change = changes.of("sqnr_db", limit)
            found.append(
                replace(change, remark=f"The SQNR is that of {name}. {change.remark}".strip())
            )
        worst = max(found, key=lambda change: change.change)
        drops = {
            layer: db for each in self._parts.values() for layer, db in each.local_drops().items()
        }
        return replace(worst, layers=worst_first(drops))

    def non_finite(self) -> list[Change]:
        in_parts = (Changes(each, each).non_finite() for each in self._new.profiles.values())
        return self._whole.non_finite() or next(filter(None, in_parts), [])

    def notes(self) -> list[str]:
        notes = self._whole.notes()
        if self._new.recipes.keys() != self._old.recipes.keys():
            was, now = (listed(list(each.recipes)) for each in (self._old, self._new))
            notes.append(f"The parts were {was}, and are now {now}.")
        return notes
