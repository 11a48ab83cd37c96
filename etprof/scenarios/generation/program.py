"""The program of a language model: built from the float model, or taken as it is given."""

import math
import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import torch

from etprof.analysis.attribution import calls, sizes
from etprof.delegates import programs
from etprof.errors import EtprofError
from etprof.formats.files import FilePath, expanded, kind_of
from etprof.formats.folder import Artifacts, Folder
from etprof.lowering import build, recipes
from etprof.lowering.backends.backend import Backend
from etprof.lowering.built_program import Built, Plan
from etprof.lowering.corrections import rotate
from etprof.lowering.given import adopt
from etprof.model.export import Subject
from etprof.model.inputs import Batch, Data
from etprof.records.generation import FAST_ATTENTION, LAST_LOGITS, Tokens
from etprof.records.graph import Call, Lowering
from etprof.records.recipe import Recipe
from etprof.scenarios.generation import convention, greedy, rope
from etprof.scenarios.generation.convention import Convention
from etprof.scenarios.generation.families import convolutions
from etprof.scenarios.generation.float_model import FloatModel
from etprof.scenarios.generation.own_text import OwnText
from etprof.scenarios.generation.prompts import Task

DEFAULT_RECIPE = Recipe("8da4w", options={"embedding_bits": 8})
_USUAL_LENGTH = 128  # the default cache length, as in ExecuTorch's own export
_WRAPPER = "model."  # the prefix that transformers' exportable module adds to module names
_NO_MODULE = "_empty_nn_module_stack_from_metadata_hook"  # torch gives this to checks it adds


@dataclass(frozen=True)
class LanguageProgram:
    built: Built
    convention: Convention
    lowering: Lowering | None  # used to work out the layers' sizes for any number of tokens
    separate_decode: "LanguageProgram | None" = None  # of a given program with a `decode` method

    def calls_for(self, tokens: int) -> tuple[Call, ...]:
        """The layers, with the shapes and MACs of a step over that many tokens."""
        size = tokens if self.convention.tokens.dynamic else 1
        _, inputs = self.convention.step([0] * size, 0)
        shapes = [each.shape for each in inputs]
        return resize_calls(self.built.measurement.calls, self.lowering, shapes, tokens / size)


def resize_calls(
    layers: tuple[Call, ...], lowering: Lowering | None, shapes: Sequence[Any], steps: float
) -> tuple[Call, ...]:
    """The layers, with their shapes for inputs of `shapes`, and the MACs of that many steps."""
    if lowering is None:
        return layers
    at_size = {call.id: call for call in calls.link(sizes.resize_lowering(lowering, shapes))[0]}

    def resize(call: Call) -> Call:
        found = at_size.get(call.id, replace(call, shape=None, macs=math.nan))
        return replace(call, shape=found.shape, macs=found.macs * steps)

    return tuple(map(resize, layers))


def resolve_recipe(given: Any, default: Recipe = DEFAULT_RECIPE) -> tuple[Recipe, Backend]:
    recipe = default if given is None else given
    if not isinstance(recipe, Recipe):
        recipe = Recipe(recipe)
    if recipe.base is None:
        options = {**default.options, **recipe.options}
        recipe = replace(recipe, base=default.base, options=options)
    own = {name: on for name, on in recipe.options.items() if name in (FAST_ATTENTION, LAST_LOGITS)}
    for name, value in own.items():
        if not isinstance(value, bool):
            raise EtprofError("Choosing the recipe", f"{name} is {value!r}", "True or False")
    common = {name: value for name, value in recipe.options.items() if name not in own}
    recipe, backend = recipes.resolve(replace(recipe, options=common), None)
    return replace(recipe, options={**recipe.options, **own}), backend


def _check_rope(float_model: FloatModel, task: Task) -> None:
    rope.check_length(float_model.config, task.longest_text, "the longest prompt with its answer")


def choose_max_length(given: int | None, needed: int, float_model: FloatModel) -> int:
    """The default is the next multiple of 128, but no more than the model's positions."""
    most = float_model.positions
    if given is None:
        rounded = _USUAL_LENGTH * math.ceil(needed / _USUAL_LENGTH)
        return int(min(rounded, most, rope.find_switch(float_model.config) or math.inf))
    rope.check_length(float_model.config, given, "max_length")
    if given > most:
        cause = f"max_length is {given}, and the model has {most} positions"
        raise EtprofError("Reading the arguments", cause, f"at most {most}")
    return given


def choose_attention(recipe: Recipe, plan: Plan) -> tuple[bool, list[str]]:
    """Whether to try ExecuTorch's fast attention, and a note if the device rules it out."""
    fast = recipe.options.get(FAST_ATTENTION, True)
    if fast and not plan.connection.has_llm_operators():
        return False, [
            f"The runtime on {plan.connection.address} cannot load ExecuTorch's fast attention, so "
            "the program was built without it. Installing torch there adds it."
        ]
    return fast, []


def _open_decoder(
    float_model: FloatModel, recipe: Recipe, prompts: Sequence[Tokens], max_length: int, plan: Plan
) -> Subject:
    from etprof.scenarios.generation.decoder import make_decoder  # it imports transformers

    fast, notes = choose_attention(recipe, plan)
    last = recipe.options.get(LAST_LOGITS, True)
    decoder, refusals = make_decoder(float_model, prompts[0], max_length, fast, last)
    if decoder.takes_one_token:
        example, shapes = _batch(prompts[0][:1]), None
    else:
        # torch.export would treat a size of 1 as a constant.
        example = _batch(prompts[0] if len(prompts[0]) > 1 else prompts[0] * 2)
        shapes = {1: torch.export.Dim("tokens", min=1, max=max_length - 1)}, None
    subject = Subject(decoder, example, float_model.title, shapes)
    subject.notes[:] = notes + refusals  # notes about a plain profile do not apply here
    if any(float_model.state_shapes):
        convolutions.read_weights_directly(subject.program)
    subject.constant_methods = {
        convention.MAX_LENGTH: max_length,
        # If this were less, ExecuTorch's runner would take the cache for a ring, and write past
        # its end. So the runner passes any prompt that leaves room for an answer in one step.
        convention.LONGEST_STEP: max_length,
        "get_vocab_size": float_model.vocabulary,
        "use_kv_cache": True,
        "use_sdpa_with_kv_cache": decoder.is_fast,
        "enable_dynamic_shape": not decoder.takes_one_token,
    }
    if float_model.end_tokens:
        subject.constant_methods[convention.END_TOKENS] = float_model.end_tokens
    return subject


def _batch(tokens: Tokens, start: int = 0) -> Batch:
    return Batch((torch.tensor([tokens]), torch.tensor([start])))


def _calibration_data(subject: Subject, prompts: Sequence[Tokens]) -> Data:
    """The steps that feed each prompt. The state lasts from one step of a prompt to the next."""
    steps = []
    for prompt in prompts:
        size = len(prompt) if subject.dynamic else 1
        steps += [_batch(prompt[at : at + size], at).args for at in range(0, len(prompt), size)]
    data = subject.data("prompts", steps, dynamic=True)
    data.continuing = {number for number, (_, start) in enumerate(steps) if start > 0}
    return data


def make_blueprint(
    float_model: FloatModel, given_recipe: Any, task: Task, max_length: int | None, plan: Plan
) -> recipes.Blueprint:
    """A recipe with static scales is calibrated on the prompts."""
    recipe, backend = resolve_recipe(given_recipe)
    prompts = task.prompts
    _check_rope(float_model, task)
    max_length = choose_max_length(max_length, task.longest_text, float_model)
    task.check_fit(max_length, float_model.vocabulary)
    greedy.check_against_generate(float_model, max(prompts, key=len), task.new_tokens)
    plan.progress("Exporting")
    subject = _open_decoder(float_model, recipe, prompts, max_length, plan)
    calibration = _calibration_data(subject, prompts)
    own_text = OwnText(float_model, max_length, takes_one_token=not subject.dynamic)
    return recipes.Blueprint(subject, recipe, backend, calibration, own_text=own_text)


def build_program(
    blueprint: recipes.Blueprint, out: FilePath | None, stack: ExitStack
) -> LanguageProgram:
    folder = stack.enter_context(build.make_folder(blueprint, out).discarded_on_failure())
    built = build.build(blueprint, folder).with_notes(*blueprint.subject.notes)
    if blueprint.calibrates:
        built = built.with_notes("Quantization ranges were calibrated on the prompts.")
    if blueprint.recipe.format.has_narrow_weights and not blueprint.uses_gptq:
        built = built.with_facts(can_rotate=rotate.applies_to(blueprint.subject))
    assert built.graphs
    refuse_simulated(built)
    return LanguageProgram(built, convention.read(built.runnable.program), built.graphs.lowering)


def refuse_simulated(built: Built) -> None:
    if built.is_simulated:
        backend = built.measurement.recipe.backend
        cause = f"programs for {backend} cannot be run here, so they cannot write text"
        advice = "a recipe with no backend, which is XNNPACK's"
        raise EtprofError("Choosing the backend", cause, advice)


def is_program(model: Any) -> bool:
    if adopt.is_path(model) and not str(model).endswith(".pte") and not expanded(model).is_file():
        advice = (
            "the model itself. If it is a decoder-only language model, that is "
            f"transformers.AutoModelForCausalLM.from_pretrained({str(model)!r}). An "
            "encoder-decoder needs AutoModelForSeq2SeqLM or AutoModelForSpeechSeq2Seq"
        )
        raise EtprofError("Reading the model", f"{model} is no .pte file", advice)
    return adopt.is_lowered(model)


def adopt_program(
    model: Any, etrecord: FilePath | None, out: FilePath | None, stack: ExitStack
) -> LanguageProgram:
    folder = stack.enter_context(Folder(out, adopt.title_of(model)).discarded_on_failure())
    method = convention.choose_prefill(method_names(model))
    built = adopt.adopt(model, folder, method, etrecord=etrecord)
    found = convention.read(built.runnable.program)
    program = _with_layers(built, found)
    if found.separate_decode is None:
        return program
    built = adopt.adopt(model, folder, convention.DECODE, etrecord=etrecord)
    decode = _with_layers(built, found.separate_decode)
    both = replace(program.built, other_methods={convention.DECODE: decode.built})
    return replace(program, built=both, separate_decode=decode)


def method_names(model: Any) -> list[str]:
    """The methods of a .pte, or of an `ExecutorchProgramManager`."""
    pte = model.pte if isinstance(model, Artifacts) else model
    if isinstance(pte, str | os.PathLike) and kind_of(pte) == "pte":
        return [each.name for each in programs.read_all(pte).methods]
    return list(getattr(model, "methods", ()))


def _with_layers(built: Built, found: Convention) -> LanguageProgram:
    """Name the layers of one method of a given program."""
    lowering = built.lowering
    if lowering and _is_wrapped(lowering):
        lowering = _unwrap(lowering)
    return LanguageProgram(link_given(built, lowering), found, lowering)


def link_given(built: Built, lowering: Lowering | None) -> Built:
    """The layers' sizes are left open here, and `resize_calls` fills them in."""
    built = adopt.link(replace(built, lowering=lowering), None, None)
    notes = tuple(note for note in built.measurement.notes if note != sizes.UNKNOWN)
    return built.with_fields(notes=notes)


def _is_wrapped(lowering: Lowering) -> bool:
    """Whether every module has the prefix. In an unwrapped model, the head never has it."""
    modules = {node.module for node in (*lowering.source, *lowering.edge)} - {"", _NO_MODULE}
    return bool(modules) and all(f"{module}.".startswith(_WRAPPER) for module in modules)


def _unwrap(lowering: Lowering) -> Lowering:
    """Give each node the name of its module in the user's own model."""
    source, edge = (
        tuple(replace(node, module=node.module[len(_WRAPPER) :]) for node in nodes)
        for nodes in (lowering.source, lowering.edge)
    )
    return replace(lowering, source=source, edge=edge)


def check_vocabulary(float_model: FloatModel, vocabulary: int) -> None:
    if float_model.vocabulary != vocabulary:
        raise EtprofError(
            "Comparing the outputs",
            f"the reference has {float_model.vocabulary:,} tokens, and the program has "
            f"{vocabulary:,}",
            "pass as reference= the model that the program was exported from",
        )


def check_given(program: LanguageProgram, float_model: FloatModel | None, task: Task) -> None:
    """For a given .pte, the checks that `make_blueprint` does before a build."""
    vocabulary = program.convention.vocabulary
    if float_model:
        check_vocabulary(float_model, vocabulary)
    task.check_fit(program.convention.max_length, vocabulary)
    if float_model:
        _check_rope(float_model, task)
        greedy.check_against_generate(float_model, max(task.prompts, key=len), task.new_tokens)
