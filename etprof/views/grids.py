"""Formats tables and summaries as text. New columns and keys appear without any change here."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from etprof.analysis.tables import Tables
from etprof.views import rows, sources
from etprof.views.wording import known, label, show

KERNEL_PLACES = ("module", "start_ms", "start_cycles", "instruction")
# These columns come first in the layer table, if it has them.
_LAYER_COLUMNS = (
    *("layer", "kernel", "et_ms", "et_cycles", "et_pct", "sram_bytes", "torch_ms"),
    *("sqnr_db", "local_sqnr_db", "backend", "gmacs_per_s", "sqnr_drop_db", "op", "kind"),
)
# The table of outputs leads with these, and each has its explanation in the caption.
_OUTPUT_COLUMNS = {
    "sqnr_db": "SQNR is the float output's power over the error's: higher is closer.",
    "max_abs_error": "The largest error is of any one value, in the output's own unit.",
    "cosine": "Cosine is 1 if the two outputs point the same way.",
    "top1_agreement": "Top-1 agreement is how often both give the highest score to the same class.",
    "top1_accuracy": "Top-1 accuracy is how often that class is the label.",
}
_SPECIALIST_METRICS = (
    *("mse", "mean_abs_error", "max_error", "max_percentage_error", "mean_rel_error"),
    *("max_rel_error", "atol", "rtol", "non_finite", "shared_nan", "reference_rms", "samples"),
    *("worst_sample", "worst_sqnr_db", "top5_accuracy", "float_top5_accuracy"),
)
_OTHER_METRICS = (
    "A signed error is the float value minus the program's. An error that is relative to its value "
    "is huge wherever that value is near zero, even in a good output. Atol and rtol are tolerances "
    "with which these samples pass torch.testing.assert_close."
)


@dataclass(frozen=True)
class Column:
    heading: str
    numeric: bool


@dataclass(frozen=True)
class Grid:
    columns: Sequence[Column]
    rows: Sequence[Sequence[tuple[str, str]]]  # each cell's text, and the number that it sorts by

    @classmethod
    def of_texts(cls, columns: Mapping[str, Iterable[str]], last_is_text: bool = False) -> "Grid":
        """Make an unsortable table from texts by column heading.

        The first column names the rows.
        """
        heads = [Column(heading, numeric=place > 0) for place, heading in enumerate(columns)]
        if last_is_text:
            heads[-1] = Column(heads[-1].heading, numeric=False)
        return cls(heads, [[(text, "") for text in row] for row in zip(*columns.values())])


def headings(tables: Tables) -> dict[str, str]:
    """Return the headings of the time columns, which say where the times come from."""
    cycles = "Cycles (estimate)" if tables.summary["estimated"] else "Cycles"
    return {
        "et_ms": sources.runtime_label(tables),
        "torch_ms": sources.torch_label(tables),
        "et_cycles": cycles,
    }


def layer_headings(tables: Tables) -> dict[str, str]:
    """Return the layer table's headings.

    Its weights are labelled as the float model's, because the weights in the summary are those of
    the .pte.
    """
    return headings(tables) | {"weight_bytes": "Float weights"}


def grid(
    table: pd.DataFrame,
    names: Mapping[str, str] | None = None,
    first: Sequence[str] = (),
    hide: Sequence[str] = (),
) -> Grid:
    """Format a table, with the columns in `first` leading. Hidden and empty columns are dropped."""
    columns, cells = [], []
    for key in dict.fromkeys([*first, *table.columns]):
        values = table[key].tolist()
        if key not in hide and any(map(known, values)):
            numeric = table[key].dtype.kind in "fiu"
            columns.append(Column(_heading(key, names), numeric))
            cells.append([(show(key, each), sort_key(each) if numeric else "") for each in values])
    return Grid(columns, list(zip(*cells)))


def _heading(key: str, names: Mapping[str, str] | None) -> str:
    return names[key] if names and key in names else label(key)


def sort_key(value: float) -> str:
    """Format a number so that the report's JavaScript can parse it and sort by it."""
    return "" if math.isnan(value) else f"{value:.7g}".replace("inf", "Infinity")


def pairs(values: Mapping[str, Any], names: Mapping[str, str] | None = None) -> dict[str, str]:
    return {_heading(key, names): show(key, value) for key, value in values.items() if known(value)}


def layers(tables: Tables) -> Grid:
    time = tables.layers[f"et_{tables.unit}"]
    table = tables.layers.assign(
        et_pct=100 * time / time.sum(),
        kernel=tables.layers["layer"].map(rows.name_kernels(tables)),
        backend=_spell_backends(tables),
    )
    first = [key for key in _LAYER_COLUMNS if key in table]
    if tables.summary["estimated"]:  # PyTorch ran on the host, so it is not comparable
        first.remove("torch_ms")
    return grid(table, layer_headings(tables), first, hide=["module"])


@dataclass(frozen=True)
class Outputs:
    """The table of outputs in two parts: a few columns that lead, and every column."""

    leading: Grid
    caption: str
    whole: Grid
    whole_caption: str = _OTHER_METRICS


def outputs(tables: Tables) -> Outputs:
    """Format the outputs. The user's own metrics are among the columns that lead."""
    table = tables.outputs
    measured = [key for output in tables.measurement.outputs for key in output.metrics]
    extra = [key for key in measured if key not in _SPECIALIST_METRICS]
    shown = [key for key in _OUTPUT_COLUMNS if key in table and table[key].notna().any()]
    wanted = dict.fromkeys(["output", "shape", "dtype", *shown, *extra])
    leading = grid(table[[key for key in wanted if key in table]])
    return Outputs(leading, " ".join(_OUTPUT_COLUMNS[key] for key in shown), grid(table))


def _spell_backends(tables: Tables) -> list[str]:
    """List a "mixed" layer's backends, so that filtering by any of them finds the layer."""
    own = tables.kernels.groupby("layer")["backend"].unique()
    return [
        f"mixed: {', '.join(own[layer])}" if backend == "mixed" else backend
        for layer, backend in zip(tables.layers["layer"], tables.layers["backend"])
    ]


def summary(tables: Tables) -> dict[str, str]:
    names = {"torch_ms": "PyTorch eager, on the host", "sqnr_db": "Worst output's SQNR"}
    if tables.summary["estimated"]:
        names = headings(tables) | names | {"traced_ms": "Sum of the layers' estimates"}
    return pairs(tables.summary, names)
