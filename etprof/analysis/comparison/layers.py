"""Per-layer differences. Variants fuse differently, so rows that share a call in any of them are merged."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import pandas as pd

from etprof.analysis.layers import NAN, frame
from etprof.analysis.rollups import NO_MODULE
from etprof.analysis.tables import Tables

_DELTAS = {"et_ms": "delta_ms", "et_cycles": "delta_cycles", "sqnr_db": "delta_sqnr_db"}
_BLANK = {
    **dict.fromkeys(["variant", "layer", "module", "op", "kind"], ""),
    "fused": (),
    "backend": "",
    **dict.fromkeys(
        [
            *(key for pair in _DELTAS.items() for key in pair),
            "local_sqnr_db",
            "macs",
            "weight_bytes",
        ],
        NAN,
    ),
}

Row = dict[str, Any]


def groups(profiles: Iterable[Tables]) -> dict[str, str]:
    """For each id of a row or a call, in graph order, the id of its merged row: that of the first row in it."""
    sets: dict[str, set[str]] = {}
    leads: dict[str, bool] = {}
    loose = {}
    for tables in profiles:
        for call in tables.measurement.calls:
            sets.setdefault(call.id, {call.id})
        for layer, kind, fused in zip(
            tables.layers["layer"], tables.layers["kind"], tables.layers["fused"]
        ):
            if kind in NO_MODULE:
                loose[layer] = NO_MODULE[kind]
                continue
            leads.setdefault(layer, True)
            leads |= dict.fromkeys(fused, False)
            joined = set().union(*(sets[member] for member in (layer, *fused)))
            sets |= dict.fromkeys(joined, joined)
    place = {call: index for index, call in enumerate(sets)}
    # A call that leads its row in every variant is the main operator, even with a pad or a view fused before it.
    return {
        call: min(sets[call], key=lambda each: (not leads.get(each), place[each])) for call in sets
    } | loose


def table(profiles: Mapping[str, Tables]) -> pd.DataFrame:
    """One row for each variant and merged layer, with its differences from the first variant."""
    merged = groups(profiles.values())
    members: dict[str, list[str]] = defaultdict(list)
    for call, layer in merged.items():
        fused = members[layer]  # every row gets an entry, even with nothing fused into it
        if call != layer and layer not in NO_MODULE.values():
            fused.append(call)
    own = {name: _rows(tables, merged) for name, tables in profiles.items()}
    described = {call.id: call for tables in profiles.values() for call in tables.measurement.calls}
    rows = []
    for name, tables in profiles.items():
        first = next(iter(profiles))
        # A layer that is not there takes no time, but only in a profile whose kernels are tied to layers.
        timed = tables.clock == profiles[first].clock and _tied(tables) == _tied(profiles[first])
        for layer, fused in members.items():
            new, old = (
                own[name].get(layer, {"kind": "absent"}),
                own[first].get(layer, {"kind": "absent"}),
            )
            row = {"variant": name, "layer": layer, "fused": tuple(fused)} | new
            if lead := described.get(layer):
                row |= {"module": lead.module, "op": lead.op}
            for column in ("et_ms", "et_cycles"):
                if timed and (column in new or column in old):
                    row[_DELTAS[column]] = _time(new, column) - _time(old, column)
            before, after = old.get("sqnr_db", NAN), new.get("sqnr_db", NAN)
            rows.append(row | {"delta_sqnr_db": 0.0 if before == after else after - before})
    return frame(rows, _BLANK)


def _tied(tables: Tables) -> bool:
    return bool(tables.layers["kind"].eq("layer").any())


def _time(row: Row, column: str) -> float:
    return 0.0 if row["kind"] in ("absent", "removed") else row[column]


def _rows(tables: Tables, merged: Mapping[str, str]) -> dict[str, Row]:
    parts = defaultdict(list)
    for row in tables.layers.to_dict("records"):
        parts[merged[row["layer"]]].append(row)
    place = {call.id: index for index, call in enumerate(tables.measurement.calls)}
    return {layer: _merged(rows, place) for layer, rows in parts.items()}


def _merged(rows: list[Row], place: Mapping[str, int]) -> Row:
    ran = [row for row in rows if row["kind"] != "removed"]
    if not ran:
        return {"kind": "removed"}
    last = max(
        ran, key=lambda row: max(place.get(call, -1) for call in (row["layer"], *row["fused"]))
    )
    backends = {row["backend"] for row in ran} - {""}
    macs = [row["macs"] for row in ran if not math.isnan(row["macs"])]
    return {
        "kind": last["kind"],
        "backend": "mixed" if len(backends) > 1 else "".join(backends),
        "et_ms": math.fsum(
            row["et_ms"] for row in ran
        ),  # NaN if a part has no time: the rest would look fast
        "et_cycles": math.fsum(row["et_cycles"] for row in ran),
        "sqnr_db": last["sqnr_db"],
        "local_sqnr_db": last["local_sqnr_db"] if len(ran) == 1 else NAN,
        "macs": sum(macs) if macs else NAN,
        "weight_bytes": math.fsum(row["weight_bytes"] for row in ran),
    }
