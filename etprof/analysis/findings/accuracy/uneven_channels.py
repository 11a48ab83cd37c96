"""The finding for a poor output where many tensors have channels of very different ranges."""

from collections.abc import Iterator

import pandas as pd

from etprof.analysis.accuracy import quality
from etprof.analysis.evidence import Evidence
from etprof.analysis.findings.accuracy import wide_channels
from etprof.analysis.findings.finding import (
    Cure,
    Finding,
    dynamic_scales,
    kept_macs_pct,
    places_of,
    suggest_recipe,
    tune_advice,
)
from etprof.analysis.words import count, listed

CODE = "uneven-channels"
_UNEVEN_DB = 6  # how far a typical channel's SQNR is below its whole tensor's: one bit
_MIN_TENSORS, _MAX_NAMED = 2, 4
# Each candidate recipe keeps enough of the most harmful tensors in float to reach one of these.
_TARGETS_DB = (quality.RUINED_DB, quality.POOR_DB + 3, quality.GOOD_DB + 3)
_CHEAP_PCT = 50  # with more of the MACs in float than this, little of int8's speed is left


def uneven_channels(evidence: Evidence) -> Iterator[Finding]:
    if not evidence.weakest.sqnr_db < quality.POOR_DB:
        return
    alone_db = [tensor.alone_sqnr_db for tensor in evidence.measurement.quantization]
    table = evidence.quantization.assign(alone_db=pd.Series(alone_db, dtype=float))
    # Where a tensor's effect on the output was not simulated, use its typical channel's SQNR.
    table = table.assign(harm_db=table["alone_db"].fillna(table["bulk_sqnr_db"]))
    table = table.sort_values("harm_db")
    is_uneven = table["sqnr_db"] - table["bulk_sqnr_db"] >= _UNEVEN_DB
    is_harmful = table["harm_db"] < quality.POOR_DB
    uneven = table[is_uneven & is_harmful & ~table["masked"]].drop_duplicates("tensor")
    if len(uneven) < _MIN_TENSORS:
        return

    (fix, recipe), *alternatives = _candidates(evidence, table["harm_db"])
    cost = min(quality.POOR_DB - evidence.weakest.sqnr_db, 200)
    message, worst = _describe(evidence, uneven), uneven["layer"].iloc[0]
    finding = Finding(CODE, "error", message, fix, cost, worst, recipe)
    yield finding.naming(uneven["layer"]).trying(alternatives, tune_advice(evidence))


def _describe(evidence: Evidence, uneven: pd.DataFrame) -> str:
    names = list(uneven["tensor"])
    if len(names) > _MAX_NAMED:
        names[_MAX_NAMED:] = [count(len(names) - _MAX_NAMED, "more tensor")]
    worst = next(uneven.itertuples())
    message = (
        f"{evidence.weakest.subject} has an SQNR of {evidence.weakest.sqnr_db:z.1f} dB. The "
        f"channels of {listed(names)} have very different ranges but share one scale, so the "
        "narrow ones lose most of their bits. In the first tensor, a typical channel has an SQNR "
        f"of {worst.bulk_sqnr_db:z.1f} dB."
    )
    if pd.notna(worst.alone_db):
        message += f" Rounding it alone leaves the output at {worst.alone_db:z.1f} dB (simulated)."
    return message


def _candidates(evidence: Evidence, harm_db: pd.Series) -> list[Cure]:
    """Return fixes from cheapest to most thorough. `harm_db` has the most harmful tensor first."""
    noise = 10 ** (-harm_db / 10)
    noise_from_here_on = noise[::-1].cumsum()[::-1]
    cures: list[Cure] = []
    for target_db in _TARGETS_DB:
        tensors = sorted(harm_db.index[noise_from_here_on > 10 ** (-target_db / 10)])
        if not tensors:
            continue
        kept = places_of(evidence, wide_channels.layers_around(evidence, tensors))
        advice = f"Keep the {count(len(tensors), 'most harmful tensor')} in float, with {{}}."
        cure = suggest_recipe(evidence, advice, keep_float=kept)
        is_costly = cure.recipe and kept_macs_pct(evidence, cure.recipe) > _CHEAP_PCT
        if cures and is_costly and target_db > quality.GOOD_DB:
            break  # too much would stay in float, so settle for the previous target
        cures.append(cure)
    return [*dynamic_scales(evidence), *cures]
