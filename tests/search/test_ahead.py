"""Work that helper processes do gives the results that this process would."""

import os
import signal

import language_models as lm
import pandas as pd
import pytest
from models import batches, convnet, randn
from torch import nn

import etprof
from etprof import background
from etprof.lowering import etrecord_file
from etprof.scenarios.generation import float_answers
from etprof.search import repair

UNTIMED = ["layer", "fused", "sqnr_db", "local_sqnr_db", "backend_sqnr_db", "max_abs_error"]


@pytest.fixture
def helpers(monkeypatch):
    """Sets the number of helpers, whatever this machine's cores, and counts the forks."""

    class Helpers:
        count, forks = 1, 0

    def counted_fork():
        Helpers.forks += 1
        return fork()

    fork = os.fork
    monkeypatch.setattr(os, "fork", counted_fork)
    monkeypatch.setattr(background, "count_helpers", lambda _: Helpers.count)
    return Helpers


def test_a_comparison_is_the_same_with_and_without_helpers(helpers, tmp_path):
    def compare(out):
        recipes = {"fp32": "fp32", "bad": etprof.Recipe(keep_float=["nowhere"]), "int8": "int8"}
        return etprof.compare(model, x, recipes=recipes, calibration=batches(x), runs=5, out=out)

    model, x = convnet()
    shared = compare(tmp_path / "shared")
    assert helpers.forks == 1
    helpers.count = 0
    alone = compare(tmp_path / "alone")
    assert list(shared.table["error"]) == list(alone.table["error"])
    assert "nowhere" in shared.table["error"]["bad"]
    names = [{file.name for file in folder.iterdir()} for folder in tmp_path.iterdir()]
    assert names[0] == names[1]
    for name in ("fp32", "int8"):
        ours, theirs = shared[name], alone[name]
        assert ours.artifacts.pte.read_bytes() == theirs.artifacts.pte.read_bytes()
        assert ours.layers["sqnr_db"].notna().any() and ours.summary["runs"] == 5
        pd.testing.assert_frame_equal(ours.layers[UNTIMED], theirs.layers[UNTIMED])
        pd.testing.assert_frame_equal(ours.outputs, theirs.outputs)
        assert set(ours.measurement.notes) == set(theirs.measurement.notes)


@pytest.mark.parametrize("given", ["metrics", "calibration", "samples"])
def test_the_users_functions_and_iterators_stay_in_the_users_process(given, helpers):
    def seen(reference, actual):
        return 0.0

    x = randn(1, 4)
    arguments = {given: [seen] if given == "metrics" else iter([x, x])}
    comparison = etprof.compare(nn.Linear(4, 4), x, recipes=["fp32", "int8"], runs=1, **arguments)
    assert helpers.forks == 0 and comparison.table["sqnr_db"].notna().all()


def test_a_helper_writes_the_etrecord_of_a_large_model(helpers, monkeypatch, tmp_path):
    monkeypatch.setattr(etrecord_file, "_LARGE_BYTES", 0)
    profile = etprof.profile(*convnet(), runs=1, out=tmp_path)
    files = profile.artifacts
    assert helpers.forks == 1 and set(tmp_path.iterdir()) == set(files.paths().values())
    read_back = etprof.inspect(files.etdump, files.etrecord, files.pte)
    assert list(read_back.layers["layer"]) == list(profile.layers["layer"])


def test_a_killed_helper_leaves_nothing_in_the_output_folder(helpers, monkeypatch, tmp_path):
    def save_or_die(graphs, path):
        save(graphs, path)
        if os.getpid() != parent:
            os.kill(os.getpid(), signal.SIGKILL)

    save, parent = etrecord_file._save, os.getpid()
    monkeypatch.setattr(etrecord_file, "_save", save_or_die)
    monkeypatch.setattr(etrecord_file, "_LARGE_BYTES", 0)
    files = etprof.profile(*convnet(), runs=1, out=tmp_path).artifacts
    assert files.etrecord and set(tmp_path.iterdir()) == set(files.paths().values())


def test_a_search_takes_its_fp16_candidate_from_a_helper(helpers, monkeypatch):
    def noting(blueprint, plan):
        built_here.append(blueprint.recipe.base)
        return attempt(blueprint, plan)

    attempt, built_here = repair.attempt, []
    monkeypatch.setattr(repair, "attempt", noting)
    x = randn(4, 32)
    best = etprof.optimize(nn.Linear(32, 32), x, calibration=batches(x), min_sqnr_db=50, runs=5)
    assert "fp16" not in built_here
    assert 50 < best.trials.set_index("change")["sqnr_db"]["fp16"] < 80
    for name in best.candidates.table.index:
        assert best.candidates[name].artifacts.etrecord.is_file()


def test_the_float_answers_are_the_same_from_a_helper_even_if_only_some_fit(helpers, monkeypatch):
    model, count = lm.tiny("gpt2"), 6
    model.generation_config.update(repetition_penalty=3.0)
    model.generation_config.update(eos_token_id=lm.greedy(model, lm.PROMPTS[0], count)[3])
    prompts = [lm.PROMPTS[0], lm.PROMPTS[0], lm.PROMPTS[1]]
    monkeypatch.setattr(float_answers, "_MOST_BYTES", 2 * count * model.config.vocab_size * 4)
    run = etprof.profile_generation(
        model, prompts, recipe="fp32", new_tokens=count, runs=1, errors=False
    )
    expected = [lm.greedy(model, prompt, count) for prompt in prompts]
    assert helpers.forks == 1 and len(expected[0]) < count
    assert list(run.text["float_ids"]) == expected and run.summary["max_kl"] < 1e-6
