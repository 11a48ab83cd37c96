"""A language model on a device."""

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


def test_a_runner_is_refused_before_anything_is_built(runner):
    with pytest.raises(etprof.EtprofError, match="the cache would not last"):
        device = etprof.Device("ssh://board", runner=runner)
        etprof.profile_generation(tiny("gpt2"), PROMPTS, device=device)
