"""QNN's events as QnnProfiler.cpp logs them, for partitions that the recording does not have."""

import pytest
from models import computed

from etprof.analysis.tables import Tables
from etprof.formats import etrecord
from etprof.records.graph import Call, EdgeNode, GraphNode, Links, Provenance
from etprof.records.measurement import DEVICE, Event, Measurement, Trace

CONV, RELU, PERMUTE = "aten_convolution_default", "aten_relu_default", "aten_permute_copy_default"
OPS = {CONV: "conv2d", RELU: "relu", PERMUTE: "permute"}


def tables_of(nodes, counts):
    """`nodes` are a chain, by module. The call takes 2 ms."""
    calls, edge = [], []
    for module, name in nodes.items():
        op = next(op for stem, op in OPS.items() if name.startswith(stem))
        inputs = tuple(call.id for call in calls[-1:])
        macs = 10 if op == "conv2d" else float("nan")
        calls.append(Call(f"{module}:{op}#0", module, op, module, inputs, macs=macs))
        edge.append(EdgeNode(name, op, calls[-1].id))
    handles = dict(enumerate(call.id for call in calls))
    links = Links(handles, {0: tuple(handles)}, {0: "qnn"}, edge_nodes={0: tuple(edge)})
    events = [Event(0, name, (count * 1e-6,), -99) for name, count in counts.items()]
    trace = Trace((*events, Event(0, "DELEGATE_CALL", (2.0,), 0)), (2.0,), origin=DEVICE)
    return Tables(Measurement("model", calls=tuple(calls), links=links, trace=trace))


def cycles(**counts):
    return {f"{name}:OpId_{at} (cycles)": n for at, (name, n) in enumerate(counts.items())}


def by_module(tables):
    return computed(tables).set_index("module")["et_cycles"].dropna().to_dict()


def test_totals_and_counts_are_not_kernels_and_a_fused_conv_has_its_activations_cycles():
    totals = {"Accelerator (execute) time (us)": 1500, "Number of HVX threads used (count)": 4}
    counts = cycles(**{CONV: 0, RELU: 2000, f"{CONV}_1": 1000})
    tables = tables_of({"a": CONV, "act": RELU, "b": f"{CONV}_1"}, counts | totals)
    assert by_module(tables) == {"a": 2000, "b": 1000}
    assert computed(tables)["et_ms"].tolist() == pytest.approx([1.0, 0.5])
    assert tables.summary["et_ms"] == 2 and tables.summary["estimated_pct"] == pytest.approx(75)


@pytest.mark.parametrize("logged", [(f"{CONV}_3", f"{CONV}_4"), (CONV, f"{CONV}_1")])
def test_a_later_partition_is_tied_whether_its_nodes_kept_their_numbers_or_not(logged):
    tables = tables_of({"a": f"{CONV}_3", "b": f"{CONV}_4"}, cycles(**dict(zip(logged, (5, 7)))))
    assert by_module(tables) == {"a": 5, "b": 7}


def test_a_name_that_could_mean_two_layers_stays_unmatched():
    tables = tables_of({"a": f"{CONV}_1", "b": f"{CONV}_2"}, cycles(**{f"{CONV}_1": 5}))
    assert by_module(tables) == {} and tables.layers["kind"].eq("unmatched").sum() == 1


def test_a_permute_of_the_models_is_not_mistaken_for_one_that_qnn_added():
    tables = tables_of({"a": CONV, "own": PERMUTE}, cycles(**{PERMUTE: 3, CONV: 5}))
    assert by_module(tables) == {"a": 5}


def test_basic_profiling_gives_the_partition_and_says_what_would_give_layers():
    tables = tables_of({"a": CONV, "b": f"{CONV}_1"}, {"QNN (execute) time (us)": 1900})
    assert tables.layers.query("kind == 'partition'")["et_ms"].tolist() == [2]
    assert "profile_level=2" in tables.notes[0]


def test_handles_from_before_a_pass_numbered_them_anew_are_dropped():
    def graph(**handles):
        origin = {name: Provenance(1, name, "aten.relu.default") for name in handles}
        nodes = handles.items()
        return tuple(GraphNode(n, "aten.relu.default", origin[n], handle=h) for n, h in nodes)

    renumbered = etrecord.with_later_graph(graph(a=2, b=3), graph(a=1, b=2))
    assert [node.handle for node in renumbered] == [None, None, 1, 2]
    kept = etrecord.with_later_graph(graph(a=1, b=2), graph(b=2))
    assert [node.handle for node in kept] == [1, 2, 2]
