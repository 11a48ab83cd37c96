"""Three packaged models, and an app that knows nothing of them but their contract.json."""

import json
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import torchvision
import transformers
from torch.export import Dim

import etprof

NAMES = ["resnet", "distilbert", "accumulator"]


class Accumulator(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(8, 8)
        self.register_buffer("total", torch.full((1, 8), 5.0))

    def forward(self, x, y):
        self.total.add_(self.linear(x) - 2 * y)
        return self.total * 1


@dataclass
class Shipped:
    folder: Path
    calls: list[dict[str, torch.Tensor]]  # successive calls, each with its inputs by name
    expected: list[torch.Tensor]  # what the PyTorch model gives for each
    least_sqnr_db: float
    kept: TemporaryDirectory

    @property
    def contract(self):
        return read_contract(self.folder)


def read_contract(folder):
    return json.loads((Path(folder) / "contract.json").read_text())


def _resnet():
    model = torchvision.models.resnet18(num_classes=10).eval()
    images = [torch.randn(1, 3, 32, 32) for _ in range(2)]
    recipe = etprof.Recipe("int8", options={"channels_last": True})
    settings = {"args": images[0], "recipe": recipe, "calibration": images}
    return model, settings, [{"x": images[1]}], 22


def _distilbert():
    sizes = {"vocab_size": 100, "dim": 32, "n_layers": 1, "n_heads": 2, "hidden_dim": 64}
    model = transformers.DistilBertModel(transformers.DistilBertConfig(**sizes)).eval()

    def tokens(length):
        mask = (torch.arange(length) < length - 2).long()[None]
        return {"attention_mask": mask, "input_ids": torch.randint(2, 100, (1, length))}

    length = Dim("length", min=3, max=24)
    shapes = {"attention_mask": {1: length}, "input_ids": {1: length}}
    return model, {"kwargs": tokens(8), "dynamic_shapes": shapes}, [tokens(3), tokens(24)], 80


def _accumulator():
    calls = [{"y": torch.randn(1, 8), "x": torch.randn(1, 8)} for _ in range(3)]
    return Accumulator().eval(), {"kwargs": calls[0]}, calls, 80


@cache
def package(name):
    torch.manual_seed(0)
    make = {"resnet": _resnet, "distilbert": _distilbert, "accumulator": _accumulator}[name]
    model, settings, calls, least_sqnr_db = make()
    kept = TemporaryDirectory()
    profile = etprof.profile(model, **settings, runs=2, errors=False)
    saved = profile.save(Path(kept.name, "saved.json"))
    folder = etprof.load(saved).package(Path(kept.name, "release"))
    with torch.no_grad():
        outputs = [model(**inputs) for inputs in calls]
    expected = [getattr(each, "last_hidden_state", each) for each in outputs]
    return Shipped(folder, calls, expected, least_sqnr_db, kept)


def in_memory_order(contract, inputs):
    """The inputs in the contract's order, each with its dtype, and its axes in memory order."""
    tensors = []
    for port in sorted(contract["methods"][0]["inputs"], key=lambda port: port["position"]):
        tensor = inputs[port["name"]].to(getattr(torch, port["dtype"]))
        tensors.append(tensor.permute(port["dim_order"]).contiguous())
    return tensors


def sqnr_db(expected, actual):
    return float(20 * torch.log10(expected.norm() / (expected - actual).norm()))
