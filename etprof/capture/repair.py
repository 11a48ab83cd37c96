"""Finds the layer that keeps a program from building or running, and a recipe that goes round it.

The error itself may name the layer. If not, layers are taken out of the delegate by halves.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property

from etprof.analysis import calls
from etprof.capture import build, culprit, graph, recipes
from etprof.capture.built import Built, Plan
from etprof.capture.culprit import Culprit
from etprof.capture.recipes import Blueprint
from etprof.capture.rewrites import UNSHARE, sharing
from etprof.capture.workload import arrays_of
from etprof.errors import EtprofError, Kind
from etprof.records.recipe import Recipe

# The failures that another recipe can avoid. A lost connection or a full disk is no layer's fault.
_CURABLE = (Kind.LOWERING, Kind.REFUSED, Kind.CRASHED)
_MOST_BUILDS, _MOST_SECONDS = 24, 300
_SAME_OP = 2  # after this many layers of one operator have failed, the rest are taken to


@dataclass(frozen=True)
class Failure:
    error: EtprofError
    culprit: Culprit

    @property
    def is_curable(self) -> bool:
        return self.error.kind in _CURABLE and not self.culprit.is_portable


@dataclass(frozen=True)
class Repair:
    layers: tuple[str, ...]  # at fault, in the order that they were found
    built: Built | None  # the program without those faults


def attempt(blueprint: Blueprint, plan: Plan) -> Built | Failure:
    """Build a program in a temporary folder, and run it once."""
    try:
        with build.make_folder(blueprint, None).discarded_on_failure() as folder:
            built = build.build(blueprint, folder)
    except EtprofError as error:
        _mark_lowering(error)
        return Failure(error, culprit.in_lowering(error, blueprint))
    return _try_running(built, blueprint, plan) or built


def _mark_lowering(error: EtprofError) -> None:
    if error.stage == "Lowering" and error.kind == Kind.OTHER:
        error.kind = Kind.LOWERING


def _try_running(built: Built, blueprint: Blueprint, plan: Plan) -> Failure | None:
    try:
        with built.open_runner(plan) as runner:
            runner.outputs([built.runnable.call(arrays_of(blueprint.subject.example))])
    except EtprofError as error:
        return Failure(error, culprit.in_program(error, built.measurement))
    return None


@contextmanager
def naming_layer(blueprint: Blueprint, plan: Plan) -> Iterator[None]:
    """Around a build: if lowering fails, the error gains the layer and a recipe that builds."""
    try:
        yield
    except EtprofError as error:
        _mark_lowering(error)
        if error.kind != Kind.LOWERING:
            raise
        failure = Failure(error, culprit.in_lowering(error, blueprint))
        raise explain(failure, mend(blueprint, failure, plan)) from error.__cause__


def explain_run(error: EtprofError, built: Built, plan: Plan) -> EtprofError:
    """An error from loading or running `built`, with its layer and a recipe if they are found."""
    if error.kind not in (Kind.REFUSED, Kind.CRASHED, Kind.MISSING_KERNEL):
        return error
    failure = Failure(error, culprit.in_program(error, built.measurement))
    blueprint = built.graphs.blueprint if built.graphs else None
    # If the example runs, it was another input that failed, and other builds would show nothing.
    if blueprint and failure.is_curable and _try_running(built, blueprint, plan):
        return explain(failure, mend(blueprint, failure, plan))
    return explain(failure, Repair((), None))


def explain(failure: Failure, repair: Repair) -> EtprofError:
    error = failure.error
    layer, *others = repair.layers or [failure.culprit.layer]
    if not layer:
        return error
    cause, advice, recipe = f"at the layer {layer}: {error.cause}", error.advice, None
    if repair.built:
        recipe = repair.built.artifacts.recipe
        assert recipe
        advice = f"recipe={recipe.code}, which builds and runs"
        if others:
            advice += f". It also goes round the same step's failure at {', '.join(others[:4])}"
            advice += f" and {len(others) - 4} more" if others[4:] else ""
    elif failure.culprit.is_portable and error.kind == Kind.LOWERING:
        advice = "write that layer with other operators, since ExecuTorch has no kernel for it"
    explained = EtprofError(
        error.stage, cause, advice, layer, recipe, kind=error.kind, operator=error.operator
    )
    explained.__cause__ = error.__cause__
    return explained


def mend(blueprint: Blueprint, failure: Failure, plan: Plan) -> Repair:
    return _Mending(blueprint, plan).run(failure)


class _Mending:
    def __init__(self, blueprint: Blueprint, plan: Plan) -> None:
        self._blueprint, self._plan = blueprint, plan
        self._calls = {call.id: call for call in calls.calls_of(blueprint.source.nodes)}
        self._builds, self._end = 0, time.monotonic() + _MOST_SECONDS

    def run(self, failure: Failure) -> Repair:
        recipe, found = self._blueprint.recipe, []
        result: Built | Failure | None = failure
        while isinstance(result, Failure) and result.is_curable and self._fields():
            layer = result.culprit.layer or self._bisect(recipe)
            if not layer:
                break
            if layer not in found:
                found.append(layer)
            milder, recipe = recipe, self._next_recipe(recipe, layer, found)
            if recipe == milder:
                break
            result = self._attempt(recipe)
        return Repair(tuple(found), result if isinstance(result, Built) else None)

    def _next_recipe(self, recipe: Recipe, layer: str, found: list[str]) -> Recipe:
        """With the mildest way round `layer` that it lacks; or as it is, if it has them all."""
        fields = self._fields()
        if "keep_float" in fields and layer in self._sharing and UNSHARE not in recipe.rewrites:
            return recipe.adding(rewrites=UNSHARE)
        for field in fields:
            if layer not in getattr(recipe, field):
                return recipe.adding(**{field: self._with_its_like(layer, found)})
        return recipe

    @cached_property
    def _sharing(self) -> set[str]:
        """The layers whose weights another call reads too."""
        nodes = sharing.find(self._blueprint.subject.program.module(check_guards=False).graph)
        return {self._blueprint.layer_ids.get(graph.provenance(node).name, "") for node in nodes}

    def _fields(self) -> list[str]:
        """The lists of a recipe that can take a layer out of harm's way on this backend."""
        blueprint = self._blueprint
        try:
            leaving_out = replace(blueprint, recipe=blueprint.recipe.adding(keep_portable=""))
            if not leaving_out.partitioners():
                return []
        except EtprofError:
            return []
        if blueprint.recipe.base == "fp32" or recipes.pt2e.is_done(blueprint):
            return ["keep_portable"]
        return ["keep_float", "keep_portable"]

    def _with_its_like(self, layer: str, found: list[str]) -> list[str]:
        """Mending one layer a build is too slow for a deep model. Matrix layers are worth it."""
        call = self._calls[layer]
        if call.macs > 0 or sum(self._calls[each].op == call.op for each in found) <= _SAME_OP:
            return [layer]
        return [other.id for other in self._calls.values() if other.op == call.op]

    def _bisect(self, recipe: Recipe) -> str:
        """The first layer that the program fails with, when all after it are taken out."""
        layers = [call.id for call in self._calls.values() if not call.constant]

        def attempt_with(count: int) -> Built | Failure | None:
            return self._attempt(recipe.adding(**dict.fromkeys(self._fields(), layers[count:])))

        if not layers or not isinstance(attempt_with(0), Built):
            return ""
        working, failing = 0, len(layers)
        while failing - working > 1:
            middle = (working + failing) // 2
            result = attempt_with(middle)
            if result is None:
                return ""
            if isinstance(result, Built):
                working = middle
            else:
                failing = middle
        return layers[working]

    def _attempt(self, recipe: Recipe) -> Built | Failure | None:
        """None once the search has had its share of builds or of time."""
        self._builds += 1
        if self._builds > _MOST_BUILDS or time.monotonic() > self._end:
            return None
        self._plan.progress("Looking for the layer at fault")
        return attempt(replace(self._blueprint, recipe=recipe), self._plan)
