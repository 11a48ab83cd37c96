"""Programs from the stock routes, other recipes, and each finding's advice, tried."""

import pytest
from language_models import (
    DISTILGPT2,
    NEW_TOKENS,
    PROMPTS,
    executorch_route,
    greedy,
    pretrained,
    tiny,
    transformers_route,
)

import etprof
from etprof.cli import main

pytestmark = pytest.mark.slow


def profiled(model, prompts=PROMPTS, **arguments):
    return etprof.profile_generation(model, prompts, new_tokens=NEW_TOKENS, runs=5, **arguments)


def wide():
    """Wide enough that its time is in its layers, as a real model's is."""
    return tiny("llama", num_hidden_layers=1, hidden_size=512, head_dim=128, vocab_size=16384)


def assert_exact(run, model):
    assert run.text["et_ids"].tolist() == [greedy(model, each, NEW_TOKENS) for each in PROMPTS]
    assert run.summary["kl"] < 1e-6 and run.summary["max_length"] == 128


def test_a_pte_from_transformers_has_the_users_own_names(tmp_path):
    pte, record = transformers_route(wide(), tmp_path)
    model = wide()
    run = profiled(pte, reference=model, etrecord=record)
    assert_exact(run, model)
    for phase in run.phases.values():
        assert {call.module for call in phase.calls.values()} <= set(dict(model.named_modules()))
        assert phase.summary["attributed_pct"] >= 98
        assert phase.layers.set_index("module").loc["lm_head", "torch_ms"] > 0
    assert {"all-logits", "slow-attention"} <= set(run.findings["code"])


def test_a_pte_from_executorch_runs_with_its_own_operators(tmp_path):
    model = wide()
    pte, record = executorch_route(model, tmp_path)
    run = profiled(pte, reference=model, etrecord=record)
    assert_exact(run, model)
    for phase in run.phases.values():
        assert phase.summary["attributed_pct"] >= 98
        assert "layers.0.attention.wq" in set(phase.layers["module"])
    assert not {"all-logits", "slow-attention"} & set(run.findings["code"])


def test_a_pte_that_takes_one_token_is_fed_the_prompt_token_by_token(tmp_path):
    pte, record = transformers_route(tiny("gpt2", num_hidden_layers=1), tmp_path, dynamic=False)
    model = tiny("gpt2", num_hidden_layers=1)
    run = profiled(pte, reference=model, etrecord=record)
    assert_exact(run, model)
    assert any("does prefill in 7 steps" in note for note in run.prefill.notes)
    first, step = (phase.layers.set_index("module").loc["lm_head"] for phase in run.phases.values())
    assert first["macs"] == 7 * step["macs"]


@pytest.mark.slow
@pytest.mark.thorough
def test_the_recipes_for_hurt_answers_lower_the_kl(llama, llama_run, monkeypatch):
    monkeypatch.setattr("etprof.analysis.generation.findings.HURT_KL", 0)  # so advice goes on
    run = llama_run
    for _ in range(3):  # corrections, then 8-bit weights, then float
        cured = profiled(llama, recipe=run.findings.set_index("code")["recipe"]["hurt-answers"])
        assert cured.summary["kl"] < run.summary["kl"]
        run = cured
    assert run.recipe.base == "int8-dynamic" and run.recipe.keep_float


@pytest.mark.parametrize("base", ["int8", "fp16"])
def test_other_recipes_give_answers_too(llama, base):
    run = profiled(llama, recipe=base)
    assert 0 < run.summary["kl"] < {"int8": 2, "fp16": 0.001}[base]
    assert run.decode.layers["local_sqnr_db"].count() > 20


def test_each_finding_on_the_program_has_a_recipe_that_ends_it(tokenizer, tmp_path):
    model = tiny("gpt2", num_hidden_layers=1)
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    flags = [
        "--recipe",
        "8da4w",
        "--option",
        "fast_attention=False",
        "--option",
        "last_logits=False",
    ]
    saved = tmp_path / "plain.json"
    assert main(["generate", str(tmp_path), "w5 w17 w300", *flags, "-o", str(saved)]) == 0
    plain = etprof.load(saved)
    assert plain.decode.summary["quantized_macs_pct"] > 90  # GPT-2's Conv1D layers too
    assert plain.decode.layers["local_sqnr_db"].count() > 20

    codes, recipe = ["float-embedding", "all-logits", "slow-attention"], plain.recipe
    for advised in plain.findings.set_index("code").loc[codes, "recipe"]:
        (change,) = advised.options.items() - plain.recipe.options.items()
        recipe = recipe.adding(options=dict([change]))
    cured = profiled(model, [5, 17, 300], recipe=recipe, errors=False)
    assert not set(codes) & set(cured.findings["code"])
    assert cured.summary["pte_bytes"] < 0.6 * plain.summary["pte_bytes"]
    assert cured.summary["logits_bytes"] * 127 == plain.summary["logits_bytes"]


@pytest.mark.thorough
def test_distilgpt2_writes_what_generate_writes():
    model = pretrained(DISTILGPT2)
    run = etprof.profile_generation(model, "The history of the city", recipe="fp32", errors=False)
    written = run.text["et_ids"][0]
    assert written == greedy(model, run.text["prompt_ids"][0], 32) and len(written) == 32
    assert run.summary["kl"] < 1e-6
    assert all(phase.summary["attributed_pct"] >= 98 for phase in run.phases.values())
