"""A sweep keeps a result only while the model's own settings stay as they were."""

import json
from dataclasses import replace
from functools import partial, wraps

import handmade
import numpy as np
import pytest
import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.backends.xnnpack.quantizer.xnnpack_quantizer import XNNPACKQuantizer
from executorch.backends.xnnpack.quantizer.xnnpack_quantizer import (
    get_symmetric_quantization_config as get_config,
)
from torch.utils.data import DataLoader, TensorDataset

import etprof
from etprof.workflows import sweep


@pytest.fixture
def made(monkeypatch):
    """Stands in for `profile`, and lists the backend and threads of each call."""
    seen = []

    @wraps(etprof.profile)
    def profile(model, args, recipe, backend="xnnpack", threads=1, runs=3, **_):
        seen.append((backend, threads))
        m = replace(handmade.chain(), recipe=etprof.Recipe("int8", backend).named())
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


def linear(seed=0):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        return torch.nn.Linear(4, 4)


def scaled_metric(factor):
    return {"mine": lambda reference, actual: factor * actual.sum()}


def loader(value):
    return DataLoader(TensorDataset(torch.full((4, 4), float(value))), batch_size=2)


# For each argument, a function that makes it anew. It is called with 0, 0 again, and then 1.
ARGUMENTS = [
    ("backend", lambda n: [["vulkan", "xnnpack"], ["xnnpack", "vulkan"]][n]),
    ("backend", lambda n: [XnnpackPartitioner(per_op_mode=bool(n))]),
    ("model", linear),
    ("model", lambda n: torch.nn.MaxPool2d(3 + 2 * n)),
    ("model", lambda n: linear(n).bfloat16()),
    ("model", lambda n: torch.export.export(linear(n), (torch.ones(1, 4),))),
    ("args", lambda n: torch.ones(1, 4 + n)),
    ("kwargs", lambda n: {"scale": torch.tensor(n)}),
    ("calibration", lambda n: [torch.zeros(2), torch.full((2,), n)]),
    ("samples", loader),
    ("samples", lambda n: [np.full(3, n)]),
    ("dynamic_shapes", lambda n: ({0: torch.export.Dim("batch", max=8 + n)},)),
    ("dynamic_shapes", lambda n: ({n: torch.export.Dim.AUTO},)),
    ("metrics", scaled_metric),
    ("metrics", lambda n: [lambda r, a: 1.5, lambda r, a: 2.5][n]),
    ("recipe", lambda n: etprof.Recipe("int8", passes=[partial(max, n)])),
    ("recipe", lambda n: etprof.Recipe("int8", ["xnnpack", XnnpackPartitioner(per_op_mode=n)])),
    ("recipe", lambda n: XNNPACKQuantizer().set_global(get_config(is_per_channel=bool(n)))),
]


@pytest.mark.parametrize(("name", "make"), ARGUMENTS)
def test_an_argument_counts_by_its_content(made, tmp_path, name, make):
    counts = []
    for number in (0, 0, 1):
        given = {"model": "m", "args": 0, "recipe": "int8", name: make(number)}
        recipes = {"x": given.pop("recipe")}
        etprof.sweep({"m": given}, recipes, out=tmp_path)
        counts.append(len(made))
    assert counts == [1, 1, 2]


def test_a_file_that_was_written_again_makes_a_new_result(made, tmp_path):
    file = tmp_path / "model.pt2"
    for content in ("old", "newer"):
        file.write_text(content)
        for _ in range(2):
            etprof.sweep({"m": (file, 0)}, "int8", out=tmp_path / "out")
    assert len(made) == 2


@pytest.mark.parametrize("as_dict", [False, True])
def test_a_function_counts_by_its_values_and_not_by_its_random_weights(made, tmp_path, as_dict):
    def maker(width):
        model, x = torch.nn.Linear(width, 4), torch.randn(1, width)
        return {"model": model, "args": x} if as_dict else (model, x)

    counts = []
    for width, samples in ((8, [1]), (8, [1]), (16, [1]), (16, [2])):
        etprof.sweep({"m": partial(maker, width)}, "int8", out=tmp_path, samples=samples)
        counts.append(len(made))
    assert counts == [1, 1, 2, 3]


def test_an_edited_forward_makes_a_new_result(made, tmp_path):
    for factor in (2, 2, 3):
        names = {"torch": torch, "__name__": "notebook"}
        exec(f"class Net(torch.nn.Module):\n def forward(self, x): return {factor} * x", names)
        etprof.sweep({"m": (names["Net"](), 0)}, "int8", out=tmp_path)
    assert len(made) == 2
