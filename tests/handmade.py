"""Measurements built by hand, with round numbers, for tests that need no model."""

import math
from dataclasses import replace

from etprof.records.graph import Call, Links
from etprof.records.measurement import (
    DEVICE,
    ESTIMATE,
    EagerOp,
    Event,
    LayerError,
    Measurement,
    Output,
    QuantizedTensor,
    Sensitivity,
    Trace,
    Trial,
)
from etprof.records.program import (
    PORTABLE,
    Instruction,
    Method,
    PlannedTensor,
    Program,
    Value,
)
from etprof.records.recipe import Recipe

HOSTILE = "<img src=x onerror=alert(1)> $a_{$"
MODULES = ("stem", "block.0.conv", "block.0.norm", "block.1.conv", "head")
IMAGE = Value("float32", (1, 4, 8, 8))


def runs(median):
    return (0.9 * median, median, 1.1 * median)


def layer_id(module):
    return f"{module}:{'layer_norm' if module.endswith('norm') else 'conv2d'}#0"


def chain(modules=MODULES, title="Net"):
    """One layer a module, then a dropout that was removed.

    Layer `i` takes `i + 1` ms, twice that in PyTorch, and has an SQNR of `40 - 3 * i` dB. A module
    whose name ends in "norm" runs outside the delegate. A transpose and the unaccounted time take
    0.5 ms each.
    """
    ids = [layer_id(module) for module in modules]
    calls, events, eager, errors, instructions, start = [], [], [], [], [], 0.5
    for index, (module, call) in enumerate(zip(modules, ids)):
        op, time = call.rpartition(":")[2].removesuffix("#0"), index + 1.0
        described = {
            "shape": IMAGE.shape,
            "macs": 1e3,
            "weight_bytes": 1024 * (index + 1),
            "source": f"net.py:{index}",
        }
        calls.append(
            Call(call, module, op, f"n{index}", tuple(ids[index - 1 : index]), **described)
        )
        portable = op == "layer_norm"
        name, backend = (
            ("aten::layer_norm", PORTABLE) if portable else ("XnnpackBackend", "xnnpack")
        )
        instructions.append(Instruction(name, backend, writes=(1,)))
        events.append(Event(index, f"Kernel {op} #{index}", runs(time), start, call))
        eager.append(EagerOp(f"aten::{op}", module, call, runs(2 * time), 2 * (start - 0.5)))
        errors.append(LayerError(call, 40.0 - 3 * index, 0.1, 45.0 - index))
        start += time
    calls.append(Call(":dropout#0", "", "dropout", "dropout", (ids[-1],)))
    events.insert(0, Event(0, "Transpose", runs(0.5), 0, ids[0], "transpose"))
    last = len(ids) - 1
    tensors = [PlannedTensor(IMAGE, 1024, 1, 0, 0, 0, "input")]
    tensors += [
        PlannedTensor(
            IMAGE, 1024, 1, 1024 * ((index + 1) % 2), index, min(index + 1, last), "activation", 1
        )
        for index in range(len(ids))
    ]
    method = Method("forward", (IMAGE,), (IMAGE,), tuple(instructions), tuple(tensors), 2048)
    return Measurement(
        title,
        Recipe("int8", "xnnpack"),
        Program(40_960, 15_360, (method,)),
        tuple(calls),
        Links(dict(enumerate(ids, 1)), {index: (index + 1,) for index in range(len(ids))}),
        Trace(tuple(events), runs(start + 0.5)),
        timings={"et": runs(start - 0.5), "torch": runs(2 * (start - 0.5))},
        eager=tuple(eager),
        errors=tuple(errors),
        outputs=(
            Output(
                "output 0", IMAGE.shape, "float32", {"sqnr_db": errors[-1].sqnr_db, "cosine": 0.999}
            ),
        ),
        quantization=tuple(quantized(call, index) for index, call in enumerate(ids)),
        environment={"cpu": "Test CPU", "threads": 2},
    )


def quantized(call, index):
    return QuantizedTensor(
        call=call,
        name=f"q{index}",
        scale=0.1,
        zero_point=0,
        low=-12.8,
        high=12.7,
        levels=256,
        levels_used=200,
        clipped=0.0,
        seen_low=-10.0,
        seen_high=10.0,
        sqnr_db=40.0 - index,
        unclipped_sqnr_db=40.0 - index,
        bulk=9.0,
        bulk_sqnr_db=38.0,
        histogram=(1, 5, 30, 90, 80, 20, 4, 1),
        group=index,
    )


def outlier():
    """Channel 3 of the stem's output is far too wide, which ruins the layer that reads it."""
    measurement = chain()
    reader = measurement.calls[1].id
    wide = {"bulk": 0.1, "bulk_sqnr_db": 2.0, "widest_channel": 3, "readers": (reader,)}
    sqnrs = [(40.0, 40.0), (10.0, 12.0), (10.0, math.inf), (9.5, 35.0), (8.0, 30.0)]
    return replace(
        measurement,
        quantization=(replace(measurement.quantization[0], **wide),),
        errors=tuple(
            replace(error, sqnr_db=drift, local_sqnr_db=local)
            for error, (drift, local) in zip(measurement.errors, sqnrs)
        ),
        outputs=(replace(measurement.outputs[0], metrics={"sqnr_db": 8.0}),),
    )


def transformer(blocks=30):
    """Blocks of 33 layers, between a stem and a head."""
    inner = [f"{half}.step{step}" for half in ("mix", "mlp") for step in "abcdefghijklmnop"]
    names = [f"layers.{block}.{name}" for block in range(blocks) for name in (*inner, "norm")]
    return chain(("stem", *names, "head"))


def fan(width=12):
    """`width` layers side by side in the module `wide`. The last takes longest, as in `chain`."""
    measurement = chain(("stem", *(f"wide.branch{n}" for n in range(width)), "head"))
    stem, *branches, head, dropout = measurement.calls
    branches = [replace(call, inputs=(stem.id,)) for call in branches]
    head = replace(head, inputs=tuple(call.id for call in branches))
    return replace(measurement, calls=(stem, *branches, head, dropout))


def tuned(modules=MODULES):
    measurement = chain(modules)
    return replace(
        measurement,
        recipe=Recipe("int8", "xnnpack", modules[:1]),
        sensitivity=tuple(
            Sensitivity(m, 10.0 + 9 * i, 28.0 - i, 8.0 - i, 1e3) for i, m in enumerate(modules)
        ),
        trials=(
            Trial((), 0, 20.5, 20.0, 12.0),
            Trial(modules[:1], 20, 28.5, 28.0, 15.0, chosen=True),
            Trial(modules[:2], 40, 33.0),
        ),
        facts={"target_met": True, "min_sqnr_db": 25.0},
    )


def estimated(clock_hz=1e6):
    """A thousand cycles for each millisecond of `chain`, but none outside the delegate."""
    measurement = chain()
    events = tuple(
        replace(event, durations=(math.nan,), start=math.nan)
        if "norm" in event.call
        else replace(
            event,
            durations=(1e3 * event.durations[1],),
            start=math.nan,
            details={"sram_bytes": 3072.0},
        )
        for event in measurement.trace.events
    )
    return replace(
        measurement,
        trace=Trace(events, (12_500.0,), "cycles", ESTIMATE, clock_hz, name="Vela"),
        timings={"torch": measurement.timings["torch"]},
        facts={"sram_peak_bytes": 2 << 20, "memory_mode": "Shared_Sram", "novel_bytes": 5120},
    )


def dump(unit="ms"):
    """A device's dump, and nothing else."""
    events = (
        Event(0, "native_call_add.out", runs(300), 0),
        Event(1, "native_call_mul.out", runs(100), 300),
    )
    return Measurement(
        "board.etdp", trace=Trace(events, runs(400), unit, DEVICE, name="board.etdp")
    )


def never_run():
    return Measurement("net.pte", program=chain().program)


def fused_attention():
    """PyTorch ran `block.0` as one operator."""
    measurement = chain()
    kept = tuple(op for op in measurement.eager if not op.module.startswith("block.0"))
    return replace(
        measurement,
        eager=(*kept, EagerOp("aten::_native_multi_head_attention", "block.0", "", runs(7))),
    )


def extreme():
    """An exact layer, one that was not measured, and NaN from there on."""
    measurement = chain()
    values = (math.inf, 30.0, math.nan, -math.inf, -math.inf)
    errors = tuple(
        replace(e, sqnr_db=v, local_sqnr_db=v) for e, v in zip(measurement.errors, values)
    )
    outputs = (replace(measurement.outputs[0], metrics={"sqnr_db": -math.inf, "non_finite": 3}),)
    return replace(measurement, errors=errors, outputs=outputs)


CASES = {
    "chain": chain,
    "one layer": lambda: chain(("",)),
    "hostile": lambda: tuned((HOSTILE, "=1+1", "head")),
    "tuned": tuned,
    "outlier": outlier,
    "estimate": estimated,
    "estimate in cycles": lambda: estimated(None),
    "dump": dump,
    "dump in cycles": lambda: dump("cycles"),
    "never run": never_run,
    "fused attention": fused_attention,
    "extreme": extreme,
    "empty": lambda: Measurement("nothing"),
}
