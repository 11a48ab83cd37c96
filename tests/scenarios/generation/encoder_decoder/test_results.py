"""An encoder-decoder's result is a `Generation` like any other, from a model or from a .pte."""

import copy
import math

import numpy as np
import pytest
import torch
import transformers
from encoder_decoders import NEW_TOKENS, START, generated, prompts_for, tiny, write_wav
from tokenizers import Tokenizer, models

import etprof
from etprof import cli
from etprof.scenarios.generation.encoder_decoder.audio import read_features

PROMPTS = prompts_for("whisper")


def test_a_whole_answer_is_the_sum_of_its_phases(whisper_run):
    summary = whisper_run.summary
    encoder, prefill = (
        whisper_run.phases[name].summary["et_ms"] for name in ("encoder", "prefill")
    )
    steps = whisper_run.steps["et_ms"][: len(whisper_run.text["et_ids"][0]) - 1].sum()
    assert summary["encoder_ms"] == encoder and summary["first_token_ms"] == encoder + prefill
    assert summary["answer_ms"] == pytest.approx(encoder + prefill + steps)
    shares = [summary[f"{name}_pct"] for name in ("encoder", "prefill", "decode")]
    assert shares == pytest.approx(100 * np.array([encoder, prefill, steps]) / summary["answer_ms"])


def test_a_decoder_only_model_has_no_encoder(llama_run):
    summary = llama_run.summary
    assert llama_run.encoder is None and math.isnan(summary["encoder_ms"])
    assert summary["prefill_pct"] + summary["decode_pct"] == pytest.approx(100)


def test_it_is_saved_loaded_and_reported_with_all_three_phases(hurt_run, tmp_path):
    loaded = etprof.load(hurt_run.save(tmp_path / "run.json"))
    assert repr(loaded) == repr(hurt_run) and "in the encoder" in " ".join(repr(loaded).split())
    assert loaded.encoder.layers.equals(hurt_run.encoder.layers)
    page = loaded.to_html(tmp_path / "run.html").read_text()
    assert '<h2 id="encoder">' in page and "model.encoder.layers.0.fc2" in page
    assert "Word error rate" in page
    labels = loaded.plot.latency("encoder", top=None).axes[0].get_yticklabels()
    assert any("conv1" in label.get_text() for label in labels)


def test_runs_are_compared_and_gated_on_their_encoders_too(whisper_run, hurt_run):
    comparison = etprof.Comparison({"fp32": whisper_run, "int8": hurt_run})
    assert list(comparison.table["word_error_rate"]) == [0, hurt_run.summary["word_error_rate"]]
    assert "Word error" in repr(comparison)

    assert not etprof.check(hurt_run, whisper_run, max_kl_rise=1e-3)
    assert "Encoder: " in repr(etprof.check(whisper_run, whisper_run, max_slowdown=10))


def test_its_pte_writes_the_same_again_and_other_audio_cannot_be_gated_against_it(
    whisper, whisper_run
):
    files = whisper_run.artifacts
    again = etprof.profile_generation(
        files.pte, PROMPTS[::-1], None, None, NEW_TOKENS, None, whisper, files.etrecord, runs=2
    )
    assert list(again.text["et_ids"]) == list(whisper_run.text["et_ids"])[::-1]
    assert "model.encoder.conv1" in set(again.encoder.layers["module"])
    assert "proj_out" in set(again.decode.layers["module"])
    assert etprof.check(again, whisper_run, max_kl_rise=1e-6)

    louder = [{"input_features": 1.01 * each["input_features"]} for each in PROMPTS]
    other = etprof.profile_generation(
        files.pte, louder, None, None, NEW_TOKENS, None, whisper, runs=2
    )
    with pytest.raises(etprof.EtprofError, match="different prompts"):
        etprof.check(other, whisper_run, max_kl_rise=1e-6)
    with pytest.raises(etprof.EtprofError, match=r"encoder takes float32\[1, 8, 40\]"):
        etprof.profile_generation(files.pte, torch.zeros(1, 8, 30))


class Encoder(torch.nn.Module):
    def __init__(self, encoder):
        super().__init__()
        self.encoder = encoder

    def forward(self, features):
        return self.encoder(features).last_hidden_state


def export_as_optimum_does(model, source, folder):
    """transformers' own wrapper of the decoder, with optimum-executorch's method names."""
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.exir import to_edge_transform_and_lower
    from transformers.integrations import executorch as wrappers

    model = copy.deepcopy(model)
    model.lm_head = model.proj_out
    encoder = Encoder(model.get_encoder())
    decoder = wrappers.Seq2SeqLMDecoderExportableModuleWithStaticCache(model, 32, 1)
    with torch.no_grad():
        step = torch.tensor([[START]]), encoder(source), torch.tensor([0])
        methods = {
            "encoder": torch.export.export(encoder, (source,), strict=True),
            "text_decoder": torch.export.export(decoder, step, strict=True),
        }
    lowered = to_edge_transform_and_lower(
        methods,
        partitioner=[XnnpackPartitioner()],
        constant_methods={"decoder_start_token_id": START, "get_max_seq_len": 32},
        generate_etrecord=True,
    ).to_executorch()
    (folder / "model.pte").write_bytes(lowered.buffer)
    lowered.get_etrecord().save(folder / "model.etrecord")
    return folder / "model.pte", folder / "model.etrecord"


@pytest.mark.slow
def test_a_pte_whose_decoder_takes_the_encoders_output_writes_the_tokens_of_generate(
    whisper, tmp_path
):
    pte, record = export_as_optimum_does(whisper, PROMPTS[0]["input_features"], tmp_path)
    settings = {"new_tokens": NEW_TOKENS, "runs": 2}
    run = etprof.profile_generation(pte, PROMPTS, reference=whisper, etrecord=record, **settings)
    assert list(run.text["et_ids"]) == [generated(whisper, prompt)[1] for prompt in PROMPTS]
    assert "model.encoder.conv1" in set(run.encoder.layers["module"])
    assert {"model.decoder.layers.0.fc1", "proj_out"} <= set(run.decode.layers["module"])

    alone = etprof.profile_generation(pte, PROMPTS, **settings)
    assert set(alone.text["prompt_ids"]) == {(START,)}
    assert math.isnan(alone.summary["word_error_rate"]) and "Encoder" in repr(alone)


def test_a_wav_file_is_mixed_to_one_channel_and_resampled(tmp_path):
    def tone(rate):
        return 0.5 * np.sin(2 * np.pi * 440 * np.arange(rate) / rate)

    stereo = np.stack([1.5 * tone(22050), 0.5 * tone(22050)], axis=1)
    path = write_wav(tmp_path / "tone.wav", stereo, 22050)
    samples = read_features(path, transformers.Wav2Vec2FeatureExtractor(do_normalize=False))
    np.testing.assert_allclose(samples["input_values"][0], tone(16000), atol=1e-3)

    with pytest.raises(etprof.EtprofError, match=r"it lasts 1\.0 s, and the model hears 0\.5 s"):
        read_features(path, transformers.WhisperFeatureExtractor(chunk_length=0.5))


@pytest.mark.slow
def test_the_command_transcribes_a_wav_file(tmp_path):
    model = tiny("whisper", max_source_positions=50)
    extractor = transformers.WhisperFeatureExtractor(feature_size=8, chunk_length=1)
    core = Tokenizer(models.WordLevel({f"w{number}": number for number in range(256)}, "w0"))
    for each in (model, extractor, transformers.PreTrainedTokenizerFast(tokenizer_object=core)):
        each.save_pretrained(tmp_path / "model")
    noise = np.random.default_rng(0).uniform(-0.5, 0.5, (8000, 1))
    path, saved = write_wav(tmp_path / "noise.wav", noise, 16000), tmp_path / "run.json"

    flags = ["--recipe", "fp32", "--new-tokens", "6", "--runs", "2", "--no-errors", "-o", saved]
    assert cli.main(list(map(str, ["generate", tmp_path / "model", path, *flags]))) == 0

    _, tokens = generated(
        model, extractor(noise[:, 0], sampling_rate=16000, return_tensors="pt"), 6
    )
    (row,) = etprof.load(saved).text.itertuples()
    assert row.prompt == "noise.wav" and row.et_text.split() == [f"w{token}" for token in tokens]
