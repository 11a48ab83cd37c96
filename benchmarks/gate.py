"""How often the gate fails an unchanged model, and how often it catches a slower one.

Every profile comes from a process of its own. The pairs are not independent: they are all ordered
pairs of the `--runs` unchanged runs, and each edited run against each unchanged one. Profiles that
are already in `--folder` are used again, so a second call judges them without measuring.
"""

import argparse
import itertools
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

import etprof

CONVS, CHANNELS, LIMIT_PCT = 8, 32, 10
POOL_RUNS = 3


def convolutions(grown=None, height=48):
    """Eight equal convolutions. Tripling the kernel of one adds a quarter to the model's work."""
    import torch
    from torch import nn

    layers = []
    for index in range(CONVS):
        width = 9 if index == grown else 3
        layers += [nn.Conv2d(CHANNELS, CHANNELS, (3, width), padding=(1, width // 2)), nn.ReLU()]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(CHANNELS, 10))
    return model, torch.randn(1, CHANNELS, height, 48)


def pooling(window):
    """A larger window changes no shape and no count of MACs."""
    import torch
    from torch import nn

    pool = nn.MaxPool2d(window, 1, window // 2)
    return nn.Sequential(nn.Conv2d(3, 16, 1), pool, nn.Conv2d(16, 4, 1)), torch.randn(1, 3, 96, 96)


def grown_layer(number):
    return 3 * number % CONVS


# By kind of run, what makes the model and the input of the run with a given number.
MODELS = {
    "unchanged": lambda number: convolutions(),
    "grown": lambda number: convolutions(grown=grown_layer(number)),
    "taller": lambda number: convolutions(height=60),  # a quarter more work in every layer
    "pool3": lambda number: pooling(3),
    "pool5": lambda number: pooling(5),
}


def profile(path):
    kind, number = path.stem.split("-")
    model, x = MODELS[kind](int(number))
    etprof.profile(model.eval(), x, errors=False).save(path)


def collect(folder, counts):
    """The profiles of each kind. The kinds are interleaved, so they meet the same machine."""
    plan = [
        ((number + 0.5) / count, kind, number)
        for kind, count in counts.items()
        for number in range(count)
    ]
    folder.mkdir(parents=True, exist_ok=True)
    profiles = {kind: [] for kind in counts}
    for _, kind, number in sorted(plan):
        path = folder / f"{kind}-{number}.json"
        if not path.exists():
            subprocess.run([sys.executable, __file__, "--one", str(path)], check=True)
        profiles[kind].append(etprof.load(path))
    return profiles


def slowed(profile, factor):
    """Not a measurement: the runtime's samples are multiplied, and the fixed workload's are not."""

    def scaled(samples):
        return tuple(factor * each for each in samples)

    old = profile.measurement
    events = tuple(replace(event, durations=scaled(event.durations)) for event in old.trace.events)
    trace = replace(old.trace, events=events, totals=scaled(old.trace.totals))
    return etprof.Profile(
        replace(old, trace=trace, timings=old.timings | {"et": scaled(old.timings["et"])})
    )


def check(new, old):
    return etprof.check(new, old, max_slowdown=LIMIT_PCT)


def fails(verdict):
    return not (verdict.passed or verdict.undecided)


def print_row(name, pairs):
    """Print how the pairs of (new, old) fare, and return their verdicts."""
    pairs = list(pairs)
    verdicts = [check(new, old) for new, old in pairs]
    limit = 1 + LIMIT_PCT / 100
    counts = [
        len(pairs),
        sum(map(fails, verdicts)),
        sum(verdict.undecided for verdict in verdicts),
        sum(verdict.passed for verdict in verdicts),
        sum(new.summary["et_ms"] > limit * old.summary["et_ms"] for new, old in pairs),
    ]
    print(f"| {name} | {' | '.join(map(str, counts))} |", flush=True)
    return verdicts


def print_spread(name, series):
    levels = [np.percentile(samples, 10) for samples in series]
    print(f"{name}: 10th percentiles from {min(levels):.4g} to {max(levels):.4g} ms")


def report(profiles):
    unchanged = profiles["unchanged"]
    environment = unchanged[0].environment
    print(f"{environment['cpu']}, {environment['cores']} cores")
    print(f"executorch {environment['executorch']}. The limit is {LIMIT_PCT}%.")
    measurements = [each.measurement for each in unchanged]
    print_spread("The unchanged program", [each.timings["et"] for each in measurements])
    print_spread("The fixed workload", [each.fixed_workload.durations for each in measurements])

    print("\n| Change | Pairs | Failed | Cannot tell | Passed | The medians would fail |")
    print("|---|--:|--:|--:|--:|--:|")
    same = list(itertools.permutations(unchanged, 2))
    print_row("None", same)
    grown = print_row(
        "One layer grown by 25% of the model's work",
        itertools.product(profiles["grown"], unchanged),
    )
    print_row("25% more work in every layer", itertools.product(profiles["taller"], unchanged))
    print_row(
        "A pool's window from 3 to 5", itertools.product(profiles["pool5"], profiles["pool3"])
    )
    for factor in (1.25, 1.5, 2):
        slow = {new: slowed(new, factor) for new in unchanged}
        name = f"Simulated: every runtime sample times {factor}"
        print_row(name, [(slow[new], old) for new, old in same])

    named = 0
    for place, verdict in enumerate(grown):
        layer = f"{2 * grown_layer(place // len(unchanged))}:conv2d#0"
        named += fails(verdict) and list(verdict.layers["layer"][:1]) == [layer]
    print(f"\nThe gate failed and named the grown layer first in {named} of {len(grown)} pairs.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=20, help="separate runs of the unchanged model")
    parser.add_argument(
        "--grown-runs", type=int, default=CONVS, help="separate runs of each slower model"
    )
    parser.add_argument("--folder", type=Path, help="where to keep the profiles")
    parser.add_argument("--one", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.one:
        return profile(arguments.one)
    if arguments.runs < 2 or arguments.grown_runs < 1:
        parser.error("it takes at least two unchanged runs and one grown run")
    pool_runs = min(POOL_RUNS, arguments.grown_runs)
    counts = {
        "unchanged": arguments.runs,
        "grown": arguments.grown_runs,
        "taller": arguments.grown_runs,
        "pool3": pool_runs,
        "pool5": pool_runs,
    }
    with tempfile.TemporaryDirectory() as scratch:
        return report(collect(arguments.folder or Path(scratch), counts))


if __name__ == "__main__":
    main()
