"""The program of a language model: built from the float model, or taken as it is given."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import torch

from etprof.analysis.attribution import calls, sizes
from etprof.errors import EtprofError
from etprof.formats.files import FilePath, expanded
from etprof.formats.folder import Folder
from etprof.lowering import build, recipes
from etprof.lowering.backends.backend import Backend
from etprof.lowering.built_program import Built, Plan
from etprof.lowering.given import adopt
from etprof.model.export import Subject
from etprof.model.inputs import Batch
from etprof.records.generation import FAST_ATTENTION, LAST_LOGITS, Tokens
from etprof.records.graph import Call, Lowering
from etprof.records.measurement import Measurement
from etprof.records.program import PORTABLE
from etprof.records.recipe import Recipe
from etprof.scenarios.generation import convention, greedy, rope
from etprof.scenarios.generation.convention import Convention
from etprof.scenarios.generation.float_model import FloatModel
from etprof.scenarios.generation.prompts import Task
from etprof.search import repair

DEFAULT_RECIPE = Recipe("8da4w", options={"embedding_bits": 8})
_USUAL_LENGTH = 128  # of the cache, as in ExecuTorch's own export
_WRAPPER = "model."  # under which transformers' exportable module holds the user's
_NO_MODULE = "_empty_nn_module_stack_from_metadata_hook"  # torch's, on the checks that it adds


@dataclass(frozen=True)
class LanguageProgram:
    built: Built
    convention: Convention
    lowering: Lowering | None  # which gives the layers' sizes for any number of tokens

    def sized(self, tokens: int) -> Built:
        """With the shapes and MACs of a step over that many tokens."""
        if self.lowering is None:
            return self.built
        size = tokens if self.convention.tokens.dynamic else 1
        _, inputs = self.convention.step([0] * size, 0)
        resized = sizes.resize_lowering(self.lowering, [each.shape for each in inputs])
        at_size = {call.id: call for call in calls.link(resized)[0]}

        def resize(call: Call) -> Call:
            found = at_size.get(call.id, replace(call, shape=None, macs=math.nan))
            return replace(call, shape=found.shape, macs=found.macs * tokens / size)

        return self.built.with_fields(calls=tuple(map(resize, self.built.measurement.calls)))


def _resolve_recipe(given: Any) -> tuple[Recipe, Backend]:
    recipe = DEFAULT_RECIPE if given is None else given
    if not isinstance(recipe, Recipe):
        recipe = Recipe(recipe)
    if recipe.base is None:
        options = {**DEFAULT_RECIPE.options, **recipe.options}
        recipe = replace(recipe, base=DEFAULT_RECIPE.base, options=options)
    own = {name: on for name, on in recipe.options.items() if name in (FAST_ATTENTION, LAST_LOGITS)}
    for name, value in own.items():
        if not isinstance(value, bool):
            raise EtprofError("Choosing the recipe", f"{name} is {value!r}", "True or False")
    common = {name: value for name, value in recipe.options.items() if name not in own}
    recipe, backend = recipes.resolve(replace(recipe, options=common), None)
    return replace(recipe, options={**recipe.options, **own}), backend


def check_rope(floating: FloatModel, task: Task) -> None:
    rope.check_length(floating.config, task.longest_text, "the longest prompt with its answer")


def _choose_max_length(given: int | None, needed: int, floating: FloatModel) -> int:
    """By default the next multiple of 128, as far as the model has positions."""
    most = getattr(floating.config, "max_position_embeddings", None) or math.inf
    if given is None:
        rounded = _USUAL_LENGTH * math.ceil(needed / _USUAL_LENGTH)
        return int(min(rounded, most, rope.find_switch(floating.config) or math.inf))
    rope.check_length(floating.config, given, "max_length")
    if given > most:
        cause = f"max_length is {given}, and the model has {most} positions"
        raise EtprofError("Reading the arguments", cause, f"at most {most}")
    return given


def _open_decoder(
    floating: FloatModel, recipe: Recipe, prompts: Sequence[Tokens], max_length: int, plan: Plan
) -> Subject:
    from etprof.scenarios.generation.decoder import make_decoder  # it imports transformers

    notes, fast = [], recipe.options.get(FAST_ATTENTION, True)
    if fast and not plan.connection.has_llm_operators():
        fast = False
        notes.append(
            f"The runtime on {plan.connection.address} cannot load ExecuTorch's fast attention, so "
            "the program was built without it. Installing torch there adds it."
        )
    last = recipe.options.get(LAST_LOGITS, True)
    decoder, refusals = make_decoder(floating, prompts[0], max_length, fast, last)
    # Export takes a size of 1 for a constant.
    example = _batch(prompts[0] if len(prompts[0]) > 1 else prompts[0] * 2)
    shapes = {1: torch.export.Dim("tokens", min=1, max=max_length - 1)}, None
    subject = Subject(decoder, example, floating.title, shapes)
    subject.notes[:] = notes + refusals  # its own is on state, which here lasts from step to step
    subject.constant_methods = {
        convention.MAX_LENGTH: max_length,
        # If this were less, ExecuTorch's runner would take the cache for a ring, and write past
        # its end. So the runner passes any prompt that leaves room for an answer in one step.
        convention.LONGEST_STEP: max_length,
        "get_vocab_size": floating.vocabulary,
        "use_kv_cache": True,
        "use_sdpa_with_kv_cache": decoder.is_fast,
        "enable_dynamic_shape": True,
    }
    if floating.end_tokens:
        subject.constant_methods[convention.END_TOKENS] = floating.end_tokens
    return subject


def _batch(prompt: Tokens) -> Batch:
    return Batch((torch.tensor([prompt]), torch.tensor([0])))


def build_program(
    floating: FloatModel,
    given_recipe: Any,
    task: Task,
    max_length: int | None,
    out: FilePath | None,
    plan: Plan,
    stack: ExitStack,
) -> LanguageProgram:
    """A recipe with static scales is calibrated on the prompts."""
    recipe, backend = _resolve_recipe(given_recipe)
    prompts = task.prompts
    check_rope(floating, task)
    max_length = _choose_max_length(max_length, task.longest_text, floating)
    task.check_fit(max_length, floating.vocabulary)
    greedy.check_against_generate(floating, max(prompts, key=len), task.new_tokens)
    plan.progress("Exporting")
    subject = _open_decoder(floating, recipe, prompts, max_length, plan)
    calibration = subject.data("prompts", [_batch(prompt).args for prompt in prompts], dynamic=True)
    blueprint = recipes.Blueprint(subject, recipe, backend, calibration)
    folder = stack.enter_context(build.make_folder(blueprint, out).discarded_on_failure())
    plan.progress("Lowering")
    built = _build(blueprint, folder, plan).with_notes(*subject.notes)
    if recipes.calibrates(recipe):
        built = built.with_notes("Quantization ranges were calibrated on the prompts.")
    assert built.graphs
    if built.graphs.simulator:
        cause = f"programs for {recipe.backend} cannot be run here, so they cannot write text"
        raise EtprofError(
            "Choosing the backend", cause, "a recipe with no backend, which is XNNPACK's"
        )
    return LanguageProgram(built, convention.read(built.runnable.program), built.graphs.lowering)


def _build(blueprint: recipes.Blueprint, folder: Folder, plan: Plan) -> Built:
    """A failure names its layer, and advises only what `profile_generation` takes."""
    try:
        with repair.naming_layer(blueprint, plan):
            return build.build(blueprint, folder)
    except EtprofError as error:
        if error.advice.startswith("backend="):
            portable = replace(blueprint.recipe, base="fp32", backend=PORTABLE, dynamic=())
            error.advice = f"recipe={portable.code}, to tell the backend's faults from the model's"
        raise


def is_program(model: Any) -> bool:
    if adopt.is_path(model) and not str(model).endswith(".pte") and not expanded(model).is_file():
        advice = (
            "the model itself. If it is a decoder-only language model, that is "
            f"transformers.AutoModelForCausalLM.from_pretrained({str(model)!r})"
        )
        raise EtprofError("Reading the model", f"{model} is no .pte file", advice)
    return adopt.is_lowered(model)


def adopt_program(
    model: Any, etrecord: FilePath | None, out: FilePath | None, stack: ExitStack
) -> LanguageProgram:
    folder = stack.enter_context(Folder(out, adopt.title_of(model)).discarded_on_failure())
    built = adopt.adopt(model, folder, None, etrecord=etrecord)
    found = convention.read(built.runnable.program)
    lowering = built.lowering
    if lowering and _is_wrapped(lowering):
        lowering = _unwrap(lowering)
    built = adopt.link(replace(built, lowering=lowering), None, None)
    notes = tuple(note for note in built.measurement.notes if note != sizes.UNKNOWN)
    return LanguageProgram(built.with_fields(notes=notes), found, lowering)


def _is_wrapped(lowering: Lowering) -> bool:
    """Whether even the head lies under the wrapper, which it does in no model of transformers'."""
    modules = {node.module for node in (*lowering.source, *lowering.edge)} - {"", _NO_MODULE}
    return bool(modules) and all(f"{module}.".startswith(_WRAPPER) for module in modules)


def _unwrap(lowering: Lowering) -> Lowering:
    """Give each node the name of its module in the user's own model."""
    source, edge = (
        tuple(replace(node, module=node.module[len(_WRAPPER) :]) for node in nodes)
        for nodes in (lowering.source, lowering.edge)
    )
    return replace(lowering, source=source, edge=edge)


def has_modules_of(measurement: Measurement, floating: FloatModel) -> bool:
    """Whether the program's layers have the float model's names, so that the two can be paired."""
    names = {name for name, _ in floating.module.named_modules(remove_duplicate=False)}
    return bool(measurement.calls) and all(call.module in names for call in measurement.calls)
