"""Run notebooks from top to bottom and save their results in place.

python notebooks/run.py notebooks/01*.ipynb
"""

import sys
from pathlib import Path

import nbformat
from nbclient import NotebookClient

WIDGET = "application/vnd.jupyter.widget-view+json"
CELL_SECONDS = 1200


def executed(path):
    """The notebook with fresh outputs, less logs and widgets, which need its kernel."""
    notebook = nbformat.read(path, as_version=4)
    options = {
        "timeout": CELL_SECONDS,
        "kernel_name": "python3",
        "record_timing": False,
        "store_widget_state": False,
    }
    NotebookClient(notebook, coalesce_streams=True, **options).execute(cwd=str(Path(path).parent))
    notebook.metadata = {
        "kernelspec": {"name": "python3", "display_name": "Python 3", "language": "python"},
        "language_info": {"name": "python"},
    }
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs = [output for output in cell.outputs if not is_noise(output)]
    return notebook


def is_noise(output):
    """Logs, the blank that a progress bar leaves, and a widget. An explorer's summary stays."""
    data = output.get("data", {})
    return output.get("name") == "stderr" or WIDGET in data or data == {"text/plain": ""}


if __name__ == "__main__":
    if not sys.argv[1:]:
        sys.exit(__doc__)
    for name in sys.argv[1:]:
        print(name, flush=True)
        nbformat.write(executed(name), name)
