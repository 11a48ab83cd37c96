"""Lowering is slow, so the tests share two builds."""

import pytest
import transformers
from language_models import NEW_TOKENS, PROMPTS, VOCABULARY, tiny
from tokenizers import Tokenizer, models, pre_tokenizers

import etprof


@pytest.fixture(scope="session")
def llama():
    return tiny("llama", num_hidden_layers=1)


@pytest.fixture(scope="session")
def llama_run(llama):
    """With the default recipe."""
    return etprof.profile_generation(llama, PROMPTS, new_tokens=NEW_TOKENS, runs=5)


@pytest.fixture(scope="session")
def tokenizer():
    """Token n is "wn", but for a few that a page or a spreadsheet could misread."""
    words = {0: "=1+1", 1: "<script>alert(1)</script>", 2: "/etc/ssh/config", 3: "\x1b[2J$x$"}
    vocabulary = {words.get(number, f"w{number}"): number for number in range(VOCABULARY)}
    core = Tokenizer(models.WordLevel(vocabulary, unk_token="w4"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core)


@pytest.fixture(scope="session")
def gpt2():
    return tiny("gpt2")


@pytest.fixture(scope="session")
def gpt2_run(gpt2, tokenizer):
    """In fp32. Its first prompt is too long for one step of the probe."""
    prompts = [" ".join(f"w{n}" for n in range(100, 170)), tokenizer.decode([0, 1, 2, 3]), "w9"]
    return etprof.profile_generation(gpt2, prompts, tokenizer, "fp32", NEW_TOKENS, runs=5)
