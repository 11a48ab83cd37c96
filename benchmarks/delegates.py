"""How the time to read a dump grows with its events. Prints the table of docs/backends.md.

Each dump has one delegate call with that many kernels, in five runs. It is read from its file, and
its layers, summary and findings are computed.
"""

import sys
import tempfile
import time
from pathlib import Path

from tabulate import tabulate

import etprof

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from backends import written

SIZES, RUNS, REPEATS = (2_000, 20_000), 5, 5


def in_sequence(name):
    def inside(count, start):
        spans = [(name(n), start + 1000 * n, start + 1000 * (n + 1)) for n in range(count)]
        return spans, start + 1000 * count

    return inside


def nested(count, start):
    return [
        (f"phase {n}", start + n, start + 2 * count - n) for n in range(count)
    ], start + 2 * count


def vulkan(count, start):
    operator = '"operator": {{"name": "aten.add.Tensor", "delegate_node_id": {}}}'
    shaders = [(f'{operator.format(n)}, "kernel_name": "add"', 1000) for n in range(count)]
    return written.VulkanRuntime().execute(shaders, start)


def coreml(count, start):
    return written.coreml_prediction([(f"add_{n}:add", 1000) for n in range(count)], start)


def qnn(count, start):
    events = [(f"aten_add_tensor_{n}:OpId_{n} (cycles)", 0, 900) for n in range(count)]
    return [*events, ("Accelerator (execute) time (us)", 0, count)], start + 2000 * count


DELEGATES = {
    "XNNPACK": in_sequence(lambda n: f"Add (ND) #{n}"),
    "Vulkan": vulkan,
    "Core ML": coreml,
    "QNN": qnn,
    "No reader, in sequence": in_sequence(lambda n: f"phase {n}"),
    "No reader, nested": nested,
}


def seconds_to_read(path):
    start = time.process_time()
    profile = etprof.inspect(path)
    assert len(profile.layers) and profile.summary and profile.findings is not None
    return time.process_time() - start


def main():
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for name, inside in DELEGATES.items():
            seconds = []
            for count in SIZES:
                path = written.write(Path(folder, "dump"), [written.run_of([count], inside)] * RUNS)
                seconds.append(min(seconds_to_read(path) for _ in range(REPEATS)))
            rows.append([name, *(f"{s:.2f} s" for s in seconds), f"{seconds[1] / seconds[0]:.1f}×"])
    headers = ["Delegate", *(f"{count:,} events" for count in SIZES), "Ratio"]
    print(tabulate(rows, headers, "pipe", colalign=("left", "right", "right", "right")))


if __name__ == "__main__":
    main()
