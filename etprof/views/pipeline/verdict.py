"""The sentences, headline figures and table of parts that open a pipeline's report."""

import math

from etprof.analysis.accuracy import quality
from etprof.analysis.pipeline.findings import describe_changes
from etprof.analysis.pipeline.tables import PipelineTables
from etprof.analysis.words import count, listed
from etprof.records.measurement import HOST
from etprof.views import grids, sources
from etprof.views.verdict import Figure, margin
from etprof.views.wording import known, show

_COSTLIEST = 3


def sentences(run: PipelineTables) -> dict[str, str]:
    found = {"Speed": _speed(run), "Cost": _cost(run), "Result": result(run)}
    return {topic: text for topic, text in found.items() if text}


def _speed(run: PipelineTables) -> str:
    summary = run.summary
    parts, rest_ms = count(summary["parts"], "part"), show("ms", summary["rest_ms"])
    parts_ms = show("ms", summary["parts_ms"])
    if sources.is_lower_bound(run.whole):
        parts_ms = f"at least {parts_ms}"
    if run.whole.origin == HOST:
        return (
            f"One input takes {show('ms', summary['et_ms'])}: {parts_ms} in {parts} on ExecuTorch, "
            f"and {rest_ms} that stays in PyTorch. All in PyTorch eager, in float, it takes "
            f"{show('ms', summary['torch_ms'])}."
        )
    rest = f"The code that stays in PyTorch takes {rest_ms} on the host."
    if not known(summary["et_ms"]):
        return f"The parts' times cannot be added up. {rest}"
    where = "on an emulator" if summary["emulated"] else f"on {summary['device']}"
    if summary["estimated"]:
        where = "by estimate"
    return f"One input takes {parts_ms} in {parts}, {where}. {rest}"


def _cost(run: PipelineTables) -> str:
    parts = run.parts.loc[list(run.recipes)]
    slowest = parts[parts["et_pct"] > 0].nlargest(_COSTLIEST, "et_pct")
    shares = [
        f"{name} ({show('pct', row.et_pct)}, in {count(int(row.calls), 'call')})"
        for name, row in slowest.iterrows()
    ]
    if not shares:
        return ""
    return f"The slowest {'parts are' if len(shares) > 1 else 'part is'} {listed(shares)}."


def is_ruined(run: PipelineTables) -> bool:
    return run.whole.weakest.sqnr_db < quality.RUINED_DB


def result(run: PipelineTables) -> str:
    sqnr, inputs = run.summary["sqnr_db"], count(run.breakdown.inputs, "input")
    if run.changed_outputs:
        text = describe_changes(run)
    elif not len(run.outputs):
        text = "The result's error was not measured."
    elif not known(sqnr) and not run.outputs["dtype"].eq("str").any():
        text = f"On {inputs}, the result is empty, as PyTorch's is. So it shows no error."
    elif not known(sqnr) or sqnr == math.inf:  # a text has no SQNR
        text = f"On {inputs}, the result equals PyTorch's."
    elif sqnr >= quality.ROUNDING_DB:
        text = f"On {inputs}, the result matches PyTorch's to rounding ({show('db', sqnr)} SQNR)."
    else:
        lead = "The result is ruined. " if is_ruined(run) else ""
        output = "its worst output" if len(run.outputs) > 1 else "it"
        text = f"{lead}On {inputs}, {output} has an SQNR of {show('db', sqnr)} against PyTorch's."
    worst = run.summary["worst_part_sqnr_db"]
    if worst < quality.ROUNDING_DB:
        part = run.parts["sqnr_db"].idxmin()
        text += f" Of the parts, {part} adds the most error ({show('db', worst)})."
    return text


def headline(run: PipelineTables) -> list[Figure]:
    on_host = run.whole.origin == HOST
    covers = "the parts and the rest" if on_host else "the parts alone"
    if sources.is_lower_bound(run.whole):
        covers += ", at least"
    wanted = {
        "et_ms": ("With ExecuTorch", covers + margin(run.summary, "et", ", {}")),
        "rest_ms": ("Stays in PyTorch", "" if on_host else "on the host"),
        "torch_ms": (
            "PyTorch eager",
            margin(run.summary, "torch", "{}") if on_host else "on the host",
        ),
        "speedup": ("Speed-up", _speedup_remark(run)),
        "sqnr_db": ("Result SQNR", "worst output" if len(run.outputs) > 1 else "higher is closer"),
        "pte_bytes": ("Program size", "of all parts"),
    }
    return [
        Figure(name, show(key, run.summary[key]), remark)
        for key, (name, remark) in wanted.items()
        if known(run.summary[key])
    ]


def _speedup_remark(run: PipelineTables) -> str:
    if is_ruined(run):
        return "with a ruined result"
    return "with a changed result" if run.changed_outputs else "over eager"


def parts_grid(run: PipelineTables) -> grids.Grid:
    names = {"torch_ms": "PyTorch eager" if run.whole.origin == HOST else "PyTorch (host)"}
    if run.summary["estimated"]:
        names["et_ms"] = "ExecuTorch (estimate)"
    return grids.grid(run.parts.reset_index(), names, hide=["programs", "error"])
