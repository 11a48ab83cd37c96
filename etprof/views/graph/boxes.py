"""Chooses the text and colour of each box, for each mode: by time, by error and by backend."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from etprof import delegates
from etprof.analysis.layers import total
from etprof.analysis.tables import Tables
from etprof.analysis.words import count
from etprof.records.program import PORTABLE
from etprof.views import findings, rows
from etprof.views.charts.shapes import paint
from etprof.views.graph.flow import OUTSIDE, Flow
from etprof.views.graph.parts import Part
from etprof.views.rows import Row
from etprof.views.wording import duration, known, shortened, show

COLOURINGS = {
    "time": "A stronger colour means more time, relative to the other boxes shown.",
    "error": "A stronger colour means more local error. A group shows its worst layer.",
    "backend": "Blue is in a delegate, pink is on portable kernels, and purple is split.",
}
_NO_TINT_DB, _FULL_TINT_DB = 50, 10
_MOST_OPAQUE = 0.62  # keeps text readable in both light and dark themes
_LABEL_CHARACTERS = 34


@dataclass(frozen=True)
class Box:
    part: Part
    label: str
    texts: dict[str, str]  # by colouring
    fills: dict[str, str]  # by colouring, as "#rrggbbaa"
    above: str = ""  # the conversions that the lowering added
    below: str = ""
    severity: str = ""  # the highest severity among its layers' findings
    cost: float = 0.0  # a level opens on the box with the highest cost


class Painter:
    def __init__(self, tables: Tables, table: Sequence[Row], flow: Flow) -> None:
        self._flow, self._unit = flow, tables.unit
        self._whole = total(row.time for row in table)
        self._backends = dict(zip(tables.layers["layer"], tables.layers["backend"]))
        self._severities = findings.severities(tables)

    def boxes(self, level: Part) -> list[Box]:
        sums = [rows.merged("", part.layers) for part in level.parts]
        longest = total((row.time for row in sums), max)
        return [self._box(part, row, level, longest) for part, row in zip(level.parts, sums)]

    def _box(self, part: Part, row: Row, level: Part, longest: float) -> Box:
        backend_text, backend_fill = self._backend(part)
        error_text, error_fill = _error(row)
        time_fill = tint("delegate", row.time / longest if longest > 0 else 0)
        above, below = self._conversions(part)
        return Box(
            part,
            label(part, level),
            {"time": self._time(part, row), "error": error_text, "backend": backend_text},
            {"time": time_fill, "error": error_fill, "backend": backend_fill},
            above,
            below,
            findings.worst_severity(self._severities, part.layers),
            row.time if known(row.time) else 0.0,
        )

    def _time(self, part: Part, row: Row) -> str:
        if not known(row.time):
            return "time unknown"
        texts = [row.time_text(self._unit)]
        if self._whole > 0:
            texts.append(show("pct", 100 * row.time / self._whole))
        if part.parts:
            texts.append(count(len(part.layers), "layer"))
        elif known(throughput := part.layers[0].gmacs_per_s):
            texts.append(show("gmacs_per_s", throughput))
        return " · ".join(texts)

    def _backend(self, part: Part) -> tuple[str, str]:
        backends = Counter(self._backends[row.layer] for row in part.layers)
        names = {backend: _title(backend) for backend in backends}
        if len(backends) > 1:
            text = ", ".join(f"{n} {names[backend]}" for backend, n in backends.most_common())
            return text, tint("peak", 0.6)
        [(backend, text)] = names.items()
        partitions = self._flow.partitions_of(part.layers) - {OUTSIDE}
        if len(partitions) > 1:
            text += f", in {len(partitions)} partitions"
        colours = {PORTABLE: "portable", "mixed": "peak", "": "overhead"}
        return text, tint(colours.get(backend, "delegate"), 0.6)

    def _conversions(self, part: Part) -> tuple[str, str]:
        before = [each for row in part.layers for each in self._flow.before[row.layer]]
        after = [each for row in part.layers for each in self._flow.after[row.layer]]
        if not part.parts:
            return self._describe(before), self._describe(after)
        return "", self._describe(before + after, count(len(before + after), "conversion"))

    def _describe(self, added: Sequence[Row], what: str = "") -> str:
        if not added:
            return ""
        text = what or ", ".join(dict.fromkeys(row.op for row in added))
        time = total(row.time for row in added)
        return f"+ {text} · {duration(time, self._unit)}" if known(time) else f"+ {text}"


def label(part: Part, level: Part) -> str:
    """Return a part's name without the prefix that it shares with the level around it."""
    names = part.name.split(" … ")
    if part.module.removeprefix(f"{level.module}.").isdecimal() and part.name == part.module:
        names = [".".join(part.name.split(".")[-2:])]  # "layers.3" is clearer than "3"
    elif level.module:
        names = [name.removeprefix(level.module).lstrip(". ") or name for name in names]
    # A layer in this level's own `forward` has nothing left before its colon.
    return " … ".join(
        shortened(name.removeprefix(":"), _LABEL_CHARACTERS // len(names)) for name in names
    )


def _title(backend: str) -> str:
    words = {PORTABLE: "portable", "mixed": "partly delegated", "": "unknown"}
    return words.get(backend) or delegates.reader_for(backend).title


def _error(row: Row) -> tuple[str, str]:
    figures = {"local": row.local_sqnr_db, "so far": row.sqnr_db}
    measured = {name: value for name, value in figures.items() if known(value)}
    text = " · ".join(f"{name} {show('db', value)}" for name, value in measured.items())
    strength = (_NO_TINT_DB - row.local_sqnr_db) / (_NO_TINT_DB - _FULL_TINT_DB)
    return text or "error not measured", tint("local", strength)


def tint(colour: str, strength: float) -> str:
    opacity = _MOST_OPAQUE * min(strength, 1) if strength > 0 else 0
    return f"{paint(colour)}{round(255 * opacity):02x}"
