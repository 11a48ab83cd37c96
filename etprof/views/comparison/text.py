"""A comparison as plain text, and as Markdown for a pull request."""

import re
from collections.abc import Iterator

from etprof.analysis.comparison.tables import ComparisonTables
from etprof.analysis.words import count
from etprof.views.comparison import content, scaling
from etprof.views.grids import Grid
from etprof.views.markdown import code, escaped
from etprof.views.terminal import aligned, joined, table, wrapped
from etprof.views.text import finding_heading
from etprof.views.wording import printable

SIGNATURE = "<!-- etprof comparison -->"

_LAYERS = 8
_FINDINGS = 3


def summary(comparison: ComparisonTables) -> str:
    failures = [f"{name}: {cause}" for name, cause in comparison.failures.items()]
    remarks = [content.sources(comparison), *(f"Note: {note}" for note in comparison.notes)]
    ruined = [f"{name}: {sentence}" for name, sentence in content.ruined(comparison).items()]
    blocks = [
        [comparison.title],
        [line for text in ruined for line in wrapped(printable(text))],
        _conclusions(comparison),
        _findings(comparison),
        aligned(content.main(comparison)),
        aligned(scaling.layer_grid(comparison.scaling_analysis, _LAYERS)),
        aligned(content.pytorch(comparison)),
    ]
    for texts in (failures, remarks):
        blocks.append([line for text in texts for line in wrapped(text)])
    return joined(blocks)


def _conclusions(comparison: ComparisonTables) -> Iterator[str]:
    for finding in comparison.findings.to_dict("records"):
        yield finding_heading(finding)
        yield from wrapped(printable(f"{finding['message']} {finding['fix']}"), "  ", "  ")


def _findings(comparison: ComparisonTables) -> Iterator[str]:
    found = content.findings(comparison)
    for finding in found[:_FINDINGS]:
        yield from wrapped(printable(f"{finding['variant']}, {finding_heading(finding)}"))
        yield from wrapped(printable(finding["message"]), "  ", "  ")
    if found:
        more = f"{count(len(found) - _FINDINGS, 'more finding')}, and " if found[_FINDINGS:] else ""
        yield f"See comparison[name].findings for {more}each fix."


def _markdown_findings(comparison: ComparisonTables) -> list[str]:
    items = [
        f"- {code(each['variant'])}, **{finding_heading(each)}**. {escaped(each['message'])} "
        f"Fix: {escaped(each['fix'])}"
        for each in content.findings(comparison)
    ]
    blocks = ["\n".join(items[:_FINDINGS])]
    if rest := items[_FINDINGS:]:
        blocks += _collapsible(count(len(rest), "more finding"), "\n".join(rest))
    return blocks


def markdown(comparison: ComparisonTables) -> str:
    blocks = [SIGNATURE, f"### {code(comparison.title)}"]
    for name, sentence in content.ruined(comparison).items():
        blocks.append(f"{code(name)}: **{escaped(sentence)}**")
    blocks += map(escaped, comparison.findings["message"])
    blocks += _markdown_findings(comparison)
    blocks.append(_table(content.main(comparison)))
    blocks.append(_table(scaling.layer_grid(comparison.scaling_analysis, _LAYERS)))
    blocks += [f"{code(name)}: {code(cause)}" for name, cause in comparison.failures.items()]
    blocks += [_table(content.pytorch(comparison)), escaped(content.sources(comparison))]
    for name in content.others(comparison):
        if layers := _table(content.differences(comparison, name, _LAYERS)):
            lead = f"{code(name)} against {code(comparison.baseline)}:"
            blocks += _collapsible("Layers that differ most", f"{lead}\n\n{layers}", name)
    if comparison.notes:
        blocks += _collapsible(
            "Notes", "\n".join(f"- {escaped(note)}" for note in comparison.notes)
        )
    return "\n\n".join(filter(None, blocks)) + "\n"


def _collapsible(heading: str, body: str, name: str = "") -> list[str]:
    if name:  # Markdown escapes do not work inside HTML, so use HTML entities
        entities = re.sub(r"[^\w ,-]|_", lambda match: f"&#{ord(match[0])};", printable(name))
        heading += f": <code>{entities}</code>"
    return [f"<details><summary>{heading}</summary>", body, "</details>"]


def _table(grid: Grid) -> str:
    if not grid.rows:
        return ""
    rows = []
    for (name, _), *figures in grid.rows:
        rows.append([code(name).replace("|", r"\|"), *(escaped(text) for text, _ in figures)])
    return table(grid, [escaped(column.heading) for column in grid.columns], rows, "pipe")
