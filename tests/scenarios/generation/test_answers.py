"""The answers and their errors, against transformers and against a loop over the same .pte."""

import math

import numpy as np
import pytest
import torch
from language_models import NEW_TOKENS, PROMPTS, VOCABULARY, PlainLoop, greedy

import etprof
from etprof.analysis.generation.divergence import score


def test_in_fp32_the_runtime_writes_what_generate_writes(gpt2, gpt2_run, tokenizer):
    for row in gpt2_run.text.itertuples():
        expected = greedy(gpt2, row.prompt_ids, NEW_TOKENS)
        assert row.et_ids == row.float_ids == expected and len(expected) == NEW_TOKENS
        assert row.et_text == row.float_text == tokenizer.decode(expected)
    assert gpt2_run.text["first_difference"].isna().all()
    assert gpt2_run.summary["max_kl"] < 1e-6 and gpt2_run.summary["top1_agreement"] == 1
    assert "hurt-answers" not in set(gpt2_run.findings["code"])


def test_the_quality_is_that_of_an_independent_calculation(llama, llama_run):
    expected = PlainLoop(llama_run.artifacts.pte).quality(llama, PROMPTS, NEW_TOKENS)
    assert expected["kl"] > 0.05 and expected["top1_agreement"] < 1
    # The loop runs in this process, where its figures have moved by 0.2% after other tests.
    assert {name: llama_run.summary[name] for name in expected} == pytest.approx(expected, rel=1e-2)
    assert llama_run.tokens["kl"].mean() == pytest.approx(llama_run.summary["kl"])


def test_the_runtimes_text_is_its_own_and_the_first_difference_is_marked(llama_run):
    loop = PlainLoop(llama_run.artifacts.pte)
    for row in llama_run.text.itertuples():
        own = [int(loop.logits(list(row.prompt_ids), 0).argmax())]
        for position in range(len(row.prompt_ids), len(row.prompt_ids) + NEW_TOKENS - 1):
            own.append(int(loop.logits(own[-1:], position).argmax()))
        assert row.et_ids == tuple(own) != row.float_ids
        assert row.first_difference == np.argmax(np.array(own) != row.float_ids)
        rest = " ".join(map(str, own[int(row.first_difference) :]))
        assert f"{rest}</mark>" in llama_run._repr_html_()


def test_hurt_answers_name_a_kind_of_layer_and_a_recipe(llama_run):
    finding = llama_run.findings.set_index("code").loc["hurt-answers"]
    worst = llama_run.decode.layers.nsmallest(1, "local_sqnr_db").iloc[0]
    assert finding["layer"] == worst["layer"] and worst["module"] in finding["message"]
    assert finding["recipe"] == llama_run.recipe.adding(corrections=["rotate", "gptq"])
    assert "not tried" in finding["fix"] and "int8-dynamic" in finding["fix"]


def test_decode_errors_are_measured_on_the_cache_that_prefill_filled(gpt2, gpt2_run):
    """The float model's own attention, at the first position after the prompt, is the witness."""
    row, seen = gpt2_run.text.iloc[0], []
    projection = gpt2.transformer.h[1].attn.c_proj
    with torch.no_grad(), projection.register_forward_hook(lambda *call: seen.append(call[2])):
        gpt2(torch.tensor([[*row["prompt_ids"], row["float_ids"][0]]]))
    for side in gpt2_run.decode.tensors("transformer.h.1.attn.c_proj"):
        np.testing.assert_allclose(side[0, 0], seen[0][0, -1], atol=2e-4)
    for phase in (gpt2_run.prefill, gpt2_run.decode):
        assert phase.layers["sqnr_db"].count() > 30 and phase.layers["sqnr_db"].min() > 80


def test_only_quantized_layers_add_error_of_their_own(llama_run):
    for phase in (llama_run.prefill, llama_run.decode):
        layers = phase.layers.dropna(subset="local_sqnr_db")
        lossy = layers[layers["local_sqnr_db"] < 80]
        assert sorted(lossy["op"]) == ["embedding", *["linear"] * 8]
        assert layers.query("op == 'custom_sdpa'")["sqnr_db"].item() < 30


def test_an_answer_stops_at_the_end_token_and_is_still_timed_in_full(gpt2, gpt2_run, monkeypatch):
    prompt, written = gpt2_run.text.loc[2, ["prompt_ids", "float_ids"]]
    end = next(token for token in written if token != written[0])
    monkeypatch.setattr(gpt2.generation_config, "eos_token_id", end)
    pte = gpt2_run.artifacts.pte
    run = etprof.profile_generation(pte, prompt, reference=gpt2, new_tokens=NEW_TOKENS, runs=1)
    assert run.text["et_ids"][0] == greedy(gpt2, prompt, NEW_TOKENS)
    assert len(run.tokens) == written.index(end) + 1 < NEW_TOKENS == len(run.steps) + 1


def test_the_divergence_of_known_distributions():
    even, skewed = np.log([0.5, 0.5]), np.log([0.9, 0.1]) + 7
    expected = 0.5 * math.log(0.5 / 0.9) + 0.5 * math.log(0.5 / 0.1)
    assert score(even, skewed, 1) == pytest.approx((expected, math.log(10), math.log(2)))
    assert score(np.array([0, -np.inf]), np.array([0, -np.inf]), 0) == (0, 0, 0)
    assert score(even, np.array([0, np.nan]), 0)[:2] == (math.inf, math.inf)


def test_the_outputs_of_a_phase_are_the_logits_of_its_tokens(llama_run):
    for name, phase in llama_run.phases.items():
        output, tokens = phase.outputs.iloc[0], llama_run.tokens.query(f"phase == '{name}'")
        assert (output["shape"], output["samples"]) == ((1, VOCABULARY), len(tokens))
        assert output["top1_agreement"] == pytest.approx(tokens["agrees"].mean())
