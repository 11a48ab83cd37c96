"""A package is enough to call, test and rebuild its program with the stock tools."""

import subprocess
import sys
import zipfile
from pathlib import Path

import language_models
import pytest
import shipped
import torch
import yaml
from shipped import read_contract

import etprof
from etprof.formats import bundled
from etprof.formats.folder import Folder

APP = Path(__file__).with_name("stock_app.py")
slow = pytest.mark.slow


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [pytest.param("resnet", marks=slow), pytest.param("distilbert", marks=slow), "accumulator"],
)
def test_an_app_calls_tests_and_rebuilds_the_program_from_the_contract(name, tmp_path):
    package = shipped.package(name)
    assert package.contract["left_out"] == {}
    test = package.contract["test"]
    assert test["expected_from"] == "pytorch" and test["atol"] < test["largest_expected"] / 4

    calls, results = tmp_path / "calls.pt", tmp_path / "results.pt"
    torch.save(package.calls, calls)
    subprocess.run([sys.executable, "-P", APP, package.folder, calls, results], check=True)
    outputs = torch.load(results)
    every = zip(package.expected, outputs["shipped"], outputs["rebuilt"], strict=True)
    for expected, actual, rebuilt in every:
        assert shipped.sqnr_db(expected, actual) > package.least_sqnr_db
        assert torch.equal(actual, rebuilt)


def test_the_bundle_has_the_models_outputs_for_successive_calls():
    package = shipped.package("accumulator")
    _, cases = bundled.unpack(package.folder / "test.bpte", Folder())
    first = package.expected[0]
    assert len(cases["forward"]) == 3 and package.contract["test"]["in_order"]
    for calls, case in enumerate(cases["forward"], 1):
        torch.testing.assert_close(torch.tensor(case.expected[0]), 5 + calls * (first - 5))
    assert "holds real example inputs" in (package.folder / "README.md").read_text()


def test_the_operator_list_has_what_runs_outside_the_delegate():
    listed = yaml.safe_load((shipped.package("accumulator").folder / "operators.yaml").read_text())
    assert "aten::copy_" in listed["operators"]
    assert not any("linear" in name or "addmm" in name for name in listed["operators"])


def test_no_file_has_a_path_of_this_machine():
    folder = shipped.package("accumulator").folder
    contents = [file.read_bytes() for file in folder.iterdir()]
    with zipfile.ZipFile(folder / "graph.pt2") as archive:
        contents += map(archive.read, archive.namelist())
    for path in (Path(shipped.__file__).parent, folder.parent, sys.prefix, "/etprof-"):
        assert not any(str(path).encode() in content for content in contents)


@pytest.mark.slow
@pytest.mark.thorough
@slow
def test_export_py_repeats_the_format_and_the_layers_kept_out_of_the_delegate(tmp_path):
    layers = [torch.nn.Conv2d(3, 8, 3), torch.nn.BatchNorm2d(8), torch.nn.ReLU()]
    model = torch.nn.Sequential(*layers, torch.nn.Conv2d(8, 4, 1)).eval()
    recipe = etprof.Recipe("fp16", keep_portable=["3"], options={"channels_last": True})
    profile = etprof.profile(model, torch.randn(1, 3, 8, 8), recipe=recipe, runs=2, errors=False)
    contract = read_contract(profile.package(tmp_path))
    assert contract["left_out"] == {} and "not compared" not in contract["export"]["checked"]
    assert contract["methods"][0]["outputs"][0]["layout"] == "channels_last"


@slow
def test_export_py_builds_a_program_whose_size_is_a_multiple_of_a_dim(tmp_path):
    model, shapes = torch.nn.Linear(8, 4).eval(), ({0: 4 * torch.export.Dim("n", max=8)},)
    profile = etprof.profile(model, torch.randn(8, 8), dynamic_shapes=shapes, runs=2, errors=False)
    assert read_contract(profile.package(tmp_path))["left_out"] == {}


@slow
def test_a_language_model_is_packaged_with_its_prompt_and_decode_steps(tmp_path):
    model = language_models.tiny("llama", num_hidden_layers=1, vocab_size=128)
    run = etprof.profile_generation(model, [5, 17, 3], new_tokens=4, runs=1, errors=False)
    contract = read_contract(run.package(tmp_path))
    assert contract["left_out"] == {}
    assert contract["constants"]["get_max_context_len"] == [128]
    assert "custom_ops" in [each["source_target"] for each in contract["libraries"]]
    assert contract["measured"]["figures"]["kl"] == run.summary["kl"]
    _, cases = bundled.unpack(tmp_path / "test.bpte", Folder())
    assert [case.inputs[1].tolist() for case in cases["forward"]] == [[0], [3], [4]]
    assert cases["forward"][0].inputs[0].tolist() == [[5, 17, 3]]
