"""`gptq` loses less than rounding to the nearest integer, in a program of the same size."""

import pytest
import torch
from models import finding
from torch import nn

import etprof
from etprof.lowering.corrections import corrected, gptq
from etprof.model.export import Subject
from etprof.model.inputs import Batch


def correlated_batches():
    """Inputs near a plane of few dimensions, where one column can make up for another's error."""
    torch.manual_seed(0)
    return list(torch.randn(8, 64, 6) @ torch.randn(6, 64) + 0.05 * torch.randn(8, 64, 64))


def profile(recipe):
    batches = correlated_batches()
    model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 32))
    data = {"calibration": batches[:6], "samples": batches[6:]}
    return etprof.profile(model, batches[0], recipe=recipe, runs=1, **data)


def test_the_integers_are_those_of_the_textbook_update():
    """Optimal Brain Quantization, with a fresh inverse for each column."""
    torch.manual_seed(0)
    inputs = torch.randn(500, 96) @ torch.randn(96, 96)
    weight, hessian = torch.randn(8, 96), gptq.hessian_of(inputs)
    rounded = gptq.round_in_groups(weight, hessian, bits=4, group_size=32)

    damped = (hessian + 0.05 * hessian.diagonal().mean() * torch.eye(96)).double()
    left, weight = damped.diagonal().argsort(descending=True).tolist(), weight.double()
    while left:
        column, inverse = left[0], damped[left][:, left].inverse()
        scale = rounded.scales[:, column // 32]
        integers = (weight[:, column] / scale).round().clamp(-8, 7)
        assert integers.tolist() == rounded.integers[:, column].tolist()
        error = weight[:, column] - integers * scale
        weight[:, left] -= torch.outer(error, inverse[0] / inverse[0, 0])
        left.pop(0)


def test_rows_of_zeros_and_inputs_of_zeros_give_finite_weights():
    weight = torch.randn(4, 32).index_fill(0, torch.tensor([0]), 0)
    rounded = gptq.round_in_groups(weight, torch.zeros(32, 32), bits=4, group_size=32)
    assert (rounded.scales > 0).all()
    assert (rounded.dequantize() - weight).norm() < 0.15 * weight.norm()


def test_hessians_that_do_not_fit_in_memory_together_are_measured_in_turn(monkeypatch):
    monkeypatch.setattr(corrected, "_MOST_HESSIAN_BYTES", 1)
    model, x = nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 2)), torch.randn(9, 4)
    subject = Subject(model, Batch((x,)), "model")
    found = corrected.Corrected(subject, [], [subject.example], is_text=False)
    for name, inputs in zip(found.linears, (x, model[0](x).detach()), strict=True):
        torch.testing.assert_close(found.hessian(name), inputs.T @ inputs)


@pytest.mark.parametrize(("base", "gain_db"), [("8da4w", 8), ("int8-dynamic", 0.5)])
def test_it_gains_on_unseen_data_with_the_same_kernels_and_size(base, gain_db):
    plain, better = profile(base), profile(etprof.Recipe(base, corrections=["gptq"]))
    assert better.summary["sqnr_db"] > plain.summary["sqnr_db"] + gain_db
    assert better.summary["pte_bytes"] == plain.summary["pte_bytes"]
    assert better.kernels["name"].tolist() == plain.kernels["name"].tolist()
    assert better.layers["backend_sqnr_db"].min() > 40


def test_it_is_offered_only_where_other_samples_than_its_own_show_the_gain():
    batches = correlated_batches()
    model = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(3)))

    def run(recipe, samples):
        data = {"calibration": batches[:6], "samples": samples}
        return etprof.profile(model, batches[0], recipe=recipe, runs=1, **data)

    offered = finding(run("8da4w", batches[6:]), "low-accuracy")["recipe"]
    assert (offered.base, offered.corrections) == ("8da4w", ("gptq",))
    assert "gptq" not in finding(run("8da4w", None), "low-accuracy")["fix"]
    assert any("gptq fitted the weights" in note for note in run(offered, None).notes)


def test_a_layer_that_formats_keeps_in_float_is_not_rounded():
    mixed = profile(etprof.Recipe("8da4w", formats={"1": "fp32"}, corrections=["gptq"]))
    local_db = mixed.layers.set_index("layer")["local_sqnr_db"]
    assert local_db["1:linear#0"] > 100 > local_db["0:linear#0"] > 30
