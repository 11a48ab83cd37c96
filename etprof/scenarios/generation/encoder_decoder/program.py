"""The program of an encoder-decoder: built from the float model, or taken as it is given."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import torch

from etprof.errors import EtprofError
from etprof.formats.files import FilePath
from etprof.formats.folder import Folder
from etprof.lowering import build
from etprof.lowering.backends.backend import Backend
from etprof.lowering.built_program import Built, Plan
from etprof.lowering.corrections import GPTQ
from etprof.lowering.given import adopt
from etprof.lowering.recipes import Blueprint
from etprof.model.export import Subject
from etprof.model.inputs import Batch, Data
from etprof.records.graph import GraphNode, Lowering
from etprof.records.places import inside
from etprof.records.recipe import EMBEDDING_BITS, Recipe
from etprof.scenarios.generation import convention as decoder_convention
from etprof.scenarios.generation import program as decoder_program
from etprof.scenarios.generation import prompts
from etprof.scenarios.generation.encoder_decoder import convention
from etprof.scenarios.generation.encoder_decoder.convention import DECODER, ENCODER, Calling
from etprof.scenarios.generation.encoder_decoder.float_model import (
    FloatEncoderDecoder,
    Opening,
    check_against_generate,
    find_opening,
)
from etprof.scenarios.generation.encoder_decoder.sources import Source, Task

# These models are small, and lose words at 4 bits.
DEFAULT_RECIPE = Recipe("int8-dynamic", options={EMBEDDING_BITS: 8})
_USUAL_SOURCE_TOKENS = 64  # the longest text that the encoder takes is a multiple of this
_SHARED_STATE = (
    f"The method {ENCODER} leaves the cross-attention's keys and values in state that {DECODER} "
    "reads. So your runner must load both with shared memory arenas."
)


@dataclass(frozen=True)
class Program:
    built: Built  # it describes the decoder, and has the encoder as its other method
    calling: Calling
    lowerings: dict[str, Lowering | None]  # by method, to work out the layers' sizes


@dataclass(frozen=True)
class Design:
    """The exported methods and their calibration data, from which any recipe can be built."""

    subjects: dict[str, Subject]  # by method
    recipe: Recipe
    backend: Backend
    calibration: dict[str, Data]

    def blueprints(self, recipe: Recipe) -> dict[str, Blueprint]:
        """A layer's id belongs to one method. The other method's recipe leaves it out."""
        whole = {
            method: Blueprint(subject, recipe, self.backend, self.calibration[method])
            for method, subject in self.subjects.items()
        }
        ids = {method: set(each.layer_ids.values()) for method, each in whole.items()}
        known = ids[ENCODER] | ids[DECODER]
        return {
            method: replace(each, recipe=recipe.without_places(known - ids[method]))
            for method, each in whole.items()
        }


def make_design(
    model: FloatEncoderDecoder,
    given_recipe: Any,
    task: Task,
    openings: Sequence[Opening],
    max_length: int | None,
    plan: Plan,
) -> Design:
    from etprof.scenarios.generation.encoder_decoder import methods  # it imports transformers

    recipe, backend = decoder_program.resolve_recipe(given_recipe, DEFAULT_RECIPE)
    needed = _longest_text(openings, task)
    max_length = decoder_program.choose_max_length(max_length, needed, model)
    _check_length(needed, max_length, task)
    source = task.largest
    opening = openings[[each is source for each in task.sources].index(True)]
    check_against_generate(model, source, opening, task.new_tokens)

    plan.progress("Exporting")
    fast, notes = decoder_program.choose_attention(recipe, plan)
    reader = model.reading(source)
    example, shapes, positions = _encoder_sizes(reader, task)
    encoder, decoder, refusals = methods.make_methods(
        reader, source, opening.tokens, max_length, positions, fast
    )
    subjects = {
        DECODER: Subject(decoder, _step(opening.tokens[0], 0), model.title),
        ENCODER: Subject(encoder, Batch((example,)), model.title, shapes),
    }
    subjects[DECODER].notes[:] = [*notes, *refusals, _SHARED_STATE]
    stated = {
        decoder_convention.MAX_LENGTH: max_length,
        convention.START_TOKEN: opening.tokens[0],
        "get_vocab_size": model.vocabulary,
    }
    ends = {decoder_convention.END_TOKENS: model.end_tokens} if model.end_tokens else {}
    subjects[DECODER].constant_methods = stated | ends

    calibration = {
        name: each.data("prompts", [each.example.args]) for name, each in subjects.items()
    }
    # Dynamic quantization observes only the weights, for which that one call is enough.
    if recipe.corrections or Blueprint(subjects[DECODER], recipe, backend, ()).calibrates:
        inputs = [(each.values,) for each in task.sources]
        calibration[ENCODER] = subjects[ENCODER].data("prompts", inputs)
        steps = _AnswerSteps(model, encoder, task, openings)
        calibration[DECODER] = subjects[DECODER].data("prompts", steps)
        # Starting afresh at any step would erase what the encoder wrote.
        calibration[DECODER].continuing = set(range(len(inputs) * needed))
    return Design(subjects, recipe, backend, calibration)


def _longest_text(openings: Sequence[Opening], task: Task) -> int:
    return max(len(opening.tokens) for opening in openings) + task.new_tokens


def _check_length(needed: int, max_length: int | None, task: Task) -> None:
    if max_length is not None and needed > max_length:
        cause = (
            f"{task.new_tokens} new tokens and the decoder's start need {needed} positions, which "
            f"is more than the max_length of {max_length}"
        )
        advice = "fewer new_tokens, or a build with a larger max_length"
        raise EtprofError("Reading the arguments", cause, advice)


def _encoder_sizes(reader: FloatEncoderDecoder, task: Task) -> tuple[torch.Tensor, Any, int]:
    """The encoder's example input, its dynamic shapes, and the most positions that it gives.

    Text may have any length up to a limit. Audio has dynamic sizes only where the prompts differ.
    """
    example = task.largest.values
    if task.largest.is_text:
        most = _USUAL_SOURCE_TOKENS * math.ceil(example.shape[1] / _USUAL_SOURCE_TOKENS)
        most = min(most, getattr(reader.module.config, "max_position_embeddings", None) or most)
        # torch.export would treat a size of 1 as a constant.
        example = example if example.shape[1] > 1 else example.repeat(1, 2)
        return example, ({1: torch.export.Dim("source", min=1, max=most)},), most

    dynamic = {}
    for axis, sizes in enumerate(zip(*(source.values.shape for source in task.sources))):
        if min(sizes) < max(sizes):
            dynamic[axis] = torch.export.Dim.DYNAMIC(min=min(sizes), max=max(sizes))
    return example, (dynamic,) if dynamic else None, reader.encoded.last_hidden_state.shape[1]


def _step(token: int, position: int) -> Batch:
    return Batch((torch.tensor([[token]]), torch.tensor([position])))


@dataclass(frozen=True)
class _AnswerSteps:
    """The decoder's inputs at each step of the float model's answers, for calibration.

    Before each answer, the encoder fills the buffers that the decoder's graph shares with it.
    """

    model: FloatEncoderDecoder
    encoder: torch.nn.Module
    task: Task
    openings: Sequence[Opening]

    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        for source, opening in zip(self.task.sources, self.openings):
            answer = self.model.reading(source).answer(opening, self.task.new_tokens)
            self.encoder(source.values)
            for position, token in enumerate((*opening.tokens, *answer[:-1])):
                yield _step(token, position).args


def build_program(design: Design, out: FilePath | None, stack: ExitStack) -> Program:
    blueprints = design.blueprints(design.recipe)
    first = blueprints[DECODER]
    folder = stack.enter_context(build.make_folder(first, out).discarded_on_failure())
    built = build.build_methods(blueprints, folder)
    decoder_program.refuse_simulated(built)

    # Both phases show the whole program's recipe, with what was applied to either method.
    applied = [each.applied_recipe() for each in blueprints.values()]
    recipe = replace(
        design.recipe,
        options={**applied[1].options, **applied[0].options},
        rewrites=_used(design.recipe.rewrites, [each.rewrites for each in applied]),
        corrections=_used(design.recipe.corrections, [each.corrections for each in applied]),
    )
    notes = list(first.subject.notes)
    if first.calibrates:
        notes.append("Quantization ranges were calibrated on the prompts and their answers.")
    if GPTQ in recipe.corrections:
        notes.append("gptq fitted the weights to these prompts, so others will have a larger KL.")

    def describe(part: Built) -> Built:
        return part.with_fields(recipe=recipe.named()).with_files(recipe=recipe).with_notes(*notes)

    parts = {name: describe(built.for_method(name)) for name in blueprints}
    lowerings = {name: part.graphs and part.graphs.lowering for name, part in parts.items()}
    return _joined(parts, lowerings)


def _used(asked: Sequence[str], by_method: Sequence[Sequence[str]]) -> tuple[str, ...]:
    return tuple(name for name in asked if any(name in used for used in by_method))


def _joined(parts: dict[str, Built], lowerings: dict[str, Any]) -> Program:
    built = replace(parts[DECODER], other_methods={ENCODER: parts[ENCODER]})
    return Program(built, convention.read(built.runnable.program), lowerings)


def is_encoder_decoder(model: Any) -> bool:
    """Whether it is such a transformers model, or a lowered program with both methods."""
    if adopt.is_lowered(model):
        return {ENCODER, DECODER} <= set(decoder_program.method_names(model))
    return bool(getattr(getattr(model, "config", None), "is_encoder_decoder", False))


def adopt_program(
    pte: Any,
    etrecord: FilePath | None,
    reference: FloatEncoderDecoder | None,
    out: FilePath | None,
    stack: ExitStack,
) -> Program:
    folder = stack.enter_context(Folder(out, adopt.title_of(pte)).discarded_on_failure())
    parts, lowerings = {}, {}
    for method in (DECODER, ENCODER):
        built = adopt.adopt(pte, folder, method, etrecord=etrecord)
        lowering = built.lowering
        if lowering and reference:
            lowering = _with_users_names(lowering, reference)
        parts[method] = decoder_program.link_given(built, lowering)
        lowerings[method] = lowering
    return _joined(parts, lowerings)


def _with_users_names(lowering: Lowering, model: FloatEncoderDecoder) -> Lowering:
    """optimum-executorch's and transformers' wrappers give the model's parts names of their own."""
    own = {name for name, _ in model.module.named_modules(remove_duplicate=False)}
    head = model.name_of(model.module.get_output_embeddings())
    parts = {
        "encoder": model.name_of(model.module.get_encoder()),
        "decoder": model.name_of(model.module.get_decoder()),
        "proj_out": head,
        "lm_head": head,
    }

    def rename(node: GraphNode) -> GraphNode:
        for theirs, ours in parts.items():
            renamed = ours + node.module.removeprefix(theirs)
            if node.module not in own and inside(node.module, theirs) and renamed in own:
                return replace(node, module=renamed)
        return node

    source, edge = (tuple(map(rename, nodes)) for nodes in (lowering.source, lowering.edge))
    return replace(lowering, source=source, edge=edge)


def takes_text(model: FloatEncoderDecoder | None, program: Program | None) -> bool:
    if program:
        return program.calling.takes_text
    assert model
    return model.takes_text


def find_openings(
    model: FloatEncoderDecoder | None, program: Program | None, task: Task
) -> list[Opening]:
    """Without the model, all that is known of `generate` is the program's start token."""
    if model:
        return [find_opening(model, source, task.new_tokens) for source in task.sources]
    assert program
    if program.calling.start_token is None:
        cause = f"it has no method {convention.START_TOKEN}, so the first token is unknown"
        raise EtprofError("Reading the program", cause, "pass the float model as reference=")
    return [Opening((program.calling.start_token,)) for _ in task.sources]


def check_given(
    program: Program, model: FloatEncoderDecoder | None, task: Task, openings: Sequence[Opening]
) -> None:
    """For a given .pte, the checks that `make_design` does before a build."""
    decoder = program.calling.decoder
    _check_length(_longest_text(openings, task), decoder.max_length, task)
    if model:
        decoder_program.check_vocabulary(model, decoder.vocabulary)
        check_against_generate(model, task.sources[0], openings[0], task.new_tokens)


def check_sources(
    sources: Sequence[Source], model: FloatEncoderDecoder | None, program: Program | None
) -> None:
    """Refuse a source that the encoder cannot read, since the runtime would abort."""
    for number, source in enumerate(sources):
        if program:
            program.calling.check_fit(source, number)
        if source.is_text:
            _check_tokens(source, number, model, program)


def _check_tokens(
    source: Source, number: int, model: FloatEncoderDecoder | None, program: Program | None
) -> None:
    tokens = source.values[0].tolist()
    if model:
        vocabulary = model.module.get_encoder().get_input_embeddings().weight.shape[0]
        most = getattr(model.module.config, "max_position_embeddings", None) or math.inf
        if len(tokens) > most:
            cause = f"prompt {number} has {len(tokens)} tokens, and the model has {most} positions"
            raise EtprofError("Reading the prompts", cause, "a shorter prompt")
    else:
        assert program
        vocabulary = program.calling.decoder.vocabulary
    prompts.check_tokens(tokens, number, vocabulary)
