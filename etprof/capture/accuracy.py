"""Runs the samples through the float model, the shipped program and the probe, one sample at a time."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from etprof.analysis.metrics import Metric, Noise, OutputMetrics
from etprof.capture.backends.backend import Runner
from etprof.capture.export import Subject
from etprof.capture.inputs import Batch, to_numpy
from etprof.capture.layer_errors import LayerErrors
from etprof.errors import EtprofError, stage
from etprof.records.measurement import Output

_ROUNDING_DB = (
    100  # two float programs that differ only in the order of a sum agree at least this well
)


class Outputs:
    """The error of every output, over any number of samples."""

    def __init__(self, metrics: Mapping[str, Metric]) -> None:
        self._metrics = metrics
        self._found: dict[str, tuple[OutputMetrics, np.ndarray]] = {}

    def add(
        self, expected: Sequence[tuple[str, Any]], actual: Sequence[Any], label: Any = None
    ) -> None:
        """A program that writes to its inputs returns them first, so outputs pair from the end."""
        advice = "pass as reference= the model that the program was exported from"
        if len(actual) < len(expected):  # some exports drop an output that is None
            expected = [(name, value) for name, value in expected if value is not None]
        if len(actual) < len(expected):
            cause = f"the reference has {len(expected)} outputs, and the program has {len(actual)}"
            raise EtprofError("Comparing the outputs", cause, advice)
        for (name, value), got in zip(expected, actual[len(actual) - len(expected) :]):
            if value is None or isinstance(value, str):
                continue
            reference, got = np.asarray(to_numpy(value)), np.asarray(got)
            if reference.shape != got.shape and not reference.size == got.size == 1:
                cause = f"output {name} is {list(reference.shape)} in the reference, and {list(got.shape)} as run"
                raise EtprofError("Comparing the outputs", cause, advice)
            sums, _ = self._found.setdefault(name, (OutputMetrics(self._metrics), got))
            with stage(
                "Computing the metrics",
                "give metrics= functions of (reference, actual) arrays that return a number",
            ):
                sums.add(
                    reference,
                    got.reshape(reference.shape),
                    None if label is None else np.asarray(to_numpy(label)),
                )

    def result(self) -> tuple[Output, ...]:
        return tuple(
            Output(name, got.shape, str(got.dtype), {k: float(v) for k, v in sums.result().items()})
            for name, (sums, got) in self._found.items()
        )


@dataclass
class Probe:
    runner: Runner
    errors: LayerErrors
    failure: str = ""  # why its tensors cannot be trusted
    agreement: Noise = field(
        default_factory=Noise
    )  # of its final outputs with the shipped program's


def run(
    subject: Subject, samples: Iterable[Batch], runner: Runner
) -> Iterator[tuple[Batch, list[Any]]]:
    """Each sample with the program's outputs for it."""
    for batch in samples:
        yield batch, _outputs(subject, runner, batch)


def _outputs(subject: Subject, runner: Runner, batch: Batch) -> list[Any]:
    if subject.stateful:
        runner.reset()
    return runner.run([to_numpy(leaf) for leaf in batch.flat()])


def measure(
    subject: Subject,
    shipped: Iterable[tuple[Batch, list[Any]]],
    probe: Probe | None,
    metrics: Mapping[str, Metric],
) -> tuple[Output, ...]:
    outputs = Outputs(metrics)
    for batch, actual in shipped:
        outputs.add(subject.outputs(batch), actual, batch.label)
        if probe and not probe.failure:
            try:
                with stage("Comparing the layers", ""):
                    _probe(subject, probe, batch, actual)
            except EtprofError as error:
                probe.failure = f"{error.stage.lower()} failed: {error.cause}"
    return outputs.result()


def _probe(subject: Subject, probe: Probe, batch: Batch, shipped: list[Any]) -> None:
    tapped = _outputs(subject, probe.runner, batch)
    for ours, theirs in zip(shipped, tapped):
        if isinstance(ours, np.ndarray):
            alone = Noise()
            alone.add(ours, theirs)
            probe.agreement.add(ours, theirs)
            if alone.sqnr_db < _ROUNDING_DB:
                probe.failure = f"the probe build's output differs from the shipped program's ({alone.sqnr_db:.0f} dB)"
                return
    probe.errors.add(batch, tapped)
