"""Vulkan and Core ML: real lowerings, and dumps written as their runtimes write them."""

import functools
import itertools
from collections import Counter
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from lowering.backends import subjects, written
from lowering.backends.subjects import PHONES, needs_coreml
from models import Lambda, computed, finding, randn
from torch import nn

import etprof
from etprof import devices
from etprof.delegates.vulkan import owners, shaders
from etprof.devices.session import Connection, Recording, Session
from etprof.formats import etdump
from etprof.records.graph import EdgeNode
from etprof.records.measurement import REMOTE, Machine
from etprof.records.program import DelegateNode

slow = pytest.mark.slow


@functools.cache
def cut_profile(backend):
    return etprof.profile(*subjects.cut_in_two(), backend=backend, runs=1)


def runs_of(backend, pte):
    return [written.vulkan_run(pte)] * 3 if backend == "vulkan" else written.coreml_runs(pte)


def slowest(profile):
    return computed(profile).nlargest(1, "et_ms").iloc[0]


@pytest.mark.parametrize("backend", PHONES)
def test_with_no_device_a_profile_says_what_falls_back_and_why(backend):
    profile = cut_profile(backend)
    layers = computed(profile)
    assert set(layers.drop(":acosh#0")["backend"]) == {backend}
    assert layers.loc[":acosh#0", "backend"] == "portable"
    assert layers.index[layers["refusal"] != ""].tolist() == [":acosh#0"]
    assert layers.loc[":acosh#0", "refusal"].rstrip(".") in finding(profile, "fallback")["message"]
    assert (profile.summary["partitions"], profile.summary["crossing_bytes"]) == (2, 2 * 288 * 4)
    assert profile.layers["et_ms"].isna().all() and np.isnan(profile.summary["sqnr_db"])
    assert "was not timed" in profile.timing_source and "not run here" in profile.notes[0]


@pytest.mark.parametrize("backend", PHONES)
def test_a_dump_adds_times_that_survive_saving(backend, tmp_path):
    runs = runs_of(backend, cut_profile(backend).artifacts.pte)
    timed = cut_profile(backend).with_etdump(written.write(tmp_path / "dump", runs))
    profile = etprof.load(timed.save(tmp_path / "saved.json"))
    late = slowest(profile)
    assert late.name == "late:conv2d#0" and "norm:batch_norm#0" in late["fused"]
    assert late["et_ms"] == pytest.approx(8 * 8 * 81 * written.NS_PER_WEIGHT / 1e6)
    whole = written.run_ms(runs[0])
    assert profile.layers["et_ms"].sum() == pytest.approx(whole)
    assert profile.summary["delegated_pct"] == pytest.approx(100 * (1 - 0.05 / whole))
    assert profile.summary["attributed_pct"] == 100

    is_estimate = backend == "coreml"
    assert late.get("estimated", False) == is_estimate
    page = profile.to_html(tmp_path / "report.html").read_text()
    for shown in (repr(profile), page, profile.timing_source):
        assert ("are estimates" in shown) == is_estimate


@pytest.mark.parametrize("backend", PHONES)
@pytest.mark.parametrize("hot", [2, *(pytest.param(each, marks=slow) for each in (0, 1, 3))])
def test_the_time_lands_on_the_hot_branch_of_anyones_lowering(backend, hot, tmp_path):
    files = subjects.stock_files(*subjects.four_branches(hot), backend, tmp_path)
    runs = runs_of(backend, files["pte"])
    profile = etprof.inspect(written.write(tmp_path / "dump", runs), **files)
    assert slowest(profile)["module"] == f"branch.{hot}"
    assert slowest(profile)["et_ms"] == pytest.approx(32 * 32 * 81 * written.NS_PER_WEIGHT / 1e6)
    assert profile.layers["et_ms"].sum() == pytest.approx(written.run_ms(runs[0]))
    assert profile.summary["attributed_pct"] == 100


def vulkan_with(tmp_path, **settings):
    profile = cut_profile("vulkan")
    run = written.vulkan_run(profile.artifacts.pte, **settings)
    timed = profile.with_etdump(written.write(tmp_path / "dump", [run]))
    assert timed.layers["et_ms"].sum() == pytest.approx(written.run_ms(run))
    return timed


def test_an_older_vulkan_runtime_only_counts_its_operators(tmp_path):
    older, newer = vulkan_with(tmp_path, node_ids=False), vulkan_with(tmp_path)
    assert older.kernels["layer"].tolist() == newer.kernels["layer"].tolist()
    staging = newer.kernels[newer.kernels["name"].str.contains("nchw")]
    assert len(staging) == 4 and staging["layer"].str.startswith("(copy)").all()


def test_shaders_that_overlap_share_the_wait_by_estimate(tmp_path):
    profile = vulkan_with(tmp_path, gpu_speed=20)
    assert slowest(profile)["estimated"] and "are estimates" in profile.timing_source


def test_a_gpu_without_timestamps_gives_partitions(tmp_path):
    profile = vulkan_with(tmp_path, gpu_speed=0)
    assert profile.layers.query("kind == 'partition'")["holds"].tolist() == [
        ("early:conv2d#0", ":exp#0")
    ]
    # The second partition is one layer, so its time is that layer's.
    assert computed(profile)["et_ms"].dropna().index.tolist() == [":acosh#0", "late:conv2d#0"]


def test_another_programs_vulkan_dump_is_refused(tmp_path):
    run = written.vulkan_run(cut_profile("vulkan").artifacts.pte)
    other = [
        (index, {each.replace("aten.exp", "aten.sin") for each in name}, *span)
        if isinstance(name, set)
        else (index, name, *span)
        for index, name, *span in run
    ]
    with pytest.raises(etprof.EtprofError, match="not those of its Vulkan graph"):
        cut_profile("vulkan").with_etdump(written.write(tmp_path / "dump", [other]))


class Phone(Connection, Session):
    """It computes only zeros, and gives the dump that Vulkan's runtime would."""

    address = "phone://"
    machine = Machine("Toy GPU", address=address)

    def __init__(self, folder):
        self.folder = folder

    def open(self, runnable, threads):
        self.runnable = runnable
        return nullcontext(self)

    def outputs(self, scenario):
        outputs = self.runnable.program.methods[0].outputs
        return [[np.zeros(each.shape, each.dtype) for each in outputs]]

    def time(self, scenario, runs):
        return [[3.0] * runs]

    def trace(self, scenario, runs):
        self.run = written.vulkan_run(self.runnable.pte)

    def collect_traces(self):
        trace = etdump.read(written.write(self.folder / "dump", [self.run]), origin=REMOTE)
        return [Recording(replace(trace, machine=self.machine))]


@slow
def test_a_device_adds_times_and_errors(monkeypatch, tmp_path):
    monkeypatch.setattr(devices, "connect", lambda device: nullcontext(Phone(tmp_path)))
    model, x = subjects.cut_in_two()
    profile = etprof.profile(model, x.abs() * 0.01 + 1, backend="vulkan", device="phone://", runs=2)
    assert profile.summary["et_ms"] == 3 and slowest(profile).name == "late:conv2d#0"
    assert computed(profile).loc["early:conv2d#0", "sqnr_db"] == 0


def test_partitioners_in_a_list_fall_back_in_order():
    from executorch.backends.vulkan.partitioner.vulkan_partitioner import VulkanPartitioner
    from executorch.exir.dialects._ops import ops

    model = Lambda(lambda m, x: m.conv(x).acosh().sigmoid(), conv=nn.Conv2d(4, 4, 1))
    own = VulkanPartitioner(operator_blocklist=[ops.edge.aten.sigmoid.default])
    profile = etprof.profile(model, randn(1, 4, 3, 3), backend=[own, "xnnpack"], runs=1)
    layers = computed(profile)
    assert layers["backend"].tolist() == ["vulkan", "portable", "xnnpack"]
    assert layers.loc[":sigmoid#0", "refusal"].startswith("Vulkan: op is in blocklist")


@slow
@pytest.mark.parametrize("backend", [*PHONES, "vulkan+xnnpack"])
def test_keep_portable_leaves_one_layer_out(backend):
    recipe = etprof.Recipe(keep_portable=["early"])
    profile = etprof.profile(*subjects.cut_in_two(), recipe=recipe, backend=backend, runs=1)
    backends = computed(profile).groupby("module")["backend"].first()
    assert (backends["early"], backends["late"]) == ("portable", backend.partition("+")[0])


@slow
@pytest.mark.parametrize(
    ("backend", "base", "precision"),
    [
        ("vulkan", "int8", "quantized"),
        ("vulkan", "fp16", "float16"),
        pytest.param("coreml", "int8", "quantized", marks=[needs_coreml, pytest.mark.thorough]),
        pytest.param("coreml", "fp32", "float32", marks=needs_coreml),
    ],
)
def test_each_recipe_keeps_the_time_on_its_layer(backend, base, precision, tmp_path):
    recipe = etprof.Recipe(base, keep_float=["branch.0"] if base == "int8" else [])
    built = etprof.profile(*subjects.four_branches(1), recipe=recipe, backend=backend, runs=1)
    dump = written.write(tmp_path / "dump", runs_of(backend, built.artifacts.pte))
    profile = built.with_etdump(dump)
    assert (slowest(profile).name, slowest(profile)["precision"]) == (
        "branch.1:conv2d#0",
        precision,
    )
    if base == "int8":
        assert computed(profile).loc["branch.0:conv2d#0", "precision"] != "quantized"


def resnet():
    return pytest.importorskip("torchvision").models.resnet18().eval(), randn(1, 3, 64, 64)


@slow
@pytest.mark.parametrize("backend", PHONES)
@pytest.mark.parametrize("make", [resnet, subjects.transformer])
def test_backends_agree_with_get_delegation_info(backend, make):
    from executorch.devtools.backend_debug import get_delegation_info
    from executorch.exir import to_edge_transform_and_lower

    from etprof.upstream.vulkan.shortcuts import reuse_patterns

    model, x = make()
    profile = etprof.profile(model, x, backend=backend, runs=1)
    with torch.no_grad():
        exported = torch.export.export(model, (x,))
    with reuse_patterns():
        edge = to_edge_transform_and_lower(exported, partitioner=[subjects.partitioner(backend)])
    module = edge.exported_program().graph_module
    info = get_delegation_info(module)
    assert profile.summary["partitions"] == info.num_delegated_subgraphs

    left = [node for node in module.graph.nodes if "aten" in str(node.target)]
    counted = {op: each.non_delegated for op, each in info.delegation_by_operator.items()}
    assert len(left) == sum(counted.values()) - counted.get("getitem", 0)
    modules = {list(node.meta["nn_module_stack"].values())[-1][0] for node in left}
    layers = computed(profile)
    assert set(layers.loc[layers["backend"] != backend, "module"]) == modules
    taken = Counter(layers.loc[layers["backend"] == backend, "op"])
    convs = [each for op, each in info.delegation_by_operator.items() if "aten_conv" in op]
    assert taken["conv2d"] == sum(each.delegated for each in convs)

    if backend == "vulkan":  # the alignment, against the handles that were kept while lowering
        measurement = profile.measurement
        for index, nodes in measurement.links.edge_nodes.items():
            chain = measurement.method.instructions[index].nodes
            stated = measurement.links.delegate_events[index]
            for place, call in enumerate(owners.align(chain, nodes)):
                true = measurement.links.calls_of(stated[owners.key(place)])
                is_matrix = any(op in chain[place].kind for op in ("conv", "linear", "mm"))
                assert call in true or not (call or is_matrix), chain[place]


@given(st.data())
def test_the_alignment_names_no_wrong_layer_when_passes_drop_and_add_nodes(data):
    ops = data.draw(st.lists(st.sampled_from(["convolution", "add", "relu"]), min_size=1))
    edge, chain, truth, place_of = [], [], [], {}
    for at, op in enumerate(ops):
        read = data.draw(st.sets(st.integers(0, at - 1), max_size=2)) if at else set()
        edge.append(EdgeNode(f"n{at}", f"aten.{op}.default", f"call {at}", (4,), tuple(read)))
    readers = Counter(itertools.chain.from_iterable(node.producers for node in edge))
    for at, (op, node) in enumerate(zip(ops, edge)):
        read = tuple(place_of[each] for each in node.producers)
        hosts = [each for each in node.producers if ops[each] == "convolution"]
        if op == "relu" and len(read) == len(hosts) == 1 and readers[hosts[0]] == 1:
            place_of[at] = read[0]  # it is fused
            continue
        if read and data.draw(st.booleans()):
            chain.append(DelegateNode("aten.clone.default", None, read[:1], "layout", elements=4))
            truth.append("")
            read = (len(chain) - 1, *read[1:])
        place_of[at] = len(chain)
        chain.append(DelegateNode(node.target, None, read, elements=4))
        truth.append(node.call)
    for link, found, true in zip(chain, owners.align(chain, edge), truth):
        assert found == true or (not found and "relu" in link.kind)


def test_a_chain_that_contradicts_the_graph_is_tied_to_nothing():
    edge = [
        EdgeNode("a", "aten.sin.default", "a"),
        EdgeNode("b", "aten.cos.default", "b", None, (0,)),
    ]
    chain = [DelegateNode("aten.cos.default", None), DelegateNode("aten.sin.default", None, (0,))]
    assert owners.align(chain, edge) == ["", ""]


@given(st.text(st.characters(codec="ascii")), st.integers(0, 10**6))
def test_a_shaders_name_is_read_whatever_its_arguments_hold(noise, node):
    arguments = noise.replace('"', "")
    operator = f'{{"name": "aten.add.Tensor", "args": [{arguments}], "delegate_node_id": {node}}}'
    (shader,) = shaders.parse([f'{{"operator": {operator}, "kernel_name": "binary_add"}}'])
    assert shader == shaders.Shader("binary_add", "aten.add.Tensor", node)
