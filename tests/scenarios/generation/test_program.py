"""The program that is built, and what is said of its speed, its layers and its memory."""

import copy
from contextlib import ExitStack
from dataclasses import replace

import pytest
import torch
import transformers
from language_models import NEW_TOKENS, PROMPTS, VOCABULARY, tiny
from models import convnet_profile

import etprof
from etprof.scenarios.generation import float_model
from etprof.scenarios.generation.decoder import make_decoder


def test_the_default_is_8da4w_with_all_that_makes_it_worth_shipping(llama_run):
    summary = llama_run.summary
    assert (summary["embedding_bits"], summary["last_logits"]) == (8, True)
    assert summary["fast_attention"] and llama_run.decode.summary["quantized_macs_pct"] == 100
    assert "8da4w, with an int8 embedding, the last position's logits" in str(llama_run)
    assert not {"float-embedding", "all-logits", "slow-attention"} & set(llama_run.findings["code"])


def test_the_memory_is_what_the_shapes_say(llama_run, gpt2_run):
    keys_and_values, positions, size, float32 = 2, 128, 16, 4
    for run, blocks, heads in ((llama_run, 1, 2), (gpt2_run, 2, 4)):
        cache = keys_and_values * blocks * heads * positions * size * float32
        assert run.summary["kv_cache_bytes"] == cache
        assert run.summary["logits_bytes"] == VOCABULARY * float32
        assert run.summary["peak_rss_bytes"] > cache + run.summary["weight_bytes"]


def test_the_cache_is_no_layers_weight(gpt2, gpt2_run):
    weights = 4 * sum(each.numel() for each in gpt2.parameters())
    assert gpt2_run.decode.layers["weight_bytes"].sum() == weights


def test_each_view_of_a_decode_step_is_tied_to_a_layer(llama_run, gpt2_run):
    def views(run):
        kernels = run.decode.kernels
        return kernels.loc[kernels["name"].str.contains("et_view"), "layer"].tolist()

    # The attention views its queries, keys and values by head, and reshapes its result.
    calls = ["reshape#0", "view#0", "view#1", "view#2"]
    assert sorted(views(llama_run)) == [f"model.layers.0.self_attn:{call}" for call in calls]
    assert views(gpt2_run).count("transformer.h.1.attn:split#0") == 3
    for run in (llama_run, gpt2_run):
        unmatched = run.decode.layers.query("kind == 'unmatched'")
        assert unmatched["op"].tolist() == ["sym_size"]  # it only reads the number of tokens


def test_each_phase_has_the_users_modules_at_its_own_size(llama, llama_run, gpt2, gpt2_run):
    for model, run in ((llama, llama_run), (gpt2, gpt2_run)):
        for phase in run.phases.values():
            layers = phase.layers.query("kind == 'layer'")
            assert set(layers["module"]) <= set(dict(model.named_modules()))
            heavy = layers[layers["op"].isin(["linear", "custom_sdpa"])]
            assert heavy[["et_ms", "torch_ms"]].notna().all().all()
            assert layers.query("op == 'update_cache'")["et_ms"].notna().all()
            assert "update_cache" in set(layers["op"])
    for phase, tokens in ((llama_run.prefill, len(PROMPTS[0])), (llama_run.decode, 1)):
        layers = phase.layers.set_index("module")
        up = layers.loc["model.layers.0.mlp.up_proj"]
        assert (up["shape"], up["macs"]) == ((1, tokens, 128), tokens * 64 * 128)
        assert layers.loc["lm_head", "macs"] == 64 * VOCABULARY


def test_speeds_follow_from_the_times(llama_run):
    def timed(phase, **timings):
        return etprof.Profile(replace(phase.measurement, timings=timings))

    steps = tuple((float(n), float(n), 99.0) for n in range(NEW_TOKENS))
    run = etprof.Generation(
        timed(llama_run.prefill, et=(10, 14, 90), torch=(70,)),
        timed(llama_run.decode, et=(4, 5, 6), torch=(20,)),
        replace(llama_run.transcript, token_times={"et": steps}),
    )
    expected = {
        "first_token_ms": 14,
        "prefill_tokens_per_s": 500,
        "decode_tokens_per_s": 200,
        "torch_prefill_tokens_per_s": 100,
        "torch_decode_tokens_per_s": 50,
        "early_step_ms": 2,
        "late_step_ms": 10,
    }
    assert {name: run.summary[name] for name in expected} == expected
    assert run.steps["position"].tolist() == list(range(7, 18))


def test_a_phases_time_is_that_of_its_tokens(llama_run):
    for side, (first, *steps) in llama_run.transcript.token_times.items():
        assert llama_run.prefill.measurement.timings[side] == first and len(first) == 5
        means = [sum(run) / (NEW_TOKENS - 1) for run in zip(*steps)]
        assert llama_run.decode.measurement.timings[side] == pytest.approx(means)


def test_its_own_pte_is_taken_again_with_the_same_answers(llama, llama_run):
    files = llama_run.artifacts
    run = etprof.profile_generation(
        files.pte, PROMPTS, reference=llama, etrecord=files.etrecord, new_tokens=NEW_TOKENS, runs=1
    )
    assert run.summary["kl"] == pytest.approx(llama_run.summary["kl"], rel=1e-4)
    assert run.summary["max_length"] == 128
    assert run.decode.layers["layer"].tolist() == llama_run.decode.layers["layer"].tolist()

    alone = etprof.profile_generation(files.pte, PROMPTS, new_tokens=NEW_TOKENS, runs=1)
    assert alone.text["et_ids"].tolist() == llama_run.text["et_ids"].tolist()
    assert alone.tokens["kl"].isna().all() and "KL" not in str(alone)


@pytest.mark.parametrize(
    ("kind", "settings", "reason"),
    [
        ("qwen3", {}, ""),
        ("mistral", {"sliding_window": 4}, "sliding_window of 4"),
        ("gemma2", {"attn_implementation": "eager"}, "softcap"),
    ],
)
def test_the_fast_attention_is_used_only_where_it_gives_the_models_logits(kind, settings, reason):
    model, prompt = tiny(kind, **settings), PROMPTS[0]
    with torch.no_grad(), ExitStack() as stack:
        decoder, notes = make_decoder(float_model.open_model(model, stack), prompt, 32, True, True)
        decoder(torch.tensor([prompt[:-1]]), torch.tensor([0]))
        actual = decoder(torch.tensor([prompt[-1:]]), torch.tensor([len(prompt) - 1]))
        expected = model(torch.tensor([prompt])).logits[:, -1:]
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    assert decoder.is_fast == (not reason) and reason in " ".join(notes)


def test_the_model_and_transformers_are_left_as_they_were(llama_run):
    model = tiny("llama", num_hidden_layers=1).bfloat16().train()
    weights, config = copy.deepcopy(model.state_dict()), model.config.to_dict()
    run = etprof.profile_generation(llama_run.artifacts.pte, PROMPTS, reference=model, runs=1)
    torch.testing.assert_close(model.state_dict(), weights, atol=0, rtol=0)
    assert model.training and model.config.to_dict() == config
    assert any("bfloat16" in note for note in run.notes)
    attentions = transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS
    assert not any("etprof" in name for name in attentions)


def mamba():
    config = transformers.MambaConfig(vocab_size=64, hidden_size=16, num_hidden_layers=1)
    return transformers.MambaForCausalLM(config)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"model": mamba}, "MambaForCausalLM does not keep a KV cache"),
        ({"model": lambda: torch.nn.Linear(2, 2)}, "it is a Linear, and no transformers model"),
        ({"model": lambda: tiny("llama").model}, "LlamaModel has no head"),
        ({"model": lambda: convnet_profile("fp32").artifacts.pte}, "it is no language model"),
        ({"model": lambda: "an-owner/a-model"}, "decoder-only .*AutoModelForCausalLM"),
        ({"max_length": 16}, "prompt 0 has 7 tokens, .* 32 new ones .* the max_length of 16"),
        ({"max_length": 600}, "the model has 512 positions"),
        ({"prompts": [1] * 500}, "more than the max_length of 512"),
        ({"prompts": [[1], [VOCABULARY]]}, "prompt 1 has the token 2048"),
        ({"prompts": "text"}, "there is no tokenizer"),
        ({"prompts": []}, "there is no prompt"),
        ({"prompts": torch.rand(1, 3)}, "no row of token ids"),
        ({"prompts": {"input_ids": [[1, 0]], "attention_mask": [[1, 0]]}}, "padded"),
        ({"new_tokens": 1}, "new_tokens is 1"),
        ({"etrecord": "a.etrecord"}, "this is no .pte"),
        ({"recipe": etprof.Recipe(options={"last_logits": "no"})}, "last_logits is 'no'"),
    ],
)
def test_what_cannot_be_profiled_gets_a_clear_error(llama, arguments, words):
    arguments = {"prompts": PROMPTS} | arguments
    model = arguments.pop("model", lambda: llama)()
    with pytest.raises(etprof.EtprofError, match=words):
        etprof.profile_generation(model, **arguments)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"prompts": [1] * 100}, "more than the max_length of 128"),
        ({"recipe": "fp32"}, "already lowered, so recipe= has no use"),
        ({"reference": tiny("llama", vocab_size=3000)}, "the reference has 3,000 tokens"),
    ],
)
def test_what_a_pte_cannot_do_gets_a_clear_error(llama_run, arguments, words):
    with pytest.raises(etprof.EtprofError, match=words):
        etprof.profile_generation(llama_run.artifacts.pte, **{"prompts": PROMPTS} | arguments)
