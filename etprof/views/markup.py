"""Renders the Jinja templates.

Each value is HTML-escaped, control characters are made visible, and absolute paths are reduced to
file names.
"""

from functools import cache
from importlib import resources
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from etprof.analysis import words
from etprof.views import wording
from etprof.views.charts.shapes import paint


def render(template: str, **context: Any) -> str:
    return _environment().get_template(template).render(context)


def macros(template: str = "macros.html") -> Any:
    """The macros of a template, to call from Python."""
    return _environment().get_template(template).module


def draw() -> Any:
    """The macros of charts.html, to call from Python."""
    return macros("charts.html")


def compile_report() -> None:
    """Compile the report's templates ahead of rendering."""
    for template in ("macros.html", "charts.html", "page.html", "report.html", "graph.html"):
        _environment().get_template(template)


@cache
def asset(name: str) -> Markup:
    """Return one of this package's style sheets or scripts, ready to inline in a page."""
    file = resources.files("etprof.views") / "templates" / name
    return Markup(file.read_text(encoding="utf-8"))


def _sanitize(value: Any) -> Any:
    if not isinstance(value, str) or isinstance(value, Markup):
        return value
    text = wording.pathless(value)
    return text if text.isprintable() else "\n".join(map(wording.printable, text.split("\n")))


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("etprof.views"),
        autoescape=True,
        finalize=_sanitize,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.globals |= {
        "asset": asset,
        "paint": paint,
        "show": wording.show,
        "count": words.count,
    }
    return environment
