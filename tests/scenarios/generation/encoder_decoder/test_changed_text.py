"""In int8, the texts and their word error rate are right, and the finding leads to the fault."""

import pytest
from encoder_decoders import NEW_TOKENS, generated, plain_loop, prompts_for, word_errors

import etprof
from etprof.analysis.generation.word_errors import word_error_rate

PROMPTS = prompts_for("whisper")


def rate_of_a_plain_loop(run, model):
    """Without a tokenizer, each token is a word."""
    errors = words = 0
    for prompt, et_ids in zip(PROMPTS, run.text["et_ids"], strict=True):
        start, expected = generated(model, prompt)
        source = prompt["input_features"]
        written = plain_loop(run.artifacts.pte, source, start, model.generation_config)
        assert written == et_ids
        errors, words = errors + word_errors(expected, written), words + len(expected)
    return errors / words


def finding_of(run):
    (finding,) = run.findings.query("code == 'changed-text'").itertuples()
    return finding


def profiled(model, recipe=None, **more):
    return etprof.profile_generation(model, PROMPTS, None, recipe, NEW_TOKENS, runs=2, **more)


def test_the_rate_counts_changed_dropped_and_added_words_over_all_texts():
    expected = ["turn on the lights", "good night", ""]
    assert word_error_rate(expected, ["turn off lights", " good  night now", ""]) == 3 / 6
    assert word_error_rate([""], ["thank you"]) == 2


def test_int8_texts_and_their_rate_are_those_of_a_plain_loop(hurt_run, with_wide_channel):
    rate = rate_of_a_plain_loop(hurt_run, with_wide_channel("encoder"))
    assert hurt_run.summary["word_error_rate"] == rate > 0


def test_a_fault_in_the_encoder_is_named_and_the_recipe_gives_the_rate_that_was_promised(
    hurt_run, with_wide_channel
):
    finding, model = finding_of(hurt_run), with_wide_channel("encoder")
    assert finding.phase == "encoder" and finding.module == "model.encoder.layers.0.fc2"
    assert "This was tried" in finding.fix

    rate = rate_of_a_plain_loop(profiled(model, finding.recipe, errors=False), model)
    assert rate < hurt_run.summary["word_error_rate"] / 2
    assert f"{rate:.1%} with the encoder in float" in finding.message


@pytest.mark.slow
@pytest.mark.parametrize(
    ("errors", "status"),
    [pytest.param(True, "was tried", marks=pytest.mark.thorough), (False, "was not tried")],
)
def test_a_fault_in_the_decoder_is_named(with_wide_channel, errors, status):
    finding = finding_of(profiled(with_wide_channel("decoder"), errors=errors))
    assert finding.phase == "decode" and status in finding.fix
    assert finding.recipe.keeps("model.decoder.layers.0.fc2")
    assert not finding.recipe.keeps("model.encoder")


@pytest.mark.slow
@pytest.mark.thorough
def test_static_scales_of_the_decoder_come_from_the_encoders_real_output(whisper):
    """Calibrated on an empty cross-attention cache, this layer would clip all of its input."""
    layer = "model.decoder.layers.0.encoder_attn.out_proj"
    run = profiled(whisper, etprof.Recipe("fp32", formats={layer: "int8"}))
    (row,) = run.decode.layers.query("module == @layer and op == 'linear'").itertuples()
    assert 30 < row.sqnr_db < 60
