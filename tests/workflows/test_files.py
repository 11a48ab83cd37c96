"""Profiles that start from programs and files, made step by step or with the stock API alone."""

import copy
import gc
import re
import zipfile

import numpy as np
import pytest
import torch
from models import (
    Lambda,
    batches,
    computed,
    convnet,
    convnet_profile,
    randn,
    stock_dump,
    stock_program,
    stock_quantized,
)
from torch import nn

import etprof
from etprof import EtprofError

ERRORS = ["sqnr_db", "local_sqnr_db", "backend_sqnr_db", "max_abs_error"]


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    """The convnet's .pte and dump, and an ETRecord made in each of the three usual ways."""
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.devtools import generate_etrecord
    from executorch.exir import to_edge, to_edge_transform_and_lower

    folder, (model, x) = tmp_path_factory.mktemp("stock"), convnet()
    exported = torch.export.export(model, (x,))
    lowered = to_edge_transform_and_lower(
        exported, partitioner=[XnnpackPartitioner()], generate_etrecord=True
    )
    after = copy.deepcopy(lowered)
    program = lowered.to_executorch()
    program.save(str(folder / "model.pte"))
    program.get_etrecord().save(folder / "flag")
    generate_etrecord(folder / "separate", to_edge(exported), program)
    generate_etrecord(folder / "after", after, program)
    stock_dump(folder / "model.pte", (x,), folder / "dump")
    return folder


def test_step_by_step_gives_the_table_of_one_call_and_files_that_the_stock_inspector_opens(
    tmp_path,
):
    model, x = convnet()
    artifacts = etprof.generate_etrecord(
        model, (x,), recipe="int8", calibration=batches(x), out=tmp_path
    )
    dump = etprof.generate_etdump(artifacts.pte, (x,), runs=7, out=tmp_path)
    profile = etprof.inspect(
        dump, artifacts.etrecord, artifacts.pte, reference=model, args=(x,), samples=batches(x)[:4]
    )
    columns = ["fused", "macs", "shape", "source", *ERRORS]
    assert computed(profile)[columns].equals(computed(convnet_profile("int8"))[columns])
    assert computed(profile)["torch_ms"].notna().all() and profile.summary["speedup"] > 0

    events = {
        event.name: event.perf_data.raw
        for block in profile.inspector.event_blocks
        for event in block.events
    }
    assert len(events["Method::execute"]) == 7
    for kernel in profile.kernels.itertuples():
        assert kernel.et_ms == pytest.approx(np.median(events[kernel.name]))


@pytest.mark.parametrize("way", ["flag", "separate", "after"])
def test_each_usual_etrecord_names_the_layers(stock, way):
    profile = etprof.inspect(stock / "dump", stock / way, stock / "model.pte")
    assert computed(profile)["fused"].equals(computed(convnet_profile())["fused"])
    assert profile.summary["attributed_pct"] == 100


def test_a_manager_that_to_executorch_has_changed_in_place_still_names_portable_layers(tmp_path):
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.devtools import generate_etrecord
    from executorch.exir import to_edge_transform_and_lower

    model = Lambda(
        lambda m, x: m.b(m.a(x).relu().erf().cumsum(1)).atan(), a=nn.Linear(4, 4), b=nn.Linear(4, 4)
    )
    edge = to_edge_transform_and_lower(
        torch.export.export(model, (randn(1, 4),)), partitioner=[XnnpackPartitioner()]
    )
    program = edge.to_executorch()
    generate_etrecord(tmp_path / "record", edge, program)
    live = etprof.profile(program, randn(1, 4), runs=1)
    for profile in (
        live,
        etprof.inspect(live.artifacts.etdump, tmp_path / "record", live.artifacts.pte),
    ):
        assert profile.kernels["layer"].tolist() == [
            "a:linear#0",
            ":erf#0",
            ":cumsum#0",
            "b:linear#0",
            ":atan#0",
        ]


@pytest.mark.slow
def test_a_stock_quantized_program_gets_layer_errors_from_its_reference():
    model, x = convnet()
    program = stock_program(stock_quantized(model, (x,), batches(x)), (x,))
    profile = etprof.profile(program, x, reference=model, samples=batches(x)[:4], runs=1)
    assert computed(profile)[["fused", *ERRORS]].equals(
        computed(convnet_profile("int8"))[["fused", *ERRORS]]
    )


def test_each_further_file_adds_its_columns(stock):
    model, x = convnet()
    bare = etprof.profile(stock / "model.pte", runs=2)
    assert bare.kernels["et_ms"].notna().all() and computed(bare).empty and bare.outputs.empty
    assert all(
        any(word in note for note in bare.notes) for word in ("made up", "etrecord=", "reference=")
    )
    compared = etprof.profile(stock / "model.pte", x, reference=model, runs=2)
    assert (
        compared.summary["sqnr_db"] > 100
        and compared.summary["speedup"] > 0
        and compared.layers["sqnr_db"].isna().all()
    )
    assert "removed" not in set(compared.layers["kind"])
    whole = etprof.profile(
        stock / "model.pte", x, reference=model, etrecord=stock / "after", runs=2
    )
    assert (computed(whole)["sqnr_db"] > 100).all() and len(computed(whole)) == 7


def test_a_dump_with_only_its_etrecord_leaves_xnnpack_kernels_unmatched(stock):
    profile = etprof.inspect(stock / "dump", stock / "flag")
    assert profile.summary["attributed_pct"] == 0 and computed(profile)["et_ms"].isna().all()
    assert profile.layers.query("kind == 'removed'")["op"].tolist() == ["dropout"] and any(
        "pte=" in note for note in profile.notes
    )


def test_a_reference_with_other_weights_shows_in_the_output_and_gives_no_layer_errors(stock):
    model, x = convnet()
    nn.init.normal_(model.head.weight)
    profile = etprof.profile(
        stock / "model.pte", x, reference=model, etrecord=stock / "flag", runs=1
    )
    assert profile.summary["sqnr_db"] < 10 and profile.layers["sqnr_db"].isna().all()


def test_no_delegate_and_so_no_copy_of_the_weights_outlives_its_profile():
    from executorch.exir.lowered_backend_module import LoweredBackendModule

    def delegates():
        gc.collect()
        return sum(type(each) is LoweredBackendModule for each in gc.get_objects())

    before, profile = delegates(), etprof.profile(nn.Linear(4, 4), randn(1, 4), runs=1)
    assert profile.summary["probe_identical"] and delegates() <= before


def test_the_inspector_reads_a_dump_in_the_unit_that_it_was_given(stock, tmp_path):
    profile = etprof.load(
        etprof.inspect(stock / "dump", time_unit="us").save(tmp_path / "saved.json")
    )
    events = {
        event.name: event.perf_data.raw
        for block in profile.inspector.event_blocks
        for event in block.events
    }
    assert events["Method::execute"] == pytest.approx(profile.measurement.trace.totals)


def test_a_dump_that_a_half_precision_debug_buffer_spoiled_is_named(tmp_path):
    x = randn(4).half()
    artifacts = etprof.generate_etrecord(nn.Tanh(), x, backend="portable")
    stock_dump(artifacts.pte, (x,), tmp_path / "dump", 1, tmp_path / "buffer")
    with pytest.raises(EtprofError, match="without a debug buffer"):
        etprof.inspect(tmp_path / "dump")


def test_an_exported_program_and_its_file(tmp_path):
    model, x = convnet()
    exported = torch.export.export(model, (x,))
    torch.export.save(exported, tmp_path / "net.pt2")
    for profile in (
        etprof.profile(exported, x, runs=2),
        etprof.profile(tmp_path / "net.pt2", recipe="int8", runs=2),
    ):
        assert computed(profile)["fused"].equals(computed(convnet_profile())["fused"])
        assert computed(profile)[["torch_ms", "sqnr_db"]].notna().all().all()


@pytest.mark.slow
def test_an_already_quantized_export_is_set_against_its_float_reference():
    model, x = convnet()
    exported = torch.export.export(stock_quantized(model, (x,), batches(x)), (x,))
    profile = etprof.profile(exported, x, reference=model, samples=batches(x)[:4], runs=1)
    assert computed(profile)["sqnr_db"].equals(computed(convnet_profile("int8"))["sqnr_db"])


def test_keywords_are_fed_in_the_order_that_export_saw():
    class Difference(nn.Module):
        def forward(self, a, b):
            return a - b

    a, b = randn(3), randn(3, seed=2)
    exported = torch.export.export(Difference(), (), {"b": b, "a": a})
    live = etprof.profile(exported, kwargs={"a": a, "b": b}, runs=1)
    lowered = etprof.profile(
        live.artifacts, kwargs={"a": a, "b": b}, reference=Difference(), runs=1
    )
    assert live.outputs["max_abs_error"][0] == lowered.outputs["max_abs_error"][0] == 0
    with pytest.raises(EtprofError, match=r"keywords \['b', 'a'\]"):
        etprof.generate_etdump(live.artifacts, kwargs={"a": a, "c": b})


def test_a_method_other_than_forward(tmp_path):
    methods = {
        "encode": nn.Linear(4, 2),
        "decode": Lambda(lambda m, x: m.up(x).cumsum(1), up=nn.Linear(4, 8)),
    }
    exported = {name: torch.export.export(model, (randn(1, 4),)) for name, model in methods.items()}
    program = stock_program(exported, None, generate_etrecord=True)
    program.get_etrecord().save(tmp_path / "record")
    with pytest.raises(EtprofError, match=r"method= one of.*decode"):
        etprof.profile(program)
    profile = etprof.profile(
        program, randn(1, 4), method="decode", reference=methods["decode"], runs=1
    )
    from_files = etprof.inspect(
        profile.artifacts.etdump, tmp_path / "record", profile.artifacts.pte
    )
    assert (
        list(computed(profile).index)
        == list(computed(from_files).index)
        == ["up:linear#0", ":cumsum#0"]
    )
    assert profile.summary["sqnr_db"] > 100


def test_xnnpack_weights_in_a_ptd_are_asked_for(tmp_path):
    from executorch.exir.passes.external_constants_pass import (
        delegate_external_constants_pass_unlifted,
    )

    model, x = nn.Linear(4, 4), randn(1, 4)
    module = torch.export.export(model, (x,)).module()
    delegate_external_constants_pass_unlifted(module=module, gen_tag_fn=lambda _: "weights")
    profile = etprof.profile(stock_program(module, (x,)), x, reference=model, runs=1)
    assert profile.summary["sqnr_db"] > 100
    with pytest.raises(EtprofError, match="ptd="):
        etprof.profile(profile.artifacts.pte)


def test_a_debug_buffer_gives_errors_at_instruction_outputs_in_their_own_layout(tmp_path):
    torch.manual_seed(0)
    model = Lambda(lambda m, x: m.conv(x).relu().erf(), conv=nn.Conv2d(3, 4, 3))
    x = randn(1, 3, 8, 6).to(memory_format=torch.channels_last)
    program = stock_program(model, (x,), generate_etrecord=True)
    program.save(str(tmp_path / "a.pte"))
    program.get_etrecord().save(tmp_path / "record")
    stock_dump(tmp_path / "a.pte", (x,), tmp_path / "dump", 1, tmp_path / "buffer")
    files = tmp_path / "dump", tmp_path / "record", tmp_path / "a.pte"
    profile = etprof.inspect(
        *files, debug_buffer=tmp_path / "buffer", reference=model, args=x, runs=1
    )
    assert (
        computed(profile).loc[["conv:conv2d#0", ":erf#0"], "sqnr_db"] > 100
    ).all() and profile.summary["sqnr_db"] > 100
    (tmp_path / "buffer").write_bytes(b"short")
    with pytest.raises(EtprofError, match="cut short"):
        etprof.inspect(*files, debug_buffer=tmp_path / "buffer")


def test_a_devices_dump_replaces_the_hosts_times_and_keeps_the_errors(stock):
    host = convnet_profile()
    device = host.with_etdump(stock / "dump", time_unit="cycles", clock_hz=2e9)
    nanoseconds = etprof.inspect(stock / "dump")
    assert device.summary["et_ms"] == pytest.approx(nanoseconds.summary["et_ms"] / 2)
    assert device.summary["et_cycles"] == pytest.approx(nanoseconds.summary["et_ms"] * 1e6)
    assert computed(device)["sqnr_db"].equals(computed(host)["sqnr_db"]) and np.isnan(
        device.summary["speedup"]
    )
    assert "dump" in device.timing_source and "this machine" in host.timing_source
    assert etprof.inspect(stock / "dump", time_unit="cycles").layers["et_ms"].isna().all()


def test_the_hosts_memory_is_not_passed_off_as_that_of_a_dumps_device(stock):
    host = convnet_profile()
    device = host.with_etdump(stock / "dump")
    assert re.search(r"Peak memory .*iB \(on the host\)", str(device))
    assert any("peak_rss_bytes was measured on the host" in note for note in device.notes)
    assert not any("peak_rss_bytes" in note for note in host.notes)


def test_files_of_different_builds_are_refused(stock):
    other, narrow = convnet_profile("int8").artifacts, convnet()[0]
    narrow.head = nn.Linear(16, 3)
    resized = etprof.generate_etrecord(narrow, convnet()[1])
    tiny = etprof.generate_etrecord(nn.Linear(2, 2), randn(1, 2))
    for files in (
        {"etrecord": other.etrecord, "pte": stock / "model.pte"},
        {"etrecord": resized.etrecord, "pte": stock / "model.pte"},
        {"etdump": stock / "dump", "pte": other.pte},
        {"etdump": stock / "dump", "pte": tiny.pte},
        {"etdump": stock / "dump", "etrecord": tiny.etrecord},
        {"etdump": stock / "dump", "etrecord": other.etrecord},
    ):
        with pytest.raises(EtprofError, match="do not belong together"):
            pytest.fail(f"{etprof.inspect(**files).artifacts} were accepted")
    with pytest.raises(EtprofError, match="do not belong together"):
        convnet_profile().with_etdump(other.etdump)
    with pytest.raises(EtprofError, match="expected an ETDump, but it is an ETRecord"):
        etprof.inspect(etdump=stock / "flag")


def test_nothing_in_an_etrecord_is_unpickled_or_evaluated(stock, tmp_path):
    marker = tmp_path / "ran"
    expression = (
        f'{{"as_expr": {{"expr_str": "open({str(marker)!r}, \'w\')", "hint": {{"as_int": 32}}}}}}'
    )
    with (
        zipfile.ZipFile(stock / "flag") as source,
        zipfile.ZipFile(tmp_path / "record", "w") as changed,
    ):
        for name in source.namelist():
            pickled = name.endswith(("_state_dict", "_constants", "_inputs"))
            content = source.read(name).replace(b'{"as_int": 32}', expression.encode())
            changed.writestr(
                name, f"cbuiltins\nopen\n(V{marker}\nVw\ntR.".encode() if pickled else content
            )
    profile = etprof.inspect(stock / "dump", tmp_path / "record", stock / "model.pte")
    assert not marker.exists()
    first = computed(profile).iloc[0]
    assert first["op"] == "conv2d" and first["shape"] is None  # the formula gives no size


def test_out_overwrites_nothing_and_temporary_files_last_as_long_as_their_owner(tmp_path):
    (tmp_path / "Linear-fp32.pte").write_text("mine")
    kept = etprof.generate_etrecord(nn.Linear(2, 2), randn(1, 2), out=tmp_path)
    assert (tmp_path / "Linear-fp32.pte").read_text() == "mine" and kept.pte.parent == tmp_path
    profile = etprof.profile(kept, randn(1, 2), runs=1)
    loaded, dump = etprof.load(profile.save(tmp_path / "p.json")), profile.artifacts.etdump
    assert dump.exists()
    del profile, loaded
    gc.collect()
    assert not dump.exists() and kept.pte.exists()
    with pytest.raises(EtprofError, match=r"etdump file.*is missing"):
        _ = etprof.load(tmp_path / "p.json").inspector
