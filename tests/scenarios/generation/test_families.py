"""Decoders that need more than a KV cache, each against transformers' `generate`."""

from contextlib import ExitStack
from functools import cache

import pytest
import torch
from language_models import greedy, tiny

import etprof
from etprof.scenarios.generation.decoder import make_decoder
from etprof.scenarios.generation.float_model import open_model

WINDOW, NEW_TOKENS = 4, 6
# One is longer than the window and the convolutions' kernels, and the others are shorter.
PROMPTS = [[5, 17, 300, 41, 9, 77, 3], [8, 2], [11]]
FAMILIES = {
    "lfm2": {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
    "qwen3_5_text": {
        "layer_types": ["linear_attention", "full_attention"],
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
    },
    "mixtral": {"num_hidden_layers": 1, "num_local_experts": 4},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": WINDOW},
}
RELATIVES = {
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": WINDOW},
    "falcon_h1": {"mamba_d_ssm": 64, "mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 8},
}


@cache
def model_of(family):
    model = tiny(family, **(FAMILIES | RELATIVES)[family])
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if name.endswith("A_log"):
                weight.fill_(-4)  # a slow decay, so that a stale state would change the tokens
            elif name.endswith("proj_bias"):
                weight.normal_()
    return model


@cache
def run_of(family, recipe="fp32"):
    arguments = {"recipe": recipe, "new_tokens": NEW_TOKENS, "runs": 3}
    return etprof.profile_generation(model_of(family), PROMPTS, **arguments)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_writes_what_generate_writes(family):
    model, run = model_of(family), run_of(family)
    for prompt, written in zip(PROMPTS, run.text["et_ids"], strict=True):
        assert list(written) == list(greedy(model, prompt, NEW_TOKENS))
    assert run.summary["max_kl"] < 1e-8
    assert run.artifacts.etrecord
    names = {name for name, _ in model.named_modules()}
    for phase in (run.prefill, run.decode):
        assert phase.summary["attributed_pct"] >= 98
        assert {call.module for call in phase.measurement.calls} <= names
        assert phase.layers["sqnr_db"].min() > 90


@pytest.mark.slow
@pytest.mark.thorough
def test_a_recurrent_hybrid_runs_in_static_int8_with_its_convolution_delegated():
    model = model_of("qwen3_5_text")
    arguments = {"recipe": "int8", "new_tokens": 2, "runs": 1, "errors": False}
    run = etprof.profile_generation(model, PROMPTS, **arguments)
    assert run.summary["kl"] < 1
    instructions = run.decode.program.methods[0].instructions
    assert not any("convolution" in each.name for each in instructions)


@pytest.mark.slow
def test_the_experts_are_quantized():
    experts = model_of("mixtral").model.layers[0].mlp.experts
    float_bytes = 4 * sum(weight.numel() for weight in experts.parameters())
    run = run_of("mixtral", "8da4w")
    # The embedding stays in float under a named recipe.
    embedding_bytes = 4 * model_of("mixtral").model.embed_tokens.weight.numel()
    assert run.summary["weight_bytes"] - embedding_bytes < float_bytes / 2
    assert any("all 4 experts" in note for note in run.notes)


@pytest.mark.parametrize("family", FAMILIES | RELATIVES)
def test_position_0_starts_from_a_clean_state_and_the_model_is_untouched(family):
    model, prompt = model_of(family), PROMPTS[0]
    with torch.no_grad(), ExitStack() as stack:
        decoder, _ = make_decoder(open_model(model, stack), prompt, 16, fast=False, last=True)
        for name, buffer in decoder.named_buffers(recurse=False):
            buffer.fill_(torch.nan if "states" in name else 7)
        for position, token in enumerate(prompt):
            actual = decoder(torch.tensor([[token]]), torch.tensor([position]))
        expected = model(torch.tensor([prompt])).logits[:, -1:]
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3)
