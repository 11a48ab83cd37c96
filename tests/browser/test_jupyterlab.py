import json
import os
import secrets
import subprocess
import sys
import time
from contextlib import contextmanager

import handmade
import nbformat
import pytest

from etprof.results.profile import Profile

pytestmark = pytest.mark.slow

OFFLINE = [
    "--ip=127.0.0.1",
    "--no-browser",
    "--allow-root",
    "--LabApp.news_url=",
    "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    "--LabApp.extension_manager=readonly",
    "--LabApp.expose_app_in_browser=True",
]
PATIENCE_MS = 120_000


@contextmanager
def jupyterlab(folder):
    """The address of `folder`'s demo.ipynb, in a JupyterLab with settings of its own."""
    token, runtime = secrets.token_hex(), folder / "JUPYTER_RUNTIME_DIR"
    private = ("JUPYTER_RUNTIME_DIR", "JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "IPYTHONDIR")
    environment = (
        os.environ | {name: str(folder / name) for name in private} | {"JUPYTER_TOKEN": token}
    )
    with (folder / "lab.log").open("w") as log:
        server = subprocess.Popen(
            [sys.executable, "-m", "jupyterlab", *OFFLINE], cwd=folder, env=environment, stderr=log
        )
    try:
        deadline = time.monotonic() + PATIENCE_MS / 1000
        while not list(
            runtime.glob("jpserver-*-open.html")
        ):  # written after the file with the address
            assert server.poll() is None and time.monotonic() < deadline, (
                folder / "lab.log"
            ).read_text()
            time.sleep(0.2)
        address = json.loads(next(runtime.glob("jpserver-*.json")).read_text())["url"]
        yield f"{address}lab/tree/demo.ipynb?token={token}"
    finally:
        server.terminate()
        server.wait()


def run_cells(browser, address, folder, cells, **options):
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    notebook = nbformat.v4.new_notebook(
        cells=[nbformat.v4.new_code_cell(cell) for cell in cells], metadata=kernel
    )
    nbformat.write(notebook, folder / "demo.ipynb")
    page = browser.new_page(viewport={"width": 1400, "height": 3000}, **options)
    page.set_default_timeout(PATIENCE_MS)
    page.goto(address)
    page.wait_for_function(
        "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status === 'idle'"
    )
    page.locator(".jp-Cell .cm-content").first.click()
    for _ in cells:
        page.keyboard.press("Shift+Enter")
    return page


@pytest.fixture(scope="module")
def page(browser, tmp_path_factory):
    folder = tmp_path_factory.mktemp("lab")
    Profile(handmade.chain((*handmade.MODULES, handmade.HOSTILE))).save(folder / "saved.json")
    cells = [
        "import etprof; profile = etprof.load('saved.json'); profile",
        "profile.plot.latency()",
        "import matplotlib.pyplot as plt; plt.close(plt.figure()); profile.plot.error()",
        "profile.explore()",
    ]
    with jupyterlab(folder) as address:
        page = run_cells(browser, address, folder, cells)
        errors = page.locator(".jp-OutputArea").get_by_text("Traceback")
        page.locator(".etprof-explorer").or_(errors).wait_for()
        assert not errors.all_inner_texts()
        yield page
        page.close()


def test_a_bare_profile_shows_names_as_text_and_not_as_tex(page):
    summary = page.locator(".jp-OutputArea").first
    assert handmade.layer_id(handmade.HOSTILE) in summary.locator(".bars th").all_inner_texts()
    assert summary.locator("img, mjx-container").count() == 0


def test_a_plot_shows_once_with_pyplot_and_without(page):
    assert [page.locator(".jp-OutputArea").nth(cell).locator("img").count() for cell in (1, 2)] == [
        1,
        1,
    ]


def test_the_explorer_regroups_drills_down_and_shows_a_layer(page):
    page.locator(".etprof-explorer").get_by_role("tab", name="Latency").click()
    latency, detail = page.locator(".etprof-latency"), page.locator(".etprof-detail")
    latency.get_by_role("button", name=handmade.HOSTILE).click()
    detail.get_by_role("heading", name=handmade.HOSTILE).wait_for()
    assert page.locator(".etprof-explorer").locator("img, mjx-container").count() == 0

    latency.get_by_label("Group by").select_option(label="Module")
    latency.get_by_role("button", name="block (3)").click()
    latency.get_by_role("button", name="block.0 (2)").click()
    latency.get_by_text("in block.0.").wait_for()
    latency.get_by_role("button", name="block.0.norm:layer_norm#0").click()
    detail.get_by_role("heading", name="block.0.norm:layer_norm#0").wait_for()
    for expected in (
        "Kernel layer_norm #2",
        "aten::layer_norm",
        "net.py:2",
        "Spread over runs",
        "3.00 ms",
    ):
        assert expected in detail.inner_text()
