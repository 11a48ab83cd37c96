"""A scenario of two methods that share state: `listen` to some chunks, then `answer` once."""

from contextlib import ExitStack

import etprof
from etprof.formats.folder import Folder
from etprof.lowering import build, recipes
from etprof.measure import sequence
from etprof.measure.phase import Phase
from etprof.model import export
from etprof.model.inputs import Batch
from etprof.workflows.setup.request import Request, start


def profile_dialogue(model, chunks, question, recipe=None):
    """The scenario's entry point. It returns a profile for each phase."""
    phases = [
        Phase("listening", "listen", [Batch((chunk,)) for chunk in chunks]),
        Phase("answering", "answer", [Batch((question,))]),
    ]
    with start(Request(runs=3), steps=3) as plan, ExitStack() as stack:
        blueprints = {}
        for phase in phases:
            opening = export.subject(model, phase.calls[0], method=phase.method)
            subject = stack.enter_context(opening)
            chosen, backend = recipes.resolve(recipe, None)
            blueprints[phase.method] = recipes.Blueprint(subject, chosen, backend, phase.calls)
        built = build.build_methods(blueprints, Folder())
        measured = sequence.measure(built, phases, plan).phases
    return {
        phase.name: etprof.Profile(each.measurement, each.artifacts)
        for phase, each in zip(phases, measured)
    }
