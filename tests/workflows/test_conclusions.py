"""What etprof concludes of models whose fault is known, on the real runtime."""

import copy
import re

import numpy as np
import pytest
import torch
from models import Lambda, batches, codes, finding, randn, stock_program
from torch import nn

import etprof


def text(result):
    return " ".join(repr(result).split())


def int8(model, x, **options):
    return etprof.profile(model, x, recipe="int8", calibration=batches(x, 4), runs=1, **options)


def test_a_program_lowered_with_no_partitioner_is_told_to_use_one(tmp_path):
    model, x = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU()).eval(), randn(1, 3, 16, 16)
    (tmp_path / "plain.pte").write_bytes(stock_program(model, (x,), []).buffer)
    profile = etprof.profile(tmp_path / "plain.pte", runs=1)
    (found,) = profile.findings.query("code == 'fallback'").itertuples()
    assert found.message.startswith("Nothing is delegated") and "XNNPACK" in found.fix


def test_so_is_the_dump_of_executorchs_tutorial(samples):
    findings = etprof.inspect(samples / "tutorial.etdp").findings
    (message,) = findings.loc[findings["code"] == "fallback", "message"]
    assert message.startswith("Nothing is delegated")


def test_a_mask_does_not_move_the_blame_to_the_softmax():
    def forward(m, x):
        scores = m.score(x)
        return [(scores + mask).softmax(-1) for mask in (m.lowest, m.mild, m.shallow)]

    depths = {"lowest": torch.finfo(torch.float32).min, "mild": -1e4, "shallow": -100.0}
    masks = {name: torch.full((8, 8), depth).triu(1) for name, depth in depths.items()}
    torch.manual_seed(0)
    model = Lambda(forward, score=nn.Linear(64, 8), **masks)
    profile = etprof.profile(model, randn(1, 8, 64), recipe="int8-dynamic", runs=1)
    layers = profile.layers.set_index("layer")
    added = layers.loc[layers["op"] == "add", "sqnr_db"].tolist()
    assert added == pytest.approx([layers.loc["score:linear#0", "sqnr_db"]] * 3, abs=2)
    assert "score:linear#0 adds the most error" in text(profile)
    assert "falls most" not in text(profile) and "magnifies" not in text(profile)


def detector(join):
    """Pixels and probabilities, which `join` makes the output of."""
    torch.manual_seed(0)
    return Lambda(
        lambda m, x: join(m.boxes(x) * 100 + 320, m.scores(x).sigmoid()),
        boxes=nn.Linear(16, 4),
        scores=nn.Linear(16, 8),
    ), randn(2, 20, 16)


def side_by_side(boxes, scores):
    return torch.cat([boxes, scores], -1).transpose(1, 2).flatten(1)


@pytest.fixture(scope="module")
def joined():
    metrics = [lambda reference, actual: 1.0, lambda reference, actual: 2.0]
    return int8(*detector(side_by_side), metrics=metrics)


def test_a_joined_output_is_judged_by_its_worst_part(joined, tmp_path):
    assert joined.summary["sqnr_db"] > 40
    found = finding(joined, "shared-observer")
    assert (found["severity"], found["layer"]) == ("error", ":sigmoid#0")
    assert "The output is ruined. The part of the output that comes from :sigmoid#0" in text(joined)
    loaded = etprof.load(joined.save(tmp_path / "joined.json"))
    assert loaded.summary["part_sqnr_db"] == pytest.approx(0, abs=0.5)
    assert loaded.outputs["worst_part"].tolist() == [":sigmoid#0"]


def test_separate_outputs_cure_it_as_the_finding_says(joined):
    assert "separate outputs" in finding(joined, "shared-observer")["fix"]
    assert int8(*detector(lambda *both: both)).summary["sqnr_db"] > 30


def test_two_lambdas_are_two_metrics(joined):
    assert joined.outputs.filter(like="<lambda>").iloc[0].tolist() == [1, 2]


def test_tune_sees_the_lost_scores_and_keeps_single_layers_of_the_models_own_forward():
    model, x = detector(side_by_side)
    tuned = etprof.tune(model, x, calibration=batches(x, 4), runs=1)
    assert tuned.recipe.keep_float == (":cat#0",) and tuned.summary["quantized_macs_pct"] == 100
    assert tuned.trials["sqnr_db"].iloc[0] < 1 and tuned.summary["part_sqnr_db"] > 25
    assert text(tuned).index("Before") < text(tuned).index("keep :cat#0 in float")


def test_tune_says_so_when_only_float_meets_its_target():
    model, x = detector(side_by_side)
    tuned = etprof.tune(model, x, min_sqnr_db=100, runs=1)
    assert "is met, but nothing is quantized" in text(tuned) and "no module in" not in text(tuned)


def test_each_part_has_the_sqnr_of_its_own_values_and_healthy_parts_raise_no_alarm():
    def forward(m, x):
        pair = torch.stack([m.a(x), 0.5 * m.b(x)], -1).flatten(1)
        return torch.cat([pair, torch.zeros_like(x)], 1).t()

    def rows(first):
        def sqnr_db(reference, actual):
            signal, error = reference[first:16:2], (reference - actual)[first:16:2]
            return 10 * np.log10(np.square(signal).sum() / np.square(error).sum())

        return sqnr_db

    torch.manual_seed(0)
    model, x = Lambda(forward, a=nn.Linear(8, 8), b=nn.Linear(8, 8)), randn(32, 8)
    profile = int8(model, x, samples=batches(x, 1), metrics={"a": rows(0), "b": rows(1)})
    (output,) = profile.measurement.outputs
    expected = {"a:linear#0": output.metrics["a"], ":mul#0": output.metrics["b"]}
    assert output.parts == pytest.approx(expected, abs=1e-3)
    assert "error" not in set(profile.findings["severity"]) and "low-accuracy" not in codes(profile)


@pytest.mark.slow
def test_one_shared_observer_is_one_finding_and_only_the_worst_few_are_listed():
    """As in YOLO: each block joins ever fainter tensors, and joins that again."""

    def block(m, x):
        faint = [x * 0.02, x * 0.01]
        return torch.cat([torch.cat([x * m.gain, faint[0]]), faint[1]])

    blocks = [Lambda(block, gain=torch.tensor(2.0 + number)) for number in range(6)]
    model = Lambda(lambda m, x: [each(x).sin() for each in m.blocks], blocks=nn.ModuleList(blocks))
    found = int8(model, randn(64)).findings.query("code == 'shared-observer'")
    assert found["module"].tolist() == ["blocks.5", "blocks.4", "blocks.3", "blocks.2"]
    for module, message in zip(found["module"], found["message"]):
        starved, join, wide = re.findall(r"[\w.]+:(\w+#\d)", message)
        assert (starved, join[:3], wide) == ("mul#1", "cat", "mul#2"), module
        assert "1 more tensor" in message


def test_weights_that_the_delegate_gets_wrong_are_an_error_and_the_next_step_works():
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(64, 8)).eval(), randn(4, 64)
    quantized = copy.deepcopy(model)
    quantize_(quantized, Int8WeightOnlyConfig())
    ruined = etprof.profile(quantized, x, runs=1)
    first = ruined.findings.iloc[0]
    assert ruined.summary["sqnr_db"] < 0 and first["severity"] == "error"
    assert "backend='portable'" in first["fix"]
    assert text(ruined).index("The output is ruined") < text(ruined).index("ExecuTorch takes")
    assert etprof.profile(quantized, x, backend="portable", runs=1).summary["sqnr_db"] > 80
