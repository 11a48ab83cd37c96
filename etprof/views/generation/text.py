"""A language model's summary for a terminal."""

from collections.abc import Iterator

from etprof.analysis.generation.tables import GenerationTables
from etprof.analysis.words import count
from etprof.records.generation import Answer
from etprof.views import profile_group, text
from etprof.views import verdict as of_profile
from etprof.views.generation import verdict
from etprof.views.wording import printable

_ANSWERS = 3
_MARK = "▶"
_PROMPT_CHARACTERS = 200


def summary(run: GenerationTables) -> str:
    answers = run.transcript.answers
    more = []
    if len(answers) > _ANSWERS:
        more.append(f"{count(len(answers) - _ANSWERS, 'more prompt')} in `text`.")
    opening = [[of_profile.subject(run.decode)], *text.gain_blocks(verdict.search_outcome(run))]
    details = [*map(_answer, answers[:_ANSWERS]), more]
    return profile_group.terminal_summary(
        run, opening, verdict.sentences(run), verdict.headline(run), details
    )


def _answer(answer: Answer) -> Iterator[str]:
    prompt = answer.prompt_text
    if len(prompt) > _PROMPT_CHARACTERS:
        prompt = f"…{prompt[-_PROMPT_CHARACTERS:]}"
    texts = {"Float": answer.float_text} if answer.float_tokens else {}
    texts["ExecuTorch"] = answer.et_text
    remark = verdict.difference(answer)
    if answer.float_tokens and answer.float_tokens != answer.et_tokens:
        shared = len(answer.shared_text)
        texts = {side: each[:shared] + _MARK + each[shared:] for side, each in texts.items()}
        remark = f"{remark.removesuffix('.')}, at {_MARK}."
    lines = {"Prompt": prompt, **texts, "": remark}
    yield from text.pairs({name: printable(line) for name, line in lines.items()})
