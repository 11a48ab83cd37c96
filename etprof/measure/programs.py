"""Measures the plain profile of one or more builds of a model.

Their timed runs are interleaved. Their errors are then measured one build at a time.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

from etprof.devices.environment import describe_environment
from etprof.errors import EtprofError, Kind
from etprof.lowering import interface, runs_locally
from etprof.lowering.built_program import Built, Plan
from etprof.lowering.etrecord_file import add_etrecord_during
from etprof.measure.error import error_loop
from etprof.measure.time import timing_loop
from etprof.measure.time.runtime_timing import RuntimeSide
from etprof.measure.time.timing_loop import Baseline
from etprof.model.inputs import Data
from etprof.model.workload import Workload
from etprof.records.measurement import NO_ERRORS


def measure(
    workload: Workload, builds: Mapping[str, Built], plan: Plan, baselines: Sequence[Baseline] = ()
) -> dict[str, Built | EtprofError]:
    """For each build, its complete measurement or the error that prevented it."""
    _refuse_unused_device(builds, plan)
    builds = {name: runs_locally.check_host(built, plan) for name, built in builds.items()}
    known_outputs: dict[str, error_loop.ProgramOutputs] = {}

    def run_samples(name: str, side: RuntimeSide) -> None:
        if _has_errors(builds[name]):
            return
        if error_loop.can_run_after_timing(workload, builds[name], plan):
            known_outputs[name] = error_loop.run_after_timing(workload, builds[name], side.session)

    results = timing_loop.add_times(workload, builds, plan, baselines, run_samples)
    # The timed programs are unloaded by now, so their weights and a probe's do not add up.
    for name, built in results.items():
        if isinstance(built, Built):
            try:
                if plan.errors and built.can_run and not _has_errors(built):
                    known = known_outputs.pop(name, None)
                    step = partial(_add_errors, workload, plan=plan, known=known)
                    built = add_etrecord_during(step, built)
                results[name] = add_notes(built, workload, plan)
            except EtprofError as error:
                results[name] = error
    return results


def _has_errors(built: Built) -> bool:
    """A search has measured its candidates' outputs already, and wants no more of most of them."""
    return bool(built.measurement.outputs) and not built.probed


def _add_errors(
    workload: Workload, built: Built, plan: Plan, known: error_loop.ProgramOutputs | None
) -> Built:
    """If a backend's simulator fails, keep the program's sizes and estimates."""
    try:
        return error_loop.add_errors(workload, built, plan, known)
    except EtprofError as error:
        if error.kind != Kind.SIMULATOR:
            raise
        return replace(built, can_run=False).with_notes(
            "There are no error figures, and nothing has shown that the program runs. "
            f"{error.stage} failed: {error.cause.rstrip('.')}."
        )


def _refuse_unused_device(builds: Mapping[str, Built], plan: Plan) -> None:
    are_simulated = all(built.is_simulated for built in builds.values())
    if plan.connection.address and are_simulated:
        raise EtprofError(
            "Choosing the device",
            "this backend's programs are simulated here, and not run on a device",
            "leave device= out, and pass a board's dump to with_etdump",
        )


def add_notes(built: Built, workload: Workload, plan: Plan) -> Built:
    # A variant with another memory layout is exported separately, and has its own notes.
    subjects = [built.graphs.blueprint.subject] if built.graphs else []
    if workload.subject and (not built.graphs or built.graphs.blueprint.reference):
        subjects.append(workload.subject)
    notes = [note for subject in subjects for note in subject.notes]
    if workload.subject and workload.subject.is_graph:
        notes.append(
            "PyTorch's times are those of the exported graph. "
            "Pass the nn.Module to time the model itself."
        )
    notes += built.measurement.notes
    if not plan.errors:
        notes.append(NO_ERRORS)
    elif built.can_run:
        notes += workload.notes
    ran_on_device = plan.connection.address and not (
        built.is_simulated or built.artifacts.debug_buffer
    )
    if ran_on_device and built.measurement.outputs and not built.measurement.device:
        notes.append(f"Errors were measured on {plan.connection.address}.")
    for data in (workload.calibration, workload.samples):
        if isinstance(data, Data):
            notes += data.notes
    if isinstance(workload.samples, Data) and workload.samples.dropped:
        notes.append(
            f"{workload.samples.dropped} sample rows did not fill a batch, and were left out."
        )
    if built.graphs and built.measurement.method:
        changes = interface.describe_changes(
            built.graphs.blueprint.subject, built.measurement.method
        )
        built = built.with_fields(interface_changes=changes)
    built = built.with_fields(input_shapes=tuple(workload.example.shapes()))
    environment = describe_environment(plan.threads) | built.measurement.environment
    return built.with_fields(notes=tuple(dict.fromkeys(notes)), environment=environment)
