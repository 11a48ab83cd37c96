"""Reads a TOSA flatbuffer, as Arm's backend hands it to Vela. Fields follow the TOSA 1.0 schema."""

import io
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass

from etprof.formats.flatbuffer import Table

CONCAT, RESHAPE, SLICE, TRANSPOSE = 55, 57, 59, 61  # operator codes

# The positions of fields in their tables.
_GRAPH_REGIONS = _REGION_BLOCKS = _BLOCK_OPERATORS = 1
_BLOCK_INPUTS = 3
_OPERATOR_CODE, _OPERATOR_INPUTS, _OPERATOR_OUTPUTS = 0, 3, 4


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
    found = []
    for region in Table.at_offset(memoryview(graph)).tables(_GRAPH_REGIONS):
        for block in region.tables(_REGION_BLOCKS):
            operators = map(_operator, block.tables(_BLOCK_OPERATORS))
            found.append(Block(tuple(block.texts(_BLOCK_INPUTS)), tuple(operators)))
    return found


def _operator(table: Table) -> Operator:
    result = next(iter(table.texts(_OPERATOR_OUTPUTS)), "")
    return Operator(table.number(_OPERATOR_CODE, "I"), tuple(table.texts(_OPERATOR_INPUTS)), result)


def compression_ratio(graphs: Sequence[bytes]) -> float:
    """The graphs' size divided by their zipped size, as Arm's model evaluator defines it."""
    zipped = io.BytesIO()
    with zipfile.ZipFile(zipped, "w", zipfile.ZIP_DEFLATED) as archive:
        for number, graph in enumerate(graphs):
            archive.writestr(f"{number}.tosa", graph)
    return sum(map(len, graphs)) / len(zipped.getvalue())
