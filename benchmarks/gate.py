"""How often the gate fails an unchanged model, and how often it catches and names a grown layer.

Every profile comes from a process of its own. The pairs are not independent: they are all ordered
pairs of the `--runs` unchanged runs, and each grown run against each unchanged one. Profiles that
are already in `--folder` are used again.
"""

import argparse
import itertools
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import etprof

CONVS, CHANNELS, LIMIT_PCT = 8, 32, 10


def profile(path, grown):
    """Eight equal convolutions. Tripling the kernel of one adds a quarter to the model's work."""
    import torch
    from torch import nn

    torch.manual_seed(0)
    layers = []
    for index in range(CONVS):
        width = 9 if index == grown else 3
        layers += [nn.Conv2d(CHANNELS, CHANNELS, (3, width), padding=(1, width // 2)), nn.ReLU()]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(CHANNELS, 10))
    etprof.profile(model.eval(), torch.randn(1, CHANNELS, 48, 48)).save(path)


def collect(folder, runs, grown_runs):
    """Grown runs are spread among the others, and each grows another layer."""
    plan = [(number / runs, f"unchanged-{number}", -1) for number in range(runs)]
    plan += [
        ((number + 0.5) / grown_runs, f"grown-{number}", 3 * number % CONVS)
        for number in range(grown_runs)
    ]
    unchanged, grown = [], []
    for _, name, layer in sorted(plan):
        path = folder / f"{name}.json"
        if not path.exists():
            command = [sys.executable, __file__, "--one", str(path), "--grow", str(layer)]
            subprocess.run(command, check=True)
        if layer < 0:
            unchanged.append(etprof.load(path))
        else:
            grown.append((etprof.load(path), f"{2 * layer}:conv2d#0"))
    return unchanged, grown


def slowed(profile, factor):
    """Not a measurement: the runtime's samples are multiplied, and PyTorch's are not."""

    def scaled(samples):
        return tuple(factor * each for each in samples)

    old = profile.measurement
    events = tuple(replace(event, durations=scaled(event.durations)) for event in old.trace.events)
    trace = replace(old.trace, events=events, totals=scaled(old.trace.totals))
    return etprof.Profile(
        replace(old, trace=trace, timings=old.timings | {"et": scaled(old.timings["et"])})
    )


def report(unchanged, grown):
    def line(name, hits):
        print(f"{name:<68}{sum(hits):>4} of {len(hits)}")

    def check(new, old):
        return etprof.check(new, old, max_slowdown=LIMIT_PCT)

    def fails(verdict):
        return not (verdict.passed or verdict.undecided)

    def plain(new, old):
        return new.summary["et_ms"] > (1 + LIMIT_PCT / 100) * old.summary["et_ms"]

    times, environment = [each.summary["et_ms"] for each in unchanged], unchanged[0].environment
    more = 100 * (grown[0][0].layers["macs"].sum() / unchanged[0].layers["macs"].sum() - 1)
    print(
        f"{environment['cpu']}, {environment['cores']} cores; "
        f"executorch {environment['executorch']}"
    )
    print(
        f"{len(unchanged)} unchanged runs, "
        f"with medians from {min(times):.2f} to {max(times):.2f} ms"
    )
    print(f"{len(grown)} grown runs, with {more:.1f}% more MACs. The limit is {LIMIT_PCT}%.\n")

    pairs = list(itertools.permutations(unchanged, 2))
    same = [check(new, old) for new, old in pairs]
    line("Unchanged: the gate fails", [fails(verdict) for verdict in same])
    line("Unchanged: the gate cannot tell", [verdict.undecided for verdict in same])
    line("Unchanged: comparing the two medians would fail", [plain(new, old) for new, old in pairs])
    verdicts = [(check(new, old), layer) for new, layer in grown for old in unchanged]
    line("Grown: the gate fails", [fails(verdict) for verdict, _ in verdicts])
    line("Grown: the gate cannot tell", [verdict.undecided for verdict, _ in verdicts])
    named = [
        fails(verdict) and list(verdict.layers["layer"][:1]) == [layer]
        for verdict, layer in verdicts
    ]
    line("Grown: the gate fails, and names that layer first", named)
    line(
        "Grown: comparing the two medians would fail",
        [plain(new, old) for new, _ in grown for old in unchanged],
    )
    for factor in (1.25, 1.5, 2):
        slow = {new: slowed(new, factor) for new in unchanged}
        name = f"Simulated, every runtime sample times {factor}: the gate fails"
        line(name, [fails(check(slow[new], old)) for new, old in pairs])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=20, help="separate runs of the unchanged model")
    parser.add_argument(
        "--grown-runs", type=int, default=CONVS, help="separate runs with one layer grown"
    )
    parser.add_argument("--folder", type=Path, help="where to keep the profiles")
    parser.add_argument("--one", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--grow", type=int, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.one:
        return profile(arguments.one, arguments.grow)
    if arguments.runs < 2 or arguments.grown_runs < 1:
        parser.error("it takes at least two unchanged runs and one grown run")
    with tempfile.TemporaryDirectory() as scratch:
        return report(
            *collect(arguments.folder or Path(scratch), arguments.runs, arguments.grown_runs)
        )


if __name__ == "__main__":
    main()
