"""The readers know fields by position, so they are held against the schemas and writers that are installed."""

import re
from importlib import resources

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from etprof.formats import etdump, xnnpack
from etprof.formats.flatbuffer import SCALAR_TYPES


def schema(package, name):
    return re.sub(r"//.*", "", resources.files(package).joinpath(name).read_text())


def members(text, name):
    body = re.search(rf"(?:table|union|enum) {name}\b[^{{]*{{([^}}]*)}}", text)[1]
    return [each.strip() for each in re.split(r"[;,]" if f"table {name}" not in text else ";", body) if each.strip()]


def test_xnnpack_node_kinds_and_their_fields():
    text = schema("executorch.backends.xnnpack.serialization", "schema.fbs")
    union = members(text, "XNodeUnion")
    assert len(union) <= len(xnnpack._KINDS)
    for member, (kind, (inputs, output)) in zip(union, xnnpack._KINDS):
        fields = [field.split(":")[0].strip() for field in members(text, member.split(":")[-1].strip())]
        assert member.split(":")[0] == f"XNN{kind}"
        assert fields[output] in ("output_id", "output_value_id")
        assert all(re.fullmatch(r"(input\d?|filter|query|key|value)_id", fields[index]) for index in inputs)


def test_scalar_types():
    codes = re.findall(r"= (\d+)", schema("executorch.exir._serialize", "scalar_type.fbs"))
    assert set(map(int, codes)) <= set(SCALAR_TYPES)


@settings(max_examples=15)
@given(st.lists(st.lists(st.integers(0, 2**40), min_size=3, max_size=3), min_size=1, max_size=4))
def test_a_dump_written_by_the_stock_serializer(tmp_path_factory, runs):
    from executorch.devtools.etdump import schema_flatcc as flatcc
    from executorch.devtools.etdump.serialize import serialize_to_etdump_flatcc

    def event(instruction, ticks, name=None, number=-1, text=None):
        profile = flatcc.ProfileEvent(name, 0, instruction, number, text, None, 2**60, 2**60 + ticks)
        return flatcc.Event(profile, None, None)

    def block(a, b, c):
        events = [event(0, a, text="gémm"), event(0, b, number=7), event(1, c, "OPERATOR_CALL")]
        return flatcc.RunData("Execute", -1, [], [*events, event(0, a + b + c, "Method::execute")])

    path = tmp_path_factory.mktemp("dump") / "a.etdp"
    body = serialize_to_etdump_flatcc(flatcc.ETDumpFlatCC(0, [block(*run) for run in runs]))
    path.write_bytes(len(body).to_bytes(4, "little") * (len(runs) % 2) + body)  # with the runtime's prefix, or not
    trace = etdump.read(path, "cycles")
    assert [(each.instruction, each.name) for each in trace.events] == [(0, "gémm"), (0, "7"), (1, "OPERATOR_CALL")]
    assert np.array([each.durations for each in trace.events]).T.tolist() == runs
    assert trace.totals == pytest.approx([sum(run) for run in runs])
