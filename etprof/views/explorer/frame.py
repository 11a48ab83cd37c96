"""The building blocks of every explorer: HTML panels, tabs, and the outer box."""

import html
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import ipywidgets as widgets
from markupsafe import Markup

from etprof.views import markup


def panel(content: str, *classes: str) -> widgets.HTML:
    widget = widgets.HTML(content)
    for name in ("etprof", "mathjax_ignore", *classes):
        widget.add_class(name)
    return widget


def strip(kind: str, *parts: widgets.Widget) -> widgets.HBox:
    return widgets.HBox(parts).add_class(f"etprof-{kind}")


def button(text: str, action: Callable[[], None]) -> widgets.Button:
    made = widgets.Button(description=text)
    made.on_click(lambda _: action())
    return made


def set_visible(widget: widgets.Widget, visible: bool) -> None:
    widget.layout.display = None if visible else "none"


def script(code: str) -> str:
    """Return HTML that runs the JavaScript `code` when shown. Widgets never run a <script> tag."""
    return f'<style onload="{html.escape(code)}"></style>'


class Tabs:
    """Tabs made of buttons, because `ipywidgets.Tab` freezes if JupyterLab restores it off screen.

    A page is made when it is first opened, unless `make` was called for it.
    """

    def __init__(
        self,
        pages: Mapping[str, Callable[[], widgets.Widget]],
        on_open: Callable[[str], None] = lambda title: None,
    ) -> None:
        self._makers, self._on_open = pages, on_open
        self._made: dict[str, widgets.Widget] = {}
        self._buttons = {title: button(title, partial(self.open, title)) for title in pages}
        self.bar = strip("tabs", *self._buttons.values())
        self.pages = widgets.VBox().add_class("etprof-pages")
        self.open(next(iter(pages)))

    def make(self, title: str) -> None:
        if title not in self._made:
            self._made[title] = self._makers[title]()
            set_visible(self._made[title], False)
            self.pages.children = tuple(self._made.values())

    def open(self, title: str) -> None:
        self.make(title)
        for name, page in self._made.items():
            set_visible(page, name == title)
        for name, each in self._buttons.items():
            each.button_style = "primary" if name == title else ""
        self._on_open(title)


class Explorer(widgets.VBox):
    """The outermost widget.

    `summary` returns the static HTML that a saved notebook shows instead.
    """

    def __init__(self, summary: Callable[[], str], *parts: widgets.Widget) -> None:
        style = "".join(map(markup.asset, ("parts.css", "charts.css", "graph.css", "explorer.css")))
        head = f"<style>{style}</style>{script(str(markup.asset('explorer.js')))}"
        super().__init__([widgets.HTML(head, layout={"display": "none"}), *parts])
        self.add_class("etprof-explorer")
        self._summary = summary

    def _ipython_display_(self) -> None:
        from IPython.display import display

        stand_in = markup.render("stand_in.html", summary=Markup(self._summary()))
        display({"text/html": stand_in}, raw=True)
        display(self._repr_mimebundle_(), raw=True)

    def _repr_mimebundle_(self, **options: Any) -> dict[str, Any]:
        bundle: dict[str, Any] = super()._repr_mimebundle_(**options)
        return bundle | {"text/plain": "Run this cell to open the explorer."}
