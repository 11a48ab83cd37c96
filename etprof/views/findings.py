"""Prepares findings for the HTML pages, with links from each finding to its layers and back."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import pandas as pd

from etprof.analysis.findings.finding import SEVERITIES
from etprof.analysis.tables import Tables
from etprof.analysis.words import listed
from etprof.views import grids
from etprof.views.rows import Row
from etprof.views.wording import known

NO_PROBLEM = "No rule found a problem in what was measured."
COLOURS = {"error": "#d55e00", "warning": "#e69f00", "info": "#56b4e9"}
_FIGURES = (
    *("et_ms", "et_cycles", "torch_ms", "gmacs_per_s", "sram_bytes"),
    *("sqnr_db", "sqnr_drop_db", "local_sqnr_db", "backend", "shape", "source"),
)

Record = dict[str, Any]


def row_numbers(tables: Tables) -> dict[str, int]:
    """Map each layer's id to its row number. Links use the number, as an id can be any text."""
    return {layer: number for number, layer in enumerate(tables.layers["layer"])}


def linked(tables: Tables) -> list[Record]:
    """Return each finding with its `number` and its layers' `links`, for pages that list layers."""
    numbers, records = row_numbers(tables), []
    for number, record in enumerate(tables.findings.to_dict("records")):
        links = {layer: numbers[layer] for layer in record["layers"] if layer in numbers}
        records.append(record | {"number": number, "links": links})
    return records


def with_figures(found: pd.DataFrame, tables: Tables) -> list[Record]:
    """Return each finding with its main layer's `figures`, for pages with no layer table."""
    layers, names = tables.layers.set_index("layer"), grids.layer_headings(tables)
    records = found.to_dict("records")
    for record in records:
        if record["layer"] in layers.index:
            row = layers.loc[record["layer"]]
            record["figures"] = grids.pairs({key: row.get(key) for key in _FIGURES}, names)
    return records


def by_layer(tables: Tables) -> dict[str, list[Record]]:
    """Map each layer to the findings that mention it, with the most severe first."""
    found = defaultdict(list)
    for record in linked(tables):
        for layer in record["links"]:
            found[layer].append(record)
    return dict(found)


def severities(tables: Tables) -> dict[str, str]:
    return {layer: records[0]["severity"] for layer, records in by_layer(tables).items()}


def worst_severity(severities: dict[str, str], layers: Iterable[Row]) -> str:
    """Return the highest severity among the findings for `layers`, or "" if there are none."""
    found = {severities.get(row.layer) for row in layers}
    return next((severity for severity in SEVERITIES if severity in found), "")


def why_none(tables: Tables) -> str:
    """Explain an empty list of findings: either nothing is wrong, or it was not measured."""
    measured = {"speed": bool(tables.origin), "accuracy": known(tables.weakest.sqnr_db)}
    missing = [name for name, is_measured in measured.items() if not is_measured]
    if not missing:
        return NO_PROBLEM
    verb = "were" if len(missing) > 1 else "was"
    return f"There are no findings, but {listed(missing)} {verb} not measured."
