"""The layer table as `Row` records, which the views group, sort and draw."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from etprof.analysis import rollups
from etprof.analysis.blocks import Blocks
from etprof.analysis.tables import Tables
from etprof.errors import EtprofError
from etprof.records.program import PORTABLE
from etprof.views.wording import ROOT as ROOT
from etprof.views.wording import duration, known, layer_label, show

NAN = math.nan
GROUPINGS = ("layer", "module", "op", "category")

_AT = " at "
_FIGURES = ("torch_ms", "sqnr_db", "sqnr_drop_db", "local_sqnr_db", "weight_bytes")
# What to show instead of a time, for the kinds of row that never run on ExecuTorch.
_NEVER_RUN = {"removed": "removed", "eager": "PyTorch only"}


@dataclass(frozen=True)
class Row:
    """A layer, a PyTorch operator that has no matching layer (kind "eager"), or a group of rows."""

    name: str
    kind: str
    layer: str = ""
    module: str = ""
    op: str = ""
    category: str = ""
    time: float = NAN  # in the tables' unit
    # `time` split into "delegate", "portable" and "overhead"
    parts: dict[str, float] = field(default_factory=dict)
    partial: bool = False  # true if a kernel was not timed, so that `time` is a lower bound
    torch_ms: float = NAN
    sqnr_db: float = NAN
    sqnr_drop_db: float = NAN
    local_sqnr_db: float = NAN
    weight_bytes: float = NAN
    gmacs_per_s: float = NAN  # set only for a single layer, not for a group
    members: tuple["Row", ...] = ()
    alias: str = ""  # set by `folded`: the name shared by this layer in all repeated blocks

    @property
    def has_error(self) -> bool:
        return known(self.sqnr_db) or known(self.local_sqnr_db)

    def time_text(self, unit: str) -> str:
        if not known(self.time):
            return _NEVER_RUN.get(self.kind, "unknown")
        text = duration(self.time, unit)
        return f"≥ {text}" if self.partial else text


def of(tables: Tables) -> list[Row]:
    """Return a profile's rows, in run order."""
    column, kernels = f"et_{tables.unit}", tables.kernels
    portable = kernels[kernels["backend"] == PORTABLE].groupby("layer")[column].sum().to_dict()
    kernel_names = name_kernels(tables)
    unmatched = "(unmatched) " if has_layers(tables) else ""
    rows = []
    for each in rollups.with_loose_operators(tables.layers, tables.torch_ops).to_dict("records"):
        layer, kind, time = each["layer"], each["kind"], each[column]
        name = layer_label(layer)
        if kind == "unmatched":
            name = f"{unmatched}{kernel_names.get(layer)}"
        elif kind == "eager":
            name = layer_label(f"{each['module']}:{each['op']} (PyTorch)")
        row = Row(
            name=name,
            module=rollups.NO_MODULE.get(kind, each["module"]),
            time=time,
            parts=_parts(kind, time, portable.get(layer, 0.0)),
            partial=kind not in _NEVER_RUN and not known(time),
            gmacs_per_s=each["gmacs_per_s"],
            **{key: each[key] for key in ("kind", "layer", "op", "category", *_FIGURES)},
        )
        rows.append(row)
    return rows


def name_kernels(tables: Tables) -> dict[str, str]:
    """Return a display name for each kernel that has no layer, keyed by its row id.

    If several kernels have the same name, each also gets its instruction index and output shape.
    """
    kernels = tables.kernels[tables.kernels["layer"].str.startswith("(unmatched)")]
    method, repeats = tables.measurement.method, Counter(kernels["name"])
    written = [each for each in (method.tensors if method else ()) if each.argument is not None]
    shapes = {tensor.first: tensor.value.shape for tensor in reversed(written)}
    names = {}
    for kernel in kernels.itertuples():
        name = kernel.name
        if repeats[name] > 1:
            name += f"{_AT}{kernel.instruction}"
            if kernel.backend == PORTABLE and shapes.get(kernel.instruction):
                name += f" → {show('shape', shapes[kernel.instruction])}"
        names[kernel.layer] = name
    return names


def _parts(kind: str, time: float, portable: float) -> dict[str, float]:
    parts = {"delegate": time - portable, "portable": portable}
    if kind == "overhead":
        parts = {"overhead": time}
    return {part: value for part, value in parts.items() if value > 1e-9 * time}


def has_layers(tables: Tables) -> bool:
    """Whether any kernel was matched to a layer or a partition. If not, the views list kernels."""
    kernels, is_linked = tables.attribution.kernels, bool(tables.measurement.links.calls)
    return any(kernel.calls or (kernel.phase and is_linked) for kernel in kernels)


def merged(name: str, members: Sequence[Row], module: str = "") -> Row:
    """Combine rows into one, aggregating their figures as `Profile.by_module` does."""
    parts: dict[str, float] = defaultdict(float)
    for member in members:
        for part, value in member.parts.items():
            parts[part] += value
    kinds = {member.kind for member in members}
    return Row(
        name=name,
        kind=kinds.pop() if len(kinds) == 1 else "layer",
        module=module,
        parts=dict(sorted(parts.items())),
        partial=any(member.partial for member in members),
        members=tuple(members),
        **rollups.roll_up(members, ("time", *_FIGURES)),
    )


def grouped(rows: Sequence[Row], by: str, depth: int | None = 1) -> list[Row]:
    if by not in GROUPINGS:
        advice = f"one of {', '.join(map(repr, GROUPINGS))}"
        raise EtprofError("Grouping the layers", f"by is {by!r}", advice)
    rollups.check_depth(depth)
    if by == "layer":
        return _merge_aliases(rows)
    groups = rollups.group(rows, by, depth)
    if by != "module":
        return [merged(name or ROOT, members) for name, members in groups.items()]
    outer = {rollups.ancestor(name, cut) for name in groups for cut in range(depth_of(name))}
    return [
        merged(own_name(name) if name in outer else name, members, name)
        for name, members in groups.items()
    ]


def own_name(module: str) -> str:
    """Name the group of layers directly in a module. The plain name would include submodules."""
    return f"{module} (own layers)" if module else ROOT


def folded(rows: Iterable[Row], blocks: Blocks) -> list[Row]:
    """Rename the rows so that `grouped` treats all repeated blocks as one."""
    found = []
    for row in rows:
        if blocks.holding(row.module):
            row = replace(row, module=blocks.fold(row.module), alias=blocks.fold(row.name))
        elif row.kind == "overhead":
            row = replace(row, alias=row.name.partition("#")[0])
        elif row.kind == "unmatched":
            row = replace(row, alias=row.name.partition(_AT)[0])
        found.append(row)
    return found


def _merge_aliases(rows: Sequence[Row]) -> list[Row]:
    groups: dict[str | int, list[Row]] = defaultdict(list)
    for place, row in enumerate(rows):
        groups[row.alias or place].append(row)
    return [
        merged(_folded_name(members), members) if len(members) > 1 else members[0]
        for members in groups.values()
    ]


def _folded_name(members: Sequence[Row]) -> str:
    """A `*` shows that a name stands for many layers. A kernel's name has none, so count them."""
    first = members[0]
    is_kernel = first.kind in ("unmatched", "overhead")
    return f"{first.alias} ×{len(members)}" if is_kernel else first.alias


def depth_of(module: str) -> int:
    return module.count(".") + 1


def children(rows: Sequence[Row], module: str = "") -> list[Row]:
    """Return one level of the module tree: the module's own layers, and a group per submodule."""
    depth = depth_of(module) + 1 if module else 1
    found: list[Row] = []
    for group in grouped(rows, "module", depth):
        if group.module == module or len(group.members) == 1:
            found += group.members
        else:
            found.append(group)
    return found


def ranked(rows: Iterable[Row], key: str, descending: bool = True) -> list[Row]:
    """Sort rows by the field `key`. Rows without a value come last, in their original order."""

    def place(row: Row) -> tuple[bool, float]:
        value = getattr(row, key)
        if not known(value):
            return True, 0
        return False, -value if descending else value

    return sorted(rows, key=place)


def informative_depth(rows: Sequence[Row]) -> int:
    """Return the shallowest module depth at which no module contains most of the layers."""
    modules = [row.module for row in rows if row.kind == "layer"]
    deepest = max(map(depth_of, modules), default=1)
    for depth in range(1, deepest):
        sizes = Counter(rollups.ancestor(each, depth) for each in modules if depth_of(each) > depth)
        if max(sizes.values()) <= len(modules) / 2:
            return depth
    return deepest
