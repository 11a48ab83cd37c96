"""A pipeline's findings: those about its final result, and those of each part."""

import math
from collections.abc import Iterator

import pandas as pd

from etprof.analysis.accuracy import quality
from etprof.analysis.findings.finding import SEVERITIES, Finding
from etprof.analysis.layers import Cells, frame
from etprof.analysis.pipeline.evidence import PipelineEvidence
from etprof.analysis.words import count, listed
from etprof.records.recipe import Recipe

_BLANK = {
    **dict.fromkeys(["code", "severity", "part", "layer", "module", "message", "fix"], ""),
    "cost": 0.0,
    "recipe": None,
    "layers": (),
    "expected_sqnr_db": math.nan,
}
_NAMED_OUTPUTS = 3


def finding_table(run: PipelineEvidence) -> pd.DataFrame:
    """Each `recipe` is a mapping by part, which `profile_pipeline` takes as it is."""
    rows = [*_result_changed(run), *_poor_result(run), *_left_out(run)]
    for name, profile in run.profiles.items():
        part = run.breakdown.usage[name].part
        for row in profile.findings.to_dict("records"):
            recipe = row["recipe"] and run.recipes | {part: row["recipe"]}
            rows.append({str(key): row[key] for key in row} | {"part": name, "recipe": recipe})
    rows.sort(key=lambda row: SEVERITIES.index(row["severity"]))
    return frame(rows, _BLANK)


def describe_changes(run: PipelineEvidence) -> str:
    """Say which outputs have another shape or text than in PyTorch."""
    names = [repr(name) for name in run.changed_outputs]
    if len(names) > _NAMED_OUTPUTS:
        names[_NAMED_OUTPUTS:] = [f"{len(names) - _NAMED_OUTPUTS} more"]
    texts = {each.name for each in run.whole.measurement.outputs if each.dtype == "str"}
    what = "text" if texts.issuperset(run.changed_outputs) else "shape"
    most = max(run.changed_outputs.values())
    return (
        f"The result changes {what}, so it has no SQNR. For {most} of "
        f"{count(run.breakdown.inputs, 'input')}, it differs from PyTorch's in {listed(names)}."
    )


def _result_changed(run: PipelineEvidence) -> Iterator[Cells]:
    if not run.changed_outputs:
        return
    advice = "Judge it by your metrics, in `outputs`."
    if not run.breakdown.metrics:
        advice = "Pass metrics= to judge it: they get both arrays, whatever their shapes."
    yield _blaming_a_part(run, Finding("result-changed", "warning", describe_changes(run), advice))


def _poor_result(run: PipelineEvidence) -> Iterator[Cells]:
    weakest = run.whole.weakest
    if not weakest.sqnr_db < quality.POOR_DB:
        return
    severity = "error" if weakest.sqnr_db < quality.RUINED_DB else "warning"
    message = (
        f"{weakest.subject} of the final result has an SQNR of {weakest.sqnr_db:z.1f} dB, with the "
        "parts on ExecuTorch."
    )
    cost = min(quality.POOR_DB - weakest.sqnr_db, 200)
    yield _blaming_a_part(run, Finding("poor-result", severity, message, "", cost))


def _blaming_a_part(run: PipelineEvidence, finding: Finding) -> Cells:
    """Name the part that adds the most error, and offer to keep it in float."""
    row = finding.as_row()
    sqnrs = run.parts["sqnr_db"].dropna()
    if sqnrs.empty or sqnrs.min() >= quality.ROUNDING_DB:
        row["message"] += (
            " Each part alone matches PyTorch to rounding. So the code around them magnifies "
            "rounding, as a threshold or a sort does, or it reads a part's state or hooks."
        )
        return row
    part = str(sqnrs.idxmin())
    row["message"] += f" Of the parts, {part} adds the most error ({sqnrs.min():z.1f} dB)."
    if not run.recipes[part].format.is_float32:
        row["recipe"] = run.recipes | {part: Recipe("fp32")}
        fix = f"To see that part's share, try recipe=run.recipes | {{{part!r}: 'fp32'}}."
        row["fix"] = f"{row['fix']} {fix}".strip()
    return row | {"part": part}


def _left_out(run: PipelineEvidence) -> Iterator[Cells]:
    for part, cause in run.breakdown.left_out.items():
        message = f"{part} stays in PyTorch: {cause.rstrip('.')}."
        fix = "Name its submodules in parts=. If a build failed, another recipe may work too."
        yield Finding("part-left-out", "warning", message, fix).as_row() | {"part": part}
