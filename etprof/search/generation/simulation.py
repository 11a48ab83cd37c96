"""A language model in eager PyTorch, in which each Linear and embedding can take any format.

The float model and the simulated one are fed the same text (teacher forcing). So one batched pass
gives the KL divergence at every position, and nothing is lowered.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from etprof.errors import stage
from etprof.lowering.recipes import Blueprint, embeddings
from etprof.model import graph
from etprof.records.recipe import FLOAT32
from etprof.scenarios.generation.decoder import copy_with_linears
from etprof.scenarios.generation.float_model import FloatModel
from etprof.scenarios.generation.own_text import sample
from etprof.search.chooser import Assignment
from etprof.search.generation.figures import AGREEMENT, KL
from etprof.search.generation.rounding import Layer

_LOGITS_AT_ONCE = 1 << 25  # how many logits one pass may hold, which decides its batch size
_SEED = 0
_STAGE = "Simulating the model"
_ADVICE = "etprof.profile_generation with a recipe of your own"

# Gives a layer's result from its weight's name, its input, its bias, and its float function.
Replacement = Callable[[str, Tensor, Tensor | None, Callable[[], Tensor]], Tensor]


class Reference:
    """The text that the search runs on, with the float model's predictions for it."""

    def __init__(self, float_model: FloatModel, texts: Tensor) -> None:
        logits_per_text = texts.shape[1] * float_model.vocabulary
        self.batches = texts.split(max(_LOGITS_AT_ONCE // logits_per_text, 1))
        with stage(_STAGE, _ADVICE):
            self.log_probabilities = [
                _logits(float_model.module, batch).log_softmax(1) for batch in self.batches
            ]
        self.tokens = texts.numel()


def _logits(model: Any, tokens: Tensor) -> Tensor:
    """One row for each position of each text."""
    return model(input_ids=tokens, use_cache=False, return_dict=True).logits.flatten(0, 1)


class Simulation:
    """The model after the corrections of the blueprint's recipe. `layers` go by weight's name."""

    def __init__(self, float_model: FloatModel, blueprint: Blueprint, reference: Reference) -> None:
        self._reference = reference
        self.corrections = blueprint.recipe.corrections
        self._model = copy_with_linears(float_model)
        if blueprint.changes_float_weights:
            for name, weight in blueprint.corrected.weights.items():
                _set_weight(self._model, name, weight)
        self.layers = _find_layers(self._model, blueprint)
        self._figures: dict[tuple[str, ...], dict[str, float]] = {}

    def figures(self, assignment: Assignment) -> dict[str, float]:
        """The mean KL divergence and the top-1 agreement, with a format for each of `layers`."""
        key = tuple(assignment[name] for name in self.layers)
        if key not in self._figures:
            with stage(_STAGE, _ADVICE):
                self._figures[key] = self._compare_with_float(assignment)
        return self._figures[key]

    def _compare_with_float(self, assignment: Assignment) -> dict[str, float]:
        def run_in_format(name: str, values: Tensor, bias: Any, in_float: Any) -> Tensor:
            if assignment[name] == FLOAT32:
                return in_float()
            return self.layers[name].run(assignment[name], values, bias)

        reference, kl, agreeing = self._reference, 0.0, 0
        for tokens, expected in zip(reference.batches, reference.log_probabilities):
            with _ReplacingLayers(self.layers, run_in_format):
                logits = _logits(self._model, tokens)
            actual = logits.log_softmax(1)
            agreeing += int((actual.argmax(1) == expected.argmax(1)).sum())
            gaps = (expected - actual).masked_fill_(expected.isneginf(), 0)
            kl += float(gaps.mul_(expected.exp()).sum())
        return {KL: max(kl, 0.0) / reference.tokens, AGREEMENT: agreeing / reference.tokens}

    def kl_by_layer(self, before_pass: Callable[[], None]) -> dict[str, dict[str, float]]:
        """Estimate the KL that each layer adds in each of its formats, while the rest are float.

        A small change `d` of a layer's output adds a KL of about (g·d)² / 2. Here `g` is the
        gradient of the log-likelihood of tokens that are drawn from the model itself (the Fisher
        information). So one backward pass replaces a forward pass for every layer.
        """
        kl = {name: dict.fromkeys(layer.formats, 0.0) for name, layer in self.layers.items()}
        generator = torch.Generator().manual_seed(_SEED)
        for tokens in self._reference.batches:
            before_pass()
            with stage(_STAGE, _ADVICE):
                for (name, values, bias, output), gradient in self._gradients(tokens, generator):
                    layer = self.layers[name]
                    for number_format in layer.formats[1:]:
                        change = layer.run(number_format, values, bias) - output
                        added = (gradient * change).sum(-1).square().sum() / 2
                        kl[name][number_format] += float(added) / self._reference.tokens
        return kl

    def _gradients(self, tokens: Tensor, generator: torch.Generator) -> list[tuple[Any, Tensor]]:
        """Each call of a layer as (name, input, bias, output), with the gradient of its output."""
        calls = []

        def record(name: str, values: Tensor, bias: Any, in_float: Any) -> Tensor:
            output = in_float().requires_grad_()
            calls.append((name, values.detach(), bias, output))
            return output.clone()  # the model may go on to change its result in place

        with torch.enable_grad():
            with _ReplacingLayers(self.layers, record):
                logits = _logits(self._model, tokens)
            drawn = sample(logits.detach(), generator)[:, 0]
            loss = functional.cross_entropy(logits, drawn, reduction="sum")
        gradients = torch.autograd.grad(loss, [call[-1] for call in calls], allow_unused=True)
        return [(call, each) for call, each in zip(calls, gradients) if each is not None]


class _ReplacingLayers(TorchFunctionMode):
    """Inside the block, `replacement` computes each Linear and embedding that is one of `layers`.

    A module's hooks would not do: a mixture of experts calls `linear` with no module.
    """

    def __init__(self, layers: dict[str, Layer], replacement: Replacement) -> None:
        super().__init__()
        self._names = {id(layer.weight): name for name, layer in layers.items()}
        self._replacement = replacement

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        in_float = partial(function, *args, **(kwargs or {}))
        if function not in (functional.linear, functional.embedding):
            return in_float()
        given = dict(zip(("input", "weight", "bias"), args)) | (kwargs or {})
        name = self._names.get(id(given["weight"]))
        if name is None:
            return in_float()
        bias = given.get("bias") if function is functional.linear else None
        return self._replacement(name, given["input"], bias, in_float)


def _find_layers(model: torch.nn.Module, blueprint: Blueprint) -> dict[str, Layer]:
    """The weights that the exported graph reads in a Linear or an embedding, by their names."""
    program = blueprint.float_program
    layers: dict[str, Layer] = {}
    parameters = program.graph_signature.inputs_to_parameters
    group_size = blueprint.recipe.group_size
    for node in program.graph.nodes:
        if node.op != "call_function" or graph.op(node) not in ("linear", "embedding"):
            continue
        is_embedding = graph.op(node) == "embedding"
        name = parameters.get(node.args[0 if is_embedding else 1].name)
        if name is None:
            continue
        module, layer_id = blueprint.place_of(node)
        place = layer_id
        if isinstance(model.get_submodule(module), torch.nn.Linear | torch.nn.Embedding):
            # Export reads a tied weight under only one of its names, so use the module's own.
            name, place = f"{module}.weight", module
        if name not in layers:
            # A tied head gets a tensor object of its own, which tells it from the embedding.
            weight = _set_weight(model, name, model.get_parameter(name))
            size = embeddings.GROUP_SIZE if is_embedding else group_size
            layers[name] = Layer(weight, is_embedding, size)
        layer, provenance = layers[name], graph.provenance(node).name
        layer.calls.append(layer_id)
        layer.places.append(place)
        layer.is_kept_in_float |= blueprint.recipe.keeps(module, layer_id)
        if blueprint.uses_gptq and provenance in blueprint.corrected.linears:
            layer.round_with_gptq = partial(blueprint.corrected.round_in_groups, provenance)
    return layers


def _set_weight(model: torch.nn.Module, name: str, weight: Tensor) -> Tensor:
    """Replace a tensor and never write to it, since the user's model shares its memory."""
    path, _, attribute = name.rpartition(".")
    owner = model.get_submodule(path)
    if isinstance(getattr(owner, attribute), torch.nn.Parameter):
        weight = torch.nn.Parameter(weight.detach(), requires_grad=False)
    setattr(owner, attribute, weight)
    return weight
