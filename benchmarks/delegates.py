"""How the time to read a dump grows with its events.

Each dump has five runs of one delegate call. The model is a chain of adds, one for each event.
"""

import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import flatbuffers
from tabulate import tabulate

import etprof
from etprof.delegates.vulkan import owners
from etprof.records.graph import Call, EdgeNode, Links
from etprof.records.program import DelegateNode, Instruction, Method, Program

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from lowering.backends import written

SIZES, RUNS, REPEATS = (500, 5_000), 5, 5
ADD = "aten.add.Tensor"


def write_dump(path, run):
    """ExecuTorch's own serializer goes through JSON, which takes minutes at this size."""
    builder = flatbuffers.Builder()

    def table(pointers, numbers=()):
        builder.StartObject(8)
        for field, pointer in pointers.items():
            builder.PrependUOffsetTRelativeSlot(field, pointer, 0)
        for prepend, field, number in numbers:
            prepend(field, number, None)
        return builder.EndObject()

    def vector(pointers):
        builder.StartVector(4, len(pointers), 4)
        for pointer in reversed(pointers):
            builder.PrependUOffsetTRelative(pointer)
        return builder.EndVector()

    def event(instruction, name, start, end):
        field, text = (4, *name) if isinstance(name, set) else (0, name)
        short, long = builder.PrependInt32Slot, builder.PrependUint64Slot
        numbers = [(short, 2, instruction), (long, 6, start), (long, 7, end)]
        return table({0: table({field: builder.CreateString(text)}, numbers)})

    events = vector([event(*each) for each in run])
    block = table({0: builder.CreateString("Execute"), 3: events})
    builder.FinishSizePrefixed(table({1: vector([block] * RUNS)}), b"ED00")
    path.write_bytes(builder.Output())
    return path


def in_sequence(names, start):
    spans = [(name, start + 1000 * n, start + 1000 * (n + 1)) for n, name in enumerate(names)]
    return spans, start + 1000 * len(names)


def nested(names, start):
    end = start + 2 * len(names)
    return [(name, start + n, end - n) for n, name in enumerate(names)], end


def on_gpu(names, start):
    return written.VulkanRuntime().execute([(name, 1000) for name in names], start)


def estimated(names, start):
    return written.coreml_prediction([(name, 1000) for name in names], start)


def counted(names, start):
    events = [(name, 0, 900) for name in names]
    return [*events, ("Accelerator (execute) time (us)", 0, len(names))], start + 2000 * len(names)


SHADER = f'"operator": {{"name": "{ADD}", "delegate_node_id": NUMBER}}, "kernel_name": "add"'
# By title: the backend, the name of an event, how events are logged, and its key in the map.
DELEGATES = {
    "XNNPACK": ("xnnpack", "Add (ND) #NUMBER", in_sequence, None),
    "Vulkan, lowered by etprof": ("vulkan", SHADER, on_gpu, owners.key("NUMBER")),
    "Vulkan, aligned": ("vulkan", SHADER, on_gpu, None),
    "Core ML": ("coreml", "add_NUMBER:add", estimated, "add_NUMBER:add"),
    "QNN": ("qnn", "aten_add_tensor_NUMBER:OpId_NUMBER (cycles)", counted, None),
    "No reader, with a map": ("Other", "op NUMBER", in_sequence, "op NUMBER"),
    "No reader, nested phases": ("Other", "phase NUMBER", nested, None),
}


def numbered(pattern, count):
    return [pattern.replace("NUMBER", str(n)) for n in range(count)]


def model_fields(backend, key, count):
    """What the ETRecord and the .pte would give."""
    ids, before = numbered(":add#NUMBER", count), [(n - 1,) if n else () for n in range(count)]
    calls = [
        Call(ids[n], "", "add", ids[n], tuple(ids[m] for m in before[n])) for n in range(count)
    ]
    edge = [EdgeNode(f"aten_add_tensor_{n}", ADD, ids[n], None, before[n]) for n in range(count)]
    kind = {"xnnpack": "Add", "vulkan": ADD}.get(backend)
    nodes = tuple(DelegateNode(kind, n, before[n]) for n in range(count)) if kind else ()
    mapped = {name: (n,) for n, name in enumerate(numbered(key, count))} if key else {}
    links = Links(dict(enumerate(ids)), {0: tuple(range(count))}, {0: backend}, {0: mapped})
    method = Method("forward", (), (), (Instruction(backend, backend, nodes),))
    return {
        "calls": tuple(calls),
        "links": replace(links, edge_nodes={0: tuple(edge)}),
        "program": Program(0, 0, (method,)),
    }


def seconds_to_read(path, fields):
    start = time.process_time()
    profile = etprof.Profile(replace(etprof.inspect(path).measurement, **fields))
    assert profile.summary["et_ms"] > 0 and profile.findings is not None
    assert "unmatched" not in set(profile.layers["kind"])
    return time.process_time() - start


def main():
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for title, (backend, name, log, key) in DELEGATES.items():
            seconds = []
            for count in SIZES:
                path = write_dump(
                    Path(folder, "dump"), written.run_of([numbered(name, count)], log)
                )
                fields = model_fields(backend, key, count)
                seconds.append(min(seconds_to_read(path, fields) for _ in range(REPEATS)))
            few, many = seconds
            rows.append([title, f"{few:.2f} s", f"{many:.2f} s", f"{many / few:.1f}×"])
    headers = ["Delegate", *(f"{count:,} events" for count in SIZES), "Ratio"]
    print(tabulate(rows, headers, "pipe", colalign=("left", "right", "right", "right")))


if __name__ == "__main__":
    main()
