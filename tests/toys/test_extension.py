"""A backend, a delegate reader, a device and a number format are one file and one entry each."""

import math

import pytest
import torch
from models import Lambda, computed, randn
from toys import device, reader, whole_weights

import etprof
from etprof import delegates, devices
from etprof.lowering import backends
from etprof.records.number_format import FORMATS


@pytest.fixture
def profile_toy(monkeypatch):
    monkeypatch.setitem(backends.BACKENDS, "toy", "toys.backend")
    monkeypatch.setitem(delegates.READERS, "ToyBackend", reader.ToyReader())
    monkeypatch.setitem(devices.DEVICES, "toy", "toys.device")
    parts = {"first": Lambda(lambda m, x: x.sin().cos()), "second": Lambda(lambda m, x: x.tanh())}
    model = Lambda(lambda m, x: m.second(m.first(x)), **parts)
    return lambda **options: etprof.profile(
        model, randn(4), backend="toy", device="toy://box", **options
    )


def test_the_three_toys_give_a_layer_table(profile_toy):
    profile = profile_toy(runs=6)
    layers = computed(profile)
    assert layers["et_ms"].to_dict() == {"first:sin#0": 1, "first:cos#0": 2, "second:tanh#0": 3}
    assert set(layers["backend"]) == {"toy"} and layers["sqnr_db"].tolist() == [0, 0, 0]
    assert profile.measurement.trace.machine.processor == "Toy CPU"

    # One run chooses the number of runs and is not counted. Then untraced and traced take turns.
    assert device.LOG == [("time", 1), ("time", 3), ("trace", 3), ("time", 3), ("trace", 3)]
    assert profile.measurement.timings["et"] == (101, 102, 103, 104, 105, 106)
    assert (profile.summary["et_ms"], profile.summary["traced_ms"]) == (103.5, 6.5)
    assert profile.layers.set_index("layer").loc["(unaccounted)", "et_ms"] == 0.5


def test_a_toy_format_gets_a_layer_table_and_errors(monkeypatch):
    monkeypatch.setitem(FORMATS, "whole", whole_weights.FORMAT)
    model = torch.nn.Sequential(*(torch.nn.Linear(4, 4, bias=False) for _ in range(2)))
    model[0].weight.data = 2 * torch.eye(4)  # rounding leaves it as it is
    model[1].weight.data = 1.25 * torch.eye(4)  # rounding takes a fifth off
    profile = etprof.profile(model.eval(), randn(3, 4), recipe="whole", runs=2)

    layers = computed(profile)
    assert (layers["et_ms"] >= 0).all() and list(layers.index) == ["0:linear#0", "1:linear#0"]
    a_fifth_db = pytest.approx(20 * math.log10(5), abs=0.01)
    assert layers.loc["0:linear#0", "sqnr_db"] > 100
    assert layers.loc["1:linear#0", "sqnr_db"] == a_fifth_db
    assert profile.summary["sqnr_db"] == a_fifth_db
    # The advice follows from the entry: it says that the weights have fewer than 8 bits.
    assert "8-bit weights" in profile.findings.set_index("code").loc["low-accuracy", "fix"]


def test_a_run_of_100_ms_is_timed_as_often_as_fits_in_two_seconds(profile_toy):
    profile = profile_toy()
    assert profile.summary["runs"] == len(profile.measurement.timings["torch"]) == 20
