"""Searches by simulation, and confirms on the runtime."""

import itertools
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import replace

from etprof.analysis import calls
from etprof.analysis.search import Search
from etprof.capture import accuracy, recipes
from etprof.capture.export import Subject
from etprof.capture.inputs import Batch, Data
from etprof.capture.simulation import Simulation
from etprof.errors import EtprofError, stage
from etprof.formats.folder import Folder
from etprof.records.measurement import Trial
from etprof.results.profile import Profile
from etprof.workflows import from_model, measure
from etprof.workflows.target import Target

_SEARCH_SAMPLES = 8
_ATTEMPTS = 4  # builds, the last of which keeps everything in float
_MARGIN_DB = 1  # between the simulation on one set of samples and the runtime on another

Kept = tuple[str, ...]


def run(model: object, request: from_model.Request, target_db: float | None) -> Profile:
    recipe, backend = request.resolved(request.recipe)
    request.progress("Exporting")
    with ExitStack() as stack:
        subject = stack.enter_context(from_model.subject_of(model, request, recipe))
        settings = request.settings(subject.example)
        calibration, searched = _split(subject, request, settings)
        blueprint = recipes.Blueprint(subject, recipe, backend, calibration)
        if recipes.quantizer_of(blueprint) is None:
            advice = "recipe='int8', 'int8-per-tensor', 'int8-dynamic' or a PT2E Quantizer"
            raise EtprofError(
                "Tuning", f"the recipe {recipe.base} has no quantizer to switch off", advice
            )
        request.progress("Simulating")
        with stage(
            "Simulating quantization", "etprof.profile, to see whether the recipe works at all"
        ):
            simulation = Simulation(blueprint, searched)
            search = Search(simulation.modules, calls.calls_of(subject.nodes), simulation.sqnr_db)
            sensitivity = search.sensitivity()

        built: dict[Kept, Target] = {}

        def build(kept: Kept, out: bool = False) -> Target:
            changed = replace(recipe, keep_float=recipe.keep_float + kept)
            folder = from_model.folder_for(subject, request, changed) if out else Folder()
            stack.enter_context(folder.discarded_on_failure())
            built[kept] = from_model.build(
                subject, request, replace(blueprint, recipe=changed), folder
            )
            return built[kept]

        steps = [search.everything()]
        chosen: Kept = ()
        if target_db is None:
            build(chosen, out=True)
        else:
            aim, reached = target_db + _MARGIN_DB * (steps[0].simulated_sqnr_db < target_db), {}
            for attempt in range(_ATTEMPTS):
                steps += search.cheapest(aim if attempt < _ATTEMPTS - 1 else float("inf"))
                kept = steps[-1].keep_float
                if kept in reached:
                    break
                reached[kept] = _confirm(subject, build(kept), settings)
                if reached[kept] >= target_db:
                    break
                aim = (
                    max(aim, steps[-1].simulated_sqnr_db)
                    + max(target_db - reached[kept], 0)
                    + _MARGIN_DB
                )
            chosen = max(reached, key=lambda each: (reached[each] >= target_db, reached[each]))
            if request.out is not None:
                build(chosen, out=True)
            if () not in built:  # the starting point, to show what was traded
                build(())
        for kept, target in built.items():
            target.probed = kept == chosen
        results = measure.measure(
            subject, {repr(kept): target for kept, target in built.items()}, settings
        )

    profile = measure.only({"": results[repr(chosen)]})
    trials = tuple(
        _measured(step, results.get(repr(step.keep_float)), chosen) for step in dict.fromkeys(steps)
    )
    measurement = replace(profile.measurement, sensitivity=sensitivity)
    if target_db is not None:
        sqnr, notes = profile.summary["sqnr_db"], list(measurement.notes)
        if not sqnr >= target_db:
            notes.insert(
                0,
                f"The target of {target_db:g} dB was not met. This is the best found, at {sqnr:.1f} dB.",
            )
        facts = measurement.facts | {
            "target_met": bool(sqnr >= target_db),
            "min_sqnr_db": float(target_db),
        }
        measurement = replace(measurement, trials=trials, facts=facts, notes=tuple(notes))
    return Profile(measurement, profile.artifacts)


def _split(
    subject: Subject, request: from_model.Request, settings: measure.Settings
) -> tuple[Iterable[Batch], list[Batch]]:
    """The calibration data and the batches to search on. Those to confirm on become `settings.samples`."""
    given = {
        "calibration": request.calibration,
        "samples": None if request.samples is request.calibration else request.samples,
    }
    data: dict[str, Data] = {
        name: subject.data(name, source) for name, source in given.items() if source is not None
    }
    for each in data.values():
        each.make_repeatable()
    calibration: Iterable[Batch] = data.get("calibration") or [subject.example]
    pool = [
        batch.copy()
        for batch in itertools.islice(next(iter(data.values()), calibration), 2 * _SEARCH_SAMPLES)
    ]
    if len(data) == 2:
        searched, settings.samples = pool[:_SEARCH_SAMPLES], data["samples"]
        note = f"The search used {len(searched)} calibration batches, and did not see the samples."
    elif len(pool) > 1:
        searched, settings.samples = pool[::2], pool[1::2]
        note = f"The search used {len(searched)} batches, and did not see the {len(pool) // 2} that errors are from."
    else:
        searched = settings.samples = pool
        note = "With one batch, errors were measured on the batch that the search used. Pass more as calibration=."
    settings.notes.append(note)
    return calibration, searched


def _confirm(subject: Subject, target: Target, settings: measure.Settings) -> float:
    with target.runner(settings.threads) as runner:
        outputs = accuracy.measure(
            subject, accuracy.run(subject, settings.samples, runner), None, {}
        )
    return min((output.metrics["sqnr_db"] for output in outputs), default=float("inf"))


def _measured(step: Trial, result: Profile | EtprofError | None, chosen: Kept) -> Trial:
    if not isinstance(result, Profile):
        return step
    return replace(
        step,
        sqnr_db=result.summary["sqnr_db"],
        et_ms=result.summary["et_ms"],
        chosen=step.keep_float == chosen,
    )
