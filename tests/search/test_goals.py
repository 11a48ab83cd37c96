"""`optimize` for goals other than the fastest program at an SQNR."""

import json

import numpy as np
import pytest
import torch
from models import batches, spiked
from torch import nn

import etprof
from etprof import cli
from etprof.analysis.accuracy import confidence
from etprof.analysis.comparison import pareto
from etprof.lowering import build
from etprof.search import advice
from etprof.search.layer_formats import proposals


class Tagger(nn.Module):
    """Most of its bytes are in the embedding."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.words = nn.Embedding(2000, 64)
        self.mix, self.classifier = nn.Linear(64, 256), nn.Linear(256, 3)
        self.eval()

    def forward(self, ids):
        return self.classifier(self.mix(self.words(ids)).relu())


def words(count, seed):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(2000, (16,), generator=generator) for _ in range(count)]


def headline(result):
    return " ".join(repr(result).split("\n\n")[1].split())


def on_stock_runtime(pte, inputs):
    from executorch.runtime import Runtime

    program = Runtime.get().load_program(str(pte))
    method = program.load_method("forward")
    return torch.cat([method.execute([x])[0].clone() for x in inputs])


def linear():
    torch.manual_seed(0)
    return nn.Linear(64, 64).eval(), torch.randn(8, 64)


@pytest.fixture(scope="module")
def smallest(tmp_path_factory):
    goal = {"minimize": "size", "at_least": {"top1_agreement": 0.97}}
    data = {"calibration": words(6, seed=1), "samples": words(4, seed=2)}
    out = tmp_path_factory.mktemp("out")
    return etprof.optimize(Tagger(), words(1, seed=0)[0], **goal, **data, runs=2, out=out)


def test_the_smallest_program_quantizes_the_embedding_and_agrees_on_held_out_data(smallest):
    model, samples = Tagger(), words(4, seed=2)
    expected = model(torch.cat(samples)).argmax(1)
    agreeing = on_stock_runtime(smallest.artifacts.pte, samples).argmax(1) == expected
    assert smallest.summary["target_met"] and agreeing.float().mean() >= 0.97
    assert smallest.outputs["top1_agreement"].item() == agreeing.float().mean().item()
    assert smallest.recipe.embedding_bits_of("words") and "min_sqnr_db" not in smallest.summary
    assert smallest.summary["pte_bytes"] < 0.3 * smallest.candidates["fp32"].summary["pte_bytes"]


def test_the_headline_gives_the_verdict_then_how_sure_it_is_then_the_gain(smallest):
    text = headline(smallest)
    phrases = ["did not see", "64 items show", "does not prove 97%", "× the size", "The cost"]
    places = [text.index(each) for each in phrases]
    assert text.startswith("The goal is met: top1_agreement is") and places == sorted(places)


def test_candidates_survive_saving_and_each_recipe_builds_its_program_again(smallest, tmp_path):
    loaded = etprof.load(smallest.save(tmp_path / "best.json"))
    table = loaded.candidates.table
    assert table.equals(smallest.candidates.table) and table.index[0] == "fp32"
    assert table["pareto"].dtype == bool and table.query("chosen")["pareto"].item()
    assert headline(loaded) == headline(smallest) and "Pareto" in repr(loaded.candidates)
    data = {"args": words(1, seed=0)[0], "calibration": words(6, seed=1)}
    for name in loaded.candidates:
        again = etprof.generate_etrecord(Tagger(), **data, recipe=loaded.candidates[name].recipe)
        assert again.pte.read_bytes() == smallest.candidates[name].artifacts.pte.read_bytes()


def test_the_trials_are_on_disk_and_only_the_last_format_is_kept(smallest):
    (file,) = smallest.artifacts.pte.parent.glob("*.trials.json")
    rows = json.loads(file.read_text())
    assert [row["recipe"] for row in rows] == [each.code for each in smallest.trials["recipe"]]
    assert [row["chosen"] for row in rows[1:]] == [row["kept"] for row in rows[1:]]


def test_a_metric_with_the_label_is_a_limit_and_only_the_layer_that_needs_it_gets_more_bits():
    """The head is as large as the other layer. But it makes the only column that the goal reads."""

    class TwoHeads(nn.Module):
        def __init__(self):
            super().__init__()
            self.loud, self.quiet = nn.Linear(128, 128), nn.Linear(128, 128)

        def forward(self, x):
            return self.loud(x) + 0.01 * self.quiet(x)

    def distance(reference, actual, label):
        return np.abs(actual - label).mean()

    torch.manual_seed(0)
    model, inputs = TwoHeads().eval(), list(torch.randn(4, 8, 128))
    labelled = [(x, model(x).detach()) for x in inputs]
    goal = {"minimize": "size", "at_most": {"distance": 0.012}, "metrics": [distance]}
    best = etprof.optimize(model, inputs[0], samples=labelled, **goal, runs=1)
    formats = [best.recipe.format_of(name).name for name in ("loud", "quiet")]
    assert formats == ["int8-dynamic", "8da4w"] and best.summary["held_out_samples"] == 2
    actual = on_stock_runtime(best.artifacts.pte, inputs[1::2])
    error = (actual - model(torch.cat(inputs[1::2]))).abs().mean().item()
    assert best.trials.query("chosen")["distance"].item() == pytest.approx(error, rel=1e-3)


def test_a_metric_called_size_does_not_replace_the_programs_size():
    goal = {"metrics": {"size": lambda reference, actual: 7}, "at_least": {"size": 1}}
    best = etprof.optimize(*linear(), **goal, time_limit_s=1e-3, runs=1)
    (before,) = [line for line in str(best).splitlines() if line.startswith("Before")]
    assert before.split()[-2:] == ["KiB", "7"]


def test_a_size_out_of_reach_is_missed_without_giving_up_accuracy():
    best = etprof.optimize(
        *linear(), minimize="size", min_sqnr_db=30, at_most={"pte_bytes": 100}, runs=1
    )
    assert not best.summary["target_met"] and best.summary["sqnr_db"] >= 30
    assert headline(best).startswith("The goal is not met: pte_bytes is")
    assert "that the search itself used" in headline(best)


def fails(reference, actual):
    raise ValueError("no such luck")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"minimize": "speed"}, "minimize is 'speed'"),
        ({"at_least": {"top1_agrement": 0.9}}, "no such figure.*top1_agreement"),
        ({"at_most": {"et_ms": "fast"}}, "the limit 'fast'"),
        ({"at_least": 0.9}, "at_least is 0.9"),
        ({"at_least": {"mse": 2}, "at_most": {"mse": 1}}, "cannot be at least 2"),
        ({"time_limit_s": 0}, "time_limit_s is 0"),
        ({"metrics": [fails]}, "no such luck"),
        ({"metrics": {"right": lambda reference, actual, label: 1}}, "takes a label"),
        ({"at_least": {"top1_accuracy": 0.9}}, "needs labels"),
        ({"at_least": {"top1_agreement": 0.9}, "class_scores": False}, "needs class scores"),
    ],
)
def test_a_bad_goal_is_refused_before_any_build(arguments, message, monkeypatch):
    monkeypatch.setattr(build, "build", lambda *_: pytest.fail("a program was built"))
    with pytest.raises(etprof.EtprofError, match=f"(?s){message}"):
        etprof.optimize(*linear(), **arguments)


def test_the_time_limit_returns_the_best_so_far_with_fp32_among_the_candidates():
    goal = {"minimize": "size", "min_sqnr_db": 10, "time_limit_s": 1e-3}
    best = etprof.optimize(*linear(), recipe="int8", **goal, runs=1)
    assert list(best.candidates) == ["fp32", "int8"] and best.recipe.base == "int8"
    assert best.summary["stopped"] == "time limit" and "time limit" in headline(best)


@pytest.mark.parametrize("step", [(proposals, "_try_half"), (advice, "measure_and_advise")])
def test_stop_returns_the_best_so_far(step, monkeypatch, tmp_path):
    on_disk = []

    def stop(*_):
        (file,) = tmp_path.glob("*.trials.json")
        on_disk.extend(json.loads(file.read_text()))
        raise KeyboardInterrupt

    monkeypatch.setattr(*step, stop)
    best = etprof.optimize(*linear(), minimize="size", min_sqnr_db=30, runs=1, out=tmp_path)
    assert best.recipe.base == "int8-dynamic" and best.artifacts.pte.parent == tmp_path
    assert best.recipe.code in [row["recipe"] for row in on_disk]
    assert best.summary["target_met"] and "The search was stopped" in headline(best)
    assert best.to_html(tmp_path / "best.html").exists() and len(best.candidates.table) == 2


def test_the_command_says_when_fp32_is_the_thing_to_ship_and_exits_by_the_goal(tmp_path, capsys):
    model, x = linear()
    torch.export.save(torch.export.export(model, (x,)), file := tmp_path / "linear.pt2")
    command = ["optimize", str(file), "--minimize", "size", "--runs", "1"]
    assert cli.main([*command, "--at-most", "pte_bytes=1e6"]) == 0
    assert "Ship fp32" in " ".join(capsys.readouterr().out.split())
    assert cli.main([*command, "--at-most", "pte_bytes=10"]) == 1


@pytest.mark.slow
def test_on_an_npu_a_correction_comes_before_float_and_size_needs_no_measured_times():
    model, x = spiked(0)
    goal = {"minimize": "size", "min_sqnr_db": 22, "backend": "ethos-u55-128"}
    best = etprof.optimize(model[:1], x, calibration=batches(x)[:2], **goal, runs=1)
    assert best.summary["target_met"] and best.summary["quantized_macs_pct"] == 100
    assert best.recipe.corrections == ("equalize",) and "fp32 on xnnpack" in list(best.candidates)


@pytest.mark.parametrize(("hits", "items", "bound"), [(32, 32, 0.05 ** (1 / 32)), (9, 10, 0.6058)])
def test_the_confidence_bound_is_clopper_and_pearsons(hits, items, bound):
    assert confidence.lowest_share(hits, items) == pytest.approx(bound, abs=1e-4)
    assert confidence.items_needed(0.99) == 299


def test_the_pareto_front_leaves_out_only_what_is_beaten_in_every_cost():
    costs = {"fast": (1, 9), "small": (9, 1), "beaten": (9, 2), "untimed": (np.nan, 5)}
    assert pareto.front(costs) == {"fast", "small", "untimed"}


def test_a_convolution_takes_a_format_that_is_not_the_base():
    model = nn.Sequential(nn.Conv2d(8, 8, 1), nn.Tanh(), nn.Conv2d(8, 8, 1)).eval()
    recipe = etprof.Recipe("int8", formats={"0": "int8-dynamic"})
    profile = etprof.profile(model, torch.randn(1, 8, 4, 4), recipe=recipe, runs=1, errors=False)
    assert profile.summary["quantized_macs_pct"] == 100
