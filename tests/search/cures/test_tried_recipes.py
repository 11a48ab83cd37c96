"""An accuracy finding's recipe is simulated on the model before it is offered."""

import functools
import math
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from models import Lambda, batches, codes, computed, convnet_profile, finding, int8, randn, spiked
from torch import nn

import etprof
from etprof.analysis.tables import Tables
from etprof.search.cures import recipe_checks


@functools.cache
def ruined():
    return int8(*spiked(2))


def test_the_expected_sqnr_is_the_runtimes_and_is_labelled_as_simulated():
    found = finding(ruined(), "outlier-range")
    measured_db = int8(*spiked(2), recipe=found["recipe"]).summary["sqnr_db"]
    assert found["expected_sqnr_db"] == pytest.approx(measured_db, abs=0.5)
    assert "Simulated" in found["fix"] and f"to {found['expected_sqnr_db']:.1f} dB" in found["fix"]
    assert found["recipe"].corrections == ("equalize",) and "MACs in float" not in found["fix"]


def test_a_saved_profile_keeps_what_was_tried(tmp_path):
    loaded = etprof.load(ruined().save(tmp_path / "saved.json"))
    columns = ["fix", "expected_sqnr_db"]
    assert loaded.findings[columns].equals(ruined().findings[columns])


def test_a_result_from_before_recipes_were_tried_says_so():
    older = Tables(replace(ruined().measurement, simulated_recipes=()))
    found = finding(older, "outlier-range")
    assert found["recipe"].keep_float == ("2.widen", "2.narrow")
    assert "was not tried" in found["fix"] and math.isnan(found["expected_sqnr_db"])


def test_nothing_is_simulated_for_a_healthy_model():
    assert convnet_profile("int8").measurement.simulated_recipes == ()


def test_nothing_is_simulated_for_the_candidates_of_a_search():
    """The search starts from a ruined build, and ends with a healthy one."""
    model, x = spiked(2)
    simulator = recipe_checks._Simulator
    with mock.patch.object(
        simulator, "try_recipe", autospec=True, side_effect=simulator.try_recipe
    ) as spy:
        best = etprof.tune(model, x, calibration=batches(x), runs=1)
    assert best.trials["sqnr_db"].iloc[0] < 15 and best.summary["target_met"]
    assert spy.call_count == 0


def test_a_model_with_state_is_simulated_over_successive_calls():
    blocks, x = spiked(2)
    model = Lambda(
        lambda m, x: m.level.copy_(0.9 * m.level + m.block(x)) + 1,
        block=blocks[2],
        level=torch.zeros(40, 48),
    )
    found = finding(int8(model, x), "outlier-range")
    measured_db = int8(model, x, recipe=found["recipe"]).weakest.sqnr_db
    assert found["expected_sqnr_db"] == pytest.approx(measured_db, abs=0.5)
    assert not model.level.any()


def test_no_recipe_is_simulated_once_the_time_is_up(monkeypatch):
    monkeypatch.setattr(recipe_checks, "TIME_LIMIT_S", 0)
    found = finding(int8(*spiked(2)), "outlier-range")
    assert "was not tried, because the 0 s" in found["fix"] and found["recipe"]


def test_data_that_can_be_read_only_once_is_enough_to_try_a_recipe():
    model, x = spiked(2)
    profile = int8(model, x, calibration=iter(batches(x)), samples=iter(batches(x)))
    assert finding(profile, "outlier-range")["expected_sqnr_db"] > 25


def test_two_faults_that_hide_each_other_get_one_recipe_for_both():
    model, x = spiked(2)
    with torch.no_grad():
        model[0].widen.weight[9] *= 300
        model[0].narrow.weight[:, 9] /= 300
    for block in model:  # a channel cannot be scaled across a clamp, so float is the only cure
        block.narrow.register_forward_pre_hook(lambda _, args: F.hardtanh(args[0], 0, 1e6))
    found = finding(int8(model, x), "outlier-range")
    assert "50% of the MACs in float" in found["fix"]  # two of four equal blocks
    assert {place[0] for place in found["recipe"].keep_float} == {"0", "2"}
    assert found["expected_sqnr_db"] > 25


def test_a_recipe_that_gains_nothing_is_not_offered():
    """No output reads the ruined tensor's block, but for a millionth."""
    blocks, x = spiked(2)
    model = Lambda(
        lambda m, x: m.main(x).sin() - 1e-6 * m.side(x).sin(),
        main=nn.Linear(48, 48),
        side=blocks[2],
    )
    profile = int8(model, x)
    found = finding(profile, "outlier-range")
    assert found["recipe"] is None and "gain nothing" in found["fix"]
    assert "etprof.Recipe" not in found["fix"] and math.isnan(found["expected_sqnr_db"])


def test_of_several_candidates_the_first_that_cures_is_offered():
    """One row of the weights is huge and gives zero. It sets the one scale that all rows share."""
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Conv2d(16, 16, 1, bias=False)), randn(1, 16, 8, 8)
    model[0].weight.data[0] = torch.eye(16)[0, :, None, None] * 100
    data = [batch.index_fill(1, torch.tensor([0]), 0) for batch in batches(x)]
    profile = int8(model, data[0], calibration=data, recipe="int8-per-tensor")
    found = finding(profile, "low-accuracy")
    assert (found["recipe"].base, found["recipe"].keep_float) == ("int8", ())
    assert found["expected_sqnr_db"] > 30 and len(profile.measurement.simulated_recipes) == 3


def test_a_recipe_is_tried_on_the_reference_of_a_lowered_program():
    model, x = spiked(2)
    files = ruined().artifacts
    options = {"etrecord": files.etrecord, "reference": model, "calibration": batches(x)}
    profile = etprof.profile(files.pte, x, runs=1, **options)
    expected_db = finding(ruined(), "outlier-range")["expected_sqnr_db"]
    assert finding(profile, "outlier-range")["expected_sqnr_db"] == pytest.approx(expected_db)


def tokens_of_different_range():
    torch.manual_seed(0)
    model, x = nn.Linear(128, 64), randn(1, 5, 128)
    x[0, :, 0] = torch.tensor([3000, 10, 5, 1, 20])
    model.weight.data[:, 0] /= 3000
    return model, x


def images_of_different_range(kernel=3, **options):
    torch.manual_seed(0)
    model, x = nn.Conv2d(8, 4, kernel, **options), randn(3, 8, 6, 6)
    x[0, 0] *= 3000
    model.weight.data[:, 0] /= 3000
    return model, x


@pytest.mark.parametrize(
    ("case", "backend"),
    [
        (tokens_of_different_range, "xnnpack"),
        (tokens_of_different_range, "portable"),
        (images_of_different_range, "xnnpack"),
        (functools.partial(images_of_different_range, 1), "xnnpack"),
        (functools.partial(images_of_different_range, 1, stride=2), "xnnpack"),
    ],
)
def test_the_reference_takes_dynamic_scales_as_the_runtime_does(case, backend):
    profile = etprof.profile(*case(), recipe="int8-dynamic", backend=backend, runs=1)
    (layer,) = computed(profile).itertuples()
    assert layer.precision == "quantized" and layer.local_sqnr_db < 15
    assert layer.backend_sqnr_db > 60 and "backend-mismatch" not in codes(profile)


def test_a_dynamic_layer_that_is_a_tenth_off_is_a_mismatch_only_if_its_scales_are_known():
    profile = etprof.profile(*tokens_of_different_range(), recipe="int8-dynamic", runs=1)
    off = replace(profile.measurement.errors[0], backend_sqnr_db=20.0)
    as_saved_before = replace(off, has_runtime_scales=False)
    assert "backend-mismatch" in codes(Tables(replace(profile.measurement, errors=(off,))))
    older = replace(profile.measurement, errors=(as_saved_before,))
    assert "backend-mismatch" not in codes(Tables(older))


@pytest.mark.parametrize("kernel", [1, 3])
def test_a_search_takes_a_convolutions_dynamic_scales_as_the_runtime_does(kernel):
    model, x = images_of_different_range(kernel)
    result = etprof.sensitivity(nn.Sequential(model), x, recipe="int8-dynamic", runs=1)
    (simulated_db,) = result.sensitivity["alone_sqnr_db"]
    assert simulated_db == pytest.approx(result.weakest.sqnr_db, abs=0.1)
