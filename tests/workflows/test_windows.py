"""Windows, by simulation: this Python, less what Windows lacks. No real Windows has run etprof."""

import subprocess
import sys
from pathlib import Path

TESTS = Path(__file__).parents[1]
SCRIPT = """
import os, platform, select, signal, sys
import asyncio, filelock, matplotlib.figure, pandas  # these go by sys.platform, which must stay

sys.modules.update(dict.fromkeys(["fcntl", "resource", "pwd", "grp", "termios", "pty"]))
del os.sysconf, os.killpg, os.fork, os.fchmod, os.getuid, os.O_NONBLOCK, select.select
del signal.pthread_kill, signal.SIGKILL
platform.system = lambda: "Windows"

import etprof
from etprof.cli import main

saved, folder = sys.argv[1:]
etprof.load(saved).to_html("saved.html")
files = [f"{folder}/{name}" for name in ("cortex-a76.etdp", "model.etrecord", "model.pte")]
assert etprof.inspect(*files).summary["attributed_pct"] > 98
assert main(["inspect", *files, "-o", "dump.html", "-o", "dump.json"]) == 0
assert main(["check", "dump.json", "--baseline", "dump.json", "--max-size-growth", "0"]) == 0
assert "Windows" in etprof.doctor()[0].detail
assert main(["profile", files[2]]) == 2
"""


def test_reading_and_reports_work_and_the_rest_says_why_not(tmp_path):
    inputs = TESTS / "released/version-1/int8.json", TESTS / "recorded/cnn-int8"
    command = [sys.executable, "-c", SCRIPT, *inputs]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "on Windows" in done.stderr and "Traceback" not in done.stderr
    assert "conv2d" in (tmp_path / "dump.html").read_text()
