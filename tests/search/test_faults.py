"""Layers that ExecuTorch cannot build or computes wrongly: named, gone round, and reproduced."""

import pickle
import re
import subprocess
import sys

import pytest
import torch
from models import Lambda, batches, computed, failure, normalized, randn
from torch import nn

import etprof
from etprof.search import culprit


def shared_block():
    torch.manual_seed(0)
    block = nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), normalized(4), nn.ReLU6())
    return nn.Sequential(nn.Conv2d(2, 4, 1), nn.ReLU(), block, block).eval(), randn(1, 2, 8, 8)


def test_a_load_failure_names_its_layer_and_a_recipe_that_builds():
    model, x = shared_block()
    error = failure(model, x, recipe="int8", calibration=batches(x))
    assert error.layer == "3.0:conv2d#0" and error.layer in str(error)
    assert error.recipe.code in error.advice
    assert pickle.loads(pickle.dumps(error)).layer == error.layer
    mended = etprof.profile(model, x, recipe=error.recipe, calibration=batches(x), runs=1)
    assert mended.summary["quantized_macs_pct"] == 100 and mended.summary["sqnr_db"] > 20


@pytest.mark.slow
def test_bisecting_finds_the_layer_when_the_error_does_not_name_it(monkeypatch):
    monkeypatch.setattr(culprit, "in_program", lambda *_: culprit.Culprit())
    error = failure(*shared_block(), recipe="int8")
    assert error.layer.startswith(("2.", "3.")) and error.recipe


@pytest.mark.slow
def test_a_failure_inside_the_toolchain_is_tied_to_the_node_it_was_at(monkeypatch):
    from executorch.backends.xnnpack.operators.node_visitor import _node_visitor_dict

    def define_node(self, node, *others):
        raise ValueError("a bug")

    monkeypatch.setattr(_node_visitor_dict["aten.tanh.default"], "define_node", define_node)
    error = failure(nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)), randn(2, 4))
    assert (error.stage, error.layer) == ("Lowering", "1:tanh#0")
    assert error.recipe.keep_portable == ("1:tanh#0",)


def test_an_operator_with_no_kernel_is_named_and_no_recipe_is_claimed():
    model = nn.Sequential(nn.Linear(4, 4), Lambda(lambda m, x: x.lgamma()))
    error = failure(model, randn(2, 4))
    assert (error.layer, error.recipe) == ("1:lgamma#0", None)


@pytest.mark.slow
def test_optimize_builds_what_failed():
    model, x = shared_block()
    best = etprof.optimize(model, x, recipe="int8", calibration=batches(x), min_sqnr_db=15, runs=3)
    first, second = best.trials[:2].itertuples()
    assert "3.0:conv2d#0" in first.reason and not first.kept and second.kept
    assert best.summary["target_met"] and "does not run" in repr(best)


def wrong_axis():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(2, 5, 1), nn.Softmax(3), nn.Tanh()).eval(), randn(1, 2, 4, 7)


def ignored_scale():
    members = {"w": nn.Parameter(randn(6, 3)), "b": nn.Parameter(randn(3))}
    return Lambda(lambda m, x: {"y": m.b.addmm(x, m.w, alpha=2)}, **members), randn(4, 6)


def test_optimize_goes_round_a_layer_that_is_computed_wrongly():
    best = etprof.optimize(*wrong_axis(), runs=3)
    assert best.recipe.keep_portable == ("1:softmax#0",)
    assert best.trials["sqnr_db"].iloc[0] < 30 and best.summary["sqnr_db"] > 100
    assert computed(best).loc["0:conv2d#0", "backend"] == "xnnpack"


@pytest.mark.slow
@pytest.mark.parametrize(("case", "calls"), [(wrong_axis, 2), (ignored_scale, 1)])
def test_a_reproducer_shows_the_wrong_values_without_etprof(case, calls, tmp_path):
    profile = etprof.profile(*case(), runs=1, out=tmp_path)
    loaded = etprof.load(profile.save(tmp_path / "saved.json"))
    script = loaded.reproducer(profile.findings["layer"].iloc[0], tmp_path / "a bug")
    source = script.read_text()
    assert "etprof" not in source and str(tmp_path) not in source
    assert "holds that layer's weights and inputs" in source and source.count("torch.ops") == calls
    printed = subprocess.check_output([sys.executable, script], text=True, cwd="/")
    ours, theirs = re.findall(r"(?:PyTorch|ExecuTorch): +(\[.*\])", printed)
    assert ours != theirs and float(re.search(r"SQNR: (\S+)", printed)[1]) < 20
