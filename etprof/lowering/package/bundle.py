"""Writes a .bpte, which is the program with test cases, and checks it as ExecuTorch does."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

from etprof.analysis import interface
from etprof.analysis.accuracy.tolerances import round_up
from etprof.devices import local
from etprof.devices.session import Runnable
from etprof.errors import EtprofError, stage
from etprof.lowering.package import cases as test_cases
from etprof.lowering.package.cases import Cases
from etprof.model.inputs.batch import to_numpy, to_tensor
from etprof.records.program import Method, Value

_STAGE = "Bundling the test cases"
_RTOL = 1e-4
_MARGIN = 2  # another processor has other kernels, and so other rounding errors

Outputs = list[list[Any]]  # the outputs of each test case


def write(runnable: Runnable, cases: Cases, etrecord: Path | None, path: Path) -> dict[str, Any]:
    """Write and check the file, and return its entry in contract.json."""
    method = runnable.program.methods[0]
    _check_can_bundle(runnable, method)
    from_model = _outputs_of_model(cases, etrecord, method)
    expected = from_model or cases.outputs
    if expected is None:
        cause = "this machine cannot run the program, and the model's outputs do not fit it"
        raise EtprofError(_STAGE, cause)
    with stage(_STAGE, ""):
        path.write_bytes(_serialize(runnable, cases, expected))
    atol = None
    if cases.outputs:
        atol = _choose_atol([pair for case in zip(expected, cases.outputs) for pair in zip(*case)])
        with local.start_runtime(1, *local.needs_of([method])) as runtime:
            request = "verify_bundle", str(path), method.name, len(expected), _RTOL, atol
            runtime.worker.call("ExecuTorch's check of the test cases", "", *request)
    magnitudes = [_magnitudes(wanted).max(initial=0) for case in expected for wanted in case]
    return {
        "file": path.name,
        "method": method.name,
        "cases": len(expected),
        "in_order": bool(interface.of(method).state),
        "expected_from": "pytorch" if from_model else "program",
        "rtol": None if atol is None else _RTOL,
        "atol": atol,
        "largest_expected": float(max(magnitudes, default=0)),
    }


def _check_can_bundle(runnable: Runnable, method: Method) -> None:
    if runnable.ptd:
        raise EtprofError(_STAGE, "a .bpte cannot hold the weights that are in a .ptd file")
    if any(value.shape is None for value in method.outputs):
        raise EtprofError(_STAGE, "a .bpte cannot hold an output that is not a tensor")
    if any(value.dtype in ("Null", "String") for value in method.inputs):
        raise EtprofError(_STAGE, "a .bpte cannot hold an input that is None or a string")


def _outputs_of_model(cases: Cases, etrecord: Path | None, method: Method) -> Outputs | None:
    """The PyTorch model's outputs, or None if it cannot be run or has other outputs."""
    results = None
    if etrecord:
        with suppress(EtprofError):
            results = test_cases.run_model(etrecord, cases.inputs, interface.of(method))
    if results is None:
        return None
    if cases.outputs is None:
        return results if _has_same_types(cases.inputs[0], results[0], method) else None
    if _shapes(results) != _shapes(cases.outputs):
        return None
    # ExecuTorch compares integers exactly, and a quantized program's may differ from the model's.
    return [
        [wanted if got.dtype.kind == "f" else got for wanted, got in zip(*case)]
        for case in zip(results, cases.outputs)
    ]


def _has_same_types(inputs: Sequence[Any], outputs: Sequence[Any], method: Method) -> bool:
    """Whether the program has floats where the model has. Some take quantized inputs instead."""
    values, stated = [*map(to_numpy, inputs), *outputs], [*method.inputs, *method.outputs]
    in_model = [isinstance(each, np.ndarray) and each.dtype.kind == "f" for each in values]
    return in_model == ["float" in each.dtype for each in stated]


def _shapes(outputs: Outputs) -> list[list[tuple[int, ...]]]:
    return [list(map(np.shape, case)) for case in outputs]


def _magnitudes(array: np.ndarray) -> np.ndarray:
    """The absolute values of a float array, without zeros, infinities and NaN."""
    if array.dtype.kind != "f":
        return np.zeros(0)
    return np.abs(array[np.isfinite(array) & (array != 0)].astype(float))


def _choose_atol(pairs: Sequence[tuple[np.ndarray, np.ndarray]]) -> float:
    """ExecuTorch takes one `atol` for all outputs, so it is the largest that any of them needs."""
    needed = 0.0
    for wanted, got in pairs:
        magnitudes = _magnitudes(wanted)
        if got.dtype.kind != "f":
            continue
        # The file holds the expected values in the program's dtype.
        wanted, got = wanted.astype(got.dtype).astype(float), got.astype(float)
        finite = np.isfinite(wanted) & np.isfinite(got)
        wanted, got = wanted[finite], got[finite]
        excess = np.abs(got - wanted) - _RTOL * np.minimum(np.abs(got), np.abs(wanted))
        # Even an exact output gets room for rounding, since it may be near zero.
        rounding = _RTOL * np.median(magnitudes) if magnitudes.size else 0
        needed = max(needed, _MARGIN * excess.max(initial=0), rounding)
    return round_up(float(needed))


def _serialize(runnable: Runnable, cases: Cases, expected: Outputs) -> bytes:
    """ExecuTorch's writer makes every tensor contiguous, and its runtime copies the raw memory.

    That would scramble a channels_last tensor. So the writer is given each tensor with its axes in
    memory order, and the true sizes and dim order are put back afterwards.
    """
    from executorch.devtools.bundled_program import config, core, serialize

    method, bundled = runnable.program.methods[0], []
    for inputs, outputs in zip(cases.inputs, expected):
        taken = list(map(_in_memory_order, inputs, method.inputs))
        given = list(map(_in_memory_order, outputs, method.outputs))
        bundled.append(config.MethodTestCase(taken, given))
    suites = [config.MethodTestSuite(method.name, bundled)]
    program = core.BundledProgram(None, suites, pte_file_path=str(runnable.pte))

    (suite,) = program.serialize_to_schema().method_test_suites  # `program` keeps this object
    for case in suite.test_cases:
        values = *case.inputs, *case.expected_outputs
        for value, stated in zip(values, (*method.inputs, *method.outputs)):
            if stated.shape is not None:
                value.val.sizes = [value.val.sizes[axis] for axis in np.argsort(stated.dim_order)]
                value.val.dim_order = list(stated.dim_order)
    return serialize.serialize_from_bundled_program_to_flatbuffer(program)


def _in_memory_order(given: Any, stated: Value) -> Any:
    if stated.shape is None:
        return given
    tensor = to_tensor(given) if isinstance(given, np.ndarray) else given
    tensor = tensor.detach().to(getattr(torch, stated.dtype)).permute(stated.dim_order)
    return tensor.clone(memory_format=torch.contiguous_format)
