"""A TOSA flatbuffer, as Arm's backend hands it to Vela. Field positions follow the TOSA 1.0 schema."""

import io
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass

from etprof.formats.flatbuffer import Table

CONCAT, RESHAPE, SLICE, TRANSPOSE = 55, 57, 59, 61


@dataclass(frozen=True)
class Operator:
    code: int
    inputs: tuple[str, ...]
    result: str  # the name of its first output


@dataclass(frozen=True)
class Block:
    inputs: tuple[str, ...]
    operators: tuple[Operator, ...]


def blocks(graph: bytes) -> list[Block]:
    """The main block comes first. Control flow adds others."""
    tables = (
        block
        for region in Table.at_offset(memoryview(graph)).tables(1)
        for block in region.tables(1)
    )
    return [
        Block(tuple(block.texts(3)), tuple(map(_operator, block.tables(1)))) for block in tables
    ]


def _operator(table: Table) -> Operator:
    return Operator(table.number(0, "I"), tuple(table.texts(3)), next(iter(table.texts(4)), ""))


def compression_ratio(graphs: Sequence[bytes]) -> float:
    """Their size over their size in a zip file, as Arm's model evaluator defines it."""
    zipped = io.BytesIO()
    with zipfile.ZipFile(zipped, "w", zipfile.ZIP_DEFLATED) as archive:
        for number, graph in enumerate(graphs):
            archive.writestr(f"{number}.tosa", graph)
    return sum(map(len, graphs)) / len(zipped.getvalue())
