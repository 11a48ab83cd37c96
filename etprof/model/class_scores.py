"""Decides which outputs are class scores, since top-1 metrics make no sense for other outputs."""

import re
from collections.abc import Mapping
from contextlib import suppress

import numpy as np
from torch.fx import Node

from etprof.errors import EtprofError, stage
from etprof.model import graph
from etprof.model.export import Subject

# Maps each output that holds class scores to True if that is certain, or False if it is a guess.
Scores = dict[str, bool]

_NAMES = {"logits", "scores", "probs", "probabilities"}
_RESHAPING = {"view", "reshape", "flatten", "squeeze", "contiguous", "to", "dropout"}


class ClassScores:
    """Finds class score outputs. `given` is the user's `class_scores=`, which overrides guesses."""

    def __init__(
        self, given: bool | tuple[str, ...] | None = None, subject: Subject | None = None
    ) -> None:
        self._given, self._subject = given, subject

    def among(self, outputs: Mapping[str, np.ndarray], has_labels: bool) -> Scores:
        """Pick the class scores among the float model's outputs. Classes are on the last axis."""
        possible = [name for name, value in outputs.items() if _could_be_scores(value)]
        if self._given is not None:
            return dict.fromkeys(self._chosen(possible), True)

        batched = [name for name in possible if outputs[name].ndim > 1]
        found = {name: True for name in batched if _NAMES.intersection(_words(name))}
        rows = [name for name in batched if outputs[name].ndim == 2 and name not in found]
        last_calls = self._last_calls(list(outputs)) if rows else {}
        for name, node in last_calls.items():
            if name not in rows:
                continue
            if "softmax" in graph.op(node) or "classifier" in _words(graph.module_of(node)):
                found[name] = True
            # most classifiers end in a Linear, but so do some embeddings
            elif graph.op(node) == "linear":
                found[name] = has_labels
        if has_labels and not found:
            return dict.fromkeys(rows, True)
        return found

    def _chosen(self, possible: list[str]) -> list[str]:
        if self._given is False:
            return []
        chosen = list(self._given) if isinstance(self._given, tuple) else possible
        if chosen and set(chosen) <= set(possible):
            return chosen
        raise EtprofError(
            "Reading the arguments",
            f"class_scores is {self._given!r}, and the outputs that can be scores are {possible}",
            "name float outputs with one to three dimensions, and the classes on the last axis",
        )

    def _last_calls(self, names: list[str]) -> dict[str, Node]:
        """Map each output to the call that computed it. Empty if the model cannot be exported."""
        nodes: list[Node] = []
        if self._subject:
            with suppress(EtprofError), stage("Finding the outputs' layers", ""):
                returned = graph.user_outputs(self._subject.program)
                nodes = [node for node in returned if isinstance(node, Node)]
        if len(nodes) != len(names):
            return {}
        return {name: _before_reshaping(node) for name, node in zip(names, nodes)}


def _could_be_scores(output: np.ndarray) -> bool:
    return output.dtype.kind == "f" and 1 <= output.ndim <= 3 and output.shape[-1] > 1


def _words(name: str) -> list[str]:
    return re.split(r"[._]", name.lower())


def _before_reshaping(node: Node) -> Node:
    while graph.op(node) in _RESHAPING and node.all_input_nodes:
        node = node.all_input_nodes[0]
    return node
