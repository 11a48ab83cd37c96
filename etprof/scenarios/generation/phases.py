"""The two phases of a language model: prefill on the prompt, then one decode step per token."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from etprof.analysis import words
from etprof.devices.session import Step
from etprof.lowering.built_program import Built, Plan
from etprof.measure import sequence
from etprof.measure.error.output_errors import Outputs
from etprof.measure.phase import Phase
from etprof.measure.time.pytorch_timing import Profiler, PyTorchSide, timer_of_calls
from etprof.model.inputs import Batch
from etprof.records.generation import Tokens, Transcript
from etprof.records.graph import Call
from etprof.records.measurement import NO_LAYER_ERRORS, Measurement
from etprof.scenarios.generation import answers, prompts
from etprof.scenarios.generation.convention import Convention
from etprof.scenarios.generation.float_answers import Logits
from etprof.scenarios.generation.float_model import FloatModel
from etprof.scenarios.generation.program import LanguageProgram

_STEPS_FOR_ERRORS = 2  # how many decode steps the per-layer errors are measured on
# The probe's arena holds every layer's tensor, so the probe gets a long prompt in several steps.
_LONGEST_PROBE_STEP = 64


def measure(
    program: LanguageProgram,
    float_model: FloatModel | None,
    task: prompts.Task,
    plan: Plan,
    float_logits: Logits | None = None,
) -> tuple[Built, Built, Transcript]:
    """Write an answer to every prompt, then measure both phases on the first prompt."""
    convention, is_given = program.convention, program.built.graphs is None
    plan.progress("Writing the answers")
    with program.built.open_runner(plan) as runner:
        writer = answers.Writer(runner, convention, float_model, task, is_given)
        writer.float_logits = float_logits or {}
        written = [prompts.with_texts(writer.answer(each), task.tokenizer) for each in task.prompts]

    prompt, fed = task.prompts[0], answers.tokens_to_time(written[0], task.new_tokens)
    measurement = program.built.measurement
    pytorch = _pytorch_side(float_model, measurement, prompt, fed) if float_model else None
    phases = decoder_phases(convention, prompt, fed)
    with _probe_planned_for(program.built, min(len(prompt), _LONGEST_PROBE_STEP)):
        (prefill, decode), runs = sequence.measure(
            program.built, phases, plan, pytorch, with_outputs=False
        )
    decode = decode.with_notes(describe_step(prompt, fed))
    notes = [*(float_model.notes if float_model else []), *writer.notes()]
    notes += describe_errors(prefill, plan, pytorch, fed)

    def finish(built: Built, calls: tuple[Call, ...], outputs: Outputs) -> Built:
        return built.with_fields(
            calls=calls,
            outputs=outputs.result(),
            notes=(*notes, *built.measurement.notes),
        )

    # The whole of prefill gives the first new token, and each decode step gives one more.
    token_times = {
        side: tuple(zip(*([sum(first), *later] for first, later in each)))
        for side, each in runs.items()
    }
    pieces = prompts.pieces(written, task.tokenizer)
    return (
        finish(prefill, program.calls_for(len(prompt)), writer.prefill_errors),
        finish(decode, (program.separate_decode or program).calls_for(1), writer.decode_errors),
        Transcript(tuple(written), token_times, convention.max_length, pieces, is_given),
    )


def describe_step(prompt: Tokens, fed: Tokens) -> str:
    return (
        f"A step's time is the mean over {words.count(len(fed), 'step')}. The layers are those of "
        f"the middle step, at position {len(prompt) + len(fed) // 2}."
    )


def describe_errors(
    measured: Built, plan: Plan, pytorch: PyTorchSide | None, fed: Tokens
) -> list[str]:
    """Notes on what the layers' errors and PyTorch times cover, or on why there are none."""
    notes = []
    if not plan.errors:
        notes.append(NO_LAYER_ERRORS)
    elif measured.measurement.errors:
        notes.append(
            "Per-layer errors are of the first prompt: of its prefill, and of the "
            f"{len(fed[:_STEPS_FOR_ERRORS])} decode steps after it."
        )
    elif pytorch and measured.graphs is None:
        notes.append("There are no per-layer errors for a given .pte. Pass the model in its place.")
    if pytorch and not pytorch.profilers and measured.measurement.calls:
        notes.append(
            "The layers have no PyTorch times, since the reference names its modules otherwise."
        )
    return notes


def has_models_names(measurement: Measurement, model: FloatModel) -> bool:
    """PyTorch's operators are paired with the program's layers by the names of their modules."""
    names = {name for name, _ in model.module.named_modules(remove_duplicate=False)}
    return bool(measurement.calls) and all(call.module in names for call in measurement.calls)


def decoder_phases(convention: Convention, prompt: Tokens, fed: Tokens) -> list[Phase]:
    """`fed` are the tokens that the decode steps are given."""
    prefill = _batches(convention.steps(prompt, 0))
    prefill_in_short_steps = _batches(convention.steps(prompt, 0, _LONGEST_PROBE_STEP))
    decode = _batches(convention.decode.steps(fed, len(prompt), 1))
    # The middle step is traced, since its time is close to the mean. The earlier tokens fill the
    # cache at once, except for the last. So the middle step does not follow a change of input size.
    middle = len(fed) // 2
    skipped = max(middle - 1, 0)
    to_middle = _batches(convention.decode.steps(fed[:skipped], len(prompt)))
    to_middle += decode[skipped : middle + 1]
    method, decode_method = convention.method.name, convention.decode.method.name
    return [
        Phase("prefill", method, prefill, samples=prefill_in_short_steps),
        Phase(
            "decode", decode_method, decode, decode[:_STEPS_FOR_ERRORS], to_typical_call=to_middle
        ),
    ]


@contextmanager
def _probe_planned_for(built: Built, tokens: int) -> Iterator[None]:
    """Inside the block, the probe's memory is planned for this many tokens, not for `max_length`.

    The planner reads the upper bound from the graph's shape environment, which every copy of the
    graph shares. So the bound is put back when the block ends.
    """
    if not built.graphs:
        yield
        return
    edge = built.graphs.edge
    (node,) = edge.graph.find_nodes(op="placeholder", target=edge.graph_signature.user_inputs[0])
    if isinstance(node.meta["val"].shape[1], int):  # the program takes one token at a time
        yield
        return
    size = node.meta["val"].shape[1].node
    bounds = size.shape_env.var_to_range
    before = bounds[size.expr]
    # With an upper bound of 1, torch would treat the size as a constant.
    bounds[size.expr] = type(before)(before.lower, min(before.upper, max(tokens, 2)))
    try:
        yield
    finally:
        bounds[size.expr] = before


def _batches(steps: Sequence[Step]) -> list[Batch]:
    return [Batch(tuple(map(torch.from_numpy, inputs))) for _method, inputs in steps]


def _pytorch_side(
    model: FloatModel, measurement: Measurement, prompt: Tokens, fed: Tokens
) -> PyTorchSide:
    """The same two phases as transformers runs them, with its own attention and cache."""

    def prepare_run() -> list[list[Callable[[], Any]]]:
        cache = None

        def step(tokens: Sequence[int]) -> None:
            nonlocal cache
            _, cache = model.step(tokens, cache)

        return [[partial(step, prompt)], [partial(step, [token]) for token in fed]]

    profilers = {}
    if has_models_names(measurement, model):
        middle = len(fed) // 2
        _, filled = model.step(prompt + fed[:middle])
        profilers["prefill"] = Profiler(model.module, lambda: partial(model.step, prompt))
        profilers["decode"] = Profiler(
            model.module, lambda: partial(model.step, [fed[middle]], copy.deepcopy(filled))
        )
    return PyTorchSide(timer_of_calls(prepare_run), profilers)
