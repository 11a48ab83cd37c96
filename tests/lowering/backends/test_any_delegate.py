"""A delegate with no reader: its partition's row, its phases, and its delegate map."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from etprof.analysis.tables import Tables
from etprof.delegates import nesting
from etprof.records.graph import Call, Links
from etprof.records.measurement import DEVICE, Event, Measurement, Trace

CALLS = tuple(Call(f"{name}:linear#0", name, "linear", name) for name in "abcd")
IDS = [call.id for call in CALLS]


def tables_of(*spans, mapped=None):
    """The delegate holds a, b and c, and runs from 1 to 11. Then d takes 2 outside it."""
    handles = dict(enumerate(IDS))
    links = Links(handles, {0: (0, 1, 2), 1: (3,)}, {0: "Npu"}, {0: mapped or {}})
    events = [Event(0, name, (length,), start) for name, start, length in spans]
    events += [Event(0, "DELEGATE_CALL", (10.0,), 1), Event(1, "native_call_addmm.out", (2.0,), 11)]
    trace = Trace(tuple(events), (13.0,), origin=DEVICE)
    return Tables(Measurement("model", calls=CALLS, links=links, trace=trace))


def times(table, by):
    return table.dropna(subset="et_ms").groupby(by)["et_ms"].sum().to_dict()


def test_a_partition_is_one_row_with_the_calls_time_and_its_phases_beneath():
    tables = tables_of(("copy", 1, 1), ("wait", 2.5, 6), ("submit", 2, 7), ("all", 1, 9))
    assert tables.layers["layer"].tolist() == ["(Npu partition)#0", *IDS, "(unaccounted)"]
    assert tables.layers["backend"].tolist()[:5] == ["Npu"] * 4 + ["portable"]
    assert tables.layers["holds"][0] == tuple(IDS[:3])
    beneath = tables.kernels.query("layer == '(Npu partition)#0'")
    assert times(beneath, "name") == {"copy": 1, "wait": 6, "rest of DELEGATE_CALL": 3}
    assert times(tables.by_module(), "module") == {"(partitions)": 10, "d": 2, "(overhead)": 1}
    assert tables.summary["delegated_pct"] == pytest.approx(100 * 10 / 12)
    assert tables.findings.query("code == 'fallback'")["layer"].tolist() == [IDS[3]]


def test_events_on_another_clock_are_not_added_to_the_phases():
    tables = tables_of(("wait", 2, 8), ("shader", 9000, 4), ("counter", -50, 0.001))
    assert set(tables.kernels["name"]) & {"wait", "shader", "counter"} == {"wait"}
    assert tables.summary["et_ms"] == 13 and "not on the run's clock" in tables.notes[0]


def test_the_delegate_map_ties_events_to_layers():
    mapped = {"first": (0,), "7": (1,)}
    tables = tables_of(("tile", 2, 1), ("first", 2, 3), ("7", 5, 4), ("all", 1, 9), mapped=mapped)
    layers = times(tables.layers, "layer")
    assert [layers[name] for name in (*IDS[:2], "(Npu partition)#0")] == [3, 4, 3]
    assert tables.layers.set_index("layer").loc["(Npu partition)#0", "holds"] == (IDS[2],)


def test_mapped_events_that_are_only_durations_do_not_hold_each_other():
    mapped = {"x": (0,), "y": (1, 2)}
    tables = tables_of(("x", -500, 3), ("y", -500, 6), mapped=mapped)
    layers = times(tables.layers, "layer")
    assert (layers[IDS[0]], layers[IDS[1]], sum(layers.values())) == (3, 6, 13)


spans = st.recursive(st.just([]), lambda inner: st.lists(inner, max_size=4), max_leaves=30)


@given(spans, st.randoms())
def test_the_innermost_events_are_the_leaves_of_any_tree(tree, rng):
    events, leaves = [], set()

    def log(children, start):
        now = start + rng.randint(0, 2)
        for child in children:
            now = log(child, now)
        end = now + rng.randint(1, 3)
        events.append(Event(0, str(len(events)), (float(end - start),), start))
        if not children:
            leaves.add(events[-1].name)
        return end

    log(tree, 0)
    rng.shuffle(events)
    assert {event.name for event in nesting.innermost(events)} == leaves


@given(st.lists(st.tuples(st.floats(-20, 20), st.floats(0, 30)), max_size=12), st.booleans())
def test_the_table_adds_up_to_the_run_whatever_the_delegate_logs(logged, is_mapped):
    named = [(f"event {number}", *span) for number, span in enumerate(logged)]
    mapped = {name: (number % 3,) for number, (name, *_) in enumerate(named[::2])}
    tables = tables_of(*named, mapped=mapped if is_mapped else None)
    assert tables.layers["et_ms"].sum() == pytest.approx(13)


def test_neighbours_whose_medians_overlap_are_both_kept():
    first, second = Event(0, "a", (5.0,), 0), Event(0, "b", (2.0,), 4.9)
    assert nesting.innermost([first, second]) == [first, second]
    assert nesting.innermost([first, replace(second, start=2)])[0].name == "b"
