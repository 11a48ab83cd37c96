"""Renders the templates. Every value is escaped, and loses control characters and folders."""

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


def macros() -> Any:
    """The macros of macros.html, to call from Python."""
    return _environment().get_template("macros.html").module


def draw() -> Any:
    """The macros of charts.html, to call from Python."""
    return _environment().get_template("charts.html").module


def compile_report() -> None:
    """Compile a report's templates now, and not as it is rendered."""
    for template in ("macros.html", "charts.html", "report.html", "graph.html"):
        _environment().get_template(template)


@cache
def asset(name: str) -> Markup:
    """A style sheet or a script of this package, to put in a page as it is."""
    file = resources.files("etprof.views") / "templates" / name
    return Markup(file.read_text(encoding="utf-8"))


def _harmless(value: Any) -> Any:
    if not isinstance(value, str) or isinstance(value, Markup):
        return value
    text = wording.pathless(value)
    return text if text.isprintable() else "\n".join(map(wording.printable, text.split("\n")))


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("etprof.views"),
        autoescape=True,
        finalize=_harmless,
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
