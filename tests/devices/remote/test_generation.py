"""A language model on a device."""

import encoder_decoders
import pytest
from language_models import NEW_TOKENS, PROMPTS, greedy, tiny

import etprof
from etprof.devices.remote.python import PythonConnection


@pytest.mark.parametrize("has_operators", [True, False])
def test_it_writes_over_ssh_with_whichever_attention_is_there(over_ssh, has_operators, monkeypatch):
    if not has_operators:
        monkeypatch.setattr(PythonConnection, "has_llm_operators", lambda _: False)
    model = tiny("gpt2", num_hidden_layers=1)
    run = etprof.profile_generation(
        model, PROMPTS, recipe="fp32", new_tokens=NEW_TOKENS, runs=5, device=over_ssh
    )
    assert run.text["et_ids"].tolist() == [greedy(model, each, NEW_TOKENS) for each in PROMPTS]
    assert run.summary["device"] == "ssh://board" and run.decode.layers["sqnr_db"].min() > 80
    assert run.summary["fast_attention"] == has_operators
    assert any("Installing torch there" in note for note in run.notes) != has_operators


def test_whisper_transcribes_over_ssh_without_the_fast_attention(over_ssh, monkeypatch):
    monkeypatch.setattr(PythonConnection, "has_llm_operators", lambda _: False)
    model, prompts = encoder_decoders.tiny("whisper"), encoder_decoders.prompts_for("whisper")
    run = etprof.profile_generation(
        model, prompts, None, "fp32", NEW_TOKENS, runs=2, device=over_ssh, errors=False
    )
    expected = [encoder_decoders.generated(model, each, NEW_TOKENS)[1] for each in prompts]
    assert run.text["et_ids"].tolist() == expected
    assert run.encoder.summary["device"] == "ssh://board" and not run.summary["fast_attention"]


def test_a_runner_is_refused_before_anything_is_built(runner):
    with pytest.raises(etprof.EtprofError, match="a cache would not last"):
        device = etprof.Device("ssh://board", runner=runner)
        etprof.profile_generation(tiny("gpt2"), PROMPTS, device=device)
