"""Profile a language model's text generation: time to first token, tokens/s and accuracy.

With a goal, such as --at-most kl=0.1, find the best recipe. Exits with 1 if none meets the goal.
"""

import argparse
from typing import Any

import etprof
from etprof.cli import device, flags, optimize, output, profile
from etprof.errors import EtprofError, stage
from etprof.formats import files

_FLAGS: flags.Flags = {
    "tokenizer": (str, "the tokenizer's name or folder (default: the model's)"),
    "recipe": (
        str,
        "fp32, int8-dynamic or 8da4w (default: 8da4w, or int8-dynamic for an encoder-decoder; "
        "each with an 8-bit embedding)",
    ),
    "new_tokens": (int, "the most tokens to generate for each prompt (default: 32)"),
    "max_length": (int, "how many token positions the KV cache holds"),
    "reference": (str, "the name or folder of the float model of a .pte"),
    **{name: profile.FLAGS[name] for name in ("etrecord", "threads", "runs", "out")},
}
_GOAL_FLAGS: flags.Flags = {
    "minimize": (str, "search for the recipe with the least size (the default), time or memory"),
    "time_limit_s": (float, "the seconds after which a search ends with the best so far"),
}


def configure(parser: argparse.ArgumentParser) -> None:
    text = "a transformers model's name or folder, or a .pte"
    parser.add_argument("model", metavar="MODEL", help=text)
    text = "text, or a WAV file for a speech model; only the first is timed"
    parser.add_argument("prompts", metavar="PROMPT", nargs="+", help=text)
    text = "put each prompt into the tokenizer's chat template, as a user's message"
    parser.add_argument("--chat", action="store_true", help=text)
    flags.add(parser, _FLAGS | _GOAL_FLAGS)
    optimize.add_limit_flags(parser, at_least="top1_agreement=0.9", at_most="kl=0.1")
    profile.add_recipe_flags(parser)
    text = "skip the per-layer errors, which is quicker"
    parser.add_argument("--no-errors", action="store_true", help=text)
    device.add_flags(parser)
    output.add_flag(parser, ".html, .csv or .json (a saved result)")


def run(arguments: argparse.Namespace) -> int:
    outputs = output.prepare(arguments, etprof.Generation)
    call = flags.given(arguments, _FLAGS)
    call |= {"device": device.read(arguments), "errors": not arguments.no_errors}
    call["recipe"] = profile.read_recipe(arguments, arguments.recipe)
    model, prompts = arguments.model, arguments.prompts
    is_program = model.endswith(".pte") or files.expanded(model).is_file()
    goal = _read_goal(arguments)
    if goal and (is_program or arguments.reference or arguments.etrecord):
        cause = "a search builds its own programs, so it takes no .pte, reference or ETRecord"
        raise EtprofError("Reading the arguments", cause, "the model's name or folder alone")
    if arguments.chat:
        call["tokenizer"] = arguments.tokenizer or (arguments.reference if is_program else model)
        prompts = _as_chats(prompts, call["tokenizer"])
    if arguments.reference:
        call["reference"] = _load(arguments.reference)
    if goal:
        best = etprof.optimize_generation(_load(model), prompts, **call, **goal)
        output.show(best, outputs)
        return 0 if best.summary["target_met"] else 1
    result = etprof.profile_generation(model if is_program else _load(model), prompts, **call)
    return output.show(result, outputs)


def _read_goal(arguments: argparse.Namespace) -> dict[str, Any]:
    """The arguments of `optimize_generation` that were given. Without any, nothing is searched."""
    return flags.given(arguments, _GOAL_FLAGS) | optimize.read_limits(arguments)


def _load(name: str) -> Any:
    advice = "the name or the folder of a language model, after `pip install transformers`"
    with stage(f"Loading {name}", advice):
        import transformers

        config = transformers.AutoConfig.from_pretrained(name)
        loader: Any = transformers.AutoModelForCausalLM
        if (
            type(config) in transformers.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING
            and config.is_encoder_decoder
        ):
            loader = transformers.AutoModelForSpeechSeq2Seq
        elif config.is_encoder_decoder:
            loader = transformers.AutoModelForSeq2SeqLM
        return loader.from_pretrained(name, dtype="float32")


def _as_chats(prompts: list[str], name: str | None) -> list[list[int]]:
    with stage("Applying the chat template", "--tokenizer with one that has a template"):
        from transformers import AutoTokenizer

        if name is None:
            raise ValueError("a .pte has no tokenizer")
        tokenizer: Any = AutoTokenizer.from_pretrained(name)
        chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
        return tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
