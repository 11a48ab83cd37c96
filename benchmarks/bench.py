"""etprof against the stock tools, in alternating rounds, for docs/performance.md.

Usage: bench.py [--rounds N] [PART ...]
A part is profile, compare, generation, inspect, scaling, timing or calls.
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


def run(command, watch=None):
    """Run Python with these arguments. Call `watch` with the process until it ends."""
    with tempfile.TemporaryFile() as log:
        process = psutil.Popen([sys.executable, *map(str, command)], stdout=log, stderr=log)
        while watch and process.poll() is None:
            watch(process)
        if process.wait():
            log.seek(0)
            raise SystemExit(log.read().decode())


def seconds_of(command):
    start = time.perf_counter()
    run(command)
    return time.perf_counter() - start


def megabytes_of(command):
    """The peak of the process and its children together. A page that they share counts once.

    Watching keeps a core busy, so this run is not timed.
    """
    sizes = []

    def watch(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            family = process, *process.children(recursive=True)
            sizes.append(sum(each.memory_full_info().pss for each in family))
        time.sleep(0.02)

    run(command, watch)
    return max(sizes) / 1e6


def job(name, *arguments):
    return Path(__file__).with_name("bench_jobs.py"), name, *arguments


def printed(*command):
    return [
        float(word)
        for word in subprocess.check_output([sys.executable, *map(str, command)]).split()
    ]


def in_rounds(measure, commands, rounds):
    """The median of `measure` for each command, by name."""
    results = [[measure(command) for command in commands.values()] for _ in range(rounds)]
    print(dict(zip(commands, zip(*results))), file=sys.stderr)
    return dict(zip(commands, map(statistics.median, zip(*results))))


def print_ratios(figures, pairs, unit="s"):
    for ours, theirs in pairs:
        amounts = " | ".join(f"{figures[name]:,.1f} {unit}" for name in (ours, theirs))
        ratio = figures[ours] / figures[theirs]
        print(f"| {ours} | {theirs} | {amounts} | {ratio:.2f} |", flush=True)


def profile(folder, rounds):
    ours, fifty, plain = "ResNet-34", "ResNet-34, `runs=50`", "ResNet-34, `errors=False`"
    export, flow = "The stock export and lowering", "The stock flow"
    commands = {
        ours: job("profile", folder),
        export: job("export", folder),
        fifty: job("profile", folder, 50),
        flow: job("stock", folder),
        plain: job("times", folder),
    }
    pairs = [(ours, export), (ours, flow), (fifty, flow), (plain, flow)]
    print_ratios(in_rounds(seconds_of, commands, rounds), pairs)
    memory = in_rounds(megabytes_of, {name: commands[name] for name in (ours, flow)}, 1)
    print_ratios(memory, [(ours, flow)], "MB")


def inner_seconds(command):
    """For a job that times itself, so that the imports and the loading do not count."""
    return printed(*command)[-1]


def compare(_folder, rounds):
    ours, theirs = "`compare` of fp32, fp16 and int8 on MobileNetV2", "Three profiles"
    commands = {ours: job("recipes", "compare"), theirs: job("recipes", "profile")}
    print_ratios(in_rounds(inner_seconds, commands, rounds), [(ours, theirs)])


def generation(folder, rounds):
    ours, theirs = "`profile_generation` on SmolLM2", "The stock export and lowering"
    commands = {ours: job("smollm2", "profile", folder), theirs: job("smollm2", "export", folder)}
    print_ratios(in_rounds(inner_seconds, commands, rounds), [(ours, theirs)])


def inspect(folder, rounds):
    run(job("dump", folder, EVENTS))
    ours, theirs = f"`inspect` on {EVENTS:,} events", "The Inspector"
    commands = {ours: job("inspect", folder), theirs: job("inspector", folder)}
    print_ratios(in_rounds(seconds_of, commands, rounds), [(ours, theirs)])


def print_scaling(what, size, rounds):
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


def scaling(_folder, rounds):
    print("\n| Ten times the | CPU seconds | Added MB | Time ratio | Memory ratio |")
    print("|---|--:|--:|--:|--:|")
    for what, size in (("layers", 100), ("runs", 50), ("samples", 20)):
        print_scaling(what, size, rounds)


def timing(_folder, rounds):
    print("\n| Against a plain loop | Median | Each round |\n|---|--:|--:|")
    results = [printed(*job("timing")) for _ in range(rounds)]
    names = "`et_ms`, interleaved", "`torch_ms`, interleaved", "`et_ms`, against a long loop"
    for name, gaps in zip(names, zip(*results)):
        each_round = ", ".join(f"{gap:+.1f}%" for gap in gaps)
        print(f"| {name} | {statistics.median(gaps):+.1f}% | {each_round} |", flush=True)


def calls(_folder, _rounds):
    subprocess.run([sys.executable, Path(__file__).with_name("calls.py")], check=True)


PARTS = {
    part.__name__: part for part in (profile, compare, generation, inspect, scaling, timing, calls)
}


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("parts", nargs="*", default=list(PARTS))
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    os.environ["TQDM_DISABLE"] = "1"
    # An install compiles a package, as it did the stock tools. A checkout may have no bytecode.
    compileall.compile_dir(Path(__file__).parents[1] / "etprof", quiet=1)
    print("| etprof's work | Against | etprof | The other | Ratio |\n|---|---|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        for name in options.parts:
            PARTS[name](folder, options.rounds)


if __name__ == "__main__":
    main()
