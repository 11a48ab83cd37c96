"""A new scenario is one file: it says which calls are made, and the shared loops measure them."""

import copy

import numpy as np
import pytest
import torch
from models import computed
from torch import nn
from toys.scenario import profile_dialogue

import etprof


class Listener(nn.Module):
    def __init__(self, start=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.ear, self.mouth = nn.Linear(256, 512), nn.Linear(512, 256)
        self.register_buffer("heard", torch.full((1, 512), start))

    def listen(self, chunk):
        self.heard.add_(self.ear(chunk))
        return self.heard.tanh()

    def answer(self, question):
        self.heard.mul_(0.5)
        return self.mouth(self.heard + question)


def dialogue():
    generator = torch.Generator().manual_seed(1)
    chunks = [torch.randn(1, 256, generator=generator) for _ in range(3)]
    return chunks, torch.randn(1, 512, generator=generator)


@pytest.mark.parametrize("start", [0.0, 2.0])
def test_both_phases_get_layer_tables_and_errors_and_the_second_sees_the_firsts_state(start):
    model, (chunks, question) = Listener(start), dialogue()
    by_hand = copy.deepcopy(model)
    with torch.no_grad():
        for chunk in chunks:
            by_hand.listen(chunk)
        expected = by_hand.answer(question).numpy()

    profiles = profile_dialogue(model, chunks, question)

    for name, module in (("listening", "ear"), ("answering", "mouth")):
        layers = computed(profiles[name])
        assert set(layers["module"]) == {"", module}
        linear = layers.loc[f"{module}:linear#0"]
        assert linear["et_ms"] > 0 and linear["sqnr_db"] > 100 and linear["local_sqnr_db"] > 100
        assert profiles[name].outputs["sqnr_db"].min() > 100
        assert len(profiles[name].measurement.timings["torch"]) == 3
    assert computed(profiles["answering"]).loc["mouth:linear#0", "torch_ms"] > 0
    for tensor in profiles["answering"].tensors("mouth:linear#0"):
        np.testing.assert_allclose(tensor, expected, atol=1e-5)
    assert (model.heard == start).all()


def test_an_error_made_in_one_phase_is_drift_in_the_next():
    profiles = profile_dialogue(Listener(), *dialogue(), recipe="int8-dynamic")
    ear = computed(profiles["listening"]).loc["ear:linear#0"]
    total = computed(profiles["answering"]).query("op == 'add'").iloc[0]
    assert 20 < ear["local_sqnr_db"] < 70
    assert total["sqnr_db"] < 70 and total["local_sqnr_db"] > 100


def test_state_that_a_method_only_reads_is_refused_since_a_delegate_would_freeze_it():
    class Reader(Listener):
        def answer(self, question):
            return self.mouth(self.heard + question)

    with pytest.raises(etprof.EtprofError, match="answer only reads the buffer heard"):
        profile_dialogue(Reader(), *dialogue())
