"""How long a click in the explorer takes on a transformer of 30 blocks and 992 layers.

Each time runs from the click until Chromium shows its result, in JupyterLab. It needs `chromium`.
"""

import shutil
import sys
import tempfile
import time
from pathlib import Path

from playwright.sync_api import sync_playwright

import etprof

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import front_ends
import handmade
from front_ends import box

LIMIT_S = 1
LOAD = "import etprof; profile = etprof.load('saved.json'); "
CELLS = {
    "profile": LOAD + "profile.explore()",
    "comparison": LOAD + "etprof.Comparison({'a': profile, 'b': profile}).explore()",
}


def tab(page, name):
    return page.locator(".etprof-tabs button:visible", has_text=name).last


def shown(page, selector, text):
    return page.locator(f"{selector}:visible", has_text=text).first


def graph_clicks(page):
    """Yield each click's name, what is clicked, and what then appears."""
    yield "Graph tab", tab(page, "Graph"), box(page, "layers.*")
    yield "open the blocks", box(page, "layers.*"), box(page, "layers.29")
    yield "open a block", box(page, "layers.29"), box(page, "norm")
    yield "pick a box", box(page, "norm"), shown(page, ".etprof-detail h3", "layers.29.norm")


def profile_clicks(page):
    yield from graph_clicks(page)
    group = shown(page, "[data-row]", "layers.*.norm")
    layer = shown(page, "[data-row]", "layers.28.norm")
    yield "Latency tab", tab(page, "Latency"), group
    yield "open a group", group, layer
    yield "pick a row", layer, shown(page, ".etprof-detail h3", "layers.28.norm")
    yield "next page", shown(page, "button", "Next"), shown(page, ".etprof-status", "11–20")
    yield "Error tab", tab(page, "Error"), shown(page, ".etprof-error", "")
    yield "Timeline tab", tab(page, "Timeline"), shown(page, "h4", "Timeline of one run")


def comparison_clicks(page):
    yield from graph_clicks(page)
    yield "Differences tab", tab(page, "Differences"), shown(page, "th", "Change")
    yield "Variants tab", tab(page, "Variants"), shown(page, "button", "Timeline")


def main():
    clicks = {"profile": profile_clicks, "comparison": comparison_clicks}
    slowest = 0.0
    with (
        tempfile.TemporaryDirectory() as folder,
        front_ends.serve(Path(folder)) as server,
        sync_playwright() as playwright,
    ):
        etprof.Profile(handmade.transformer(30)).save(server.folder / "saved.json")
        chromium = shutil.which("chromium")
        browser = playwright.chromium.launch(executable_path=chromium, args=front_ends.QUIET)
        for kind, cell in CELLS.items():
            with server.notebook(browser, kind, [cell], size=(1280, 800)) as page:
                for name, target, result in clicks[kind](page):
                    target.hover()
                    time.sleep(0.5)  # a level that has just opened ignores clicks
                    start = time.perf_counter()
                    target.click()
                    while not result.is_visible():  # `wait_for` polls too rarely to time with
                        if time.perf_counter() - start > 60:
                            sys.exit(f"{name}: no answer")
                        time.sleep(0.02)
                    seconds = time.perf_counter() - start
                    slowest = max(slowest, seconds)
                    print(f"{kind:<12}{name:<18}{seconds:.2f} s", flush=True)
    sys.exit(slowest > LIMIT_S)


if __name__ == "__main__":
    main()
