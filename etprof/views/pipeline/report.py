"""A pipeline's HTML report, and the summary that a notebook cell shows."""

from typing import Any

from etprof.analysis.pipeline.tables import PipelineTables
from etprof.records.pipeline import SHAPE_CHANGES, TEXT_CHANGES
from etprof.views import grids, markup, profile_group
from etprof.views import verdict as of_profile
from etprof.views.pipeline import charts, verdict
from etprof.views.report import SIGNATURE as SIGNATURE

_OUTPUT_COLUMNS = (
    *("output", "shape", "dtype", "sqnr_db", "max_abs_error", "cosine"),
    *(SHAPE_CHANGES, TEXT_CHANGES),
)


def overview(run: PipelineTables) -> dict[str, Any]:
    """Return the template values for the overview in the cell, the explorer and the report."""
    owners = [run.profiles.get(part, run.whole) for part in run.findings["part"]]
    return {
        "title": run.title,
        "build": of_profile.build(run.whole),
        "sentences": verdict.sentences(run),
        "figures": verdict.headline(run),
        "findings": profile_group.findings_with_figures(run.findings, owners),
        "parts": verdict.parts_grid(run),
        "source": run.timing_source,
        "notes": run.notes,
    }


def outputs_grid(run: PipelineTables) -> grids.Grid:
    wanted = dict.fromkeys([*_OUTPUT_COLUMNS, *run.breakdown.metrics])
    return grids.grid(run.outputs[[column for column in wanted if column in run.outputs]])


def cell(run: PipelineTables) -> str:
    return markup.render("pipeline/cell.html", **overview(run))


def page(run: PipelineTables) -> str:
    sections = {
        name: profile_group.section(profile) | {"code": f"run.profiles[{name!r}]"}
        for name, profile in run.profiles.items()
    }
    return markup.render(
        "pipeline/report.html",
        **overview(run),
        times=charts.times(run),
        outputs=outputs_grid(run),
        sections=sections,
        summary=grids.pairs(run.summary),
        environment=grids.pairs(run.environment),
    )
