"""A pipeline's summary for a terminal."""

from etprof.analysis.pipeline.tables import PipelineTables
from etprof.views import profile_group, terminal
from etprof.views import verdict as of_profile
from etprof.views.pipeline import verdict


def summary(run: PipelineTables) -> str:
    opening = [[of_profile.subject(run.whole)]]
    parts = terminal.aligned(verdict.parts_grid(run))
    return profile_group.terminal_summary(
        run, opening, verdict.sentences(run), verdict.headline(run), [parts]
    )
