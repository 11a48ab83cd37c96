"""One Jupyter server on this machine, which serves both JupyterLab and Notebook 7."""

import json
import os
import secrets
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import nbformat

PATIENCE_MS = 90_000
# Chromium's flags, which keep it off the network.
QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
_OPTIONS = [
    "--ip=127.0.0.1",
    "--port=0",  # any free one: two test processes that start together would both choose 8888
    "--no-browser",
    "--allow-root",
    "--LabApp.news_url=",
    "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    "--LabApp.extension_manager=readonly",
    "--LabApp.expose_app_in_browser=True",
    "--JupyterNotebookApp.expose_app_in_browser=True",
]


@dataclass(frozen=True)
class Server:
    folder: Path
    url: str
    token: str

    @contextmanager
    def notebook(self, browser, name, cells, front_end="lab", size=(1400, 3000)):
        """Yield a page that has started to run these cells, in a new notebook and kernel."""
        kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
        code = [nbformat.v4.new_code_cell(cell) for cell in cells]
        notebook = nbformat.v4.new_notebook(cells=code, metadata=kernel)
        nbformat.write(notebook, self.folder / f"{name}.ipynb")
        route = f"lab/workspaces/{name}/tree" if front_end == "lab" else "notebooks"
        page = browser.new_page(viewport={"width": size[0], "height": size[1]})
        page.set_default_timeout(PATIENCE_MS)
        page.goto(f"{self.url}{route}/{name}.ipynb?token={self.token}")
        wait_until_idle(page)
        page.locator(".jp-Cell .cm-content").first.click()
        for _ in cells:
            page.keyboard.press("Shift+Enter")
        yield page
        page.evaluate("window.jupyterapp.shell.currentWidget.sessionContext.shutdown()")
        page.close()


@contextmanager
def serve(folder):
    """Run a server in `folder`, with settings of its own."""
    token, runtime = secrets.token_hex(), folder / "JUPYTER_RUNTIME_DIR"
    private = ("JUPYTER_RUNTIME_DIR", "JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "IPYTHONDIR")
    environment = os.environ | {name: str(folder / name) for name in private}
    environment["JUPYTER_TOKEN"] = token
    environment.pop("TQDM_DISABLE", None)
    # Without this setting, a question about news covers a corner of the page.
    settings = folder / "JUPYTER_CONFIG_DIR/lab/user-settings/@jupyterlab/apputils-extension"
    settings.mkdir(parents=True)
    (settings / "notification.jupyterlab-settings").write_text('{"fetchNews": "false"}')
    log = folder / "server.log"
    with log.open("w") as stream:
        process = subprocess.Popen(
            [sys.executable, "-m", "jupyterlab", *_OPTIONS],
            cwd=folder,
            env=environment,
            stderr=stream,
        )
    try:
        deadline = time.monotonic() + PATIENCE_MS / 1000
        # This file is written after the one with the address.
        while not list(runtime.glob("jpserver-*-open.html")):
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.2)
        url = json.loads(next(runtime.glob("jpserver-*.json")).read_text())["url"]
        yield Server(folder, url, token)
    finally:
        process.terminate()
        process.wait()


def wait_until_idle(page):
    page.wait_for_function(
        "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status === 'idle'"
    )


def command(page, name):
    page.evaluate("name => window.jupyterapp.commands.execute(name).then(() => null)", name)


def open_tab(explorer, name):
    """Open the innermost tab with this name."""
    explorer.locator(".etprof-tabs").get_by_role("button", name=name).last.click()


def box(explorer, name):
    return explorer.locator(".box:visible", has_text=name)
