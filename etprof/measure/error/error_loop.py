"""The stage that measures errors: samples go through the float model, the program and the probe.

If the probe fails, only the per-layer columns are lost.
"""

from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from etprof import devices
from etprof.devices.session import Runner, Session
from etprof.errors import EtprofError
from etprof.lowering.built_program import Built, Plan
from etprof.measure.error import debug_buffer
from etprof.measure.error.output_errors import Outputs
from etprof.measure.error.probe_runner import Probing
from etprof.model.class_scores import ClassScores
from etprof.model.inputs import Batch
from etprof.model.joined_outputs import Joins
from etprof.model.workload import Workload, arrays_of

Shipped = Iterable[tuple[Batch, list[Any]]]  # each sample, with the program's outputs for it


def add_errors(
    workload: Workload, built: Built, plan: Plan, shipped: Shipped | None = None
) -> Built:
    """By the best means that there is for this program. Without `shipped`, the program is run."""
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
        return built.with_notes(
            "The errors were measured on this machine. The model keeps state, which the device's "
            "runner cannot carry from one sample to the next."
        )
    with ExitStack() as stack:
        if shipped is None:
            try:
                runner = stack.enter_context(built.open_runner(plan))
            except EtprofError as error:
                if built.graphs:
                    raise
                return built.with_notes(
                    f"There are no error figures, because {error.cause}. etprof.inspect adds them "
                    "from a device's debug_buffer=."
                )
            shipped = _run_samples(workload, built, runner)
        if has_few_samples(workload, built):
            # Then the program can go before the probe takes memory.
            shipped = list(shipped)
            stack.close()

        outputs = Outputs(plan.metrics, subject.stateful, ClassScores(plan.class_scores, subject))
        joins = Joins(subject)
        can_probe = built.probed and (built.graphs or built.lowering)
        probing = Probing(subject, built, plan, stack) if can_probe else None
        for batch, actual in shipped:
            expected = subject.outputs(batch)
            outputs.add(expected, actual, batch.label, joins.places(batch, expected))
            if probing:
                probing.add(batch, actual)
    built = built.with_fields(outputs=outputs.result(), error_source=workload.source)
    if workload.is_blank:
        built = built.with_facts(inputs_blank=True)
    return probing.finish(built) if probing else built


def needs_this_machine(workload: Workload, plan: Plan) -> bool:
    """Whether the samples must run in order, and the device cannot do that."""
    return bool(workload.subject and workload.subject.stateful and not plan.connection.can_step)


def has_few_samples(workload: Workload, built: Built) -> bool:
    """Whether the program is to run on the default samples, whose outputs can all be kept."""
    return isinstance(workload.samples, list) and not built.artifacts.debug_buffer


def run_after_timing(workload: Workload, built: Built, session: Session) -> Shipped:
    """The few samples, on the program that is loaded already. It has just run the example."""
    example = workload.example
    if built.graphs and all(batch is example for batch in workload.samples):
        outputs = session.timed_outputs(built.runnable.call(arrays_of(example)))
        return [(batch, outputs) for batch in workload.samples]
    return list(_run_samples(workload, built, session))


def _run_samples(workload: Workload, built: Built, runner: Runner) -> Shipped:
    """One at a time."""
    for batch in workload.samples:
        if not batch.continues:
            runner.restart()
        yield batch, list(runner.advance(built.runnable.call(arrays_of(batch))))


def _run_bundled_cases(built: Built, plan: Plan) -> Built:
    outputs = Outputs(plan.metrics, class_scores=ClassScores(plan.class_scores))
    with built.open_runner(plan) as runner:
        results = runner.outputs([built.runnable.call(case.inputs) for case in built.cases])
    for case, actual in zip(built.cases, results):
        outputs.add([(str(number), value) for number, value in enumerate(case.expected)], actual)
    note = f"Errors are against the expected outputs of the {len(built.cases)} bundled test cases."
    return built.with_fields(outputs=outputs.result()).with_notes(note)
