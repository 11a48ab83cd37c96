"""A language model's HTML report, and the summary that a notebook cell shows."""

import re
from functools import partial
from typing import Any

from markupsafe import Markup, escape

from etprof.analysis.generation.tables import GenerationTables
from etprof.views import grids, markup, profile_group, rows, sections
from etprof.views import verdict as of_profile
from etprof.views.charts import footprint
from etprof.views.generation import charts, verdict
from etprof.views.report import SIGNATURE as SIGNATURE
from etprof.views.sections import Section
from etprof.views.wording import printable

_CELL_ANSWERS = 2
_NEWLINE_MARK = "↵"
_MOST_TOKENS = 2000  # rows of the report's table
_TOKEN_NAMES = {
    "float_token": "Float's top token",
    "et_token": "ExecuTorch's",
    "nll": "NLL",
    "float_nll": "Float's NLL",
}


def overview(run: GenerationTables) -> dict[str, Any]:
    """Return the template values for the overview in the cell, the explorer and the report."""
    return {
        "title": run.title,
        "build": of_profile.build(run.decode),
        "gains": verdict.search_outcome(run),
        "sentences": verdict.sentences(run),
        "figures": verdict.headline(run),
        "findings": _findings(run),
        "source": run.timing_source,
        "notes": run.notes,
    }


def answers(run: GenerationTables) -> list[dict[str, Any]]:
    """Return each prompt's float and ExecuTorch texts, split where they first differ."""
    found = []
    for answer in run.transcript.answers:
        shared = len(answer.shared_text if answer.float_tokens else answer.et_text)
        sides = {"Float": answer.float_text} if answer.float_tokens else {}
        sides["ExecuTorch"] = answer.et_text
        parted = {
            side: (_verbatim(text[:shared]), _verbatim(text[shared:]))
            for side, text in sides.items()
        }
        remark = verdict.difference(answer)
        found.append({"prompt": _verbatim(answer.prompt_text), "sides": parted, "remark": remark})
    return found


def _verbatim(text: str) -> Markup:
    """Escape generated text here, because the templates would shorten any file path in it."""
    marked = _NEWLINE_MARK.join(map(printable, text.split("\n")))
    # Several newlines in a row break the line once, so that they leave no tall blank.
    return escape(re.sub(f"{_NEWLINE_MARK}+", "\\g<0>\n", marked))


def _findings(run: GenerationTables) -> Any:
    owners = [run.phases[phase or "decode"] for phase in run.findings["phase"]]
    return profile_group.findings_with_figures(run.findings, owners)


def cell(run: GenerationTables) -> str:
    return markup.render(
        "generation/cell.html", **overview(run), answers=answers(run)[:_CELL_ANSWERS]
    )


def page(run: GenerationTables) -> str:
    values = overview(run)
    return sections.page(values, sections.opening(values), sections_of(run))


def sections_of(run: GenerationTables) -> list[Section]:
    phases = [
        Section(name.capitalize(), partial(profile_group.member, tables, name, f"run.{name}"))
        for name, tables in reversed(run.phases.items())
    ]
    return [
        sections.of_findings(partial(_findings, run)),
        Section("Answers", partial(_answers_section, run)),
        Section("Steps", lambda: markup.draw().chart(charts.steps(run))),
        *phases,
        Section("Memory", partial(_memory, run)),
        sections.of_notes(run.notes),
        sections.of_environment(run.environment, grids.pairs(run.summary)),
    ]


def _answers_section(run: GenerationTables) -> str:
    tokens = run.tokens.head(_MOST_TOKENS)
    if run.summary["compared_tokens"]:
        tokens = tokens.assign(float_token=tokens["float_token"].map(repr))
    tokens = tokens.assign(et_token=tokens["et_token"].map(repr))
    kind_names = {"local_sqnr_db": "Median local SQNR", "worst_sqnr_db": "Worst"}
    return markup.render(
        "generation/report.html",
        answers=answers(run),
        divergence=charts.divergence(run),
        tokens=grids.grid(tokens, _TOKEN_NAMES, hide=["float_id", "et_id"]),
        all_tokens=len(run.tokens),
        kinds=grids.grid(run.kinds, kind_names),
    )


def _memory(run: GenerationTables) -> str:
    decode = rows.folded(rows.of(run.decode), run.decode.blocks)
    weights = footprint.weights(run.decode, decode, None, 8)
    return markup.draw().bars(charts.memory(run)) + markup.draw().bars(weights)
