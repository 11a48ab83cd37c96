"""A TOSA flatbuffer, as Arm's backend hands it to Vela. Field positions follow the TOSA 1.0 schema."""

import io
import zipfile
from collections.abc import Sequence

from etprof.formats.flatbuffer import Table

_TRANSPOSE = 61


def results(graph: bytes) -> list[list[str]]:
    """For each block, the name of each operator's first result. Vela refers to operators by their place here."""
    return [[next(iter(operator.texts(4)), "") for operator in block.tables(1)] for block in _blocks(graph)]


def transposed(graph: bytes) -> set[str]:
    """The names of the tensors that transposes make."""
    operators = (operator for block in _blocks(graph) for operator in block.tables(1))
    return {operator.texts(4)[0] for operator in operators if operator.number(0, "I") == _TRANSPOSE}


def inputs(graph: bytes) -> list[str]:
    return _blocks(graph)[0].texts(3)


def _blocks(graph: bytes) -> list[Table]:
    return [block for region in Table.at_offset(memoryview(graph)).tables(1) for block in region.tables(1)]


def compression_ratio(graphs: Sequence[bytes]) -> float:
    """Their size over their size in a zip file, as Arm's model evaluator defines it."""
    zipped = io.BytesIO()
    with zipfile.ZipFile(zipped, "w", zipfile.ZIP_DEFLATED) as archive:
        for number, graph in enumerate(graphs):
            archive.writestr(f"{number}.tosa", graph)
    return sum(map(len, graphs)) / len(zipped.getvalue())
