import re
import runpy
from pathlib import Path

import nbformat
import pytest

FOLDER = Path(__file__).parents[2] / "notebooks"
NOTEBOOKS = sorted(FOLDER.glob("*.ipynb"))


def each_of(paths):
    return pytest.mark.parametrize("path", paths, ids=lambda path: path.stem)


def code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


@pytest.mark.slow
@each_of([path for path in NOTEBOOKS if "device" not in path.stem])  # a device test runs that one
def test_a_tutorial_runs_from_top_to_bottom(path, monkeypatch, tmp_path):
    """A transformer keeps only its first block, since lowering them all takes many minutes."""
    monkeypatch.setenv("BLOCKS", "1")
    whole = "AutoModel.from_pretrained(name"
    copy = tmp_path / path.name
    copy.write_text(path.read_text().replace(whole, f"{whole}, num_hidden_layers=1"))
    cells = code_cells(runpy.run_path(str(FOLDER / "run.py"))["executed"](copy))
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))


@each_of(NOTEBOOKS)
def test_a_tutorial_is_committed_with_its_results_and_nothing_of_the_machine(path):
    cells = code_cells(nbformat.read(path, as_version=4))
    outputs = [output for cell in cells for output in cell.outputs]
    assert outputs and all(cell.execution_count for cell in cells), "run notebooks/run.py on it"
    for output in outputs:
        data = output.get("data", {})
        text = "".join(
            [output.get("text", ""), data.get("text/plain", ""), data.get("text/html", "")]
        )
        assert output.output_type != "error" and output.get("name") != "stderr"
        assert not any("widget" in kind for kind in data)
        assert not re.search(r"(?<![\w.])/(home|root|Users|tmp|var|work|opt)/", text)
