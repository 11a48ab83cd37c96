"""Lists saved profiles in chronological order, and marks where a figure changed."""

from collections.abc import Mapping
from typing import NamedTuple

import pandas as pd

from etprof.analysis.check.changes import FAILED, UNDECIDED, Change, Changes
from etprof.analysis.check.generation import KL, GenerationChanges
from etprof.analysis.check.slowdown import run_level
from etprof.analysis.generation.evidence import GenerationEvidence
from etprof.analysis.history.series import series_names
from etprof.analysis.layers import NAN, Cells, scales
from etprof.analysis.tables import Tables
from etprof.errors import EtprofError
from etprof.records.measurement import ESTIMATE

# The smallest change that is reported, in percent, dB or nats. Times get an allowance for noise.
STEPS = {
    "et_ms": 10.0,
    "et_cycles": 1.0,
    "sqnr_db": 0.5,
    KL: 0.005,
    "pte_bytes": 1.0,
    "arena_bytes": 1.0,
    "peak_rss_bytes": 10.0,
    "sram_peak_bytes": 1.0,
}


class _Saved(NamedTuple):
    profile: Tables
    generation: GenerationEvidence | None  # the language model whose decode step `profile` is


def history_table(
    profiles: Mapping[str, Tables], generations: Mapping[str, GenerationEvidence]
) -> pd.DataFrame:
    """Build the history table from `profiles` and `generations`, both keyed by file name.

    Each profile is compared with the previous one in its series (the same model, built the same
    way).
    """
    dates = {file: _date(profile) for file, profile in sorted(profiles.items())}
    files = pd.Series(dates).sort_values(kind="stable").index  # those with no date come last
    last: dict[str, _Saved] = {}
    rows = []
    for file, series in zip(files, series_names(profiles[file] for file in files)):
        profile = profiles[file]
        saved = _Saved(profile, generations.get(file))
        commit = profile.environment.get("commit") or ""
        row = {
            "series": series,
            "label": str(profile.environment.get("label") or commit or file.removesuffix(".json")),
            "date": dates[file],
            **{figure: profile.summary.get(figure, NAN) for figure in STEPS},
            "p10_ms": _judged_ms(profile),
            **_moves(saved, last.get(series, saved)),
            "times": profile.origin,
            "commit": commit,
            "file": file,
        }
        rows.append(row)
        last[series] = saved
    return pd.DataFrame(rows)


def _date(profile: Tables) -> pd.Timestamp:
    return pd.to_datetime(str(profile.environment.get("date")), utc=True, errors="coerce")


def _judged_ms(profile: Tables) -> float:
    """Return the 10th percentile time, which checks use. It can fall while the median rises."""
    if profile.origin == ESTIMATE:
        return NAN
    scale = 1.0 if profile.untraced else scales(profile.measurement.trace).ms
    level = run_level(profile).value
    return scale * level if level else NAN


def _moves(new: _Saved, old: _Saved) -> Cells:
    """Return which figures changed, and where. For a series' first profile, `old is new`."""
    other_machine = old.profile.clock != new.profile.clock
    figures = [] if old is new else list(STEPS)
    moved: dict[str, list[str]] = {"worse": [], "better": [], "cannot_tell": [], "layers": []}
    forward, backward = Changes(new.profile, old.profile), Changes(old.profile, new.profile)
    for figure in figures:
        if figure == "et_ms" and (other_machine or new.profile.unit != "ms"):
            continue
        try:
            if figure != KL:
                worse, better = (each.of(figure, STEPS[figure]) for each in (forward, backward))
            elif new.generation and old.generation:
                worse = _kl_change(new.generation, old.generation)
                better = _kl_change(old.generation, new.generation)
            else:
                continue
        except EtprofError:  # one of the two lacks this figure, or they had different prompts
            continue
        outcomes = [change.outcome(STEPS[figure]) for change in (worse, better)]
        if FAILED in outcomes:
            direction, change = ("worse", worse) if outcomes[0] == FAILED else ("better", better)
            moved[direction].append(figure)
            moved["layers"] += [layer for layer, part in change.layers.items() if part > 0][:1]
        elif UNDECIDED in outcomes:
            moved["cannot_tell"].append(figure)
    cells: Cells = {column: tuple(dict.fromkeys(names)) for column, names in moved.items()}
    return cells | {"other_machine": other_machine}


def _kl_change(new: GenerationEvidence, old: GenerationEvidence) -> Change:
    return GenerationChanges(new, old).of(KL, STEPS[KL])[0]
