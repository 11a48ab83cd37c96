"""The three phases of an encoder-decoder: the encoder, prefill on the start tokens, and decode."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from etprof.analysis import words
from etprof.lowering.built_program import Built, Plan
from etprof.measure import sequence
from etprof.measure.phase import Phase
from etprof.measure.time.pytorch_timing import Profiler, PyTorchSide, timer_of_calls
from etprof.model.inputs import Batch
from etprof.records.generation import Tokens, Transcript
from etprof.scenarios.generation import phases, prompts
from etprof.scenarios.generation.answers import tokens_to_time
from etprof.scenarios.generation.encoder_decoder.answers import Writer
from etprof.scenarios.generation.encoder_decoder.convention import DECODER, ENCODER, Calling
from etprof.scenarios.generation.encoder_decoder.float_model import (
    FloatEncoderDecoder,
    Opening,
    find_cross_attentions,
    projection_names,
)
from etprof.scenarios.generation.encoder_decoder.program import Program
from etprof.scenarios.generation.encoder_decoder.sources import Source, Task
from etprof.scenarios.generation.program import resize_calls


def measure(
    program: Program,
    model: FloatEncoderDecoder | None,
    task: Task,
    openings: Sequence[Opening],
    plan: Plan,
) -> tuple[list[Built], Transcript]:
    """Write an answer to every source, then measure the three phases on the first source."""
    calling, is_given = program.calling, program.built.graphs is None
    source, prompt = task.sources[0], openings[0].tokens
    plan.progress("Writing the answers")
    with program.built.open_runner(plan) as runner:
        writer = Writer(runner, calling, model, task, is_given)
        written = [writer.answer_to(source, openings[0])]
        encoded = writer.encoded
        written += map(writer.answer_to, task.sources[1:], openings[1:])

    fed = tokens_to_time(written[0], task.new_tokens)
    scenario = _phases(calling, source, encoded, prompt, fed)
    pytorch = _pytorch_side(model, program, source, prompt, fed) if model else None
    parts, runs = sequence.measure(program.built, scenario, plan, pytorch, with_outputs=False)

    notes = [*(model.notes if model else []), *writer.notes()]
    notes += phases.describe_errors(parts[-1], plan, pytorch, fed)
    outputs = writer.encoder_errors, writer.prefill_errors, writer.decode_errors
    for number, phase in enumerate(scenario):
        part, steps = parts[number], 1 if phase.to_typical_call else len(phase.calls)
        shapes, lowering = phase.calls[0].shapes(), program.lowerings[phase.method]
        parts[number] = part.with_fields(
            calls=resize_calls(part.measurement.calls, lowering, shapes, steps),
            outputs=outputs[number].result(),
            notes=(*notes, *part.measurement.notes),
        )
    parts[-1] = parts[-1].with_notes(phases.describe_step(prompt, fed))
    if calling.encoded_input is None:
        parts[0] = parts[0].with_notes(_describe_encoder(calling))

    # The encoder and prefill together give the first new token.
    token_times = {
        side: tuple(zip(*([sum(first + second), *later] for first, second, later in each)))
        for side, each in runs.items()
    }
    pieces = prompts.pieces(written, task.tokenizer)
    max_length = calling.decoder.max_length
    return parts, Transcript(tuple(written), token_times, max_length, pieces, is_given)


def _describe_encoder(calling: Calling) -> str:
    takes = calling.encoder.inputs[0]
    note = "This phase also computes the decoder's cross-attention keys and values."
    if takes.dynamic and takes.shape:
        limit = words.count(takes.shape[1], "token") if calling.takes_text else str(takes)
        note += f" The longest source is {limit}, and each decoder step attends over that length."
    return note


def _phases(
    calling: Calling, source: Source, encoded: np.ndarray, prompt: Tokens, fed: Tokens
) -> list[Phase]:
    """The decoder's phases are those of any language model, on the runtime's own encoding."""
    hidden = torch.tensor(encoded)

    def complete(batches: Any) -> list[Batch]:
        return [Batch(tuple(calling.with_encoded(batch.args, hidden))) for batch in batches]

    _, inputs = calling.encode(source)
    found = [Phase("encoder", ENCODER, [Batch(tuple(map(torch.from_numpy, inputs)))])]
    for phase in phases.decoder_phases(calling.decoder, prompt, fed):
        found.append(
            replace(
                phase,
                calls=complete(phase.calls),
                samples=complete(phase.error_calls),
                to_typical_call=complete(phase.to_typical_call),
            )
        )
    return found


def _pytorch_side(
    model: FloatEncoderDecoder, program: Program, source: Source, prompt: Tokens, fed: Tokens
) -> PyTorchSide:
    """The same three phases as transformers runs them, with its own attention and cache."""
    reader = model.reading(source)
    encode = partial(_encode, model, source, None)
    if program.calling.encoded_input is None:
        encode = partial(_encode, model, source, reader.find_cache_shapes()["cross"])

    def prepare_run() -> list[list[Callable[[], Any]]]:
        cache = None

        def begin() -> None:
            nonlocal cache
            cache = encode()

        def step(tokens: Sequence[int]) -> None:
            nonlocal cache
            _, cache = reader.step(tokens, cache)

        return [[begin], [partial(step, prompt)], [partial(step, [token]) for token in fed]]

    profilers = {}
    described = [program.built.for_method(name).measurement for name in (ENCODER, DECODER)]
    if all(phases.has_models_names(each, model) for each in described):
        middle, empty = len(fed) // 2, encode()
        _, filled = reader.step(prompt + fed[:middle], copy.deepcopy(empty))
        profilers = {
            "encoder": Profiler(model.module, lambda: encode),
            "prefill": Profiler(
                model.module, lambda: partial(reader.step, prompt, copy.deepcopy(empty))
            ),
            "decode": Profiler(
                model.module, lambda: partial(reader.step, [fed[middle]], copy.deepcopy(filled))
            ),
        }
    return PyTorchSide(timer_of_calls(prepare_run), profilers)


def _encode(model: FloatEncoderDecoder, source: Source, shapes: Sequence[Any] | None) -> Any:
    """Run the encoder, and return the cache that the decoder starts with.

    transformers computes the cross-attention's keys and values in its first step. Given their
    `shapes`, they are computed here, so that each phase does the same work as the program's.
    """
    from transformers import DynamicCache, EncoderDecoderCache

    hidden = model.encode(source).last_hidden_state
    if shapes is None:
        return None
    cross = DynamicCache()
    for block, module in enumerate(find_cross_attentions(model.module).values()):
        keys, values = (
            getattr(module, name)(hidden).unflatten(-1, (-1, shape[-1])).transpose(1, 2)
            for name, shape in zip(projection_names(module), shapes[block])
        )
        cross.update(keys, values, block)
    return EncoderDecoderCache(DynamicCache(), cross)
