"""If the runtime's text differs, builds the program with one half in float, and lets it write."""

from collections.abc import Sequence

from etprof.analysis.generation.word_errors import word_error_rate
from etprof.delegates import programs
from etprof.devices.session import Runnable
from etprof.errors import EtprofError
from etprof.formats.folder import Folder
from etprof.lowering import to_executorch
from etprof.lowering.built_program import Plan
from etprof.records import places
from etprof.records.generation import Answer, Trial
from etprof.records.recipe import FLOAT32, Recipe
from etprof.scenarios.generation.encoder_decoder import convention
from etprof.scenarios.generation.encoder_decoder.answers import Writer
from etprof.scenarios.generation.encoder_decoder.convention import DECODER, ENCODER
from etprof.scenarios.generation.encoder_decoder.float_model import (
    FloatEncoderDecoder,
    Opening,
    find_cross_attentions,
    projection_names,
)
from etprof.scenarios.generation.encoder_decoder.program import Design
from etprof.scenarios.generation.encoder_decoder.sources import Task


def try_halves_in_float(
    design: Design,
    model: FloatEncoderDecoder,
    task: Task,
    openings: Sequence[Opening],
    answers: Sequence[Answer],
    plan: Plan,
) -> tuple[Trial, ...]:
    """The encoder comes first. If it does not account for half of the errors, the decoder follows.

    Each trial is one more lowering, so with `errors=False` the recipes are only listed.
    """
    expected = [answer.float_text for answer in answers]
    rate = word_error_rate(expected, [answer.et_text for answer in answers])
    if not rate > 0:
        return ()
    trials = []
    for phase, modules in _halves(model).items():
        if all(_is_float32(design.recipe, module) for module in modules):
            continue
        trial = Trial(phase, modules)
        if plan.errors:
            plan.progress(f"Trying {phase} in float")
            recipe = design.recipe.adding(keep_float=modules)
            try:
                texts = _write(design, recipe, model, task, openings, plan)
                trial = Trial(phase, modules, word_error_rate(expected, texts))
            except EtprofError:
                pass  # the finding then says that its recipe was not tried
        trials.append(trial)
        if trial.word_error_rate <= rate / 2:
            break
    return tuple(trials)


def _halves(model: FloatEncoderDecoder) -> dict[str, tuple[str, ...]]:
    """By phase, the modules that run in it. Prefill runs the same ones as decode."""
    module = model.module
    projections = [
        f"{name}.{projection}"
        for name, attention in find_cross_attentions(module).items()
        for projection in projection_names(attention)
    ]
    patterns = places.shorten(dict.fromkeys(projections, FLOAT32), base="")
    return {
        "encoder": (model.name_of(module.get_encoder()), *patterns),
        "decode": tuple(map(model.name_of, (module.get_decoder(), module.get_output_embeddings()))),
    }


def _is_float32(recipe: Recipe, module: str) -> bool:
    return recipe.is_all_float32 or recipe.keeps(module)


def _write(
    design: Design,
    recipe: Recipe,
    model: FloatEncoderDecoder,
    task: Task,
    openings: Sequence[Opening],
    plan: Plan,
) -> list[str]:
    """The text that a program built with `recipe` writes for each source."""
    scratch = Folder()
    try:
        pte, _ = to_executorch.write_methods(design.blueprints(recipe), scratch)
        program = programs.read(pte, DECODER)
        runnable = Runnable(pte, program, other_methods=(ENCODER,))
        with plan.connection.open(runnable, plan.threads) as runner:
            writer = Writer(runner, convention.read(program), model, task, is_given=False)
            return list(map(writer.text_for, task.sources, openings))
    finally:
        scratch.discard()
