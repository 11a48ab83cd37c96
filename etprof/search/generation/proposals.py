"""Chooses a language model's corrections and formats in simulation, and confirms a few choices.

The simulation runs on text that the model writes itself, and the runtime on the user's prompts.
The two differ in how much they lose. So after each confirmation the simulated losses are scaled by
the ratio that was seen, and the formats are chosen again.
"""

import math
from collections import Counter, defaultdict
from dataclasses import replace
from functools import cached_property
from statistics import median

import numpy as np

from etprof.errors import EtprofError
from etprof.lowering.corrections import GPTQ, ROTATE
from etprof.records.goal import TIME
from etprof.records.measurement import Trial
from etprof.records.number_format import FORMATS
from etprof.records.places import shorten
from etprof.records.recipe import DYNAMIC_INT8, EMBEDDING_BITS, FLOAT32, Recipe
from etprof.scenarios.generation.own_text import write_texts
from etprof.search import chooser
from etprof.search.chooser import Assignment, Options, Outcome
from etprof.search.generation.candidates import WORTH_HAVING, GenerationSearch, Run
from etprof.search.generation.figures import AGREEMENT, KL, loss, on_accuracy
from etprof.search.generation.rounding import INT4, Layer
from etprof.search.generation.simulation import Reference, Simulation

_TEXTS, _TOKENS_PER_TEXT = 16, 64
_SEED = 1  # not that of the corrections' text, on which GPTQ's error is misleadingly small
_MOST_CONFIRMATIONS = 3
_FIRST_RATIO = 1.1  # a margin, so that the first choice is likely to hold on the prompts
_STANDARD_ERRORS = 2
_WORTH_CORRECTING = 0.95  # corrections must leave less than this share of the KL


class Proposals:
    def __init__(self, search: GenerationSearch) -> None:
        self._search, self._start = search, search.blueprint.recipe
        self._limits = on_accuracy(search.goal).limits
        # For each limit, the loss to expect on the prompts for each unit of simulated loss.
        self._ratios = {limit.name: _FIRST_RATIO for limit in self._limits}
        self._kl_by_layer: dict[Simulation, dict[str, dict[str, float]]] = {}

    def uniform(self, name: str) -> Recipe:
        """The recipe with one format for every Linear, and an embedding in int8 unless in fp32."""
        options = {EMBEDDING_BITS: 8, **self._start.options}
        if name == FLOAT32:
            del options[EMBEDDING_BITS]
        return replace(self._start.with_base(name), options=options)

    def try_formats(self, cost: str) -> None:
        """Look for the formats with the lowest `cost` that keep the accuracy within its limits."""
        search = self._search
        if cost == TIME:
            for name in (DYNAMIC_INT8, INT4):
                search.confirm(name, self.uniform(name))
        search.check_time()
        search.plan.progress("Simulating")
        simulation = self._plain
        options = self._options(cost)
        if not self._outcome(simulation, chooser.cheapest(options)).is_within:
            # This is quick and usually good, so a search that ends early has more than fp32.
            search.confirm(DYNAMIC_INT8, self.uniform(DYNAMIC_INT8))
            simulation = self._corrected

        cost_to_beat = math.inf
        for _ in range(_MOST_CONFIRMATIONS):
            search.plan.progress("Choosing a format for each layer")
            assignment = self._choose(simulation, options)
            own_cost = chooser.cost_of(options, assignment)
            if own_cost >= cost_to_beat or set(assignment.values()) <= {FLOAT32}:
                return
            simulated = simulation.figures(assignment)
            recipe = self._recipe(simulation, assignment)
            limited = {limit.name: simulated[limit.name] for limit in self._limits}
            candidate = search.confirm(recipe.label, recipe, limited)
            if not candidate.built:
                return
            if not on_accuracy(search.goal).missed(candidate.trial.figures):
                cost_to_beat = WORTH_HAVING[cost] * own_cost
            self._update_ratios(simulated, search.run_of(candidate))
            if simulation is self._plain and cost_to_beat == math.inf:
                simulation = self._corrected

    @cached_property
    def _reference(self) -> Reference:
        float_model = self._search.float_model
        length = min(_TOKENS_PER_TEXT, self._search.task.longest_text)
        count = _TEXTS * _TOKENS_PER_TEXT // length
        return Reference(float_model, write_texts(float_model, count, length, _SEED))

    def _simulate(self, corrections: tuple[str, ...]) -> Simulation:
        search = self._search
        blueprint = replace(search.blueprint, recipe=replace(self._start, corrections=corrections))
        return Simulation(search.float_model, blueprint, self._reference)

    @cached_property
    def _plain(self) -> Simulation:
        """The model with only the corrections that the user asked for, if any."""
        return self._simulate(self._start.corrections)

    @cached_property
    def _corrected(self) -> Simulation:
        """The model with the first set of corrections that lowers the KL of 4-bit weights."""
        search = self._search
        if self._start.corrections:
            return self._plain
        layers = self._plain.layers
        narrowest = {name: self._formats_of(layer)[-1] for name, layer in layers.items()}
        plain_kl = self._plain.figures(narrowest)[KL]
        for corrections in ((ROTATE, GPTQ), (GPTQ,)):
            search.check_time(search.build_s)
            change = " and ".join(corrections)
            search.plan.progress(f"Simulating {change}")
            try:
                simulation = self._simulate(corrections)
                for name, layer in simulation.layers.items():
                    search.check_time(search.build_s)
                    layer.prepare(narrowest[name])
                kl = simulation.figures(narrowest)[KL]
            except EtprofError as error:  # `rotate` refuses a model whose norms it cannot fold
                reason = search.describe_failure(error)
            else:
                if kl < _WORTH_CORRECTING * plain_kl:
                    return simulation
                reason = (
                    f"With 4-bit weights, the simulated KL went from {plain_kl:.3g} to {kl:.3g}."
                )
            trial = Trial(self._start.keep_float, math.nan, math.nan, change=change, reason=reason)
            search.record(replace(self._start, corrections=corrections), trial)
        return self._plain

    def _formats_of(self, layer: Layer) -> list[str]:
        """The formats that the user's recipe leaves open to a layer, the most accurate first."""
        if layer.is_kept_in_float:
            return [FLOAT32]
        if layer.is_embedding and EMBEDDING_BITS in self._start.options:
            bits = self._start.options[EMBEDDING_BITS] or 32
            fitting = [name for name in layer.formats if (FORMATS[name].weight_bits or 0) >= bits]
            return fitting[-1:]
        return layer.formats

    def _options(self, cost: str) -> Options:
        """What each layer costs in each format. Memory goes by bytes, as size does."""
        layers = self._plain.layers
        times = self._measured_times() if cost == TIME else {}
        options = {}
        for name, layer in layers.items():
            formats = self._formats_of(layer)
            if cost == TIME and layer.is_embedding and len(formats) > 1:
                formats = [DYNAMIC_INT8]  # a lookup takes no time in any format
            if times:
                options[name] = {each: times.get((layer.weight.shape, each), 0) for each in formats}
            else:
                options[name] = {each: layer.bytes_in(each) for each in formats}
        return options

    def _measured_times(self) -> dict[tuple[object, str], float]:
        """A Linear's time in a decode step, by its shape and format. Empty if any is unknown."""
        found = defaultdict(list)
        for name in (FLOAT32, DYNAMIC_INT8, INT4):
            candidate = self._search.find(self.uniform(name))
            if not (candidate and candidate.built):
                return {}
            table = self._search.run_of(candidate).evidence.decode.layers
            et_ms = dict(zip(table["layer"], table["et_ms"]))
            for layer in self._plain.layers.values():
                if name in self._formats_of(layer) and not layer.is_embedding:
                    own = sum(et_ms.get(call, math.nan) for call in layer.calls)
                    found[layer.weight.shape, name].append(own)
        known = {key: [ms for ms in each if ms >= 0] for key, each in found.items()}
        if not all(known.values()):
            return {}
        return {key: median(each) for key, each in known.items()}

    def _choose(self, simulation: Simulation, options: Options) -> Assignment:
        def estimate(assignment: Assignment) -> float:
            if simulation not in self._kl_by_layer:
                self._kl_by_layer[simulation] = simulation.kl_by_layer(self._search.check_time)
            kl = self._kl_by_layer[simulation]
            return sum(kl[layer][name] for layer, name in assignment.items())

        return chooser.choose(options, lambda each: self._outcome(simulation, each), estimate)

    def _outcome(self, simulation: Simulation, assignment: Assignment) -> Outcome:
        self._search.check_time()
        figures = simulation.figures(assignment)
        is_within = all(
            self._ratios[limit.name] * loss(limit.name, figures[limit.name])
            <= loss(limit.name, limit.bound)
            for limit in self._limits
        )
        return Outcome(figures[KL], is_within)

    def _update_ratios(self, simulated: dict[str, float], run: Run) -> None:
        """A few prompts give a noisy loss, so take a high estimate of it."""
        tokens = run.evidence.tokens
        losses = {KL: tokens["kl"].to_numpy(float), AGREEMENT: 1 - tokens["agrees"].to_numpy(float)}
        for name in self._ratios:
            seen = losses[name]
            high = seen.mean() + _STANDARD_ERRORS * np.std(seen) / math.sqrt(len(seen))
            if name == AGREEMENT:  # if every token agreed, the next one might still not have
                high = max(high, 1 / len(seen))
            if (simulated_loss := loss(name, simulated[name])) > 0:
                self._ratios[name] = float(high) / simulated_loss

    def _recipe(self, simulation: Simulation, assignment: Assignment) -> Recipe:
        """Write an assignment in few words. The base is the format that most Linears take."""
        layers, start = simulation.layers, self._start
        counts = Counter(assignment[name] for name in layers if not layers[name].is_embedding)
        base = max(counts, key=counts.__getitem__, default=FLOAT32)
        tables = [name for name, layer in layers.items() if layer.is_embedding]
        options = {name: value for name, value in start.options.items() if name != EMBEDDING_BITS}
        # The first table is the tokens'. It sets the option, and any that differ get a key.
        usual = assignment[tables[0]] if tables else FLOAT32
        if usual != FLOAT32:
            options[EMBEDDING_BITS] = FORMATS[usual].weight_bits
        of_linears: Assignment = {}
        of_tables: Assignment = {}
        for name, layer in layers.items():
            if not layer.is_embedding:
                of_linears |= dict.fromkeys(layer.places, assignment[name])
            elif assignment[name] != usual:
                of_tables |= dict.fromkeys(layer.places, assignment[name])
        formats = {**start.formats, **shorten(of_linears, base), **of_tables}
        corrections = simulation.corrections
        return replace(start, base=base, formats=formats, options=options, corrections=corrections)
