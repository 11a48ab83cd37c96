"""etprof against the stock flow, in turns and as whole processes, for docs/performance.md.

Usage: bench.py [--rounds N] [PART ...]
A part is profile, inspect, report, scaling or timing.
"""

import argparse
import compileall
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
    """Print a row for each of etprof's commands in `works`, run in turns with `theirs`."""
    commands = [*works.values(), theirs]
    results = [[measured(*command) for command in commands] for _ in range(rounds)]
    medians = [map(statistics.median, zip(*of_command)) for of_command in zip(*results)]
    stock_s, stock_mb = medians.pop()
    for work, (seconds, mb) in zip(works, medians):
        print(
            f"| {work} | {seconds:.2f} s, {mb:,.0f} MB | {stock_s:.2f} s, {stock_mb:,.0f} MB "
            f"| {seconds / stock_s:.3f} | {mb / stock_mb:.2f} |",
            flush=True,
        )


def scaling(what, size, rounds):
    """Print a row for `size` and ten times as many of `what`, run in turns."""
    results = [
        printed(*job("scale", what, size)) + printed(*job("scale", what, 10 * size))
        for _ in range(rounds)
    ]
    small_s, small_mb, large_s, large_mb = map(statistics.median, zip(*results))
    print(
        f"| {what} ({size} to {10 * size:,}) | {small_s:.1f} to {large_s:.1f} "
        f"| {small_mb:.0f} to {large_mb:.0f} "
        f"| {large_s / small_s:.1f} | {large_mb / small_mb:.1f} |",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument(
        "parts", nargs="*", default=["profile", "inspect", "report", "scaling", "timing"]
    )
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    os.environ["TQDM_DISABLE"] = "1"
    # An install compiles a package, as it did the stock tools. A checkout may have no bytecode.
    compileall.compile_dir(Path(__file__).parents[1] / "etprof", quiet=1)
    with tempfile.TemporaryDirectory() as folder:
        print("| Work | etprof | Stock | Time ratio | Memory ratio |\n|---|--:|--:|--:|--:|")
        if {"profile", "report"} & {*options.parts}:
            works = {
                "ResNet-34, every column": job("profile", folder),
                "The same with `runs=50`": job("profile", folder, 50),
                "The defaults with `errors=False`": job("times", folder),
            }
            versus(works, job("stock", folder), options.rounds)
            saved, page = f"{folder}/profile.json", f"{folder}/report.html"
            report = ("-m", "etprof", "report", saved, "-o", page)
            works = {"`etprof report`, against `import executorch.devtools`": report}
            versus(works, ("-c", "import executorch.devtools"), options.rounds)
        if "inspect" in options.parts:
            measured(*job("dump", folder, EVENTS))
            works = {f"`inspect` on {EVENTS:,} events": job("inspect", folder)}
            versus(works, job("inspector", folder), options.rounds)
        if "scaling" in options.parts:
            print("\n| Ten times the | CPU seconds | Added MB | Time ratio | Memory ratio |")
            print("|---|--:|--:|--:|--:|")
            for what, size in (("layers", 20), ("layers", 100), ("runs", 50), ("samples", 20)):
                scaling(what, size, options.rounds)
        if "timing" in options.parts:
            print("\n| Against a plain loop | Median | Each round |\n|---|--:|--:|")
            rounds = [printed(*job("timing")) for _ in range(options.rounds)]
            for key, gaps in zip(("et_ms", "torch_ms"), zip(*rounds)):
                each_round = ", ".join(f"{gap:+.1f}%" for gap in gaps)
                print(f"| `{key}` | {statistics.median(gaps):+.1f}% | {each_round} |")


if __name__ == "__main__":
    main()
