"""Per-layer differences between profiles.

Variants fuse differently, so rows that share a call in any of them are merged.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping

import pandas as pd

from etprof.analysis.layers import NAN, Cells, frame, total
from etprof.analysis.rollups import NO_MODULE
from etprof.analysis.tables import Tables
from etprof.records.graph import Call

_BLANK = {
    **dict.fromkeys(["variant", "layer", "module", "op", "kind"], ""),
    "fused": (),
    "backend": "",
    **dict.fromkeys(["et_ms", "delta_ms", "et_cycles", "delta_cycles"], NAN),
    **dict.fromkeys(["sqnr_db", "delta_sqnr_db", "local_sqnr_db", "macs", "weight_bytes"], NAN),
}
_ABSENT = {"kind": "absent"}


def groups(profiles: Iterable[Tables]) -> dict[str, str]:
    """For each id of a call or a row, in graph order, the id of its merged row."""
    from networkx.utils import UnionFind

    sets = UnionFind()
    calls: dict[str, Call] = {}
    followers, loose = set(), {}
    for tables in profiles:
        calls |= tables.calls
        for row in tables.layers.itertuples():
            if row.kind in NO_MODULE:
                loose[row.layer] = NO_MODULE[row.kind]
            else:
                sets.union(row.layer, *row.fused)
                followers.update(row.fused)
    # A merged row is named for its first call that leads a row in every variant. That is the main
    # operator, even with a pad or a view fused before it.
    names: dict[str, str] = {}
    for call in sorted(calls, key=lambda call: call in followers):
        names.setdefault(sets[call], call)
    return {call: names[sets[call]] for call in calls} | loose


def difference_table(profiles: Mapping[str, Tables]) -> pd.DataFrame:
    """One row for each variant and merged layer, with its differences from the first variant."""
    merged = groups(profiles.values())
    fused: dict[str, list[str]] = {layer: [] for layer in merged.values()}
    for call, layer in merged.items():
        if call != layer and layer not in NO_MODULE.values():
            fused[layer].append(call)
    calls = {call.id: call for tables in profiles.values() for call in tables.measurement.calls}
    own = {name: _merge_rows(tables, merged) for name, tables in profiles.items()}
    first = next(iter(profiles), "")
    rows = []
    for name, tables in profiles.items():
        timed = _times_subtract(tables, profiles[first])
        for layer, members in fused.items():
            new, old = own[name].get(layer, _ABSENT), own[first].get(layer, _ABSENT)
            row = {"variant": name, "layer": layer, "fused": tuple(members), **new}
            if lead := calls.get(layer):
                row |= {"module": lead.module, "op": lead.op}
            for unit in ("ms", "cycles"):
                column = f"et_{unit}"
                # A layer that is absent or removed on one side takes no time there.
                if timed and (column in new or column in old):
                    row[f"delta_{unit}"] = new.get(column, 0) - old.get(column, 0)
            before, after = old.get("sqnr_db", NAN), new.get("sqnr_db", NAN)
            row["delta_sqnr_db"] = 0.0 if before == after else after - before
            rows.append(row)
    return frame(rows, _BLANK)


def _times_subtract(one: Tables, other: Tables) -> bool:
    """A missing layer takes no time only in a profile whose kernels are tied to layers."""
    one_tied, other_tied = (each.layers["kind"].eq("layer").any() for each in (one, other))
    return one.clock == other.clock and one_tied == other_tied


def _merge_rows(tables: Tables, merged: Mapping[str, str]) -> dict[str, Cells]:
    parts = defaultdict(list)
    for row in tables.layers.to_dict("records"):
        parts[merged[row["layer"]]].append(row)
    place = {call: index for index, call in enumerate(tables.calls)}
    return {layer: _merge(rows, place) for layer, rows in parts.items()}


def _merge(rows: list[Cells], place: Mapping[str, int]) -> Cells:
    ran = [row for row in rows if row["kind"] != "removed"]
    if not ran:
        return {"kind": "removed"}

    def end(row: Cells) -> int:
        return max(place.get(call, -1) for call in (row["layer"], *row["fused"]))

    last = max(ran, key=end)
    backends = {row["backend"] for row in ran} - {""}
    return {
        "kind": last["kind"],
        "backend": "mixed" if len(backends) > 1 else "".join(backends),
        # A time is NaN if one part has none: the rest would look fast.
        "et_ms": math.fsum(row["et_ms"] for row in ran),
        "et_cycles": math.fsum(row["et_cycles"] for row in ran),
        "sqnr_db": last["sqnr_db"],
        "local_sqnr_db": last["local_sqnr_db"] if len(ran) == 1 else NAN,
        "macs": total(row["macs"] for row in ran),
        "weight_bytes": math.fsum(row["weight_bytes"] for row in ran),
    }
