"""The explorer's side panel, which shows everything that is known about one layer."""

from collections.abc import Callable

import numpy as np

from etprof.analysis.layers import UNACCOUNTED
from etprof.analysis.tables import Tables
from etprof.errors import EtprofError
from etprof.views import findings, grids, markup
from etprof.views.charts import accuracy, timing
from etprof.views.charts import tensors as tensor_charts
from etprof.views.charts.shapes import Chart
from etprof.views.rows import Row

Tensors = Callable[[str], tuple[np.ndarray, np.ndarray]]

_KINDS = {
    "removed": "It ran in PyTorch, and the lowering removed it.",
    "overhead": "The lowering added this work; the model has no such layer.",
    "unmatched": "This kernel could not be tied to a layer with certainty.",
    "partition": "One call of a delegate, which does not report times for the layers inside it.",
    "eager": "PyTorch runs this as one operator, which is not a layer in the exported model. "
    "Compare its module instead.",
}


def render(tables: Tables, row: Row, tensors: Tensors) -> str:
    names = grids.layer_headings(tables)
    kernels, ops = tables.kernels, tables.torch_ops
    if row.layer:
        own = tables.layers[tables.layers["layer"] == row.layer]
        facts = own.drop(columns=["layer", "kind"]).iloc[0].to_dict()
        facts["fallback_ms"] = facts["fallback_ms"] or None
    else:
        facts = {"module": row.module, "op": row.op, "torch_ms": row.torch_ms}
        ops = ops[(ops["module"] == row.module) & (ops["torch_ms"] == row.torch_ms)]
    remark = _KINDS.get(row.kind)
    if row.layer == UNACCOUNTED:
        remark = "The part of the run that no kernel accounts for."
    kernels, ops = kernels[kernels["layer"] == row.layer], ops[ops["layer"] == row.layer]
    return markup.render(
        "detail.html",
        name=row.name,
        remark=remark,
        findings=findings.by_layer(tables).get(row.layer, []),
        facts=grids.pairs(facts, names),
        kernels=grids.grid(kernels, names, hide=("layer", *grids.KERNEL_PLACES)),
        operators=grids.grid(ops, names, hide=("layer", "module", "start_ms")),
        charts=[timing.spread(tables, row), *_tensors(tables, row, tensors)] if row.layer else [],
    )


def _tensors(tables: Tables, row: Row, tensors: Tensors) -> list[Chart]:
    if row.kind != "layer":
        return []
    try:
        reference, actual = tensors(row.layer)
    except EtprofError as error:
        why = str(error) if tables.measurement.errors else accuracy.why_no_errors(tables)
        return [Chart("Values", why)]
    return [
        tensor_charts.histograms(reference, actual),
        tensor_charts.channels(reference, actual, row.op),
    ]
