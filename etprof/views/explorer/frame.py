"""The building blocks of every explorer: HTML panels, tabs, the side panel and the outer box."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import ipywidgets as widgets
import traitlets
from anywidget import AnyWidget
from markupsafe import Markup

from etprof.analysis.words import unused
from etprof.views import markup
from etprof.views.sections import Section

Pages = Mapping[str, Callable[[], widgets.Widget]]  # by title, a function that makes the page


def _assets(*names: str) -> str:
    return "".join(map(markup.asset, names))


class Panel(AnyWidget):
    """Shows HTML, and passes its clicks to Python.

    A click on an element such as `<a data-layer="3">` calls `actions["layer"](3)`. explorer.js
    lists the actions.
    """

    _esm = _assets("scripts/graph.js", "scripts/explorer.js")
    value = traitlets.Unicode().tag(sync=True)

    def __init__(self, content: str = "", *classes: str, **actions: Callable[[int], None]) -> None:
        # The two "ignore" classes keep a notebook's MathJax away from names with dollar signs.
        classes = ("etprof", "mathjax_ignore", "tex2jax_ignore", *classes)
        super().__init__(value=content)
        for name in classes:
            self.add_class(name)
        self.actions = actions
        self.on_msg(self._receive)

    def _receive(self, widget: widgets.Widget, message: dict[str, Any], buffers: object) -> None:
        if action := self.actions.get(message["action"]):
            action(message["number"])


class KernelNotice(AnyWidget):
    """Says so when the kernel is gone or does not answer. It also carries the explorer's styles."""

    _esm = _assets("scripts/kernel_notice.js")
    _css = _assets("parts.css", "charts.css", "graph.css", "explorer.css")

    def __init__(self) -> None:
        super().__init__()
        self.add_class("etprof-notice")
        self.on_msg(lambda *_: self.send({}))


class Side:
    """The side panel. `describe` returns the HTML for the layer with a given row number."""

    def __init__(self, describe: Callable[[int], str]) -> None:
        self._describe = describe
        self.detail = self.panel("", "etprof-detail")

    def panel(self, content: str, *classes: str, **actions: Callable[[int], None]) -> Panel:
        """Return a panel whose links to layers open this side panel, and where Escape closes it."""
        return Panel(content, *classes, layer=self.show, close=lambda _: self.close(), **actions)

    def beside(self, main: widgets.Widget) -> widgets.HBox:
        return strip("beside", main, self.detail)

    def show(self, number: int) -> None:
        self.detail.value = self._describe(number)

    def close(self) -> None:
        self.detail.value = ""


def strip(kind: str, *parts: widgets.Widget) -> widgets.HBox:
    return widgets.HBox(parts).add_class(f"etprof-{kind}")


def button(text: str, action: Callable[[], None]) -> widgets.Button:
    made = widgets.Button(description=text)
    made.on_click(lambda _: action())
    return made


def set_visible(widget: widgets.Widget, visible: bool) -> None:
    widget.layout.display = None if visible else "none"


class Tabs:
    """Tabs made of buttons, because `ipywidgets.Tab` freezes if JupyterLab restores it off screen.

    A page is made when it is first opened, unless `make_all` was called.
    """

    def __init__(self, pages: Pages, on_open: Callable[[str], None] = lambda title: None) -> None:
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

    def make_all(self) -> None:
        for title in self._makers:
            self.make(title)

    def open(self, title: str) -> None:
        self.make(title)
        for name, page in self._made.items():
            set_visible(page, name == title)
        for name, each in self._buttons.items():
            each.button_style = "primary" if name == title else ""
        self._on_open(title)


Parts = tuple[Tabs, Sequence[widgets.Widget]]  # an explorer's tabs, and the widgets under their bar


class Explorer(widgets.VBox):
    """The outermost widget.

    `summary` returns the static HTML that a saved notebook shows instead, and `make_parts` the
    widgets inside.
    """

    def __init__(self, summary: Callable[[], str], make_parts: Callable[[], Parts]) -> None:
        self.tabs, body = make_parts()
        super().__init__([KernelNotice(), self.tabs.bar, *body])
        self.add_class("etprof-explorer")
        self._summary, self._make_parts = summary, make_parts
        self._was_shown = False

    def _ipython_display_(self) -> None:
        from IPython.display import display

        # All views of one widget share its state, so each further view gets widgets of its own.
        shown = Explorer(self._summary, self._make_parts) if self._was_shown else self
        self._was_shown = True
        stand_in = markup.render("stand_in.html", summary=Markup(self._summary()))
        display({"text/html": stand_in}, raw=True)
        display(shown._repr_mimebundle_(), raw=True)
        # Make every page now, so that clicks respond at once. An explorer inside one of these pages
        # is not displayed by itself, so it makes each of its own pages when that is opened.
        shown.tabs.make_all()

    def _repr_mimebundle_(self, **options: Any) -> dict[str, Any]:
        bundle: dict[str, Any] = super()._repr_mimebundle_(**options)
        return bundle | {"text/plain": "Run this cell to open the explorer."}


def pages_of(
    overview: Callable[[], widgets.Widget], sections: Sequence[Section], interactive: Pages
) -> Pages:
    """Return the overview and a page for each section.

    A page shows the section's HTML, unless `interactive` has a widget for its anchor.
    """

    def static(section: Section) -> widgets.Widget:
        return Panel(section.html())

    pages = {"Overview": overview}
    for section in sections:
        if section.has_tab:
            page = interactive.get(section.anchor, partial(static, section))
            pages[unused(section.title, pages)] = page
    return pages


def tabbed(summary: Callable[[], str], pages: Pages) -> Explorer:
    """Return an explorer that has only tabs."""

    def make_parts() -> Parts:
        tabs = Tabs(pages)
        return tabs, [tabs.pages]

    return Explorer(summary, make_parts)
