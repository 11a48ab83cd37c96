"""`etprof.profile_generation`: a language model's speed and answers, in one call."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

from etprof.errors import EtprofError
from etprof.formats.files import FilePath
from etprof.lowering.built_program import Plan
from etprof.records.device import Device
from etprof.records.program import PORTABLE
from etprof.records.recipe import Recipe
from etprof.records.values import takes_numpy_numbers
from etprof.results.generation import Generation
from etprof.results.profile import Profile
from etprof.workflows.setup import arguments
from etprof.workflows.setup.request import Request, start

if TYPE_CHECKING:
    from torch import Tensor, nn
    from transformers import PreTrainedTokenizerBase

Prompt: TypeAlias = "str | FilePath | Tensor | Sequence[int] | Mapping[str, Any]"
Prompts: TypeAlias = "Prompt | Sequence[Prompt]"
_READING = "Reading the arguments"


@takes_numpy_numbers
def profile_generation(
    model: "nn.Module | FilePath",
    prompts: Prompts,
    tokenizer: "PreTrainedTokenizerBase | FilePath | None" = None,
    recipe: arguments.RecipeChoice = None,
    new_tokens: int = 32,
    max_length: int | None = None,
    reference: "nn.Module | None" = None,
    etrecord: FilePath | None = None,
    device: Device | str | None = None,
    threads: int | None = None,
    runs: int | None = None,
    out: FilePath | None = None,
    *,
    errors: bool = True,
) -> Generation:
    """Profile a language model's text generation: its encoder if any, prefill, and then decode.

    Args:
        model: A causal language model from transformers, or an encoder-decoder such as Whisper or
            T5; or the path of a .pte with a KV cache, from transformers' exporter, ExecuTorch's or
            optimum-executorch.
        prompts: A string, a tensor of token ids, or a list of either. For a speech model, its
            processor's outputs, or the paths of WAV files. Only the first is timed, and all count
            towards the answers' quality. No chat template is applied.
        tokenizer: A transformers tokenizer or processor, or its name. For strings and speech, the
            default is the one that was saved with the model.
        recipe: As for `etprof.profile`. The default is "8da4w", or "int8-dynamic" for an
            encoder-decoder, each with an 8-bit embedding. Every recipe gets the last position's
            logits and ExecuTorch's fast attention, unless its options set `last_logits` or
            `fast_attention` to False.
        new_tokens: How many tokens to generate for each prompt, at most.
        max_length: The positions that the cache holds. The default is the longest prompt and the
            new tokens, rounded up to a multiple of 128.
        reference: The float model of a .pte. It adds PyTorch's speed and the answers' quality.
        etrecord: The ETRecord of a .pte, which names its layers.
        device: Where the program runs: an address such as "ssh://pi@board", or an `etprof.Device`.
            It needs Python there. The default is this machine.
        threads: How many threads the runtime and PyTorch use. The default is 1.
        runs: How many times the first prompt's answer is timed. By default, as many as the medians
            need, from 5 to 50.
        out: A folder that keeps the .pte, ETRecord and ETDumps. The default is a temporary one.
        errors: False skips the per-layer errors, and the extra lowering that measuring them needs.
            An encoder-decoder's finding then offers its recipe untried.

    Example:
        >>> model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
        >>> run = etprof.profile_generation(model, ["The capital of France is", "Once upon a time"])
        >>> run.summary["decode_tokens_per_s"], run.summary["kl"], run.text
    """
    check_lengths(new_tokens, max_length)
    request = Request(threads=threads, runs=runs, out=out, device=device, errors=errors)
    with start(request, steps=5) as plan, ExitStack() as stack:
        from etprof.measure import sequence
        from etprof.scenarios.generation import float_answers, phases, program
        from etprof.scenarios.generation.encoder_decoder.program import is_encoder_decoder
        from etprof.scenarios.generation.float_model import open_model
        from etprof.scenarios.generation.prompts import read_task
        from etprof.search import repair
        from etprof.search.cures import rewrite_checks

        sequence.check_device(plan)
        is_given = program.is_program(model)
        if is_given:
            _refuse("this program is already lowered", recipe=recipe, max_length=max_length)
        else:
            _refuse("this is no .pte", etrecord=etrecord, reference=reference)
            reference = model
        if is_encoder_decoder(model):
            given = _Arguments(prompts, tokenizer, recipe, new_tokens, max_length, etrecord, out)
            pte = model if is_given else None
            return _with_encoder(pte, reference, given, plan, stack)
        if is_given:
            lowered = program.adopt_program(model, etrecord, out, stack)
        float_model = None if reference is None else open_model(reference, stack)
        task = read_task(prompts, tokenizer, reference, new_tokens)
        if float_model and not is_given:
            blueprint = program.make_blueprint(float_model, recipe, task, max_length, plan)
            plan.progress("Lowering")
            build = partial(program.build_program, blueprint, out, stack)
            with _advising_a_recipe(blueprint.recipe), repair.naming_layer(blueprint, plan):
                lowered, logits = float_answers.write_during(build, float_model, task)
        else:
            logits = {}
            program.check_given(lowered, float_model, task)
        try:
            prefill, decode, transcript = phases.measure(lowered, float_model, task, plan, logits)
        except EtprofError as error:
            raise repair.explain_run(error, lowered.built, plan) from error.__cause__
        prefill, decode = rewrite_checks.add_checks(prefill), rewrite_checks.add_checks(decode)
    return Generation(
        Profile(prefill.measurement, prefill.artifacts),
        Profile(decode.measurement, decode.artifacts),
        transcript,
    )


@dataclass(frozen=True)
class _Arguments:
    prompts: Any
    tokenizer: Any
    recipe: Any
    new_tokens: int
    max_length: int | None
    etrecord: FilePath | None
    out: FilePath | None


def _with_encoder(
    pte: Any, module: Any, given: _Arguments, plan: Plan, stack: ExitStack
) -> Generation:
    """Profile an encoder-decoder: `pte` if there is one, or else a program built from `module`."""
    from etprof.scenarios.generation.encoder_decoder import (
        float_model,
        phases,
        program,
        sources,
        trials,
    )
    from etprof.search.cures import rewrite_checks

    model = None if module is None else float_model.open_model(module, stack)
    lowered, design = None, None
    if pte is not None:
        lowered = program.adopt_program(pte, given.etrecord, model, given.out, stack)
    takes_text = program.takes_text(model, lowered)
    task = sources.read_task(given.prompts, given.tokenizer, module, takes_text, given.new_tokens)
    program.check_sources(task.sources, model, lowered)
    openings = program.find_openings(model, lowered, task)
    if lowered:
        program.check_given(lowered, model, task, openings)
    else:
        assert model
        design = program.make_design(model, given.recipe, task, openings, given.max_length, plan)
        plan.progress("Lowering")
        with _advising_a_recipe(design.recipe):
            lowered = program.build_program(design, given.out, stack)

    parts, transcript = phases.measure(lowered, model, task, openings, plan)
    if design and model:
        tried = trials.try_halves_in_float(design, model, task, openings, transcript.answers, plan)
        transcript = replace(transcript, trials=tried)
    encoder, prefill, decode = (
        Profile(part.measurement, part.artifacts) for part in map(rewrite_checks.add_checks, parts)
    )
    return Generation(prefill, decode, transcript, encoder)


@contextmanager
def _advising_a_recipe(recipe: Recipe) -> Iterator[None]:
    """A failed build may advise `backend=`, which `profile_generation` does not take."""
    try:
        yield
    except EtprofError as error:
        if error.advice.startswith("backend="):
            portable = replace(recipe.with_base("fp32"), backend=PORTABLE)
            error.advice = f"recipe={portable.code}, to tell the backend's faults from the model's"
        raise


def check_lengths(new_tokens: Any, max_length: Any) -> None:
    _check_count("new_tokens", new_tokens, least=2)
    if max_length is not None:
        _check_count("max_length", max_length, least=3)


def _check_count(name: str, value: Any, least: int) -> None:
    if type(value) is not int or value < least:
        raise EtprofError(_READING, f"{name} is {value!r}", f"a whole number from {least}")


def _refuse(reason: str, **given: Any) -> None:
    for name, value in given.items():
        if value is not None:
            raise EtprofError(_READING, f"{reason}, so {name}= has no use", f"leave {name}= out")
