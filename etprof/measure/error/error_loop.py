"""The one error loop. Each sample goes through the program, the float model and the probe.

The probe is a second build of the program that also returns each layer's tensor. If it fails, only
the per-layer columns are lost.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from etprof import devices
from etprof.devices.session import Runner, Session
from etprof.errors import EtprofError
from etprof.lowering.built_program import Built, Plan
from etprof.lowering.corrections import GPTQ
from etprof.measure.error import debug_buffer
from etprof.measure.error.output_errors import Named, Outputs
from etprof.measure.error.probe_runner import Probe
from etprof.measure.phase import Phase
from etprof.model.class_scores import ClassScores
from etprof.model.export import Subject
from etprof.model.inputs import Batch
from etprof.model.joined_outputs import Joins
from etprof.model.workload import Workload, arrays_of
from etprof.records.measurement import SAMPLES

MEASURED_HERE = (
    "The errors were measured on this machine. The model keeps state, which the device's "
    "runner cannot carry from one sample to the next."
)

# For each sample: the number of its phase, the sample, and the program's outputs for it.
ProgramOutputs = Iterable[tuple[int, Batch, list[Any]]]


def compare_phases(
    phases: Sequence[Phase],
    parts: Sequence[Built],
    subjects: Sequence[Subject],
    program_outputs: ProgramOutputs,
    plan: Plan,
    with_outputs: bool = True,
) -> list[Built]:
    """Add the errors to `parts`. Each phase has one part, and one subject as its float model."""
    outputs = [
        Outputs(plan.metrics, each.stateful, ClassScores(plan.class_scores, each))
        for each in subjects
    ]
    joins = [Joins(subject) for subject in subjects]
    reference = _FloatSequence()
    can_probe = all(part.probed and (part.graphs or part.lowering) for part in parts)
    with ExitStack() as stack:
        probe = Probe(phases, parts, subjects, plan, stack) if can_probe else None
        for number, batch, actual in program_outputs:
            if with_outputs:
                expected = reference.outputs(subjects[number], batch)
                places = joins[number].places(batch, expected)
                outputs[number].add(expected, actual, batch.label, places)
            if probe:
                probe.add(number, batch, actual)
    parts = [part.with_fields(outputs=each.result()) for part, each in zip(parts, outputs)]
    return [probe.finish(number, part) for number, part in enumerate(parts)] if probe else parts


class _FloatSequence:
    """Runs the float model's methods so that each sees the state that the others left."""

    def __init__(self) -> None:
        self._called: list[Subject] = []  # since the sequence began, with the most recent last

    def outputs(self, subject: Subject, batch: Batch) -> Named:
        if not batch.continues:
            self._called = []
        try:
            for earlier in self._called:
                earlier.resume()
            return subject.outputs(replace(batch, continues=False))
        finally:
            for earlier in self._called:
                earlier.reset()
            self._called = [each for each in self._called if each is not subject] + [subject]


def run_samples(
    phases: Sequence[Phase], built: Built, runner: Runner
) -> Iterator[tuple[int, Batch, list[Any]]]:
    """Run one sample at a time, so that a large data set never has to fit in memory."""
    for number, phase in enumerate(phases):
        runnable = built.for_method(phase.method).runnable
        for batch in phase.error_calls:
            if not batch.continues:
                runner.restart()
            yield number, batch, list(runner.advance(runnable.call(arrays_of(batch))))


def add_errors(
    workload: Workload, built: Built, plan: Plan, known: ProgramOutputs | None = None
) -> Built:
    """The errors of a plain profile, from the best source that this program has.

    `known` are the program's outputs, if the samples have been run on it already.
    """
    subject = workload.subject
    if subject is None:
        return _run_bundled_cases(built, plan) if built.cases else built
    if built.artifacts.debug_buffer:
        return debug_buffer.add_errors(subject, built, plan)
    if not built.artifacts.pte:
        return built.with_notes(
            "Pass pte= to run the program here, or debug_buffer=, to add the errors."
        )
    plan.progress("Measuring errors")
    if needs_this_machine(workload, plan):
        with devices.connect(None) as here:
            built = add_errors(workload, built, replace(plan, connection=here))
        return built.with_notes(MEASURED_HERE)
    phases = _one_phase(workload)
    with ExitStack() as stack:
        if known is None:
            try:
                runner = stack.enter_context(built.open_runner(plan))
            except EtprofError as error:
                if built.graphs:
                    raise
                return built.with_notes(
                    f"There are no error figures, because {error.cause}. etprof.inspect adds them "
                    "from a device's debug_buffer=."
                )
            known = run_samples(phases, built, runner)
        if has_few_samples(workload, built):
            # Keep the outputs and unload the program, before the probe needs the memory.
            known = list(known)
            stack.close()
        (built,) = compare_phases(phases, [built], [subject], known, plan)
    if workload.is_blank:
        built = built.with_facts(inputs_blank=True)
    if GPTQ in built.measurement.recipe.corrections and workload.source != SAMPLES:
        built = built.with_notes(
            "gptq fitted the weights to the data that the errors were measured on, so other inputs "
            "will have larger errors. Pass samples= with other data."
        )
    return built.with_fields(error_source=workload.source)


def _one_phase(workload: Workload) -> list[Phase]:
    return [Phase("", "", [workload.example], workload.samples)]


def needs_this_machine(workload: Workload, plan: Plan) -> bool:
    """Whether state must last from one sample to the next, and the device cannot keep it."""
    return bool(workload.subject and workload.subject.stateful and not plan.connection.can_step)


def has_few_samples(workload: Workload, built: Built) -> bool:
    """Whether the samples are the default ones, which are few enough to keep all their outputs."""
    return isinstance(workload.samples, list) and not built.artifacts.debug_buffer


def run_after_timing(workload: Workload, built: Built, session: Session) -> ProgramOutputs:
    """Run the samples on the program that was just timed, which saves loading it again."""
    example = workload.example
    if built.graphs and all(batch is example for batch in workload.samples):
        outputs = session.timed_outputs(built.runnable.call(arrays_of(example)))
        return [(0, batch, outputs) for batch in workload.samples]
    return list(run_samples(_one_phase(workload), built, session))


def _run_bundled_cases(built: Built, plan: Plan) -> Built:
    outputs = Outputs(plan.metrics, class_scores=ClassScores(plan.class_scores))
    with built.open_runner(plan) as runner:
        results = runner.outputs([built.runnable.call(case.inputs) for case in built.cases])
    for case, actual in zip(built.cases, results):
        outputs.add([(str(number), value) for number, value in enumerate(case.expected)], actual)
    note = f"Errors are against the expected outputs of the {len(built.cases)} bundled test cases."
    return built.with_fields(outputs=outputs.result()).with_notes(note)


def can_run_after_timing(workload: Workload, built: Built, plan: Plan) -> bool:
    """Whether the session that timed a program can also run the samples for its errors."""
    if not plan.errors or needs_this_machine(workload, plan):
        return False
    return has_few_samples(workload, built)
