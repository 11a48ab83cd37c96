"""Reads Vela's files: its configuration, and each partition's summary and debug database."""

import configparser
import csv
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

from etprof.formats import files

# Without --verbose-performance, the debug database has no cycles.
FLAGS = ("--enable-debug-db", "--verbose-performance")


@dataclass(frozen=True)
class Operation:
    """One operation of the NPU."""

    name: str
    source: int | None  # the index, in its TOSA block, of the operator that it was made from
    cycles: int
    compute_cycles: int  # what it would take if it never waited for memory
    macs: int
    sram_bytes: int
    step: int  # when it runs, in the same steps as a tensor's `first` and `last`
    fused: bool  # it runs as part of the operation before it


@dataclass(frozen=True)
class Tensor:
    """An allocation in SRAM."""

    name: str
    address: int
    bytes: int
    first: int  # the first and the last step at which it is live
    last: int
    weights: bool  # a buffer that weights are copied to


@dataclass(frozen=True)
class Report:
    operations: tuple[Operation, ...]  # in run order
    tensors: tuple[Tensor, ...]
    cycles: int
    clock_hz: float
    sram_bytes: int
    system_config: str
    memory_mode: str
    weight_area: str
    activation_area: str


def copy_config(source: str, target: Path) -> None:
    """Copy a configuration without its comments, because Vela fails on non-ASCII comments."""
    config = configparser.ConfigParser(inline_comment_prefixes=("#", ";"), interpolation=None)
    config.optionxform = str  # type: ignore[assignment,method-assign]  # Vela's keys have capitals
    config.read_string(files.expanded(source).read_text(encoding="utf-8-sig"), source)
    with target.open("w") as file:
        config.write(file, space_around_delimiters=False)


def read(folder: Path) -> Report:
    """Read the report in Vela's output folder."""
    (summary,) = _rows(next(folder.glob("*_summary_*.csv")).read_text())
    tables = defaultdict(list)
    for table in ElementTree.parse(next(folder.glob("*_debug.xml"))).getroot():
        tables[table.get("name")] = _rows(table.text or "")
    # The per-layer CSV is of no use: it names an operation after the last tensor that it writes,
    # which is often another layer's.
    places = {
        row["id"]: int(row["ext_key"]) for row in tables["source"] if row["ext_key"].isdigit()
    }
    steps = {row["id"]: int(row["time_index"]) for row in tables["perf_debug"]}
    fused = {row["id"] for row in tables["group"] if row["id"] != row["group_id"]}
    operations = (
        Operation(
            name=row["operator"],
            source=places.get(row["source_id"]),
            cycles=int(row["op_cycles"]),
            compute_cycles=int(row["npu_cycles"]),
            macs=int(row["mac_count"]),
            sram_bytes=int(row["staging_usage"]),
            step=steps[row["id"]],
            fused=row["id"] in fused,
        )
        for row in tables["perf"]
    )
    return Report(
        tuple(operations),
        tuple(_tensor(row) for row in tables["tensors"] if row["memory"] == "Sram"),
        round(float(summary["cycles_total"])),
        float(summary["core_clock"]),
        round(float(summary["sram_memory_used"]) * 1024),
        summary["system_config"],
        summary["memory_mode"],
        summary["weights_storage_area"],
        summary["feature_map_storage_area"],
    )


def _rows(text: str) -> list[dict[str, str]]:
    return list(csv.DictReader(text.strip().splitlines()))


def _tensor(row: dict[str, str]) -> Tensor:
    return Tensor(
        row["name"],
        int(row["start_address"], 16),
        int(row["size"], 16),
        int(row["start_time"]),
        int(row["end_time"]),
        weights=row["usage"] == "OpBuffering",
    )
