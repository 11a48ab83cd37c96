"""The probe is built from a copy of a build's graph."""

from contextlib import ExitStack

from models import convnet

from etprof.model import graph
from etprof.search import advice
from etprof.workflows.setup import preparation
from etprof.workflows.setup.request import Request, start


def test_a_build_can_be_probed_again_and_its_graph_stays_as_it_was():
    model, x = convnet()
    request = Request(x, None, recipe="int8", runs=1)
    with start(request, steps=4) as plan, ExitStack() as stack:
        workload, built = preparation.prepare(model, request, plan, stack)
        edge = built.graphs.edge
        before = str(edge.graph), str(edge.graph_signature)
        first, second = (advice.measure_one(workload, built, plan) for _ in range(2))
        copied = graph.copy_sharing_weights(edge)

    assert (str(edge.graph), str(edge.graph_signature)) == before
    assert first.measurement.errors
    assert repr(first.measurement.errors) == repr(second.measurement.errors)
    for name, weight in graph.weights(edge).items():
        assert graph.weights(copied)[name] is weight
