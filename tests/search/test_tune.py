import pytest
from models import batches, computed, convnet, spiked

import etprof


def test_tune_keeps_only_the_faulty_block_in_float_and_its_recipe_rebuilds_the_program():
    model, x = spiked(1)
    tuned = etprof.tune(model, x, calibration=iter(batches(x)), min_sqnr_db=22, runs=3)
    assert (
        tuned.summary["target_met"]
        and tuned.summary["sqnr_db"] >= 22
        and tuned.recipe.keep_float == ("1",)
    )
    assert any("did not see" in note for note in tuned.notes)
    assert tuned.sensitivity["module"].iloc[0] == "1" and tuned.sensitivity["gain_db"].iloc[0] > 10

    measured = tuned.trials.dropna(subset="et_ms")
    assert measured["keep_float"].tolist() == [(), ("1",)] and measured["chosen"].tolist() == [
        False,
        True,
    ]
    assert measured["simulated_sqnr_db"].tolist() == pytest.approx(
        measured["sqnr_db"].tolist(), abs=1.5
    )
    again = etprof.generate_etrecord(model, x, recipe=tuned.recipe, calibration=batches(x))
    assert again.pte.read_bytes() == tuned.artifacts.pte.read_bytes()


def test_a_target_out_of_reach_gives_the_best_found_and_says_so():
    model, x = spiked(0)
    tuned = etprof.tune(model[:1], x, min_sqnr_db=400, runs=1)
    assert tuned.summary["target_met"] is False and tuned.summary["sqnr_db"] > 100
    assert "not met" in tuned.notes[0] and set(computed(tuned)["precision"]) == {"float32"}


def test_sensitivity_leaves_the_recipe_as_it_is():
    model, x = spiked(3)
    profile = etprof.sensitivity(model[2:], x, calibration=batches(x), runs=1)
    alone = profile.sensitivity.set_index("module")["alone_sqnr_db"]
    assert profile.recipe.keep_float == () and alone["3"] < 15 and alone["2"] > 28


def test_the_simulation_follows_the_runtime_through_fused_layers_and_shared_observers():
    model, x = convnet()
    (trial,) = etprof.tune(
        model, x, calibration=batches(x), min_sqnr_db=20, runs=1
    ).trials.itertuples()
    assert trial.keep_float == () and trial.simulated_sqnr_db == pytest.approx(trial.sqnr_db, abs=3)
