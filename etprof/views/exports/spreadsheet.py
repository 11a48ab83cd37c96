"""Exports one table as CSV."""

import re
import warnings
from typing import Any

import pandas as pd

from etprof.analysis.generation.tables import GenerationTables
from etprof.analysis.pipeline.tables import PipelineTables
from etprof.analysis.tables import Tables
from etprof.errors import EtprofError
from etprof.views import rows

SIGNATURE = r"\A[^\n]*,timing_source\r?\n"
TABLES = (
    "layers",
    "kernels",
    "torch_ops",
    "outputs",
    "quantization",
    "memory",
    "findings",
    "sensitivity",
    "trials",
)
ROLLUPS = ("by_module", "by_op", "by_category")
GENERATION_TABLES = ("tokens", "text", "steps", "kinds", "findings")

# Text that a spreadsheet would misread: it runs "=..." as a formula, and turns the module name
# "1.10" into the number 1.1.
_MISREAD = re.compile(r"\s*[=+\-@]|[\t\r\n]|(\.?\d[\d.,:/\-+e% ]*|true|false)\Z", re.IGNORECASE)


def render(
    tables: Tables | GenerationTables | PipelineTables,
    table_name: str,
    names: tuple[str, ...] = TABLES + ROLLUPS,
) -> str:
    if table_name not in names:
        advice = f"one of {', '.join(names)}"
        raise EtprofError("Writing a CSV", f"there is no table {table_name!r}", advice)
    table = getattr(tables, table_name)
    if table_name in ROLLUPS:
        table = table()
    if table_name == "layers" and isinstance(tables, Tables):
        table = _with_kernel_names(table, tables)
    if table.index.name:
        table = table.reset_index()
    if table.empty:
        warnings.warn(
            f"The table {table_name!r} is empty: the CSV has only headings.", stacklevel=3
        )
    table = table.assign(timing_source=tables.timing_source)
    texts = table.astype(object).map(_text).rename(columns=_text)
    return texts.to_csv(index=False, lineterminator="\r\n")


def _with_kernel_names(layers: pd.DataFrame, tables: Tables) -> pd.DataFrame:
    """A row such as "(unmatched)#3" says nothing by itself, so add the name of its kernel."""
    names = rows.name_kernels(tables)
    return layers.assign(kernel=layers["layer"].map(names)) if names else layers


def _text(value: Any) -> Any:
    if isinstance(value, tuple):
        are_names = all(isinstance(each, str) for each in value)
        value = " ".join(value) if are_names else str(list(value))
    return f"'{value}" if isinstance(value, str) and _MISREAD.match(value) else value
