"""The file in `out=` that lists a search's trials, rewritten as each one ends."""

import json
import math
from collections.abc import Iterable
from typing import Any

from etprof.formats.files import FilePath
from etprof.formats.folder import Folder
from etprof.records.measurement import Trial

_SUFFIX = ".trials.json"


class TrialLog:
    """The file stays if the search fails or is killed, so that its recipes are not lost."""

    def __init__(self, out: FilePath, title: str) -> None:
        with Folder(out, f"{title}-search").discarded_on_failure() as self._folder:
            self.write([])

    def write(self, trials: Iterable[Trial]) -> None:
        rows = []
        for trial in trials:
            row = {**vars(trial), **trial.figures, "recipe": trial.recipe and trial.recipe.code}
            rows.append({key: _strict(value) for key, value in row.items() if key != "figures"})
        with self._folder.create(_SUFFIX) as draft:
            draft.write_text(json.dumps(rows, indent=1), "utf-8")


def _strict(value: Any) -> Any:
    """Strict JSON has no NaN and no infinity."""
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else json.dumps(value)
    return value
