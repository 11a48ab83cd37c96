"""Vela's files: its configuration, and for one partition its summary and the tables of its debug database."""

import configparser
import csv
import io
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

FLAGS = (
    "--enable-debug-db",
    "--verbose-performance",
)  # the database has no cycles without the second


@dataclass(frozen=True)
class Operation:
    """One operation of the NPU."""

    name: str
    source: int | None  # the place, in its TOSA block, of the operator that it was made from
    cycles: int
    compute_cycles: int  # what it would take if it never waited for memory
    macs: int
    sram_bytes: int
    step: int  # on the clock of `Tensor.first` and `last`
    fused: bool  # it runs as part of the operation before it


@dataclass(frozen=True)
class Tensor:
    """An allocation in SRAM."""

    name: str
    address: int
    bytes: int
    first: int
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
    """Leaves out the comments: Vela's compiler fails on one that is not ASCII."""
    config = configparser.ConfigParser(inline_comment_prefixes=("#", ";"), interpolation=None)
    config.optionxform = str  # type: ignore[assignment,method-assign]  # Vela's keys have capitals
    config.read(source, encoding="utf-8-sig")
    with target.open("w") as file:
        config.write(file, space_around_delimiters=False)


def read(folder: Path) -> Report:
    (summary,) = csv.DictReader(io.StringIO(next(folder.glob("*_summary_*.csv")).read_text()))
    database = ElementTree.parse(next(folder.glob("*_debug.xml"))).getroot()
    tables = {
        each.get("name"): list(csv.DictReader(io.StringIO((each.text or "").strip())))
        for each in database
    }
    sources = {row["id"]: row for row in tables.get("source", ())}
    steps = {row["id"]: int(row["time_index"]) for row in tables.get("perf_debug", ())}
    fused = {row["id"] for row in tables.get("group", ()) if row["id"] != row["group_id"]}

    operations = []
    # The per-layer CSV names an operation after the last tensor that it writes, which is often another layer's.
    for row in tables.get("perf", ()):
        source = sources.get(row["source_id"], {})
        place = int(source["ext_key"]) if source.get("ext_key", "").isdigit() else None
        figures = (
            int(row[column]) for column in ("op_cycles", "npu_cycles", "mac_count", "staging_usage")
        )
        cycles, compute, macs, sram = figures
        operations.append(
            Operation(
                row["operator"],
                place,
                cycles,
                compute,
                macs,
                sram,
                steps[row["id"]],
                row["id"] in fused,
            )
        )
    return Report(
        tuple(operations),
        tuple(_tensor(row) for row in tables.get("tensors", ()) if row["memory"] == "Sram"),
        round(float(summary["cycles_total"])),
        float(summary["core_clock"]),
        round(float(summary["sram_memory_used"]) * 1024),
        summary["system_config"],
        summary["memory_mode"],
        summary["weights_storage_area"],
        summary["feature_map_storage_area"],
    )


def _tensor(row: dict[str, str]) -> Tensor:
    place = int(row["start_address"], 16), int(row["size"], 16)
    return Tensor(
        row["name"],
        *place,
        int(row["start_time"]),
        int(row["end_time"]),
        row["usage"] == "OpBuffering",
    )
