"""`rotate` keeps a language model's float function, or is refused with the cause."""

import copy

import language_models as lm
import pytest
import torch
from torch import nn

import etprof
from etprof.lowering.corrections.corrected import Corrected
from etprof.model.export import Subject
from etprof.model.inputs import Batch
from etprof.scenarios.generation.decoder import Decoder
from etprof.scenarios.generation.float_model import FloatModel
from etprof.scenarios.generation.own_text import OwnText

CORRECTED = etprof.Recipe("8da4w", corrections=["rotate", "gptq"])


def with_trained_norms(kind, **settings):
    """In a new model every norm's weight is 1 and every bias 0, which would hide a wrong fold."""
    model = lm.tiny(kind, num_hidden_layers=1, tie_word_embeddings=True, **settings)
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data += 0.2 * torch.randn_like(parameter)
    return model


@torch.no_grad()
def rotate(module, *example):
    return Corrected(Subject(module.eval(), Batch(example), "model"), ["rotate"], [], is_text=True)


def rotate_decoder(model):
    decoder = Decoder(FloatModel(model), 16, fast=False, last=False)
    return rotate(decoder, torch.tensor([[1, 2, 3]]), torch.tensor([0]))


@pytest.mark.parametrize("kind", ["llama", "gemma", "gpt_neox"])
@torch.no_grad()
def test_the_rotated_weights_give_the_same_logits_in_transformers_own_model(kind):
    model = with_trained_norms(kind, hidden_size=96)
    weights, tokens = rotate_decoder(model).weights, torch.tensor(lm.PROMPTS[:1])
    expected = model(tokens, output_hidden_states=True)
    actual = torch.func.functional_call(
        model, weights, tokens, {"output_hidden_states": True}, tie_weights=False
    )
    torch.testing.assert_close(actual.logits, expected.logits, rtol=0, atol=2e-4)
    assert not torch.allclose(actual.hidden_states[0], expected.hidden_states[0], atol=0.1)


def test_a_norm_between_a_layer_and_the_stream_is_refused_by_name():
    with pytest.raises(etprof.EtprofError, match=r"post_\w+_layernorm scales each channel"):
        rotate_decoder(with_trained_norms("olmo2"))


@pytest.mark.parametrize(
    ("layers", "cause"),
    [
        ([nn.Embedding(9, 8), nn.ReLU(), nn.Linear(8, 9)], "the relu in 1 reads"),
        ([nn.Embedding(9, 8), nn.LayerNorm(8)], "cannot be folded into the output"),
        ([nn.Identity()], "it has no embedding"),
    ],
)
def test_a_model_of_another_shape_is_refused_with_the_cause(layers, cause):
    with pytest.raises(etprof.EtprofError, match=cause):
        rotate(nn.Sequential(*layers), torch.tensor([[1, 2]]))


def test_the_models_own_text_is_the_same_whatever_the_random_state():
    model = FloatModel(lm.tiny("llama", num_hidden_layers=1))
    first = OwnText(model, 8).tokens
    torch.manual_seed(1)
    assert torch.equal(OwnText(model, 8).tokens, first)
    assert first.shape[1] == 7
    assert len(first.unique(dim=0)) == len(first)


@pytest.mark.slow
def test_a_model_with_large_channels_loses_less_in_a_program_of_the_same_size():
    model = with_trained_norms("llama")
    model.model.embed_tokens.weight.data[:, :2] *= 8
    before = copy.deepcopy(model.state_dict())

    def run(recipe, prompts=lm.PROMPTS, errors=False):
        return etprof.profile_generation(model, prompts, recipe=recipe, runs=1, errors=errors)

    plain, better = run("8da4w"), run(CORRECTED, errors=True)
    assert better.summary["kl"] < plain.summary["kl"] / 2
    assert better.summary["pte_bytes"] == pytest.approx(plain.summary["pte_bytes"], rel=0.01)
    assert better.decode.layers["layer"].tolist() == plain.decode.layers["layer"].tolist()
    linears = better.decode.layers.query("op == 'linear'")
    assert linears["local_sqnr_db"].min() > 15
    assert linears["sqnr_db"].min() > 5
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)

    other_prompts = run(better.recipe, [[7, 8, 9, 10, 11, 12, 13]])
    assert other_prompts.artifacts.pte.read_bytes() == better.artifacts.pte.read_bytes()
