"""The processes that bench.py starts. Each imports only what its own side needs."""

import os
import statistics
import sys
import threading
import time
from pathlib import Path


def resnet(name="resnet34", size=224):
    import torch
    import torchvision

    torch.manual_seed(0)
    return torchvision.models.get_model(name).eval(), torch.randn(1, 3, size, size)


def profile(folder, runs=None):
    import etprof

    result = etprof.profile(*resnet(), runs=runs and int(runs))
    layers = result.layers[result.layers["kind"] == "layer"]
    assert (
        layers[["et_ms", "torch_ms", "sqnr_db", "local_sqnr_db", "backend_sqnr_db"]]
        .notna()
        .all()
        .all()
    )
    result.to_html(f"{folder}/profile.html")
    result.save(f"{folder}/profile.json")


def times(folder):
    import etprof

    result = etprof.profile(*resnet(), errors=False)
    result.to_html(f"{folder}/times.html")
    result.save(f"{folder}/times.json")


def stock(folder):
    import stock

    stock.profile(*resnet(), Path(folder))


def dump(folder, events):
    """200 portable operators, each of which logs two events a run."""
    import torch

    import etprof

    model, x = torch.nn.Sequential(*(torch.nn.Tanh() for _ in range(200))), torch.ones(8)
    artifacts = etprof.generate_etrecord(model, x, backend="portable")
    etprof.generate_etdump(artifacts, x, runs=int(events) // 400, out=folder).rename(
        f"{folder}/large.etdp"
    )


def inspect(folder):
    import etprof

    assert len(etprof.inspect(f"{folder}/large.etdp").kernels) == 200


def inspector(folder):
    from executorch.devtools import Inspector

    Inspector(etdump_path=f"{folder}/large.etdp").to_dataframe()


def cpu_seconds():
    """Of this process, and of the workers that it has ended."""
    return sum(os.times()[:4])


def scale(what, count):
    """The CPU seconds and added peak megabytes of one profile with its summary, after imports."""
    import psutil
    import torch

    import etprof

    def run(layers=20, runs=50, samples=1):
        model = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(layers))).eval()
        data = (torch.randn(256, 64) for _ in range(samples))
        etprof.profile(model, torch.randn(256, 64), runs=runs, samples=data)._repr_html_()

    def watch():
        while not done.wait(0.02):
            sizes.append(process.memory_info().rss)

    run(layers=1, runs=1)
    process, done = psutil.Process(), threading.Event()
    sizes, start = [process.memory_info().rss], cpu_seconds()
    threading.Thread(target=watch).start()
    run(**{what: int(count)})
    done.set()
    print(cpu_seconds() - start, (max(sizes) - sizes[0]) / 1e6)


def timing():
    """How far the summary's two times are from plain loops in the same turns, in percent."""
    from stock import lowered, runtime_module

    import etprof
    from etprof.measure.time import interleaving

    model, x = resnet("resnet18", 96)
    module, take_turns = runtime_module(lowered(model, (x,)).buffer), interleaving.take_turns
    plain = {}

    def loop(function):
        def timed(count):
            function()
            starts = [time.perf_counter()]
            for _ in range(count):
                function()
                starts.append(time.perf_counter())
            return [1e3 * (end - start) for start, end in zip(starts, starts[1:])]  # noqa: RUF007

        return timed

    def with_plain_loops(timers, *arguments):
        loops = {"et_ms": loop(lambda: module.forward([x])), "torch_ms": loop(lambda: model(x))}
        times, failures = take_turns(timers | loops, *arguments)
        plain.update({key: statistics.median(times.pop(key)) for key in loops})
        return times, failures

    interleaving.take_turns = with_plain_loops
    summary = etprof.profile(model, x, runs=200).summary
    print(*(100 * (summary[key] / value - 1) for key, value in plain.items()))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
