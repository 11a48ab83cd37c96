"""A pipeline's HTML report, and the summary that a notebook cell shows."""

from functools import partial
from typing import Any

from etprof.analysis.pipeline.tables import PipelineTables
from etprof.records.pipeline import SHAPE_CHANGES, TEXT_CHANGES
from etprof.views import grids, markup, profile_group, sections
from etprof.views import verdict as of_profile
from etprof.views.pipeline import charts, verdict
from etprof.views.report import SIGNATURE as SIGNATURE
from etprof.views.sections import Section

_OUTPUT_COLUMNS = (
    *("output", "shape", "dtype", "sqnr_db", "max_abs_error", "cosine"),
    *(SHAPE_CHANGES, TEXT_CHANGES),
)


def overview(run: PipelineTables) -> dict[str, Any]:
    """Return the template values for the overview in the cell, the explorer and the report."""
    return {
        "title": run.title,
        "build": of_profile.build(run.whole),
        "sentences": verdict.sentences(run),
        "figures": verdict.headline(run),
        "findings": _findings(run),
        "parts": verdict.parts_grid(run),
        "source": run.timing_source,
        "notes": run.notes,
    }


def outputs_grid(run: PipelineTables) -> grids.Grid:
    wanted = dict.fromkeys([*_OUTPUT_COLUMNS, *run.breakdown.metrics])
    return grids.grid(run.outputs[[column for column in wanted if column in run.outputs]])


def _findings(run: PipelineTables) -> Any:
    owners = [run.profiles.get(part, run.whole) for part in run.findings["part"]]
    return profile_group.findings_with_figures(run.findings, owners)


def cell(run: PipelineTables) -> str:
    return markup.render("pipeline/cell.html", **overview(run))


def page(run: PipelineTables) -> str:
    values = overview(run)
    return sections.page(values, sections.opening(values), sections_of(run))


def anchors(run: PipelineTables) -> dict[str, str]:
    """The anchor of each part's section. It is a number, because a name can be any text."""
    return {name: f"part-{number}" for number, name in enumerate(run.profiles, 1)}


def sections_of(run: PipelineTables) -> list[Section]:
    macros = markup.macros("pipeline/report.html")

    def part(name: str, anchor: str) -> str:
        summed_up = profile_group.member(run.profiles[name], anchor, f"run.profiles[{name!r}]")
        return markup.macros().caption("These figures are of one call.") + summed_up

    parts = [
        Section(name, partial(part, name, anchor), own_anchor=anchor)
        for name, anchor in anchors(run).items()
    ]
    return [
        sections.of_findings(partial(_findings, run)),
        Section("Parts", lambda: macros.part_times(charts.times(run), verdict.parts_grid(run))),
        Section("Result", lambda: macros.result(outputs_grid(run))),
        *parts,
        sections.of_notes(run.notes),
        sections.of_environment(run.environment, grids.pairs(run.summary)),
    ]
