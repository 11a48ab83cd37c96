"""A session runs a scenario: steps that share the program's state."""

import io

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from models import Lambda

import etprof
from etprof.delegates import programs
from etprof.devices import local, worker
from etprof.devices.session import Runnable

ONES = [np.ones(2, "float32")]


@pytest.fixture(scope="module")
def session():
    counter = Lambda(lambda m, x: m.total.add_(x) * 2, total=torch.full((2,), 5.0))
    files = etprof.generate_etrecord(counter, torch.ones(2), backend="portable")
    with local.ThisMachine().open(Runnable(files.pte, programs.read(files.pte)), 1) as opened:
        yield opened


def test_state_lasts_through_a_scenario_and_the_next_starts_afresh(session):
    for _ in range(2):
        steps = session.outputs([("forward", ONES)] * 3)
        assert [output.tolist() for (output,) in steps] == [[12, 12], [14, 14], [16, 16]]
        session.time([("forward", ONES)], 2)


def test_each_step_has_its_own_times_and_trace_without_the_warm_ups(session):
    scenario = [("forward", ONES)] * 2
    assert [len(step) for step in session.time(scenario, 4)] == [4, 4]
    session.trace(scenario, 2)
    session.trace(scenario, 3)
    first, second = (recording.trace for recording in session.collect_traces())
    assert len(first.totals) == len(second.totals) == 5 and first.totals != second.totals
    assert first.machine == local.describe(threads=1)


@given(
    arrays.arrays(
        st.sampled_from(["bool", "int8", "int64", "float16"]),
        arrays.array_shapes(min_dims=0, min_side=0),
    ),
    st.binary(),
    st.text(),
)
def test_a_message_arrives_as_it_was_sent(array, payload, text):
    stream = io.BytesIO()
    worker.send(stream, [array.T, text, payload, None])
    stream.seek(0)
    got, *rest = worker.receive(stream)
    np.testing.assert_array_equal(got, array.T, strict=True)
    assert rest == [text, payload, None] and not stream.read()


def test_a_message_cannot_carry_python_objects():
    with pytest.raises(ValueError, match="OBJECT"):
        worker.receive(io.BytesIO(b'{"array": "|O", "shape": [1]}\n' + bytes(8)))
