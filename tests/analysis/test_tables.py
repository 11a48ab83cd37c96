"""Tables from records made by hand, so that every figure is known exactly."""

import math
from dataclasses import replace

import pytest

from etprof.analysis.tables import Tables
from etprof.records.graph import Call, Links
from etprof.records.measurement import HOST, EagerOp, Event, LayerError, Measurement, Trace
from etprof.records.program import DelegateNode, Instruction, Method, Program
from etprof.search.float_selection import FloatSelection

CALLS = (
    Call("layer1:linear#0", "layer1", "linear", "a"),
    Call("layer1.act:relu#0", "layer1.act", "relu", "b", ("layer1:linear#0",)),
    Call("drop:dropout#0", "drop", "dropout", "c", ("layer1.act:relu#0",)),
    Call("layer10:erf#0", "layer10", "erf", "d", ("drop:dropout#0",)),
)


def measurement(torch_ms=3.0, untraced=(10.0,) * 5):
    nodes = (
        DelegateNode("StaticTranspose", None, overhead="transpose"),
        DelegateNode("FullyConnected", 1, (0,)),
    )
    instructions = (Instruction("XnnpackBackend", "xnnpack", nodes), Instruction("aten::erf.out"))
    spans = [
        (0, "Transpose (ND) #1", 1),
        (0, "Fully Connected (NC) #1", 4),
        (0, "Mystery (NC) #1", 2),
    ]
    spans += [(0, "DELEGATE_CALL", 7.5), (1, "native_call_erf.out", 3), (1, "OPERATOR_CALL", 3.2)]
    return Measurement(
        "model",
        program=Program(1, 1, (Method("forward", (), (), instructions),)),
        calls=CALLS,
        links=Links({1: CALLS[0].id, 2: CALLS[1].id, 4: CALLS[3].id}, {0: (1, 2), 1: (4,)}),
        trace=Trace(
            tuple(Event(at, name, (ms, ms, ms + 0.5)) for at, name, ms in spans),
            (11, 11, 30),
            origin=HOST,
        ),
        timings={"et": untraced, "torch": (20.0,) * 5},
        eager=tuple(
            EagerOp(call.op, call.module, call.id, (ms,) * 3)
            for call, ms in zip(CALLS, (5, 1, 0.5, torch_ms))
        ),
        errors=(LayerError(CALLS[1].id, 30, 0.1), LayerError(CALLS[3].id, 18, 0.2)),
    )


def test_nested_events_count_once_and_the_rest_is_unaccounted():
    tables = Tables(measurement())
    rows = tables.layers.fillna({"et_ms": -1})[["layer", "kind", "et_ms"]].values.tolist()
    assert rows == [
        ["(transpose)#0", "overhead", 1],
        ["layer1:linear#0", "layer", 4],
        ["drop:dropout#0", "removed", -1],
        ["(unmatched)#0", "unmatched", 2],
        ["layer10:erf#0", "layer", 3],
        ["(unaccounted)", "overhead", 1],
    ]
    figures = [
        tables.summary[key]
        for key in ("et_ms", "traced_ms", "speedup", "attributed_pct", "delegated_pct")
    ]
    assert figures == [10, 11, 2, 80, 70]


def test_a_fused_row_sums_eager_time_and_the_drop_is_found_through_a_removed_call():
    layers = Tables(measurement()).layers.set_index("layer")
    assert layers.loc["layer1:linear#0", ["fused", "torch_ms", "sqnr_db"]].tolist() == [
        ("layer1.act:relu#0",),
        6,
        30,
    ]
    assert math.isnan(layers.loc["layer1:linear#0", "sqnr_drop_db"])
    assert layers.loc["layer10:erf#0", "sqnr_drop_db"] == 12


def test_layer10_is_not_part_of_layer1():
    modules = Tables(measurement()).by_module(1).set_index("module")["et_ms"].dropna().to_dict()
    assert modules == {"(overhead)": 2, "layer1": 4, "(unmatched)": 2, "layer10": 3}


@pytest.mark.parametrize(("torch_ms", "fires"), [(1.0, True), (2.7, False)])
def test_slower_than_pytorch_needs_a_real_margin(torch_ms, fires):
    assert ("slower-than-pytorch" in set(Tables(measurement(torch_ms)).findings["code"])) == fires


@pytest.mark.parametrize(
    ("untraced", "fires"), [((8, 9, 10, 14, 16), True), ((9.5, 9.8, 10, 10.5, 11), False)]
)
def test_noisy_timing_needs_a_wide_spread(untraced, fires):
    assert ("noisy-timing" in set(Tables(measurement(untraced=untraced)).findings["code"])) == fires


def test_a_delegate_with_its_own_unit_is_timed_by_its_call():
    base = measurement()
    events = (Event(0, "npu", (5000.0,)), Event(0, "DELEGATE_CALL", (7.0,)))
    tables = Tables(replace(base, program=None, trace=Trace(events, (8.0,))))
    assert tables.kernels["et_ms"].tolist() == [7]
    assert any("another unit" in note for note in tables.notes)


def test_the_search_finds_two_faults_that_hide_each_other():
    def simulate(quantized):
        return 2.0 if {"b.x", "d"} & set(quantized) else 60.0 - 5 * len(quantized)

    modules = ["a", "b.x", "b.y", "c", "d"]
    search = FloatSelection(modules, [Call(m, m, "linear", "", macs=10) for m in modules], simulate)
    answer = search.cheapest(40)[-1]
    assert (answer.keep_float, answer.float_macs_pct, answer.simulated_sqnr_db) == (
        ("b.x", "d"),
        40,
        45,
    )
    assert {row.gain_db for row in search.sensitivity()} == {0}
