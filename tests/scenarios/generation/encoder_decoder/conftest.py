"""Lowering is slow, so the tests share their builds."""

import pytest
import torch
from encoder_decoders import NEW_TOKENS, prompts_for, tiny

import etprof


@pytest.fixture(scope="session")
def whisper():
    return tiny("whisper")


@pytest.fixture(scope="session")
def whisper_run(whisper):
    """In fp32."""
    prompts = prompts_for("whisper")
    return etprof.profile_generation(whisper, prompts, None, "fp32", NEW_TOKENS, runs=5)


@pytest.fixture(scope="session")
def with_wide_channel():
    """A Whisper in which one half has a channel so wide that int8 rounds the others to zero."""

    def make(half):
        model = tiny("whisper", activation_function="relu")
        block = model.get_submodule(f"model.{half}.layers.0")
        with torch.no_grad():
            block.fc1.weight[0], block.fc1.bias[0], block.fc2.weight[:, 0] = 0, 1e4, 0
        return model

    return make


@pytest.fixture(scope="session")
def hurt_run(with_wide_channel):
    """With the default recipe, and the fault in the encoder."""
    model, prompts = with_wide_channel("encoder"), prompts_for("whisper")
    return etprof.profile_generation(model, prompts, new_tokens=NEW_TOKENS, runs=5)
