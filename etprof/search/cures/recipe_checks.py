"""Simulates the recipes that a profile's accuracy findings would offer, without lowering them.

Each recipe is applied and calibrated as a build would do it, and its graph is then run in PyTorch.
`analysis/findings/accuracy/tried_recipes.py` says which recipes to try, and draws the conclusions.
"""

import itertools
import math
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind
from torch.fx import Node

from etprof.analysis import operators
from etprof.analysis.accuracy import quality
from etprof.analysis.evidence import Evidence
from etprof.analysis.findings import accuracy_findings
from etprof.analysis.findings.accuracy.tried_recipes import Trials
from etprof.analysis.findings.accuracy.uneven_channels import CODE as UNEVEN_CHANNELS
from etprof.errors import EtprofError, stage
from etprof.lowering import recipes
from etprof.lowering.built_program import Built, Plan
from etprof.measure.error.dynamic_scales import DynamicScales, find_layers_scaled_by_token
from etprof.measure.error.output_errors import Named, Outputs
from etprof.measure.error.probe_graph import Quantization
from etprof.model import graph
from etprof.model.export import Subject
from etprof.model.inputs import Batch, Data, to_numpy
from etprof.model.joined_outputs import Joins
from etprof.model.workload import Workload
from etprof.records.measurement import QuantizedTensor, SimulatedRecipe
from etprof.records.recipe import CUSTOM, Recipe

TIME_LIMIT_S = 60  # for all the simulations of one program
_MOST_SAMPLES = 64
_SAMPLES_FOR_TENSORS = 2  # the model runs once per sample for every quantized tensor
_STAGE = "Simulating a recipe"


def add_simulated_recipes(workload: Workload, built: Built, plan: Plan) -> Built:
    """Simulate each recipe that an accuracy finding offers. This is cheap if there are none."""
    if workload.subject is None or not built.measurement.outputs:
        return built
    simulator = _Simulator(workload, workload.subject, built)
    evidence = Evidence(built.measurement)
    simulated: list[SimulatedRecipe] = []
    are_tensors_ranked = False
    while True:
        trials = Trials(evidence, simulated)
        codes = {finding.code for finding in accuracy_findings(evidence, trials)}
        if UNEVEN_CHANNELS in codes and not are_tensors_ranked:
            plan.progress("Finding the most harmful tensors")
            built = built.with_fields(quantization=simulator.round_each_tensor())
            evidence, are_tensors_ranked = Evidence(built.measurement), True
        elif trials.wanted:
            plan.progress("Trying a finding's recipe")
            simulated.append(simulator.try_recipe(trials.wanted[0]))
        else:
            return built.with_fields(simulated_recipes=tuple(simulated))


class _NotSimulated(EtprofError):
    """Raised with a cause that completes the sentence "This recipe was not tried, because"."""


@dataclass(frozen=True)
class _Repeatable:
    """Batches that can be read again, as they are by a correction and then by the quantizer."""

    read: Callable[[], Iterator[Batch]]

    def __iter__(self) -> Iterator[Batch]:
        return self.read()


class _Simulator:
    """Runs recipes in PyTorch, and compares their outputs with the float model, `subject`."""

    def __init__(self, workload: Workload, subject: Subject, built: Built) -> None:
        self._workload, self._subject, self._built = workload, subject, built
        self._joins = Joins(subject)
        self._deadline = time.monotonic() + TIME_LIMIT_S

    def try_recipe(self, recipe: Recipe) -> SimulatedRecipe:
        try:
            with stage(_STAGE, ""):
                program = self._apply(recipe)
                by_token = find_layers_scaled_by_token(self._built.measurement)
                scales = DynamicScales(program, by_token)
                sqnr_db = self._run(program, scales.visit, self._samples(_MOST_SAMPLES))
        except _NotSimulated as error:
            return SimulatedRecipe(recipe.code, failure=error.cause)
        except EtprofError as error:
            cause = error.cause.partition("\n")[0].rstrip(".")
            return SimulatedRecipe(recipe.code, failure=f"the simulation failed ({cause})")
        return SimulatedRecipe(recipe.code, sqnr_db)

    def round_each_tensor(self) -> tuple[QuantizedTensor, ...]:
        """The quantized tensors, each with the output's SQNR when only that one is rounded.

        A tensor's own error says little about how much later layers magnify it. This step uses at
        most a third of the time limit, and starts with the tensors that look worst.
        """
        tensors = list(self._built.measurement.quantization)
        stop = time.monotonic() + TIME_LIMIT_S / 3
        with suppress(EtprofError), stage(_STAGE, ""):  # the finding can do without these
            samples = list(self._samples(_SAMPLES_FOR_TENSORS))
            for position in sorted(range(len(tensors)), key=lambda n: tensors[n].bulk_sqnr_db):
                if time.monotonic() > stop:
                    break
                sqnr_db = self._round_alone(tensors[position], samples)
                tensors[position] = replace(tensors[position], alone_sqnr_db=sqnr_db)
        return tuple(tensors)

    def _round_alone(self, tensor: QuantizedTensor, samples: list[tuple[Batch, Named]]) -> float:
        name = self._float_node(tensor)
        if name is None:
            return math.nan
        lowest = round(tensor.low / tensor.scale)
        quantization = Quantization(tensor.scale, 0, lowest, lowest + tensor.levels - 1)

        def visit(node: Node, value: Any) -> Any:
            is_rounded = node.name == name and torch.is_tensor(value)
            return quantization.round(value) if is_rounded else value

        # The tensor's scale is for the values that the recipe's corrections left.
        program, graphs = self._subject.program, self._built.graphs
        if graphs and graphs.blueprint.changes_float_weights:
            program = graphs.blueprint.float_program
        return self._run(program, visit, samples)

    def _float_node(self, tensor: QuantizedTensor) -> str | None:
        """The name of the float graph's node that holds the tensor's values, if that is known."""
        calls = self._built.measurement.calls
        for call in calls:
            # Quantization folds a batch norm into the convolution before it.
            is_folded = call.op in operators.BATCH_NORMS and call.id not in tensor.readers
            if is_folded and call.inputs == (tensor.call,):
                return call.node
        return next((call.node for call in calls if call.id == tensor.call), None)

    def _apply(self, recipe: Recipe) -> ExportedProgram:
        self._check_time()
        measurement, graphs = self._built.measurement, self._built.graphs
        if measurement.facts.get("reference_precision"):
            raise _NotSimulated(_STAGE, "it needs the float model. Pass that as reference=")
        subject, calibration = self._subject, self._workload.calibration
        if graphs and not graphs.blueprint.reference:
            # If the calibration data can be read only once and just part of it is left, recalibrate
            # the baseline on that part too.
            is_cut = isinstance(calibration, Data) and calibration.is_one_shot
            if recipe.code == measurement.recipe.code and not is_cut:
                return graphs.quantized
            subject = graphs.blueprint.subject  # it has this variant's input layout
        recipe, backend = recipes.resolve(self._with_users_objects(recipe), None)
        batches = _Repeatable(partial(self._until_deadline, calibration))
        return recipes.apply(recipes.Blueprint(subject, recipe, backend, batches))

    def _with_users_objects(self, recipe: Recipe) -> Recipe:
        """Restore the user's quantizer and partitioners, which a finding's recipe only names."""
        own = self._built.artifacts.recipe or self._built.measurement.recipe
        base = own.base if recipe.base == CUSTOM else recipe.base
        backend = own.backend if recipe.backend == CUSTOM else recipe.backend
        if base is None or CUSTOM in (base, backend):
            raise _NotSimulated(_STAGE, "etprof does not know how the program was built")
        # The recipe's passes run only during lowering, which a simulation skips.
        return replace(recipe, base=base, backend=backend, passes=())

    def _samples(self, most: int) -> Iterator[tuple[Batch, Named]]:
        """Yield up to `most` samples, each with the float model's outputs."""
        for batch in self._until_deadline(itertools.islice(self._workload.samples, most)):
            yield batch.copy(), self._subject.outputs(batch)

    def _run(
        self, program: ExportedProgram, visit: graph.Visit, samples: Iterable[tuple[Batch, Named]]
    ) -> float:
        """Run the samples, and return the SQNR of the worst output or part of an output."""
        outputs = Outputs({}, self._subject.stateful)
        kinds = [spec.kind for spec in program.graph_signature.output_specs]
        state: dict[str, torch.Tensor] = {}
        for batch, expected in samples:
            if not batch.continues:
                state = graph.copy_weights(program, self._subject.state_names)
            values = zip(graph.run(program, batch.flat(), visit, state), kinds)
            actual = [to_numpy(value) for value, kind in values if kind == OutputKind.USER_OUTPUT]
            outputs.add(expected, actual, joined=self._joins.places(batch, expected))
        sqnr_db = quality.weakest(outputs.result()).sqnr_db
        if math.isnan(sqnr_db):
            raise _NotSimulated(_STAGE, "the samples gave no SQNR when they were read again")
        return sqnr_db

    def _until_deadline(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        for batch in batches:
            self._check_time()
            yield batch

    def _check_time(self) -> None:
        if time.monotonic() > self._deadline:
            raise _NotSimulated(_STAGE, f"the {TIME_LIMIT_S} s for trying recipes had run out")
