"""The error of the final result, which may hold anything and may change its shape."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Number
from statistics import fmean
from typing import Any

import numpy as np
import torch

from etprof.analysis.accuracy.metrics import Metric
from etprof.errors import cause_of
from etprof.measure.error.output_errors import Outputs
from etprof.model.inputs import to_numpy
from etprof.records.measurement import Output
from etprof.records.pipeline import SHAPE_CHANGES, TEXT_CHANGES
from etprof.scenarios.pipeline import structure
from etprof.upstream import private

Result = dict[str, np.ndarray]  # each array, number or text in one result, by its path
_Pairs = Sequence[tuple[np.ndarray, np.ndarray]]  # (reference, actual), for each batch


def read_result(value: Any) -> Result:
    value = private.pytree.tree_map(_as_one_array, value, is_leaf=_is_list_of_scalars)
    try:
        flat = structure.flatten(value)
    except (RecursionError, ValueError):
        return {}
    found = {}
    for name, leaf in zip(flat.names, flat.leaves):
        if isinstance(leaf, torch.Tensor | np.ndarray | Number | str):
            array = np.array(to_numpy(leaf))
            if np.iscomplexobj(array):
                array = np.stack([array.real, array.imag], -1)
            if array.dtype.kind in "biufU":
                found[name] = array
    return found


def _is_list_of_scalars(value: Any) -> bool:
    """A list such as a sequence of token ids is one output, whose length may change."""
    if type(value) is not list:
        return False
    return any(all(isinstance(item, kind) for item in value) for kind in (Number, str))


def _as_one_array(value: Any) -> Any:
    return np.array(value) if _is_list_of_scalars(value) else value


def are_equal(one: Result, other: Result) -> bool:
    """Whether two runs in PyTorch agree, apart from the rounding that threads can change."""
    if one.keys() != other.keys():
        return False
    for name, array in one.items():
        if array.dtype.kind == "f" and array.shape == other[name].shape:
            if not np.allclose(array, other[name], rtol=1e-4, atol=1e-6, equal_nan=True):
                return False
        elif not np.array_equal(array, other[name]):
            return False
    return True


def compare(
    expected: Sequence[Result], actual: Sequence[Result], metrics: Mapping[str, Metric]
) -> tuple[tuple[Output, ...], list[str]]:
    """Each output's errors over all batches, and a note on each metric that failed."""
    outputs = []
    failures: dict[str, str] = {}
    for name in dict.fromkeys(name for result in (*expected, *actual) for name in result):
        pairs = [
            _pair(reference.get(name), got.get(name))
            for reference, got in zip(expected, actual)
            if name in reference or name in got
        ]
        output, scores = _errors_of(name, pairs), {}
        for title, metric in metrics.items():
            try:
                # A metric may write to its arguments, so it gets copies.
                scores[title] = fmean(float(metric(*map(np.copy, pair))) for pair in pairs)
            except Exception as error:  # a metric for boxes need not work on their labels
                scores[title] = math.nan
                cause = cause_of(error).splitlines()[0]
                failures.setdefault(title, f"The metric {title!r} failed on {name!r}: {cause}")
        outputs.append(replace(output, metrics=output.metrics | scores))
    return tuple(outputs), list(failures.values())


def _pair(reference: Any, actual: Any) -> tuple[np.ndarray, np.ndarray]:
    """An output that only one side has counts as having no rows on the other."""
    present = actual if reference is None else reference
    empty = np.zeros((0, *present.shape[1:]), present.dtype)
    return (empty if reference is None else reference, empty if actual is None else actual)


def _errors_of(name: str, pairs: _Pairs) -> Output:
    """There is no SQNR if a batch changed shape, since the other batches alone would look good."""
    first = pairs[0][1]
    facts = {"sqnr_db": math.nan, "samples": float(len(pairs))}
    if any(array.dtype.kind == "U" for pair in pairs for array in pair):
        changes = sum(reference.tolist() != got.tolist() for reference, got in pairs)
        return Output(name, first.shape, "str", facts | {TEXT_CHANGES: float(changes)})
    if changes := sum(reference.shape != got.shape for reference, got in pairs):
        return Output(name, first.shape, str(first.dtype), facts | {SHAPE_CHANGES: float(changes)})
    errors = Outputs({})
    for reference, got in pairs:
        errors.add([(name, reference)], [got])
    (output,) = errors.result()
    return replace(output, metrics=output.metrics | {SHAPE_CHANGES: 0.0})
