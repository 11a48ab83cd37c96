"""The examples in the README and the docs run as written, and the docs keep up with the code."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.stem
)
def test_examples_run(page, tmp_path):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    env = os.environ | {"PATH": path, "IPYTHONDIR": str(tmp_path / "ipython")}
    code = "\n".join(blocks(page, "python"))
    subprocess.run(
        ["ipython" if "%load_ext" in code else "python", "-c", code],
        cwd=tmp_path,
        env=env,
        check=True,
    )
    for command in re.findall(r"^etprof .*", "".join(blocks(page, "sh")), re.MULTILINE):
        done = subprocess.run(
            command, shell=True, cwd=tmp_path, env=env, capture_output=True, text=True
        )
        # The gate may rightly fail on a busy machine. It then gives its verdict, and no error.
        assert done.returncode == 0 or (
            command.startswith("etprof check") and done.stdout and not done.stderr
        ), done


def test_every_finding_code_has_a_doc_entry():
    sources = "".join(path.read_text() for path in (ROOT / "etprof/analysis").rglob("*.py"))
    codes = set(re.findall(r'Finding\(\s*"([a-z-]+)"', sources))
    docs = "".join(path.read_text() for path in (ROOT / "docs").glob("*.md"))
    assert len(codes) >= 11 and all(f"`{code}`" in docs for code in codes)


def test_links_between_pages_lead_somewhere():
    links = [
        (page, link)
        for page in [*PAGES, ROOT / "notebooks/README.md"]
        for link in re.findall(r"\]\(([^)#]+)", page.read_text())
    ]
    assert links and [link for page, link in links if not (page.parent / link).exists()] == []
