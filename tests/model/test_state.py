"""The user's model is as it was, bit for bit, whatever running it does."""

import tracemalloc
from types import SimpleNamespace

import pytest
import torch
from models import Lambda, randn
from torch import nn
from torch.nn.utils import prune

import etprof
from etprof.model import export, inputs

X = randn(2, 8)


def bits(model):
    return {name: value.clone().numpy().tobytes() for name, value in model.state_dict().items()}


class Adapted(nn.Linear):
    """As in LoRA, `eval()` folds an adapter into the weight, and `train()` takes it out."""

    def __init__(self):
        super().__init__(8, 8)
        self.adapter, self.merged = nn.Parameter(randn(8, 8)), False

    def train(self, mode=True):
        if self.merged == mode:
            self.weight.data += -self.adapter.data if mode else self.adapter.data
            self.merged = not mode
        return super().train(mode)

    def forward(self, x):
        return super().forward(x) + (0 if self.merged else x @ self.adapter.T)


def test_a_model_that_merges_on_eval_is_unchanged_and_its_backward_pass_still_works():
    model = Adapted()
    before, loss = bits(model), model(X.clone().requires_grad_()).sum()
    assert etprof.profile(model, X, runs=1).summary["sqnr_db"] > 100
    assert bits(model) == before
    assert model.training
    loss.backward()


def test_an_embedding_with_a_max_norm_is_unchanged_though_it_cannot_run():
    model = nn.Embedding(8, 4, max_norm=0.1)
    before = bits(model)
    with pytest.raises(etprof.EtprofError, match="embedding_renorm"):
        etprof.profile(model, torch.tensor([1, 2]), runs=1)
    assert bits(model) == before


def test_a_lazy_module_stays_lazy_and_then_starts_as_it_would_have():
    model, twin = (nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d()) for _ in range(2))
    profile = etprof.profile(model, X, runs=1)
    assert profile.summary["sqnr_db"] > 100
    assert any("lazy modules" in note for note in profile.notes)
    assert type(model[0]) is nn.LazyLinear
    for each in (model, twin):
        torch.manual_seed(0)
        each(randn(2, 5))  # another width than was profiled
    assert bits(model) == bits(twin)


def test_a_weight_that_only_a_later_sample_writes_to_is_put_back():
    model = nn.Embedding(2, 4, max_norm=1.0).eval()
    model.weight.data = torch.tensor([[0.0] * 4, [9.0] * 4])
    before = bits(model)
    with export.subject(model, inputs.example(torch.tensor([0]), None)) as subject:
        subject.outputs(inputs.example(torch.tensor([1]), None))
    assert bits(model) == before


def test_all_else_that_running_can_change_is_put_back():
    def meddle(model, x):
        model.head.weight.data = model.head.weight.data * 2
        model.head.weight.requires_grad = False
        model.head.weight.grad.zero_()
        model.head.bias.grad = None
        model.head.register_forward_hook(lambda module, args, output: output * 0)
        model.zero.neg_()  # equal, but for its bits
        model.cache.keys.add_(1)
        model.history["seen"].append(x)
        model.sizes.add(len(x))
        return x

    cache = SimpleNamespace(keys=torch.zeros(2))
    members = {"zero": torch.zeros(1), "cache": cache, "history": {"seen": []}, "sizes": set()}
    model = Lambda(meddle, head=nn.Linear(8, 2), **members)
    model.head(X).sum().backward()
    weight, bias = model.head.parameters()
    before, place, grads = bits(model), weight.data_ptr(), [weight.grad.clone(), bias.grad.clone()]
    output = model.head(X)

    with export.subject(model, inputs.example(X, None)) as subject:
        subject.outputs(subject.example)
    assert bits(model) == before
    assert (weight.data_ptr(), weight.requires_grad) == (place, True)
    torch.testing.assert_close([weight.grad, bias.grad], grads, rtol=0, atol=0)
    assert torch.equal(model.head(X), output)
    assert (cache.keys.tolist(), model.history, model.sizes) == ([0, 0], {"seen": []}, set())


def test_a_pruned_model_that_was_trained_keeps_no_state():
    model = prune.l1_unstructured(nn.Linear(8, 2), "weight", 0.5)
    model.weight_orig.data += 1  # as an optimizer's step does, which leaves `weight` stale
    stale = model.weight
    with export.subject(model, inputs.example(X, None)) as subject:
        assert not subject.stateful
    assert model.weight is stale


def test_keeping_the_weights_takes_little_memory():
    model = nn.Embedding(1 << 14, 1 << 10).eval()  # 64 MiB
    example = inputs.example(torch.tensor([0]), None)
    tracemalloc.start()
    with export.subject(model, example):
        _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < model.weight.nbytes / 2
