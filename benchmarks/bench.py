"""etprof against the stock flow, in turns and as whole processes. Prints the table of docs/performance.md.

Usage: bench.py [--rounds N] [PART ...], where a part is profile, inspect, report, scaling or timing.
"""

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

EVENTS = 240_000


def measured(*command):
    """The seconds, and the peak resident megabytes of the process and its children together."""
    start, peak = time.perf_counter(), 0
    with tempfile.TemporaryFile() as log:
        process = psutil.Popen([sys.executable, *map(str, command)], stdout=log, stderr=log)
        while process.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess):
                peak = max(
                    peak,
                    sum(
                        each.memory_info().rss
                        for each in (process, *process.children(recursive=True))
                    ),
                )
            time.sleep(0.02)
        if process.returncode:
            log.seek(0)
            raise SystemExit(log.read().decode())
    return time.perf_counter() - start, peak / 1e6


def job(name, *arguments):
    return Path(__file__).with_name("bench_jobs.py"), name, *arguments


def printed(*command):
    return [
        float(word)
        for word in subprocess.check_output([sys.executable, *map(str, command)]).split()
    ]


def versus(works, theirs, rounds):
    """A row for each of etprof's commands in `works`, all in turns with the one command `theirs`."""
    results = [[measured(*command) for command in (*works.values(), theirs)] for _ in range(rounds)]
    *ours, (time_b, memory_b) = (map(statistics.median, zip(*side)) for side in zip(*results))
    for work, (time_a, memory_a) in zip(works, ours):
        print(
            f"| {work} | {time_a:.2f} s, {memory_a:,.0f} MB | {time_b:.2f} s, {memory_b:,.0f} MB | ",
            end="",
        )
        print(f"{time_a / time_b:.3f} | {memory_a / memory_b:.2f} |", flush=True)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument(
        "parts", nargs="*", default=["profile", "inspect", "report", "scaling", "timing"]
    )
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    os.environ["TQDM_DISABLE"] = "1"
    with tempfile.TemporaryDirectory() as folder:
        print("| Work | etprof | Stock | Time ratio | Memory ratio |\n|---|--:|--:|--:|--:|")
        if {"profile", "report"} & {*options.parts}:
            works = {
                "ResNet-34, every column": job("profile", folder),
                "The same with `runs=50`": job("profile", folder, 50),
            }
            versus(works, job("stock", folder), options.rounds)
            report = (
                "-m",
                "etprof",
                "report",
                f"{folder}/profile.json",
                "-o",
                f"{folder}/report.html",
            )
            works = {"`etprof report`, against `import executorch.devtools`": report}
            versus(works, ("-c", "import executorch.devtools"), options.rounds)
        if "inspect" in options.parts:
            measured(*job("dump", folder, EVENTS))
            works = {f"`inspect` on {EVENTS:,} events": job("inspect", folder)}
            versus(works, job("inspector", folder), options.rounds)
        if "scaling" in options.parts:
            print(
                "\n| Ten times the | Seconds | Added MB | Time ratio | Memory ratio |\n|---|--:|--:|--:|--:|"
            )
            for what, size in (("layers", 20), ("runs", 50), ("samples", 20)):
                (t1, m1), (t10, m10) = (
                    printed(*job("scale", what, count)) for count in (size, 10 * size)
                )
                print(
                    f"| {what} ({size} to {10 * size}) | {t1:.1f} to {t10:.1f} | {m1:.0f} to {m10:.0f} "
                    f"| {t10 / t1:.1f} | {m10 / m1:.1f} |"
                )
        if "timing" in options.parts:
            print("\n| Against a plain loop | Median | Each round |\n|---|--:|--:|")
            rounds = [printed(*job("timing")) for _ in range(options.rounds)]
            for key, gaps in zip(("et_ms", "torch_ms"), zip(*rounds)):
                print(
                    f"| `{key}` | {statistics.median(gaps):+.1f}% | {', '.join(f'{gap:+.1f}%' for gap in gaps)} |"
                )


if __name__ == "__main__":
    main()
