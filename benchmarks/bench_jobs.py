"""The processes that bench.py starts. Each imports only what its own side needs."""

import os
import statistics
import sys
import threading
import time
from functools import partial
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


def export(folder):
    import stock

    model, x = resnet()
    stock.lowered(model, (x,), etrecord=False).save(f"{folder}/model.pte")


def recipes(how):
    """The seconds of three recipes on pretrained MobileNetV2, in a process that is warmed up."""
    import timm
    import torch

    import etprof

    torch.manual_seed(0)
    model = timm.create_model("mobilenetv2_100.ra_in1k", pretrained=True)
    names = ["fp32", "fp16", "int8"]
    data = [torch.randn(1, 3, 224, 224) for _ in range(4)]
    etprof.profile(torch.nn.Linear(4, 4), torch.randn(1, 4), recipe="int8")
    start = time.perf_counter()
    if how == "compare":
        table = etprof.compare(model, data[0], recipes=names, calibration=data).table
        assert table[["et_ms", "sqnr_db"]].notna().all().all()
    else:
        for name in names:
            etprof.profile(model, data[0], recipe=name, calibration=data)
    print(time.perf_counter() - start)


def smollm2(side, folder):
    """The seconds for all 30 layers in 8da4w. The imports and the loading do not count."""
    import executorch.backends.xnnpack.partition.xnnpack_partitioner  # noqa: F401
    import torch
    import torchao.quantization  # noqa: F401

    import etprof

    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    import language_models as lm

    torch.set_num_threads(1)
    model, prompts = lm.pretrained(lm.SMOLLM2, None), lm.chats()
    start = time.perf_counter()
    if side == "profile":
        assert etprof.profile_generation(model, prompts, lm.SMOLLM2).decode.measurement.errors
    else:
        lm.transformers_route(model, Path(folder), quantized=True, record=False)
    print(time.perf_counter() - start)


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
    """How far the default profile's times are from plain loops, in percent.

    Two loops take their turns among etprof's timers, so the machine's drift falls on both sides.
    A long loop of 300 runs then follows at once, as a user's own would.
    """
    from stock import lowered, runtime_module

    import etprof
    from etprof.measure.time import interleaving

    model, x = resnet()
    module, take_turns = runtime_module(lowered(model, (x,)).buffer), interleaving.take_turns
    plain = {"et": [], "torch": [], "long": []}

    def loop(name, function, count):
        function()
        for _ in range(count):
            start = time.perf_counter()
            function()
            plain[name].append(1e3 * (time.perf_counter() - start))

    def with_plain_loops(timers, *arguments):
        loops = {
            "et": partial(loop, "et", lambda: module.forward([x])),
            "torch": partial(loop, "torch", lambda: model(x)),
        }
        times, failures = take_turns(timers | loops, *arguments)
        loop("long", lambda: module.forward([x]), 300)
        return times, failures

    interleaving.take_turns = with_plain_loops
    summary = etprof.profile(model, x).summary
    keys = {"et": "et_ms", "torch": "torch_ms", "long": "et_ms"}
    print(*(100 * (summary[keys[name]] / statistics.median(plain[name]) - 1) for name in plain))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
