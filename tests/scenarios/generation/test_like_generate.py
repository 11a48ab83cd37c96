"""A model gives the tokens of transformers' `generate` at every position, or it is refused."""

from contextlib import ExitStack

import pytest
import torch
import transformers
from language_models import NEW_TOKENS, PROMPTS, greedy, tiny

import etprof
from etprof.scenarios.generation import float_model
from etprof.scenarios.generation.decoder import make_decoder

SWITCH = 24


def profiled(model, prompts=PROMPTS, new_tokens=NEW_TOKENS, **arguments):
    return etprof.profile_generation(
        model, prompts, new_tokens=new_tokens, runs=1, errors=False, **arguments
    )


def whisper(kind):
    sizes = {"d_model": 16, "vocab_size": 64, "encoder_layers": 1, "decoder_layers": 1}
    heads = {"encoder_attention_heads": 2, "decoder_attention_heads": 2}
    return kind(transformers.WhisperConfig(**sizes, **heads, pad_token_id=0))


@pytest.mark.parametrize(
    "make",
    [
        lambda: whisper(transformers.WhisperForCausalLM),
        lambda: tiny("bart", decoder_layers=1),
        lambda: tiny("trocr"),
        lambda: tiny("gpt2", add_cross_attention=True),
    ],
)
def test_a_decoder_without_its_encoder_is_refused_and_the_whole_model_is_advised(make):
    with pytest.raises(etprof.EtprofError, match="encoder") as refusal:
        profiled(make(), [5, 9])
    assert "CausalLM" not in refusal.value.advice and "the whole model" in refusal.value.advice


def phi3():
    rope = {
        "rope_type": "longrope",
        "rope_theta": 1e4,
        "short_factor": [1.0] * 8,
        "long_factor": [4.0] * 8,
        "original_max_position_embeddings": SWITCH,
    }
    return tiny(
        "phi3", num_hidden_layers=1, original_max_position_embeddings=SWITCH, rope_parameters=rope
    )


@pytest.mark.parametrize("arguments", [{"new_tokens": SWITCH}, {"max_length": SWITCH + 1}])
def test_a_length_past_the_long_rope_switch_is_refused(arguments):
    with pytest.raises(etprof.EtprofError, match=f"long RoPE switches .* after {SWITCH}"):
        profiled(phi3(), **arguments)


def test_a_reference_is_refused_past_its_long_rope_switch(llama_run):
    with pytest.raises(etprof.EtprofError, match="long RoPE"):
        profiled(llama_run.artifacts.pte, reference=phi3(), new_tokens=SWITCH)


@pytest.mark.slow
def test_a_long_rope_program_ends_at_the_switch_and_is_exact_up_to_it():
    model, count = phi3(), SWITCH - len(PROMPTS[0])
    greedy(model, PROMPTS[0], 2 * SWITCH)  # this leaves the long frequencies in the model
    run = profiled(model, PROMPTS[0], count, recipe="fp32")
    assert run.summary["max_length"] == SWITCH
    assert run.text["et_ids"][0] == greedy(model, PROMPTS[0], count)


@pytest.mark.slow
def test_dynamic_rope_writes_what_generate_writes():
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}
    model = tiny("llama", num_hidden_layers=1, max_position_embeddings=32, rope_parameters=rope)
    greedy(model, PROMPTS[0], 60)  # this leaves stretched frequencies in the model
    run = profiled(model, PROMPTS[0], 25, recipe="fp32")
    assert run.text["et_ids"][0] == greedy(model, PROMPTS[0], 25)


def test_a_window_that_shows_only_late_in_the_cache_is_found(monkeypatch):
    """As for a model whose configuration has its own name for the window."""
    monkeypatch.setattr("etprof.scenarios.generation.decoder._WINDOWS", ())
    with torch.no_grad(), ExitStack() as stack:
        model = float_model.open_model(tiny("mistral", sliding_window=40), stack)
        decoder, notes = make_decoder(model, PROMPTS[0], 128, True, True)
    assert not decoder.is_fast and "other logits after 127 tokens" in notes[0]


def test_a_model_that_generate_feeds_differently_is_refused():
    """RoBERTa counts positions from its padding token, and `generate` counts them from 0."""
    with pytest.raises(etprof.EtprofError, match="`generate` gives other logits"):
        profiled(tiny("roberta", is_decoder=True, pad_token_id=1))


@pytest.mark.parametrize("setting", ["repetition_penalty", "suppress_tokens", "min_new_tokens"])
def test_the_generation_config_chooses_the_tokens_of_both_sides(gpt2_run, setting):
    model, prompt, count = tiny("gpt2"), PROMPTS[0], 60
    plain = greedy(model, prompt, count)
    settings = {
        "repetition_penalty": {"repetition_penalty": 3.0},
        "suppress_tokens": {"suppress_tokens": [plain[5]]},
        "min_new_tokens": {"min_new_tokens": 9, "eos_token_id": plain[5]},
    }
    model.generation_config.update(do_sample=True, temperature=0.7, **settings[setting])
    run = profiled(gpt2_run.artifacts.pte, prompt, count, reference=model)
    expected = greedy(model, prompt, count)
    assert run.text["et_ids"][0] == run.text["float_ids"][0] == expected != plain
    assert run.summary["max_kl"] < 1e-6 and run.summary["top1_agreement"] == 1
    assert any("generation_config" in note for note in run.notes)
