"""Per-layer differences between profiles.

Variants fuse operators differently, so rows that share a call in any variant are merged. If the
model was edited, layers are named by their ids in the last profile.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import pandas as pd

from etprof.analysis import clocks
from etprof.analysis.comparison.matching import common_ids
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
    "shape": None,
}
_ABSENT = {"kind": "absent"}


@dataclass(frozen=True)
class Groups:
    """The rows that several profiles have in common."""

    members: dict[str, list[str]]  # for each merged row, in graph order, the other calls in it
    row_of: list[dict[str, str]]  # for each profile, the merged row of each call and each own row
    leads: dict[str, Call]  # the call that a merged row is named for


def groups(profiles: Sequence[Tables]) -> Groups:
    from networkx.utils import UnionFind

    renamed = common_ids([tables.measurement.calls for tables in profiles])
    sets, followers = UnionFind(), set()
    calls: dict[str, Call] = {}
    for tables, ids in zip(profiles, renamed):
        calls |= {ids[call.id]: call for call in tables.measurement.calls}
        for row in tables.layers.itertuples():
            if row.kind not in NO_MODULE:
                fused = [ids[call] for call in row.fused]
                sets.union(ids[row.layer], *fused)
                followers.update(fused)
    order = _interleave(ids.values() for ids in renamed)
    # Name a merged row after its first call that is a row's main call in every variant. That picks
    # the main operator, even if a pad or a view is fused in before it.
    names: dict[str, str] = {}
    for call in sorted(order, key=lambda call: call in followers):
        names.setdefault(sets[call], call)
    members: dict[str, list[str]] = {names[sets[call]]: [] for call in order}
    for call in order:
        if call not in members:
            members[names[sets[call]]].append(call)

    row_of = []
    for tables, ids in zip(profiles, renamed):
        kinds = zip(tables.layers["layer"], tables.layers["kind"])
        loose = {layer: NO_MODULE[kind] for layer, kind in kinds if kind in NO_MODULE}
        members |= {layer: [] for layer in loose.values()}
        row_of.append({own: names[sets[call]] for own, call in ids.items()} | loose)
    return Groups(members, row_of, calls)


def _interleave(sequences: Iterable[Iterable[str]]) -> list[str]:
    """Merge sequences of ids. An id new in a later sequence goes before its successor there."""
    order: list[str] = []
    for sequence in sequences:
        seen, pending = set(order), []
        for call in sequence:
            if call not in seen:
                pending.append(call)
            elif pending:
                place = order.index(call)
                order[place:place], pending = pending, []
        order += pending
    return order


def difference_table(profiles: Mapping[str, Tables], merged: Groups | None = None) -> pd.DataFrame:
    """One row for each variant and merged layer, with its differences from the first variant."""
    merged = merged or groups(list(profiles.values()))
    own = {name: _merge_rows(profiles[name], rows) for name, rows in zip(profiles, merged.row_of)}
    first = next(iter(profiles), "")
    rows = []
    for name, tables in profiles.items():
        timed = _times_are_comparable(tables, profiles[first])
        for layer, members in merged.members.items():
            new, old = own[name].get(layer, _ABSENT), own[first].get(layer, _ABSENT)
            row = {"variant": name, "layer": layer, "fused": tuple(members), **new}
            if lead := merged.leads.get(layer):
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


def _times_are_comparable(one: Tables, other: Tables) -> bool:
    """Whether times can be subtracted: same clock, and both or neither have per-layer times."""
    one_by_layer, other_by_layer = (each.layers["kind"].eq("layer").any() for each in (one, other))
    return clocks.comparable(one.measurement, other.measurement) and one_by_layer == other_by_layer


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
        # The time is NaN if any part was not timed, since a partial sum would look fast.
        "et_ms": math.fsum(row["et_ms"] for row in ran),
        "et_cycles": math.fsum(row["et_cycles"] for row in ran),
        "sqnr_db": last["sqnr_db"],
        "local_sqnr_db": last["local_sqnr_db"] if len(ran) == 1 else NAN,
        "shape": last["shape"],
        "macs": total(row["macs"] for row in ran),
        "weight_bytes": math.fsum(row["weight_bytes"] for row in ran),
    }
