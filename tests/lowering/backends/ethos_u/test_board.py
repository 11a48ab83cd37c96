"""Dumps built from the schema, with the events that the Ethos-U runtime logs. None is a board's."""

import math

import pytest
from models import finding

import etprof

NPU, COPY, DRIVER, KERNEL, WRAPPER = 50_000, 300, 40, 7_000, 25  # cycles


def board_dump(profile, path):
    from executorch.devtools.etdump import schema_flatcc as flatcc
    from executorch.devtools.etdump.serialize import serialize_to_etdump_flatcc

    events, now = [], 0

    def log(name, instruction, start, cycles):
        event = flatcc.ProfileEvent(name, 0, instruction, -1, None, None, start, start + cycles)
        events.append(flatcc.Event(event, None, None))
        return start + cycles

    for index, instruction in enumerate(profile.program.methods[0].instructions):
        if instruction.delegated:
            copied = log("+EthosUBackend::execute()handles.input.memcpy()", index, now + 10, COPY)
            log("+EthosUBackend::execute()NPU", index, copied, NPU)
            log("EthosUBackend::execute()", index, now + 5, COPY + NPU + 20)
            now = log("DELEGATE_CALL", index, now, COPY + NPU + DRIVER)
        else:
            log(f"native_call_{instruction.name.partition('::')[2]}", index, now + 5, KERNEL)
            now = log("OPERATOR_CALL", index, now, KERNEL + WRAPPER)
    log("Method::execute", -1, 0, now)
    body = serialize_to_etdump_flatcc(
        flatcc.ETDumpFlatCC(0, [flatcc.RunData("Execute", -1, [], events)])
    )
    path.write_bytes(len(body).to_bytes(4, "little") + body)  # the runtime writes the size first
    return path, now


@pytest.fixture(scope="module")
def dump(split_profile, tmp_path_factory):
    return board_dump(split_profile, tmp_path_factory.mktemp("board") / "board.etdp")


def test_a_boards_cycles_stand_beside_the_estimate(split_profile, dump):
    path, total = dump
    both = split_profile.with_etdump(path)
    summary, layers = both.summary, both.layers.set_index("layer")
    assert summary["estimated"] and summary["et_cycles"] == split_profile.summary["et_cycles"]
    assert summary["measured_cycles"] == total and summary["measured_cpu_cycles"] == 5 * KERNEL
    assert summary["measured_npu_cycles"] == 2 * NPU
    assert summary["measured_delegate_cycles"] == 2 * (NPU + COPY + DRIVER)
    assert layers.loc[":cumprod#0", "measured_cycles"] == KERNEL and math.isnan(
        layers.loc[":cumprod#0", "et_cycles"]
    )
    assert layers.query("backend == 'ethos-u'")["measured_cycles"].isna().all()
    assert f"{2 * KERNEL:,} cycles" in finding(both, "cpu-io-quantization")["message"]


def test_a_dump_alone_counts_nested_events_once(split_profile, dump):
    path, total = dump
    profile = etprof.inspect(etdump=path, pte=split_profile.artifacts.pte, time_unit="cycles")
    assert profile.summary["et_cycles"] == total and not profile.summary["estimated"]
    partitions = profile.layers.query("kind == 'partition'")
    assert partitions["et_cycles"].tolist() == [NPU + COPY + DRIVER] * 2
    phases = profile.kernels.query("layer == '(ethos-u partition)#0'")
    assert phases["et_cycles"].tolist() == [DRIVER, COPY, NPU]
