"""Describes a dynamic program at another input size than its example's."""

import math
from collections.abc import Sequence
from dataclasses import replace

from etprof.analysis.attribution import calls, sizes
from etprof.devices.signature import check_inputs
from etprof.errors import EtprofError
from etprof.lowering.built_program import Built
from etprof.model import graph, size_bounds
from etprof.model.inputs import Batch
from etprof.model.workload import Workload, arrays_of
from etprof.records.graph import Call, Lowering, Shape


def check_fits(built: Built, batch: Batch) -> None:
    """Raise if the program does not take inputs of this size."""
    assert built.measurement.method
    try:
        check_inputs(arrays_of(batch), built.measurement.method)
    except EtprofError as error:
        advice = "an input within those bounds, or export with wider ones in dynamic_shapes="
        raise EtprofError(error.stage, error.cause, advice) from error
    if lowering := _lowering_of(built):
        # Quantizing exports again, and the edge graph then forgets which axes were related.
        for nodes in (lowering.source, lowering.edge):
            size_bounds.check_fixed_axes(nodes, batch.shapes())
    if built.graphs:
        subject = built.graphs.blueprint.subject
        size_bounds.check_minimums(subject.program, subject.dynamic_shapes, batch.shapes())


def at_size(built: Built, workload: Workload, shapes: Sequence[Shape]) -> Built:
    """Give each call its shape and MACs for inputs of `shapes`, or none where they are unknown."""
    if list(shapes) == workload.example.shapes():
        return built
    found: list[Call] = []
    subject = workload.subject
    # An ETRecord may lack the calls that quantization folded away, and the float model has them.
    if not built.graphs and built.measurement.calls and subject and subject.dynamic:
        found += calls.calls_of(sizes.resize(graph.nodes(subject.program), shapes))
    if lowering := _lowering_of(built):
        found += calls.link(sizes.resize_lowering(lowering, shapes))[0]
    resized = {_identity(call): call for call in found}

    def resize(call: Call) -> Call:
        if same := resized.get(_identity(call)):
            return replace(call, shape=same.shape, macs=same.macs)
        return replace(call, shape=None, macs=math.nan)

    return built.with_fields(calls=tuple(map(resize, built.measurement.calls)))


def _lowering_of(built: Built) -> Lowering | None:
    return built.graphs.lowering if built.graphs else built.recorded


def _identity(call: Call) -> tuple[str, str, str]:
    return call.node or call.id, call.module, call.op
