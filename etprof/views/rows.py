"""The layer table as the views draw it: one time a row, split by where it was spent, and summed into groups."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from etprof.analysis import rollups
from etprof.analysis.layers import total
from etprof.analysis.tables import Tables
from etprof.errors import EtprofError
from etprof.records.program import PORTABLE
from etprof.views.wording import duration, known

NAN = math.nan
ROOT = "(top level)"
GROUPINGS = ("layer", "module", "op", "category")


@dataclass(frozen=True)
class Row:
    """A layer, one of PyTorch's operators that belongs to no layer (kind "eager"), or a group of these."""

    name: str
    kind: str
    layer: str = ""
    module: str = ""
    op: str = ""
    category: str = ""
    time: float = NAN  # in the tables' unit
    parts: dict[str, float] = field(
        default_factory=dict
    )  # of `time`: "delegate", "portable" and "overhead"
    partial: bool = False  # some of it ran for a time that is not known
    torch_ms: float = NAN
    sqnr_db: float = NAN
    sqnr_drop_db: float = NAN
    local_sqnr_db: float = NAN
    weight_bytes: float = NAN
    members: tuple["Row", ...] = ()

    def time_text(self, unit: str) -> str:
        if not known(self.time):
            return {"removed": "removed", "eager": "PyTorch only"}.get(self.kind, "no time")
        return "≥ " * self.partial + duration(self.time, unit)


def of(tables: Tables) -> list[Row]:
    """In run order."""
    column, kernels = f"et_{tables.unit}", tables.kernels
    outside = kernels[kernels["backend"] == PORTABLE].groupby("layer")[column].sum().to_dict()
    kernel_names = dict(zip(kernels["layer"], kernels["name"]))
    rows = []
    for each in rollups.with_loose_operators(tables.layers, tables.torch_ops).to_dict("records"):
        layer, kind, time = each["layer"], each["kind"], each[column]
        names = {
            "unmatched": f"{'(unmatched) ' * has_layers(tables)}{kernel_names.get(layer)}",
            "eager": f"{each['module']}:{each['op']} (PyTorch)",
        }
        portable = outside.get(layer, 0.0)
        parts = (
            {"overhead": time}
            if kind == "overhead"
            else {"delegate": time - portable, "portable": portable}
        )
        copied = (
            "op",
            "category",
            "torch_ms",
            "sqnr_db",
            "sqnr_drop_db",
            "local_sqnr_db",
            "weight_bytes",
        )
        row = Row(
            names.get(kind, layer),
            kind,
            layer,
            rollups.NO_MODULE.get(kind, each["module"]),
            time=time,
            parts={part: value for part, value in parts.items() if value > 1e-9 * time},
            partial=kind not in ("removed", "eager") and not known(time),
            **{key: each[key] for key in copied},
        )
        rows.append(row)
    return rows


def has_layers(tables: Tables) -> bool:
    """Whether any kernel has a layer. If none has, the views speak of kernels."""
    return any(kernel.calls for kernel in tables.attribution.kernels)


def merged(name: str, members: Sequence[Row], module: str = "") -> Row:
    """Times add up, and each error is the worst of the group."""
    parts: dict[str, float] = defaultdict(float)
    for member in members:
        for part, value in member.parts.items():
            parts[part] += value
    kinds = {member.kind for member in members}
    return Row(
        name,
        kinds.pop() if len(kinds) == 1 else "layer",
        module=module,
        time=total(member.time for member in members),
        parts=dict(sorted(parts.items())),
        partial=any(member.partial for member in members),
        torch_ms=total(member.torch_ms for member in members),
        sqnr_db=total((member.sqnr_db for member in members), min),
        sqnr_drop_db=total((member.sqnr_drop_db for member in members), max),
        local_sqnr_db=total((member.local_sqnr_db for member in members), min),
        weight_bytes=total(member.weight_bytes for member in members),
        members=tuple(members),
    )


def grouped(rows: Sequence[Row], by: str, depth: int | None = 1) -> list[Row]:
    if by not in GROUPINGS:
        raise EtprofError(
            "Grouping the layers", f"by is {by!r}", f"one of {', '.join(map(repr, GROUPINGS))}"
        )
    rollups.check_depth(depth)
    if by == "layer":
        return list(rows)
    groups = defaultdict(list)
    for row in rows:
        named = by == "module" and row.kind not in rollups.NO_MODULE
        groups[rollups.ancestor(row.module, depth) if named else getattr(row, by)].append(row)
    return [
        merged(key or ROOT, members, key if by == "module" else "")
        for key, members in groups.items()
    ]


def children(rows: Sequence[Row], module: str = "") -> list[Row]:
    """One level of the module tree: the layers of `module` itself, and a group for each submodule."""
    depth = module.count(".") + 2 if module else 1
    found: list[Row] = []
    for group in grouped(rows, "module", depth):
        found += group.members if group.module == module or len(group.members) == 1 else [group]
    return found


def ranked(rows: Iterable[Row], key: str, descending: bool = True) -> list[Row]:
    """Rows without a value come last, in the order that they had."""
    sign = -1 if descending else 1
    return sorted(
        rows, key=lambda row: (0, sign * value) if known(value := getattr(row, key)) else (1, 0)
    )


def telling_depth(rows: Sequence[Row]) -> int:
    """The shallowest module depth at which no module holds most of the layers."""
    own = [row.module for row in rows if row.kind == "layer"]
    deepest = max((module.count(".") + 1 for module in own), default=1)
    for depth in range(1, deepest):
        sizes = Counter(
            rollups.ancestor(module, depth) for module in own if module.count(".") >= depth
        )
        if max(sizes.values()) <= len(own) / 2:
            return depth
    return deepest
