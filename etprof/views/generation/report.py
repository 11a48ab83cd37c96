"""A language model's HTML report, and the summary that a notebook cell shows."""

from typing import Any

from markupsafe import Markup, escape

from etprof.analysis.generation.tables import GenerationTables
from etprof.analysis.tables import Tables
from etprof.views import findings, grids, markup, rows, sources
from etprof.views import verdict as of_profile
from etprof.views.charts import blocks, footprint, timing
from etprof.views.generation import charts, verdict
from etprof.views.report import SIGNATURE as SIGNATURE
from etprof.views.wording import printable

_BARS = 12
_CELL_ANSWERS = 2
_MOST_TOKENS = 2000  # rows of the report's table
_TOKEN_NAMES = {"float_token": "Float's top token", "et_token": "ExecuTorch's", "nll": "NLL"}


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


def _findings(run: GenerationTables) -> list[findings.Record]:
    """Return the findings, each with its layer's figures from the phase that it is about."""
    by_phase = {name: findings.with_figures(run.findings, run.phases[name]) for name in run.phases}
    return [by_phase[phase or "decode"][n] for n, phase in enumerate(run.findings["phase"])]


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
    return escape("\n".join(map(printable, text.split("\n"))))


def cell(run: GenerationTables) -> str:
    return markup.render(
        "generation/cell.html", **overview(run), answers=answers(run)[:_CELL_ANSWERS]
    )


def page(run: GenerationTables) -> str:
    tokens = run.tokens.head(_MOST_TOKENS)
    if run.summary["compared_tokens"]:
        tokens = tokens.assign(float_token=tokens["float_token"].map(repr))
    tokens = tokens.assign(et_token=tokens["et_token"].map(repr))
    token_names = _TOKEN_NAMES | {"float_nll": "Float's NLL"}
    kind_names = {"local_sqnr_db": "Median local SQNR", "worst_sqnr_db": "Worst"}
    decode = rows.folded(rows.of(run.decode), run.decode.blocks)
    return markup.render(
        "generation/report.html",
        **overview(run),
        answers=answers(run),
        divergence=charts.divergence(run),
        tokens=grids.grid(tokens, token_names, hide=["float_id", "et_id"]),
        all_tokens=len(run.tokens),
        kinds=grids.grid(run.kinds, kind_names),
        steps=charts.steps(run),
        phases={name: _phase(run.phases[name]) for name in reversed(run.phases)},
        memory=charts.memory(run),
        weights=footprint.weights(run.decode, decode, None, 8),
        summary=grids.pairs(run.summary),
        environment=grids.pairs(run.environment),
    )


def _phase(tables: Tables) -> dict[str, Any]:
    table = rows.of(tables)
    folded = rows.folded(table, tables.blocks)
    by_module = tables.by_module(fold=True).replace({"module": {"": rows.ROOT}})
    return {
        "costliest": timing.latency(tables, folded, "layer", None, _BARS),
        "by_op": timing.latency(tables, table, "op", None, 8),
        "by_category": timing.latency(tables, table, "category", None, 8),
        "error": blocks.error(tables, table, fold=True),
        "modules": grids.grid(by_module, grids.layer_headings(tables)),
        "source": sources.per_layer_source(tables),
    }
