"""A figure covers later calls and all of the samples, and never rests on placeholder data."""

import copy
import math

import pytest
import torch
from models import Lambda, randn
from torch import nn

import etprof
from etprof.errors import Kind
from etprof.search import benchmark, candidates


def sqnrs_on_the_stock_runtime(model, pte, inputs):
    from executorch.runtime import Runtime

    program = Runtime.get().load_program(str(pte))
    method, model, found = program.load_method("forward"), copy.deepcopy(model), []
    for x in inputs:
        with torch.no_grad():
            expected = model(x).double()
        noise = (expected - method.execute([x])[-1]).square().sum()
        found.append(float(10 * torch.log10(expected.square().sum() / noise)))
    return found


class Accumulator(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.write, self.read = nn.Conv1d(16, 16, 1), nn.Conv1d(16, 16, 1)
        self.register_buffer("total", torch.zeros(1, 16, 32))
        self.eval()

    def forward(self, x):
        self.total.add_(self.write(x))
        return self.read(self.total)


def frames(count, shape=(1, 16, 32)):
    generator = torch.Generator().manual_seed(1)
    return [torch.randn(shape, generator=generator) for _ in range(count)]


def linears():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 32)).eval()


def test_a_model_with_state_is_calibrated_and_judged_call_after_call(tmp_path):
    model, data = Accumulator(), frames(8)
    profile = etprof.profile(model, data[0], recipe="int8", calibration=iter(data), runs=1)
    real = sqnrs_on_the_stock_runtime(model, profile.artifacts.pte, data)
    assert min(real) > 20, "the scales fit the later calls"
    loaded = etprof.load(profile.save(tmp_path / "saved.json"))
    assert loaded.by_sample["sqnr_db"].tolist() == pytest.approx(real, abs=0.01)
    assert loaded.summary["sqnr_db"] == pytest.approx(min(real), abs=0.01)
    assert "worst of 8 calls in a row" in " ".join(repr(loaded).split())
    assert profile.summary["probe_identical"] and not model.total.any()
    assert profile.layers["backend_sqnr_db"].min() > 40


def test_an_error_that_builds_up_shows_in_the_later_calls_and_in_the_layers():
    model, data = Accumulator(), frames(12)
    profile = etprof.profile(
        model, data[0], recipe="int8", calibration=data[:1], samples=data, runs=1
    )
    by_call = profile.by_sample["sqnr_db"]
    assert by_call.iloc[0] > 30 and by_call.iloc[-1] < 15
    assert profile.layers["sqnr_db"].min() < 15 and "clipping" in set(profile.findings["code"])


def test_a_write_that_changes_nothing_on_the_example_is_still_state():
    model = Lambda(lambda m, x: m.total.add_(x) * 2)
    model.register_buffer("total", torch.zeros(16))
    profile = etprof.profile(model, torch.zeros(16), samples=frames(3, (16,)), runs=1)
    assert profile.measurement.outputs[0].in_order and profile.summary["sqnr_db"] > 100
    assert profile.layers["sqnr_db"].min() > 100


def test_a_cache_that_fills_up_starts_again_on_both_sides():
    def forward(m, x):
        m.cache.index_copy_(0, m.position, x[None])
        m.position.add_(1)
        return m.cache.sum(0)

    model = Lambda(forward)
    model.register_buffer("cache", torch.zeros(3, 16))
    model.register_buffer("position", torch.zeros(1, dtype=torch.long))
    profile = etprof.profile(model, randn(16), samples=frames(7, (16,)), runs=1)
    assert len(profile.by_sample) == 7 and profile.summary["sqnr_db"] > 100


def test_tune_meets_its_target_on_every_call_of_a_model_with_state():
    model, data = Accumulator(), frames(8)
    tuned = etprof.tune(model, data[0], calibration=data, min_sqnr_db=33, runs=1)
    real = sqnrs_on_the_stock_runtime(model, tuned.artifacts.pte, data)
    assert tuned.summary["target_met"] and min(real) >= 33
    start = tuned.trials.iloc[0]
    assert start["simulated_sqnr_db"] == pytest.approx(start["sqnr_db"], abs=2)


@pytest.mark.slow
@pytest.mark.parametrize("scale", [8, 1 / 200], ids=["clipped", "too small to weigh in the sums"])
def test_the_last_of_32_samples_counts(scale):
    model, samples = linears(), frames(32, (8, 32))
    nn.init.zeros_(model[0].bias), nn.init.zeros_(model[2].bias)
    samples[-1] *= scale
    tuned = etprof.tune(model, samples[0], samples=samples, min_sqnr_db=22, runs=1)
    assert tuned.outputs["samples"].tolist() == [32] and tuned.summary["target_met"]
    assert min(sqnrs_on_the_stock_runtime(model, tuned.artifacts.pte, samples)) > 22


def test_optimize_chooses_no_number_format_from_an_example_of_zeros(every_change_wins):
    best = etprof.optimize(linears(), torch.zeros(8, 32), min_sqnr_db=30, runs=1)
    assert best.recipe.base == "fp32"
    assert best.trials["reason"].iloc[1:].str.contains("Pass real data as calibration=").all()
    assert "on the example input alone" in " ".join(repr(best).split())


@pytest.mark.parametrize("samples", [None, frames(2, (8, 32))])
def test_tune_refuses_to_calibrate_on_a_placeholder(samples):
    with pytest.raises(etprof.EtprofError, match="one value throughout"):
        etprof.tune(linears(), torch.ones(8, 32), samples=samples)


def test_an_int8_profile_of_a_placeholder_says_that_its_figure_means_nothing():
    profile = etprof.profile(linears(), torch.zeros(8, 32), recipe="int8", runs=1)
    assert "weak-reference" in set(profile.findings["code"])


def test_a_result_in_float16_leads_with_that(tmp_path):
    best = etprof.optimize(linears(), randn(8, 32), minimize="size", min_sqnr_db=55, runs=1)
    lead = repr(etprof.load(best.save(tmp_path / "best.json"))).split("\n\n")[1]
    assert " ".join(lead.split()).startswith(
        "The program takes float16 where the model takes float32"
    )
    assert "returns float16" in " ".join(lead.split())


def attention():
    attend = nn.functional.scaled_dot_product_attention
    return Lambda(lambda m, x: attend(x, x, x)), randn(4, 256, 8)


@pytest.mark.parametrize("deaths", [1, math.inf])
def test_a_change_whose_worker_dies_is_timed_again_or_the_headline_says_so(monkeypatch, deaths):
    calls = []

    def race_or_die(*_):
        calls.append(1)
        if len(calls) <= deaths:
            raise etprof.EtprofError("Running the program", "the worker died", kind=Kind.KILLED)
        return benchmark.Outcome(1.0, 2.0, True)

    monkeypatch.setattr(candidates, "benchmark", race_or_die)
    best = etprof.optimize(*attention(), runs=3)
    row = best.trials.set_index("change").loc["plain-attention"]
    assert row["unmeasured"] == (deaths > 1) == math.isnan(row["speedup"])
    assert ("The search is incomplete" in repr(best)) == (deaths > 1)
    assert "little to gain" not in repr(best) or deaths == 1


def test_the_rows_of_a_data_loaders_short_last_batch_count_towards_the_target():
    torch.manual_seed(0)
    model, rows = nn.Linear(32, 32, bias=False).eval(), torch.randn(18, 32)
    rows[17] *= 100
    calibration = [torch.randn(4, 32) for _ in range(8)]
    samples = torch.utils.data.DataLoader(rows, batch_size=4)
    tuned = etprof.tune(model, rows[:4], calibration=calibration, samples=samples, runs=1)
    assert tuned.summary["target_met"]
    assert min(sqnrs_on_the_stock_runtime(model, tuned.artifacts.pte, [rows[14:]])) >= 25
