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
from playwright.sync_api import expect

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
PATIENCE_MS = 90_000


@contextmanager
def jupyterlab(folder):
    """The address of `folder`'s demo.ipynb, in a JupyterLab with settings of its own."""
    token, runtime = secrets.token_hex(), folder / "JUPYTER_RUNTIME_DIR"
    private = ("JUPYTER_RUNTIME_DIR", "JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "IPYTHONDIR")
    environment = (
        os.environ | {name: str(folder / name) for name in private} | {"JUPYTER_TOKEN": token}
    )
    environment.pop("TQDM_DISABLE", None)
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


def wait_until_idle(page):
    page.wait_for_function(
        "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status === 'idle'"
    )


def command(page, name):
    page.evaluate("name => window.jupyterapp.commands.execute(name)", name)


def run_cells(browser, address, folder, cells, **options):
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    notebook = nbformat.v4.new_notebook(
        cells=[nbformat.v4.new_code_cell(cell) for cell in cells], metadata=kernel
    )
    nbformat.write(notebook, folder / "demo.ipynb")
    page = browser.new_page(**{"viewport": {"width": 1400, "height": 3000}} | options)
    page.set_default_timeout(PATIENCE_MS)
    page.goto(address)
    wait_until_idle(page)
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
    page.locator(".etprof-explorer").get_by_role("button", name="Latency").click()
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


LAPTOP = {"width": 1280, "height": 800}


@pytest.fixture(scope="module")
def laptop(browser, tmp_path_factory):
    """A small window, with an explorer at the end of a long notebook."""
    folder = tmp_path_factory.mktemp("laptop")
    Profile(handmade.outlier()).save(folder / "saved.json")
    cells = ["print('filler\\n' * 30)"] * 8 + ["import etprof; etprof.load('saved.json').explore()"]
    with jupyterlab(folder) as address:
        page = run_cells(browser, address, folder, cells, viewport=LAPTOP)
        page.locator(".etprof-explorer").wait_for()
        yield page
        page.close()


def open_tab(page, name):
    page.locator(".etprof-tabs").get_by_role("button", name=name).click()


def picked(page, name):
    """The detail, once it shows this layer with its heading in the window."""
    heading = page.locator(".etprof-detail").get_by_role("heading", name=name)
    expect(heading).to_be_in_viewport(timeout=PATIENCE_MS / 10)
    return page.locator(".etprof-detail").inner_text()


def scroll_to_the_end(page):
    wait_until_idle(page)
    page.evaluate("window.jupyterapp.shell.currentWidget.content.scrollToItem(8, 'start')")


def test_a_finding_leads_to_its_layers_and_stays_in_sight(laptop):
    laptop.locator(".etprof-pages").get_by_role("link", name="block.0.conv").click()
    assert "The widest is channel 3" in picked(laptop, "block.0.conv")
    laptop.locator(".etprof-detail").get_by_role("link", name="stem").click()
    picked(laptop, "stem")
    assert not laptop.locator(".etprof-stand-in").is_visible()


def test_the_graph_opens_a_module_and_picks_a_layer(laptop):
    open_tab(laptop, "Graph")
    laptop.locator(".box:visible", has_text="block").click()
    for _ in range(2):
        laptop.locator(".box:visible", has_text="1.conv").click()
        assert "4.00 ms" in picked(laptop, "block.1.conv")
        laptop.locator(".etprof-side").get_by_role("button", name="Close").click()


def test_the_top_row_of_errors_shows_the_finding_in_view(laptop):
    open_tab(laptop, "Error")
    laptop.locator(".etprof-error .etprof-row > button").first.click()
    assert "keep_float" in picked(laptop, "block.0.conv")


def test_a_double_click_opens_one_level(laptop):
    open_tab(laptop, "Latency")
    latency = laptop.locator(".etprof-latency")
    latency.get_by_label("Group by").select_option(label="Module")
    latency.get_by_role("button", name="block (3)").dblclick()
    laptop.wait_for_timeout(1000)
    assert "in block. " in latency.inner_text()


def test_tabs_work_after_a_reload_and_a_dead_explorer_leaves_its_summary(laptop):
    command(laptop, "docmanager:save")
    laptop.reload()
    scroll_to_the_end(laptop)
    open_tab(laptop, "Timeline")
    laptop.get_by_text("Timeline of one run").wait_for()

    laptop.evaluate("window.jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
    command(laptop, "docmanager:save")
    laptop.reload()
    scroll_to_the_end(laptop)
    laptop.locator(".etprof-stand-in").get_by_text("outlier-range").wait_for()
    assert laptop.get_by_text("Error displaying widget").filter(visible=True).count() == 0


NET = """%load_ext etprof
import time, torch, etprof
class Net(torch.nn.Linear):
    pause = 0
    def forward(self, x):
        time.sleep(self.pause)
        return super().forward(x).tanh()
model = Net(4, 4).eval()"""


def test_a_real_run_leaves_only_its_result_and_a_mistake_or_stop_only_a_few_lines(
    browser, tmp_path
):
    with jupyterlab(tmp_path) as address:
        page = run_cells(browser, address, tmp_path, [NET])

        def run(code):
            page.keyboard.insert_text(code)
            page.keyboard.press("Shift+Enter")
            return page.locator(".jp-Cell", has_text=code).locator(".jp-OutputArea")

        result = run("etprof.profile(model, torch.ones(4), runs=3).layers.source.tolist()")
        expect(result).to_contain_text("In[1]:7: return super()", timeout=PATIENCE_MS)
        assert "[00:" not in result.inner_text()
        for code, cause in (
            ("%etprof --recipie int8 model(x)", "no flag --recipie"),
            ("%etprof model(torch.ones(5))", "failed"),
        ):
            error = run(code)
            expect(error).to_contain_text(cause, timeout=PATIENCE_MS)
            assert len(error.inner_text().splitlines()) <= 10

        slow = run("model.pause = 60; etprof.profile(model, torch.ones(4))")
        expect(slow).to_contain_text("0/4 [00:03]", timeout=PATIENCE_MS)
        command(page, "kernelmenu:interrupt")
        expect(slow).to_contain_text("stopped at this step: Exporting", timeout=PATIENCE_MS)
        assert len(slow.inner_text().strip().splitlines()) == 2

        command(page, "docmanager:save")
        assert "widget-view" not in (tmp_path / "demo.ipynb").read_text()
        page.close()
