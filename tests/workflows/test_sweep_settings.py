"""A sweep keeps a result only while the model's own settings stay as they were."""

import json
from dataclasses import replace

import handmade
import pytest

import etprof
from etprof.workflows import sweep


@pytest.fixture
def made(monkeypatch):
    """Stands in for `profile`, and lists the backend and threads of each call."""
    seen = []

    def profile(model, args, recipe, backend="xnnpack", threads=1, runs=3, **_):
        seen.append((backend, threads))
        m = replace(handmade.chain(), recipe=etprof.Recipe("int8", backend))
        timings = {"et": (1.0,) * runs}
        return etprof.Profile(replace(m, environment={"threads": threads}, timings=timings))

    monkeypatch.setattr(sweep, "profile", profile)
    return seen


def forget_settings(folder):
    """Make each file as the first release wrote it."""
    for file in folder.iterdir():
        document = json.loads(file.read_text())
        document["profiles"][""].pop("settings", None)
        file.write_text(json.dumps(document))


@pytest.mark.parametrize("as_released", [False, True])
@pytest.mark.parametrize("as_function", [False, True])
def test_a_models_own_settings_make_a_new_result(made, tmp_path, as_function, as_released):
    def run(**own):
        given = {"model": "m", "args": 0, **own}
        result = etprof.sweep(
            {"m": (lambda: given) if as_function else given}, "int8", out=tmp_path
        )
        if as_released:
            forget_settings(tmp_path)
        profile = result["m"]["int8"]
        return profile.recipe.backend, profile.environment["threads"]

    assert run() == run() == run(threads=1, backend="xnnpack") == ("xnnpack", 1)
    assert run(threads=2) == run(threads=2) == ("xnnpack", 2)
    assert run(backend="portable") == ("portable", 1)
    assert run() == ("xnnpack", 1)
    assert len(made) == 4
    run(runs=7)
    assert len(made) == 5


def test_a_function_without_settings_is_not_called_again_until_it_is_edited(made, tmp_path):
    calls = []

    def maker():
        calls.append(1)
        return "m", 0

    def edited():
        return {"model": "m", "args": 0, "threads": 2}

    for function in (maker, maker, edited):
        etprof.sweep({"m": function}, "int8", out=tmp_path)
    assert calls == [1]
    assert made == [("xnnpack", 1), ("xnnpack", 2)]


def test_other_passes_under_an_old_name_make_a_new_result(made, tmp_path):
    for passes in (["One"], ["One"], ["Other"]):
        etprof.sweep({"m": ("m", 0)}, {"x": etprof.Recipe("int8", passes=passes)}, out=tmp_path)
    assert len(made) == 2


def test_a_result_keeps_the_file_name_that_the_first_release_gave_it(made, tmp_path):
    etprof.sweep({"a": {"model": "m", "args": 0, "threads": 2}}, ["fp32"], out=tmp_path, runs=3)
    assert [file.name for file in tmp_path.iterdir()] == ["a--fp32-0ec5c35953.json"]
