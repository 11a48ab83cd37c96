"""Programs and their end tokens, against ExecuTorch's own `TextLLMRunner`."""

import copy
import json
import subprocess
import sys

import pytest
import torch
from executorch.exir import to_edge
from language_models import VOCABULARY, greedy, tiny
from tokenizers import Tokenizer, models, pre_tokenizers

import etprof

# The runtime aborts on a write past the cache, so this runs in a process of its own.
RUNNER = """
import json, sys
from executorch.extension.llm.runner import GenerationConfig, TextLLMRunner
import executorch.extension.llm.custom_ops.custom_ops, executorch.kernels.quantized

pte, tokenizer, result, *prompts = sys.argv[1:]
answers = []
for prompt in prompts:
    for config in (GenerationConfig(), GenerationConfig(temperature=0.0)):
        pieces = []
        TextLLMRunner(pte, tokenizer).generate(prompt, config, pieces.append)
        answers.append("".join(pieces).removeprefix(prompt))
json.dump(answers, open(result, "w"))
"""
FIRST_CHARACTER = 0x4E00


def as_text(tokens):
    return "".join(chr(FIRST_CHARACTER + token) for token in tokens)


def write_tokenizer(path):
    """Each token is one character. The model cannot write the end token, which comes after them."""
    vocabulary = {as_text([token]): token for token in range(VOCABULARY)}
    core = Tokenizer(models.BPE(vocabulary, []))
    core.pre_tokenizer = pre_tokenizers.Split(as_text([0]), "isolated")
    core.add_special_tokens(["<|endoftext|>"])
    core.save(str(path))
    return path


@pytest.mark.slow
@pytest.mark.parametrize("max_length", [None, 200])
def test_the_runner_writes_to_the_end_of_the_cache_and_stops(max_length, tmp_path):
    model = tiny("llama", num_hidden_layers=1, vocab_size=VOCABULARY + 1, eos_token_id=VOCABULARY)
    with torch.no_grad():
        model.lm_head.weight[VOCABULARY] = 0
    arguments = {"recipe": "fp32", "max_length": max_length, "runs": 1, "errors": False}
    run = etprof.profile_generation(model, [5, 17], new_tokens=2, **arguments)
    length = run.summary["max_length"]
    prompts = [[5, 17, 300, 41], list(range(1, length))]
    tokenizer, result = write_tokenizer(tmp_path / "tokenizer.json"), tmp_path / "answers.json"
    command = [sys.executable, "-c", RUNNER, run.artifacts.pte, tokenizer, result]
    subprocess.run([*command, *map(as_text, prompts)], check=True)
    answers = json.loads(result.read_text())
    for prompt, written in zip(prompts, answers[1::2], strict=True):
        assert written == as_text(greedy(model, prompt, length - len(prompt)))


class Counter(torch.nn.Module):
    """A language model that writes the token after the last one."""

    def __init__(self):
        super().__init__()
        self.register_buffer("cache", torch.zeros(1, 1, 32, 1))
        self.register_buffer("logits", torch.eye(32).roll(1, 1))

    def forward(self, tokens, input_pos):
        self.cache.add_(input_pos)
        return self.logits[tokens[0]] + 0 * self.cache.sum()


@pytest.mark.parametrize(
    ("stated", "last"),
    [
        ({"get_eos_ids": [20, 9]}, 9),
        ({"get_eos_id": 8}, 8),
        ({"get_eos_id": [20, 12]}, 12),
        ({"get_eos_ids": [9], "get_eos_id": 8}, 9),
        ({}, 10),
    ],
)
def test_a_pte_stops_at_its_own_end_token_or_else_at_the_tokenizers(
    stated, last, tokenizer, tmp_path
):
    exported = torch.export.export(Counter(), (torch.tensor([[1]]), torch.tensor([0])))
    pte = tmp_path / "counter.pte"
    pte.write_bytes(to_edge(exported, constant_methods=stated or None).to_executorch().buffer)
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.eos_token = "w10"
    run = etprof.profile_generation(pte, "w5", tokenizer, new_tokens=12, runs=1)
    assert run.text["et_ids"][0] == tuple(range(6, last + 1))
