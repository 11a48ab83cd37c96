"""State is not counted as weights, and the parameters of a training program are."""

import pytest
import torch
from executorch.exir import ExecutorchBackendConfig, to_edge
from torch.export.experimental import _export_forward_backward

import etprof

LINEAR_BYTES = 4 * (32 * 32 + 32)


class Streaming(torch.nn.Module):
    """`scale` is a buffer that is only read, so it is a weight. `history` is state."""

    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(32, 32)
        self.register_buffer("scale", torch.rand(32))
        self.register_buffer("history", torch.rand(512, 32))

    def forward(self, x):
        self.history[:1].add_(self.linear(x) * self.scale)
        return self.history.sum(0)


@pytest.mark.parametrize("recipe", ["fp32", "int8"])
def test_state_is_no_layers_weight(recipe):
    model, x = Streaming().eval(), torch.randn(1, 32)
    built = etprof.profile(model, x, recipe=recipe, runs=1, errors=False)
    given = etprof.inspect(pte=built.artifacts.pte, etrecord=built.artifacts.etrecord)
    for profile in (built, given):
        assert profile.layers["weight_bytes"].sum() == LINEAR_BYTES + 4 * 32
        assert profile.summary["weight_bytes"] < 2 * LINEAR_BYTES


class Training(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(32, 32)

    def forward(self, x, target):
        return (self.linear(x) - target).square().mean()


@pytest.mark.parametrize("external", [False, True])
def test_a_training_programs_parameters_are_its_weights(external, tmp_path):
    exported = torch.export.export(Training(), (torch.randn(1, 32), torch.randn(1, 32)))
    config = ExecutorchBackendConfig(external_mutable_weights=external)
    pte = tmp_path / "training.pte"
    pte.write_bytes(to_edge(_export_forward_backward(exported)).to_executorch(config).buffer)
    in_the_file = 0 if external else LINEAR_BYTES
    scalars = 256  # the loss has a few constants, each padded
    assert 0 <= etprof.inspect(pte=pte).summary["weight_bytes"] - in_the_file < scalars
