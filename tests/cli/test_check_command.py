import subprocess
import sys

import pytest
from check_runs import run

from etprof.cli import main


@pytest.fixture
def files(tmp_path):
    return str(run(layers={"b": 3}).save(tmp_path / "new.json")), str(
        run().save(tmp_path / "old.json")
    )


@pytest.mark.parametrize(
    ("flags", "code", "text"),
    [
        (["--max-slowdown", "10"], 1, "b:conv2d#0"),
        (["--max-slowdown", "50", "--max-sqnr-drop", "0"], 0, "Passed"),
        (["--max-sram-growth", "1"], 2, "has no sram_peak_bytes"),
        ([], 2, "--max-slowdown"),
    ],
)
def test_the_exit_code_is_the_verdict(files, capsys, flags, code, text):
    assert main(["check", files[0], "--baseline", files[1], *flags]) == code
    assert text in "".join(capsys.readouterr())


def test_checking_imports_no_torch(files):
    script = (
        "import etprof, sys; print(etprof.check(*sys.argv[1:], max_slowdown=10)); "
        "sys.exit('torch' in sys.modules)"
    )
    assert "FAILED" in subprocess.check_output([sys.executable, "-c", script, *files], text=True)
