"""Each family of encoder-decoder writes what `generate` does, and gets three layer tables."""

import pytest
import torch
import transformers
from encoder_decoders import (
    ENGLISH,
    GERMAN,
    NEW_TOKENS,
    SUPPRESSED,
    TEXTS,
    generated,
    prompts_for,
    tiny,
)

import etprof
from etprof.scenarios.generation.encoder_decoder.sources import read_task


def assert_like_generate(run, model, prompts):
    written = list(zip(run.text["prompt_ids"], run.text["et_ids"]))
    assert written == [generated(model, prompt) for prompt in prompts]
    assert len(set(run.text["et_ids"])) > 1, "the answers must depend on the source"
    assert run.summary["word_error_rate"] == 0 and run.summary["max_kl"] < 1e-8
    assert "changed-text" not in set(run.findings["code"])
    names = {name for name, _ in model.named_modules()}
    for phase in run.phases.values():
        assert phase.summary["attributed_pct"] >= 98
        assert set(phase.layers.query("kind == 'layer'")["module"]) <= names
        assert phase.outputs["sqnr_db"].min() > 90


def test_whisper_writes_the_tokens_of_generate_with_its_forced_and_suppressed_ones(
    whisper, whisper_run
):
    assert_like_generate(whisper_run, whisper, prompts_for("whisper"))
    assert {start[1] for start in whisper_run.text["prompt_ids"]} == {ENGLISH, GERMAN}
    assert not set(SUPPRESSED) & set(whisper_run.tokens["et_id"])


def test_the_cross_attentions_keys_and_values_are_computed_once_with_the_encoder(whisper_run):
    attention = "model.decoder.layers.0.encoder_attn"
    for name, phase in whisper_run.phases.items():
        linears = phase.layers.query("op == 'linear'").set_index("module")
        assert (f"{attention}.k_proj" in linears.index) == (name == "encoder")
        assert (f"{attention}.q_proj" in linears.index) == (name != "encoder")
        assert (linears["sqnr_db"] > 90).all() and (linears["torch_ms"] > 0).all()
    assert not any(
        call.constant for call in whisper_run.decode.calls.values() if call.op == "where"
    )


@pytest.mark.slow
def test_t5_reads_a_padded_batch_as_prompts_of_different_lengths():
    model = tiny("t5")
    padded = torch.tensor([text + [1] * (len(TEXTS[0]) - len(text)) for text in TEXTS])
    batch = {"input_ids": padded, "attention_mask": (padded != 1).long()}
    run = etprof.profile_generation(model, batch, None, "fp32", NEW_TOKENS, runs=2, errors=False)
    assert_like_generate(run, model, prompts_for("t5"))
    assert any("position_bias" in note for note in run.notes)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["bart", "marian", "moonshine"])
def test_their_kin_write_the_tokens_of_generate(kind):
    model, prompts = tiny(kind), prompts_for(kind)
    run = etprof.profile_generation(model, prompts, None, "fp32", NEW_TOKENS, runs=5, errors=False)
    assert_like_generate(run, model, prompts)


def test_a_string_is_read_with_the_tokenizer(tokenizer):
    task = read_task(["w5 w17", "w9"], tokenizer, None, takes_text=True, new_tokens=NEW_TOKENS)
    sources = [(each.label, each.values.tolist()) for each in task.sources]
    assert sources == [("w5 w17", [[5, 17]]), ("w9", [[9]])]


def features(*shape):
    return {"input_features": torch.zeros(shape)}


@pytest.mark.parametrize(
    ("kind", "arguments", "words"),
    [
        ("whisper", {"prompts": "Hello"}, "'Hello', and the model's encoder does not read text"),
        ("whisper", {"prompts": [[1, 2]]}, r"int64\[1, 2\], and the model's encoder reads audio"),
        ("whisper", {"prompts": features(1, 8, 30)}, "to be of length 40"),
        ("whisper", {"prompts": features(1, 8, 400)}, "to be of length 40"),
        ("whisper", {"prompts": features(1, 8, 40) | {"language": "de"}}, "generation_config"),
        ("whisper", {"prompts": torch.full((1, 8, 40), torch.nan)}, "not finite"),
        ("whisper", {"prompts": "speech.wav"}, "no processor"),
        ("whisper", {"max_length": 8}, "need 14 positions, .* the max_length of 8"),
        ("whisper", {"max_length": 100}, "the model has 64 positions"),
        ("t5", {"prompts": torch.rand(1, 3)}, "the model's encoder reads token ids"),
        ("t5", {"prompts": [[1], [256]]}, "prompt 1 has the token 256"),
        ("t5", {"prompts": []}, "there is no prompt"),
        ("bart", {"prompts": [5] * 49}, "49 tokens, and the model has 48 positions"),
    ],
)
def test_bad_input_gets_an_error_that_names_the_cause(kind, arguments, words):
    arguments = {"prompts": prompts_for(kind), "new_tokens": NEW_TOKENS} | arguments
    with pytest.raises(etprof.EtprofError, match=words):
        etprof.profile_generation(tiny(kind), **arguments)


def test_a_model_that_the_mechanism_does_not_cover_is_refused_with_the_cause():
    headless = transformers.T5Model(tiny("t5").config)
    with pytest.raises(etprof.EtprofError, match="T5Model has no head"):
        etprof.profile_generation(headless, TEXTS)

    # Its keys are no longer the projection of the encoder's output.
    model = tiny("bart")

    def double_the_source(_module, args, kwargs):
        return args, kwargs | {"key_value_states": 2 * kwargs["key_value_states"]}

    attention = model.model.decoder.layers[0].encoder_attn
    attention.register_forward_pre_hook(double_the_source, with_kwargs=True)
    with pytest.raises(etprof.EtprofError, match="gives other logits"):
        etprof.profile_generation(model, TEXTS, new_tokens=NEW_TOKENS)
