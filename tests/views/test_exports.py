import csv
import io
import itertools
import json
import re
from dataclasses import replace

import handmade
import pytest

from etprof import EtprofError
from etprof.analysis.tables import Tables
from etprof.views.exports import chrome_trace, spreadsheet


def tracks(measurement):
    """Each track's slices, by the names of its process and its thread."""
    text = chrome_trace.render(Tables(measurement))
    assert re.search(chrome_trace.SIGNATURE, text[:1024])
    found = {}
    for _, events in itertools.groupby(json.loads(text)["traceEvents"], lambda event: event["pid"]):
        process, thread, *slices = events
        found[f"{process['args']['name']}: {thread['args']['name']}"] = slices
    return found


def test_the_trace_has_a_track_a_side_with_layers_named_in_microseconds():
    found = tracks(handmade.chain())
    runtime = found["ExecuTorch (traced): kernels; XNNPACK start times laid end to end"]
    assert (runtime[1]["name"], runtime[1]["ts"], runtime[1]["dur"]) == ("stem:conv2d#0", 500, 1000)
    assert found["PyTorch (profiled): operators"][0]["dur"] == 2000


def test_slices_whose_medians_overlap_are_set_in_sequence():
    measurement = handmade.chain()
    events = tuple(replace(event, start=0.0) for event in measurement.trace.events)
    runtime, _ = tracks(
        replace(measurement, trace=replace(measurement.trace, events=events))
    ).values()
    assert [each["ts"] for each in runtime] == [0, 500, 1500, 3500, 6500, 10_500]


def test_a_trace_in_cycles_says_so():
    assert list(tracks(handmade.dump("cycles"))) == [
        "ExecuTorch (dump): kernels; 1 µs stands for 1 cycle"
    ]


def test_names_stay_text_in_a_spreadsheet_and_numbers_stay_numbers():
    measurement = handmade.chain(("=1+1", "1.10", "@a", "-b", 'c,"d"'))
    errors = (replace(measurement.errors[0], sqnr_db=-2.5),)
    table = csv.DictReader(
        io.StringIO(spreadsheet.render(Tables(replace(measurement, errors=errors)), "layers"))
    )
    layers = [row for row in table if row["kind"] == "layer"]
    assert [row["module"] for row in layers] == ["'=1+1", "'1.10", "'@a", "'-b", 'c,"d"']
    assert (layers[0]["layer"], layers[0]["sqnr_db"], layers[1]["sqnr_db"]) == (
        "'=1+1:conv2d#0",
        "-2.5",
        "",
    )


@pytest.mark.parametrize("case", ["tuned", "empty"])
@pytest.mark.filterwarnings("ignore:The table .* is empty")
def test_every_table_exports_with_the_signature(case):
    tables = Tables(handmade.CASES[case]())
    for name in spreadsheet.TABLES + spreadsheet.ROLLUPS:
        assert re.search(spreadsheet.SIGNATURE, spreadsheet.render(tables, name)[:1024]), name


def test_an_unknown_table_is_refused_with_the_choices():
    with pytest.raises(EtprofError, match="one of layers, kernels"):
        spreadsheet.render(Tables(handmade.chain()), "measurement")
