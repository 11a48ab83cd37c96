"""`etprof.optimize_generation`: the best program of a language model within the user's limits."""

import math
import time
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from etprof.analysis.generation.phase import HURT_KL
from etprof.errors import EtprofError
from etprof.formats.files import FilePath
from etprof.records.device import Device
from etprof.records.goal import Goal
from etprof.records.recipe import FLOAT32, Recipe
from etprof.records.values import takes_numpy_numbers
from etprof.results.generation import Generation
from etprof.results.profile import Profile
from etprof.search import goal_arguments
from etprof.search.generation import figures
from etprof.workflows.generation import Prompts, check_lengths
from etprof.workflows.setup.request import Request, start

if TYPE_CHECKING:
    from torch import nn
    from transformers import PreTrainedTokenizerBase

    from etprof.search.generation.candidates import Run


@takes_numpy_numbers
def optimize_generation(
    model: "nn.Module",
    prompts: Prompts,
    tokenizer: "PreTrainedTokenizerBase | FilePath | None" = None,
    *,
    minimize: str = "size",
    at_least: Mapping[str, float] | None = None,
    at_most: Mapping[str, float] | None = None,
    time_limit_s: float | None = None,
    recipe: Recipe | None = None,
    new_tokens: int = 32,
    max_length: int | None = None,
    device: Device | str | None = None,
    threads: int | None = None,
    runs: int | None = None,
    out: FilePath | None = None,
    errors: bool = True,
) -> Generation:
    """Find a language model's smallest or fastest program whose answers stay close to float's.

    It chooses corrections, and a format for each Linear and embedding, by simulating them on text
    that the model writes itself. Only a few choices are lowered, and confirmed on your prompts.
    In the result, `summary["target_met"]` says whether the limits hold, `recipe` rebuilds the
    program, `trials` lists what was tried, and `candidates` compares every program that was built.
    Stop (Ctrl-C) returns the best so far.

    Args:
        model: A decoder-only language model from transformers.
        prompts: As for `etprof.profile_generation`. The limits are confirmed on their answers, so
            give several that are like your users'.
        tokenizer: A transformers tokenizer, or its name. The default is the model's own.
        minimize: "size", "memory", or "time", which is that of a decode step.
        at_least: Lower limits, as in {"top1_agreement": 0.9, "decode_tokens_per_s": 20}.
        at_most: Upper limits, as in {"kl": 0.1, "pte_bytes": 150e6}. With no limit on "kl" or
            "top1_agreement", the KL is at most 0.05.
        time_limit_s: Seconds after which the search ends with the best so far. fp32 is always
            built, and a step that has begun is finished.
        recipe: An `etprof.Recipe` with no base, whose `keep_float`, `options`, `rewrites` and
            `corrections` the search keeps.
        new_tokens: How many tokens to generate for each prompt, at most.
        max_length: The positions that the cache holds, as for `etprof.profile_generation`.
        device: Where the programs run: an address such as "ssh://pi@board", or an `etprof.Device`.
        threads: How many threads the runtime and PyTorch use. The default is 1.
        runs: How many times each program's answer to the first prompt is timed.
        out: A folder that keeps the chosen build's files, and a list of the trials that is
            written as each one ends. The default is a temporary one.
        errors: False skips the result's per-layer errors, and the lowering that they need.

    Example:
        >>> best = etprof.optimize_generation(model, prompts, at_most={"kl": 0.1})
        >>> best.summary["target_met"], best.recipe, best.candidates
    """
    check_lengths(new_tokens, max_length)
    goal_arguments.check_time_limit(time_limit_s)
    goal, settings = _read_goal(minimize, at_least, at_most), _read_recipe(recipe)
    deadline = time.monotonic() + (time_limit_s or math.inf)
    request = Request(threads=threads, runs=runs, out=out, device=device, errors=errors)
    with start(request, steps=32) as plan, ExitStack() as stack:
        from etprof.measure import sequence
        from etprof.model.workload import Workload
        from etprof.scenarios.generation import program
        from etprof.scenarios.generation.encoder_decoder.program import is_encoder_decoder
        from etprof.scenarios.generation.float_model import open_model
        from etprof.scenarios.generation.prompts import read_task
        from etprof.search.generation.candidates import GenerationSearch
        from etprof.search.generation.rounding import INT4
        from etprof.search.generation.run import run_search

        sequence.check_device(plan)
        if program.is_program(model):
            raise EtprofError("Reading the model", "a .pte is already lowered", "its float model")
        if is_encoder_decoder(model):
            cause = "the search cannot simulate an encoder-decoder"
            raise EtprofError("Reading the model", cause, "etprof.profile_generation with recipe=")
        float_model = open_model(model, stack)
        task = read_task(prompts, tokenizer, model, new_tokens)
        # The base makes the backend check now that it can build the narrowest format.
        blueprint = program.make_blueprint(
            float_model, replace(settings, base=INT4), task, max_length, plan
        )
        example = Workload(blueprint.subject.example)
        search = GenerationSearch(
            blueprint, example, [], goal, plan, deadline, float_model=float_model, task=task
        )
        best, built = run_search(search, out)
    candidates = {name: _result_of(run) for name, run in built.items()}
    return _result_of(best, candidates)


def _result_of(run: "Run", candidates: Mapping[str, Generation] | None = None) -> Generation:
    prefill, decode = (Profile(each.measurement, each.artifacts) for each in run[:2])
    return Generation(prefill, decode, run.transcript, candidates=candidates)


def _read_goal(minimize: Any, at_least: Any, at_most: Any) -> Goal:
    known = [*figures.ACCURACY, *figures.COSTS]
    goal = goal_arguments.read_goal(minimize, at_least, at_most, known)
    if figures.KL in goal.at_least:
        cause = "at_least names 'kl', and a lower KL is better"
        raise EtprofError(goal_arguments.STAGE, cause, "at_most={'kl': 0.05}")
    if figures.AGREEMENT in goal.at_most:
        cause = "at_most names 'top1_agreement', and a higher agreement is better"
        raise EtprofError(goal_arguments.STAGE, cause, "at_least={'top1_agreement': 0.9}")
    for limit in figures.on_accuracy(goal).limits:
        if figures.loss(limit.name, limit.bound) < 0:
            cause = f"no program can have a {limit.name} of {limit.bound:g}"
            advice = "a KL from 0, or an agreement up to 1, such as 0.9 for 90%"
            raise EtprofError(goal_arguments.STAGE, cause, advice)
    if figures.on_accuracy(goal).limits:
        return goal
    return replace(goal, at_most={figures.KL: HURT_KL, **goal.at_most})


def _read_recipe(given: Any) -> Recipe:
    recipe = Recipe() if given is None else given
    advice = "etprof.Recipe(keep_float=[...], options={...}), with no base"
    if not isinstance(recipe, Recipe) or recipe.base is not None:
        cause = "the search chooses the formats, so the recipe cannot name one"
        raise EtprofError("Choosing the recipe", cause, advice)
    if set(recipe.layer_formats.values()) - {FLOAT32}:
        cause = "the search chooses the formats, so the recipe can only keep layers in float"
        raise EtprofError("Choosing the recipe", cause, advice)
    return recipe
