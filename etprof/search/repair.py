"""Finds the layer that keeps a program from building or running, and a recipe that works around it.

The error itself may point at a layer, which is then checked with a build. If it points at none, or
at the wrong one, layers are taken out of the delegate by bisection.
"""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property

from etprof.analysis.attribution import calls
from etprof.errors import EtprofError, Kind
from etprof.lowering import build, runs_locally
from etprof.lowering.built_program import Built, Plan
from etprof.lowering.recipes import Blueprint
from etprof.lowering.rewrites import sharing
from etprof.model import graph
from etprof.model.workload import arrays_of, wants_channels_last
from etprof.records.recipe import UNSHARE, Recipe
from etprof.search import culprit
from etprof.search.benchmark import benchmark
from etprof.search.culprit import Culprit

# The failures that another recipe can avoid. A lost connection or a full disk is no layer's fault.
AVOIDABLE = (Kind.LOWERING, Kind.REFUSED, Kind.CRASHED)
_MOST_BUILDS, _MOST_SECONDS = 32, 300
# Once this many layers with the same operator have failed, assume that the others fail too.
_SAME_OP = 2


@dataclass(frozen=True)
class Failure:
    error: EtprofError
    culprit: Culprit

    @property
    def is_avoidable(self) -> bool:
        return self.error.kind in AVOIDABLE and not self.culprit.is_portable


@dataclass(frozen=True)
class Repair:
    layers: tuple[str, ...]  # the failing layers, in the order that they were found
    built: Built | None  # a program that works around them, if one was found
    drops_channels_last: bool = False  # `built` avoids them by taking contiguous inputs


def attempt(blueprint: Blueprint, plan: Plan, must_run: bool = True) -> Built | Failure:
    """Build a program in a temporary folder, and run it once.

    If `must_run` is false, a program that builds but cannot run on this machine counts as a
    success.
    """
    try:
        with build.make_folder(blueprint, None).discarded_on_failure() as folder:
            built = build.build_program(blueprint, folder)
    except EtprofError as error:
        return Failure(error, culprit.in_lowering(error, blueprint))
    if not must_run:
        built = runs_locally.check_host(built, plan)
    failure = _try_running(built, blueprint, plan) if built.can_run else None
    if failure and failure.error.kind == Kind.SIMULATOR and not must_run:
        return replace(built, can_run=False)
    return failure or built


def run_example(built: Built, blueprint: Blueprint, plan: Plan) -> None:
    """Run the program once, so that it raises if it cannot load or run."""
    with built.open_runner(plan) as runner:
        runner.outputs([built.runnable.call(arrays_of(blueprint.subject.example))])


def _try_running(built: Built, blueprint: Blueprint, plan: Plan) -> Failure | None:
    try:
        run_example(built, blueprint, plan)
    except EtprofError as error:
        return Failure(error, culprit.in_program(error, built.measurement))
    return None


@contextmanager
def naming_layer(blueprint: Blueprint, plan: Plan) -> Iterator[None]:
    """If lowering fails in the block, add the failing layer and a working recipe to the error."""
    try:
        yield
    except EtprofError as error:
        if error.kind != Kind.LOWERING:
            raise
        failure = Failure(error, culprit.in_lowering(error, blueprint))
        raise explain(failure, _best_repair(blueprint, failure, plan)) from error.__cause__


def explain_run(error: EtprofError, built: Built, plan: Plan) -> EtprofError:
    """Add the failing layer and a working recipe, if found, to an error from running `built`."""
    if error.kind not in (Kind.REFUSED, Kind.CRASHED, Kind.MISSING_KERNEL):
        return error
    failure = Failure(error, culprit.in_program(error, built.measurement))
    blueprint = built.graphs.blueprint if built.graphs else None
    # If the example runs, it was another input that failed, and other builds would show nothing.
    if blueprint and failure.is_avoidable and _try_running(built, blueprint, plan):
        return explain(failure, _best_repair(blueprint, failure, plan))
    return explain(failure, Repair((), None))


def explain(failure: Failure, repair: Repair) -> EtprofError:
    error = failure.error
    layer = repair.layers[0] if repair.layers else failure.culprit.layer
    if not layer and not repair.built:
        return error
    cause = f"at the layer {layer}: {error.cause}" if layer else error.cause
    advice, recipe = error.advice, None
    if repair.built:
        recipe = repair.built.artifacts.recipe
        advice = _advise(repair)
    elif failure.culprit.is_portable and error.kind == Kind.LOWERING:
        advice = "write that layer with other operators, since ExecuTorch has no kernel for it"
    explained = EtprofError(
        error.stage, cause, advice, layer, recipe, kind=error.kind, operator=error.operator
    )
    explained.__cause__ = error.__cause__
    return explained


def _advise(repair: Repair) -> str:
    assert repair.built and repair.built.artifacts.recipe
    outcome = "builds and runs" if repair.built.can_run else "builds (it could not be run here)"
    advice = f"recipe={repair.built.artifacts.recipe.code}, which {outcome}"
    if repair.drops_channels_last:
        return f"{advice}. The failure comes with channels_last, so this takes contiguous inputs"
    if others := repair.layers[1:]:
        advice += f". It also works around failures at {', '.join(others[:4])}"
        if others[4:]:
            advice += f" and {len(others) - 4} more"
    return advice


def work_around(blueprint: Blueprint, failure: Failure, plan: Plan) -> Repair:
    """Search for a recipe that works around the failing layers, keeping the same input layout."""
    return _WorkaroundSearch(blueprint, plan).run(failure)


def _best_repair(blueprint: Blueprint, failure: Failure, plan: Plan) -> Repair:
    """Work around the failing layers, or drop channels_last if that also works and is faster."""
    repair = work_around(blueprint, failure, plan)
    is_needed = blueprint.backend.default_options.get("channels_last")
    if is_needed or not (failure.is_avoidable and wants_channels_last(blueprint.recipe)):
        return repair
    contiguous = _attempt_contiguous(blueprint, plan)
    if not contiguous or (repair.built and _is_faster(repair.built, contiguous, blueprint, plan)):
        return repair
    return Repair(repair.layers, contiguous, drops_channels_last=True)


def _attempt_contiguous(blueprint: Blueprint, plan: Plan) -> Built | None:
    options = dict(blueprint.recipe.options)
    del options["channels_last"]
    recipe = replace(blueprint.recipe, options=options)
    subject = replace(blueprint.subject, channels_last=False, notes=[])
    result = attempt(replace(blueprint, subject=subject, recipe=recipe), plan, must_run=False)
    return result if isinstance(result, Built) else None


def _is_faster(first: Built, second: Built, blueprint: Blueprint, plan: Plan) -> bool:
    """Return whether `first` runs faster than `second`, or False if they cannot be timed."""
    if any(built.is_simulated or not built.can_run for built in (first, second)):
        return False
    try:
        return benchmark(second, first, blueprint.subject.example, plan).speedup > 1
    except EtprofError:  # such as a runner that reports no times
        return False


@dataclass(frozen=True)
class _Change:
    """An addition to one of a recipe's lists, made to work around `layer`."""

    layer: str
    field: str
    added: tuple[str, ...]


class _WorkaroundSearch:
    def __init__(self, blueprint: Blueprint, plan: Plan) -> None:
        self._blueprint, self._plan = blueprint, plan
        self._calls = {call.id: call for call in calls.calls_of(blueprint.source.nodes)}
        self._layers = [call.id for call in self._calls.values() if not call.constant]
        self._builds, self._end = 0, time.monotonic() + _MOST_SECONDS

    def run(self, failure: Failure) -> Repair:
        changes: list[_Change] = []
        result: Built | Failure | None = failure
        while isinstance(result, Failure) and result.is_avoidable and self._fields:
            change = self._next_change(result.culprit.layer, changes)
            if not change:
                break
            changes.append(change)
            result = self._attempt(self._recipe_with(changes))
        built = None
        if isinstance(result, Built):
            changes, built = self._drop_unneeded(changes, result)
        return Repair(tuple(dict.fromkeys(change.layer for change in changes)), built)

    def _recipe_with(self, changes: Sequence[_Change]) -> Recipe:
        recipe = self._blueprint.recipe
        for change in changes:
            recipe = recipe.adding(**{change.field: change.added})
        return recipe

    def _next_change(self, suspect: str, changes: list[_Change]) -> _Change | None:
        """Choose the next workaround. `suspect` is the layer that the last error named, or ""."""
        recipe = self._recipe_with(changes)
        if changes and not suspect:
            suspect = changes[-1].layer  # trying its next workaround is cheaper than bisecting
        change = self._mildest_change(suspect, changes) if suspect else None
        was_checked = any(each.layer == suspect for each in changes)
        if change and (was_checked or not self._works_up_to(suspect, recipe)):
            return change
        layer = self._bisect(recipe)
        return self._mildest_change(layer, changes) if layer else None

    def _works_up_to(self, layer: str, recipe: Recipe) -> bool:
        """Whether the program works with `layer`, once all the later layers are taken out."""
        if layer not in self._layers[:-1]:
            return False
        return isinstance(self._attempt_first(self._layers.index(layer) + 1, recipe), Built)

    def _mildest_change(self, layer: str, changes: list[_Change]) -> _Change | None:
        """The first workaround for `layer` that the recipe does not have yet."""
        recipe = self._recipe_with(changes)
        is_quantized = "keep_float" in self._fields
        if is_quantized and layer in self._sharing and UNSHARE not in recipe.rewrites:
            return _Change(layer, "rewrites", (UNSHARE,))
        failed = {layer, *(change.layer for change in changes)}
        for field in self._fields:
            if layer not in getattr(recipe, field):
                return _Change(layer, field, self._layers_to_take_out(layer, failed))
        return None

    def _drop_unneeded(self, changes: list[_Change], built: Built) -> tuple[list[_Change], Built]:
        """Remove each change that the program turns out to work without. The last is needed.

        Going backwards drops a layer's harsher workaround before its milder one.
        """
        for change in reversed(changes[:-1]):
            fewer = [each for each in changes if each != change]
            result = self._attempt(self._recipe_with(fewer))
            if isinstance(result, Built):
                changes, built = fewer, result
        return changes, built

    @cached_property
    def _sharing(self) -> set[str]:
        """The layers that share their weights with another call."""
        nodes = sharing.find(self._blueprint.subject.program.module(check_guards=False).graph)
        return {self._blueprint.layer_ids.get(graph.provenance(node).name, "") for node in nodes}

    @cached_property
    def _fields(self) -> list[str]:
        """The recipe fields that can work around a layer on this backend, mildest first."""
        blueprint, recipe = self._blueprint, self._blueprint.recipe
        try:
            partitioners = replace(blueprint, recipe=recipe.adding(keep_portable="")).partitioners()
        except EtprofError:
            return []
        fields = []
        if replace(blueprint, recipe=recipe).applies_format:
            fields.append("keep_float")
        if partitioners:
            fields.append("keep_portable")
        return fields

    def _layers_to_take_out(self, layer: str, failed: set[str]) -> tuple[str, ...]:
        """Return `layer`, or every layer with its operator once several of those have failed.

        One build per layer is too slow for a deep model. Matrix layers are still tried one by one,
        because they cost the most to take out.
        """
        call = self._calls[layer]
        if call.macs > 0 or sum(self._calls[each].op == call.op for each in failed) <= _SAME_OP:
            return (layer,)
        return tuple(other.id for other in self._calls.values() if other.op == call.op)

    def _bisect(self, recipe: Recipe) -> str:
        """Find the first failing layer, by bisecting on how many layers are delegated."""
        if not self._layers or not isinstance(self._attempt_first(0, recipe), Built):
            return ""
        working, failing = 0, len(self._layers)
        while failing - working > 1:
            middle = (working + failing) // 2
            result = self._attempt_first(middle, recipe)
            if result is None:
                return ""
            if isinstance(result, Built):
                working = middle
            else:
                failing = middle
        return self._layers[working]

    def _attempt_first(self, count: int, recipe: Recipe) -> Built | Failure | None:
        """Build with only the first `count` layers quantized and delegated."""
        return self._attempt(recipe.adding(**dict.fromkeys(self._fields, self._layers[count:])))

    def _attempt(self, recipe: Recipe) -> Built | Failure | None:
        """Try a recipe, or return None if the search has used up its builds or its time."""
        self._builds += 1
        if self._builds > _MOST_BUILDS or time.monotonic() > self._end:
            return None
        self._plan.progress("Looking for the layer at fault")
        return attempt(replace(self._blueprint, recipe=recipe), self._plan, must_run=False)
