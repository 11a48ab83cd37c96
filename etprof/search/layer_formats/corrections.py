"""Starts the simulation, and adds each correction that lowers the simulated error."""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from etprof.errors import EtprofError, stage
from etprof.lowering.corrections import EQUALIZE, GPTQ
from etprof.model.inputs import Batch
from etprof.records.goal import TIME
from etprof.records.measurement import Trial
from etprof.records.number_format import FORMATS, Format
from etprof.records.recipe import FLOAT32, Recipe
from etprof.search.candidates import Search
from etprof.search.chooser import Assignment
from etprof.search.layer_formats import groups as grouping
from etprof.search.layer_formats.judge import Judge
from etprof.search.layer_formats.simulation import FormatSimulation

_CALIBRATION_BATCHES = 16  # for the simulation's static scales. A build uses all of them
_FEWEST_GPTQ_BATCHES = 4
_LEAST_GAIN_DB = 1


@dataclass(frozen=True)
class Simulated:
    """A recipe without number formats, and the simulation of giving it some."""

    recipe: Recipe
    judge: Judge
    added: tuple[str, ...] = ()  # those of the recipe's corrections that the search added

    def whole(self, *names: str) -> Assignment:
        """Give each group but the embeddings the first of these formats that it can take."""
        assignment = {}
        for group, layers in self.judge.groups.items():
            taken = [] if layers[0].is_embedding else grouping.formats_of(layers)
            assignment[group] = next((name for name in names if name in taken), FLOAT32)
        return assignment

    def recipe_for(self, assignment: Assignment) -> Recipe:
        recipe = grouping.recipe_for(self.recipe, self.judge.groups, assignment)
        if recipe.format.is_float:
            return replace(recipe, corrections=())
        if GPTQ in self.added and not any(
            FORMATS[name].has_narrow_weights for name in assignment.values()
        ):
            needed = tuple(name for name in recipe.corrections if name != GPTQ)
            return replace(recipe, corrections=needed)
        return recipe


def simulate(search: Search, recipe: Recipe, formats: Sequence[Format], cost: str) -> Simulated:
    """Simulate `formats`, with every correction that helps one of them to meet the goal."""
    simulated = _start(search, recipe, formats, search.workload.calibration, search.searched)
    eight_bit = [each for each in formats if each.weight_bits == 8]
    # Static scales suffer most from uneven channels, so they show best what `equalize` gains.
    first = min(eight_bit, key=lambda each: (each.is_dynamic, each.activation_bits))
    simulated = _try_correction(search, simulated, formats, EQUALIZE, first)
    for each in formats:
        # GPTQ is slow, and 4-bit weights seldom save time over 8-bit ones.
        if each.has_narrow_weights and cost != TIME:
            simulated = _try_correction(search, simulated, formats, GPTQ, each)
    return simulated


def _start(
    search: Search,
    recipe: Recipe,
    formats: Sequence[Format],
    calibration: Iterable[Batch],
    batches: Sequence[Batch],
) -> Simulated:
    search.plan.progress("Simulating number formats")
    base = next((each for each in formats if each.calibrates), formats[0])
    blueprint = replace(
        search.blueprint, recipe=replace(recipe, base=base.name), calibration=calibration
    )
    with stage("Simulating quantization", ""):
        observed = itertools.islice(calibration, _CALIBRATION_BATCHES if base.calibrates else 0)
        simulation = FormatSimulation(blueprint, batches, formats, [*map(Batch.copy, observed)])
        return Simulated(recipe, Judge(search, simulation, search.patience_s))


def _try_correction(
    search: Search, plain: Simulated, formats: Sequence[Format], name: str, helped: Format
) -> Simulated:
    """Return the simulation with the correction `name`, if `helped` needs it and gains from it."""
    assignment = plain.whole(helped.name)
    if name in plain.recipe.corrections or plain.judge.simulate(assignment).is_within:
        return plain
    recipe = plain.recipe.adding(corrections=[name])
    calibration, batches = search.workload.calibration, search.searched
    if name == GPTQ:
        # GPTQ fits the data that it is given. So it must be simulated on other batches, and
        # confirmed on samples that a build never reads.
        given = [batch.copy() for batch in itertools.islice(calibration, 4 * len(batches))]
        batches = batches[: len(given) // 2]
        calibration = given[len(batches) :]
        if not search.has_own_samples or len(calibration) < _FEWEST_GPTQ_BATCHES:
            return plain

    trial = Trial((), math.nan, math.nan, change=name)
    recorded = replace(plain, recipe=recipe).recipe_for(assignment)
    try:
        with stage("Simulating quantization", ""):
            blueprint = replace(search.blueprint, recipe=recipe)
            if name == EQUALIZE and name not in blueprint.corrected.applied:
                return plain
        corrected = _start(search, recipe, formats, calibration, batches)
        after_db = corrected.judge.sqnr_db(corrected.whole(helped.name))
    except EtprofError as error:
        search.record(recorded, replace(trial, reason=search.describe_failure(error)))
        return plain
    gain_db = after_db - plain.judge.sqnr_db(assignment)
    if gain_db >= _LEAST_GAIN_DB:
        return replace(corrected, added=(*plain.added, name))
    reason = f"Not built: in simulation, it gains less than {_LEAST_GAIN_DB} dB."
    search.record(recorded, replace(trial, simulated_sqnr_db=after_db, reason=reason))
    return plain
