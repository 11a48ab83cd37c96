"""Measures a language model's program: its answers, then its times, then its layers' errors."""

from etprof.errors import EtprofError
from etprof.lowering.built_program import Built, Plan
from etprof.records.generation import Transcript
from etprof.scenarios.generation import answers, greedy, layer_errors, speed
from etprof.scenarios.generation import prompts as texts
from etprof.scenarios.generation.float_model import FloatModel
from etprof.scenarios.generation.program import LanguageProgram, check_rope
from etprof.search import repair, rewrite_checks
from etprof.upstream import toolchain


def check_device(plan: Plan) -> None:
    if not plan.connection.can_step:
        cause = (
            "a runner starts afresh for each call, so the cache would not last to the next token"
        )
        raise EtprofError("Choosing the device", cause, "a device with Python, without runner=")


def measure(
    program: LanguageProgram, floating: FloatModel | None, task: texts.Task, plan: Plan
) -> tuple[Built, Built, Transcript]:
    """Prefill, decode, and what spans both."""
    convention = program.convention
    _check_vocabulary(program, floating)
    task.check_fit(convention.max_length, convention.vocabulary)
    is_given = program.built.graphs is None
    if is_given and floating:  # for a program that etprof builds, these come before the build
        check_rope(floating, task)
        greedy.check_against_generate(floating, max(task.prompts, key=len), task.new_tokens)
    plan.progress("Writing the answers")
    try:
        with plan.connection.open(program.built.runnable, plan.threads) as session:
            writer = answers.Writer(session, convention, floating, task, is_given)
            written = [texts.with_texts(writer.answer(p), task.tokenizer) for p in task.prompts]
    except EtprofError as error:
        raise repair.explain_run(error, program.built, plan) from error.__cause__

    plan.progress("Timing")
    prompt, fed = task.prompts[0], answers.tokens_to_time(written[0], task.new_tokens)
    timed = speed.time_phases(program, floating, prompt, fed, plan)
    prefill = timed.prefill.with_fields(outputs=writer.prefill_errors.result())
    decode = timed.decode.with_fields(outputs=writer.decode_errors.result())

    notes = [*(floating.notes if floating else []), *writer.notes()]
    if not plan.errors:
        notes.append("No per-layer error was measured, as asked.")
    elif program.built.graphs:
        plan.progress("Measuring errors")
        prefill, decode = layer_errors.add_layer_errors(
            prefill, decode, convention, prompt, fed, plan
        )
    elif floating:
        notes.append("There are no per-layer errors for a given .pte. Pass the model in its place.")

    prefill, decode = rewrite_checks.add_checks(prefill), rewrite_checks.add_checks(decode)
    pieces = texts.pieces(written, task.tokenizer)
    transcript = Transcript(
        tuple(written), timed.token_times, convention.max_length, pieces, is_given
    )
    return _annotate(prefill, notes, plan), _annotate(decode, notes, plan), transcript


def _check_vocabulary(program: LanguageProgram, floating: FloatModel | None) -> None:
    if floating and floating.vocabulary != program.convention.vocabulary:
        raise EtprofError(
            "Comparing the outputs",
            f"the reference has {floating.vocabulary:,} tokens, and the program has "
            f"{program.convention.vocabulary:,}",
            "pass as reference= the model that the program was exported from",
        )


def _annotate(built: Built, notes: list[str], plan: Plan) -> Built:
    environment = toolchain.environment(plan.threads) | built.measurement.environment
    return built.with_fields(notes=(*notes, *built.measurement.notes), environment=environment)
