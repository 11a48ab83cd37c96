"""Saved profiles in the order of their making, and where a figure moved."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from etprof.analysis.check import slowdown as gate_timing
from etprof.analysis.check.changes import Changes
from etprof.analysis.comparison import variants
from etprof.analysis.layers import NAN, scales
from etprof.analysis.tables import Tables
from etprof.errors import EtprofError
from etprof.records.measurement import DEVICE, ESTIMATE

# What counts as a move: percent, or dB. Time has the gate's allowance for noise on top.
STEPS = {"et_ms": 10.0, "et_cycles": 1.0, "sqnr_db": 0.5, "pte_bytes": 1.0, "arena_bytes": 1.0}


def table(profiles: Mapping[str, Tables]) -> pd.DataFrame:
    """`profiles` is by file name. Each is held against the one before it in its series: one model, built one way."""
    dates = {name: _date(each) for name, each in profiles.items()}
    order = sorted(
        profiles,
        key=lambda name: (pd.isna(dates[name]), 0 if pd.isna(dates[name]) else dates[name], name),
    )
    last: dict[str, Tables] = {}
    rows = []
    for file in order:
        profile = profiles[file]
        environment, series = profile.environment, _series(profile)
        label = environment.get("label") or environment.get("commit") or file.removesuffix(".json")
        row = {"series": series, "label": str(label), "date": dates[file]}
        row |= {figure: profile.summary[figure] for figure in STEPS} | {
            "p10_ms": _judged_ms(profile)
        }
        row |= _moves(profile, last.get(series))
        rows.append(
            row
            | {
                "times": profile.origin,
                "commit": environment.get("commit") or "",
                "file": file,
            }
        )
        last[series] = profile
    return pd.DataFrame(rows)


def _date(profile: Tables) -> pd.Timestamp:
    return pd.to_datetime(str(profile.environment.get("date")), utc=True, errors="coerce")


def _judged_ms(profile: Tables) -> float:
    """The level at which the gate reads the samples. A median can rise while this falls."""
    if profile.summary["estimated"]:
        return NAN
    scale = 1.0 if profile.untraced else scales(profile.measurement.trace)[0]
    level = gate_timing.Level.of(gate_timing.samples(profile)).value
    return scale * level if level else NAN


def _series(profile: Tables) -> str:
    recipe = profile.measurement.recipe
    source = {DEVICE: ", from a dump", ESTIMATE: ", estimated"}.get(profile.origin, "")
    return profile.title + f" · {variants.name_of(recipe)}" * bool(recipe.base) + source


def _moves(new: Tables, old: Tables | None) -> dict[str, Any]:
    worse: list[str] = []
    better: list[str] = []
    layers: list[str] = []
    other_machine = old is not None and old.clock != new.clock
    if old is not None:
        directions = (worse, Changes(new, old)), (better, Changes(old, new))
        for figure, step in STEPS.items():
            if figure == "et_ms" and (other_machine or new.unit != "ms"):
                continue
            for found, changes in directions:
                try:
                    change = changes.of(figure)
                except EtprofError:  # one of the two lacks this figure
                    break
                if change.exceeds(step):
                    found.append(figure)
                    layers += [layer for layer, part in change.layers.items() if part > 0][:1]
                    break
    moved = {"worse": tuple(worse), "better": tuple(better), "layers": tuple(dict.fromkeys(layers))}
    return moved | {"other_machine": other_machine}
