"""Each kind of result lists its sections once. Its report and its explorer follow that list."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from markupsafe import Markup

from etprof.views import findings, grids, markup


@dataclass(frozen=True)
class Section:
    """A heading of the report, and a tab of the explorer."""

    title: str
    html: Callable[[], str]  # called when the section is first shown
    has_tab: bool = True  # false if another tab of the explorer already shows the same
    own_anchor: str = ""  # for a title that is the user's text

    @property
    def anchor(self) -> str:
        """The id of the report's heading."""
        return self.own_anchor or self.title.lower()


def page(overview: Mapping[str, Any], opening: str, sections: Sequence[Section]) -> str:
    """Render a report: the title from `overview`, the HTML in `opening`, and then each section."""
    return markup.render(
        "page.html",
        title=overview["title"],
        build=overview["build"],
        opening=Markup(opening),
        sections=[(section, Markup(section.html())) for section in sections],
    )


def opening(overview: Mapping[str, Any]) -> str:
    """The verdict and the headline figures."""
    keys = ("sentences", "figures", "source")
    return _macros().opening(overview.get("gains"), *(overview[key] for key in keys))


def of_findings(
    found: Callable[[], list[findings.Record]], why_none: str = findings.NO_PROBLEM
) -> Section:
    return Section("Findings", lambda: _macros().findings(found(), why_none), has_tab=False)


def of_notes(notes: Sequence[str]) -> Section:
    return Section("Notes", lambda: _macros().notes(notes), has_tab=False)


def of_environment(environment: Mapping[str, Any], summary: Mapping[str, str]) -> Section:
    return Section("Environment", lambda: _macros().environment(grids.pairs(environment), summary))


def _macros() -> Any:
    return markup.macros("sections.html")
