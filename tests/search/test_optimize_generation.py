"""`optimize_generation`, on random models. A plain loop over the .pte checks each claim."""

import json
from pathlib import Path

import language_models as lm
import pytest
import torch

import etprof
from etprof import Recipe, cli
from etprof.search.cures import rewrite_checks
from etprof.search.generation.simulation import Simulation

PROMPTS = [*lm.PROMPTS, [4, 9, 11]]
QUICK = {"new_tokens": lm.NEW_TOKENS, "runs": 1, "errors": False}
FRAGILE = "model.layers.0.mlp.down_proj"


def one_block(kind="llama", **settings):
    return lm.tiny(kind, num_hidden_layers=1, **settings)


def with_a_fragile_layer():
    """A few weights of one Linear are 30 times the rest, and read channels that are always zero.

    They set the scales, so 4 bits round the useful weights to zero, while 8 bits keep them.
    """
    model = one_block(tie_word_embeddings=True)
    with torch.no_grad():
        model.model.layers[0].mlp.up_proj.weight[::8] = 0
        model.get_submodule(FRAGILE).weight[:, ::8] = 6
    return model


def headline(result):
    return " ".join(repr(result).split())


@pytest.fixture(scope="module")
def searched(tmp_path_factory):
    model, out = with_a_fragile_layer(), tmp_path_factory.mktemp("searched")
    before = {name: weight.clone() for name, weight in model.state_dict().items()}
    best = etprof.optimize_generation(model, PROMPTS, at_most={"kl": 0.12}, out=out, **QUICK)
    assert all(torch.equal(weight, before[name]) for name, weight in model.state_dict().items())
    return model, best, out


def test_the_fragile_layer_keeps_8_bits_while_others_take_4(searched):
    model, best, _ = searched
    assert best.recipe.format_of(FRAGILE).name == "int8-dynamic"
    sizes = best.candidates.table["pte_bytes"]
    assert best.summary["pte_bytes"] < 0.85 * sizes["int8-dynamic, embedding_bits=8"]
    independent = lm.PlainLoop(best.artifacts.pte).quality(model, PROMPTS, lm.NEW_TOKENS)
    assert independent["kl"] == pytest.approx(best.summary["kl"], rel=1e-3)
    assert independent["kl"] <= 0.12 and best.summary["target_met"]
    assert "The goal is met: kl is" in headline(best)
    assert "hurt-answers" not in set(best.findings["code"])


def test_the_simulation_predicts_the_runtimes_kl(searched):
    figures = searched[1].trials.query("chosen").iloc[0]
    assert figures["simulated_kl"] == pytest.approx(figures["kl"], rel=0.4)


def test_the_choice_is_visible_and_is_saved(searched, tmp_path):
    _, best, out = searched
    (log,) = out.glob("*.trials.json")
    assert best.recipe.code in [row["recipe"] for row in json.loads(log.read_text())]
    assert best.artifacts.pte.parent == out
    for result in (best, etprof.load(best.save(tmp_path / "best.json"))):
        table, trials = result.candidates.table, result.trials
        assert table.index[0] == "fp32" and table["kl"]["fp32"] < 1e-8
        assert table["chosen"].sum() == 1 and table["pareto"][table["chosen"]].all()
        assert list(trials["kept"][1:]) == list(trials["chosen"][1:])
        assert result.summary["target_met"] and "The goal is met" in result._repr_html_()


@pytest.mark.thorough
@pytest.mark.slow
def test_the_recipe_builds_the_same_program_again(searched):
    model, best, _ = searched
    again = etprof.profile_generation(model, PROMPTS, recipe=eval(best.recipe.code), **QUICK)
    assert again.artifacts.pte.read_bytes() == best.artifacts.pte.read_bytes()


@pytest.mark.slow
def test_stop_returns_the_best_so_far_and_kept_layers_stay_in_float(monkeypatch, tmp_path):
    def stop(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(Simulation, "kl_by_layer", stop)
    settings = Recipe(keep_float=["lm_head"], corrections=["rotate"])
    best = etprof.optimize_generation(one_block(), PROMPTS, recipe=settings, out=tmp_path, **QUICK)
    assert (best.recipe.base, best.recipe.keep_float) == ("int8-dynamic", ("lm_head",))
    assert best.summary["target_met"] and best.summary["kl"] <= 0.05
    assert best.artifacts.pte.parent == tmp_path and "The search was stopped" in headline(best)


@pytest.mark.slow
def test_the_command_returns_fp32_at_its_time_limit_and_exits_by_the_goal(tmp_path, capsys):
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({str(n): n for n in range(lm.VOCABULARY)}, unk_token="0"))
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)
    one_block("gpt2").save_pretrained(tmp_path)
    command = ["generate", str(tmp_path), "7", "--runs", "1", "--new-tokens", "4"]
    assert cli.main([*command, "--at-most", "pte_bytes=1000", "--time-limit-s", "0.001"]) == 1
    said = " ".join(capsys.readouterr().out.split())
    assert "The goal is not met: pte_bytes" in said and "reached its time limit" in said


@pytest.mark.slow
@pytest.mark.thorough
@pytest.mark.parametrize(
    ("kind", "settings"),
    [("gpt2", {}), ("gemma", {}), ("mixtral", {"num_local_experts": 4})],
)
def test_other_families_meet_a_limit_on_the_agreement(kind, settings):
    model = one_block(kind, **settings)
    best = etprof.optimize_generation(model, PROMPTS, at_least={"top1_agreement": 0.7}, **QUICK)
    independent = lm.PlainLoop(best.artifacts.pte).quality(model, PROMPTS, lm.NEW_TOKENS)
    assert independent["top1_agreement"] >= 0.7 and not best.trials["unmeasured"].any()
    assert best.summary["pte_bytes"] < 0.4 * best.candidates["fp32"].summary["pte_bytes"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"at_most": {"kl_divergence": 0.1}}, "no such figure"),
        ({"at_least": {"kl": 0.1}}, "a lower KL is better"),
        ({"at_least": {"top1_agreement": 90}}, "0.9 for 90%"),
        ({"minimize": "speed"}, "minimize is 'speed'"),
        ({"time_limit_s": 0}, "time_limit_s is 0"),
        ({"recipe": "8da4w"}, "the search chooses the formats"),
        ({"recipe": Recipe(dynamic=["lm_head"])}, "only keep layers in float"),
    ],
)
def test_a_mistaken_goal_is_refused_before_the_model_is_read(arguments, words):
    with pytest.raises(etprof.EtprofError, match=words):
        etprof.optimize_generation(Path("no model"), PROMPTS, **arguments)


@pytest.mark.slow
def test_the_best_programs_rewrites_are_checked_while_its_graphs_exist(monkeypatch):
    have_graphs, add_checks = [], rewrite_checks.add_checks

    def watched(built):
        have_graphs.append(built.graphs is not None)
        return add_checks(built)

    monkeypatch.setattr(rewrite_checks, "add_checks", watched)
    etprof.optimize_generation(one_block(), PROMPTS, at_most={"kl": 1}, **QUICK | {"errors": True})
    assert have_graphs == [True, True]
