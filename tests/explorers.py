"""Drives an explorer's widgets from Python, as its front end would."""

import html
import re

import ipywidgets as widgets

from etprof.views.explorer.frame import Panel


def shown(kind, under):
    for child in getattr(under, "children", ()):
        if child.layout.display != "none":
            yield from [child] if isinstance(child, kind) else shown(kind, child)


class App:
    def __init__(self, explorer, *tabs):
        self.explorer = explorer
        for tab in tabs:
            self.press(tab)

    def controls(self, kind):
        return list(shown(kind, self.explorer))

    def html(self):
        return "".join(panel.value for panel in self.controls(Panel))

    def detail(self):
        [panel] = [each for each in self.controls(Panel) if "etprof-detail" in each._dom_classes]
        return panel.value

    def press(self, name):
        """Press the innermost button with this name."""
        [each for each in self.controls(widgets.Button) if each.description == name][-1].click()

    def send(self, action, number):
        panel = next(each for each in self.controls(Panel) if action in each.actions)
        panel.actions[action](number)

    def names(self):
        return [html.unescape(name) for name in re.findall(r"data-row=.*?>(.*)<", self.html())]

    def click(self, start):
        """Click the first row of the list whose name starts with `start`."""
        self.send("row", next(n for n, name in enumerate(self.names()) if name.startswith(start)))

    def choose(self, description, label):
        dropdowns = self.controls(widgets.Dropdown)
        next(each for each in dropdowns if each.description == description).label = label

    def search(self, words):
        self.controls(widgets.Text)[0].value = words
