import runpy
import sys
from pathlib import Path

NOTEBOOKS = Path(__file__).parents[3] / "notebooks"


def test_the_tutorial_runs_on_the_device_that_it_is_given(monkeypatch):
    monkeypatch.setenv("BOARD", "ssh://board")
    monkeypatch.setenv("BOARD_PYTHON", sys.executable)
    execute = runpy.run_path(str(NOTEBOOKS / "run.py"))["executed"]
    answer = execute(NOTEBOOKS / "11-on-your-device.ipynb").cells[-2].outputs[0].text
    assert "ssh://board" in answer and "backend mismatch: 0." in answer
