"""Proposes the rewrites that could save time in a traced run."""

from collections import defaultdict

from etprof.analysis import words
from etprof.analysis.evidence import Evidence
from etprof.records.recipe import FOLD_CONSTANTS
from etprof.search.candidates import Search

# A rewrite that could save at least _OWN_TRIAL_SHARE of the run time is tried alone. Smaller ones
# are tried together, if they add up to _LEAST_SHARE.
_OWN_TRIAL_SHARE, _LEAST_SHARE = 0.05, 0.02


def try_rewrites(search: Search) -> None:
    """Try the rewrites in order of possible saving: large ones alone, and small ones together."""
    shares = _shares_of_rewrites(search)
    waiting = sorted(shares, key=shares.__getitem__, reverse=True)
    remaining = 1.0  # the fraction of the traced run time that is left after the gains so far
    while sum(shares[name] for name in waiting) / remaining >= _LEAST_SHARE:
        count = 1 if shares[waiting[0]] / remaining >= _OWN_TRIAL_SHARE else len(waiting)
        names, waiting = waiting[:count], waiting[count:]
        trial = search.try_recipe(words.listed(names), search.recipe.adding(rewrites=names))
        if trial.kept and trial.speedup > 0:
            remaining /= trial.speedup


def _shares_of_rewrites(search: Search) -> dict[str, float]:
    """Return the largest share of the run time that each unapplied rewrite could save."""
    assert search.best and search.best.built
    rewritable = search.best.built.measurement.rewritable or {}
    unapplied = {
        call: name for call, name in rewritable.items() if name not in search.recipe.rewrites
    }
    if not unapplied:
        return {}
    traced = search.trace(search.best.built)
    if not traced.measurement.trace:
        return dict.fromkeys(unapplied.values(), 1.0)  # with no trace, try each one alone

    layers = Evidence(traced.measurement).layers.fillna({"et_ms": 0, "fallback_ms": 0})
    shares: dict[str, float] = defaultdict(float)
    for row in layers[layers["layer"].isin(unapplied)].itertuples():
        name = unapplied[row.layer]
        time_ms = row.et_ms if name == FOLD_CONSTANTS else row.fallback_ms
        if time_ms:
            shares[name] += time_ms / layers["et_ms"].sum()
    return shares
