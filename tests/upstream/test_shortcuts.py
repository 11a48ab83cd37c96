"""The shortcuts change no byte of a program."""

import copy
import inspect
import io
import subprocess
import sys
import zipfile

import pytest
import torch
from models import Lambda, batches, convnet, convnet_profile, randn, stock_program, stock_quantized
from torch import nn
from torch.export.graph_signature import InputKind, InputSpec, TensorArgument
from torch.fx.passes.infra.pass_base import PassResult

import etprof
from etprof.lowering import to_executorch
from etprof.upstream import shortcuts
from etprof.upstream.shortcuts import export, retracing


def test_the_program_is_the_stock_flows_byte_for_byte():
    model, x = convnet()
    for recipe, stock_model in (
        ("fp32", model),
        ("int8", stock_quantized(model, (x,), batches(x))),
    ):
        assert (
            convnet_profile(recipe).artifacts.pte.read_bytes()
            == stock_program(stock_model, (x,)).buffer
        )


def test_the_setting_turns_off_every_shortcut_and_the_program_is_the_same(monkeypatch):
    def watched(shortcut):
        def patch():
            taken.add(shortcut)
            return shortcut.patch()

        return shortcut._replace(patch=patch)

    def program():
        taken.clear()
        artifacts = etprof.generate_etrecord(model, x, recipe="int8")
        return artifacts.pte.read_bytes()

    (model, x), taken = convnet(), set()
    for_xnnpack = {each for each in shortcuts.SHORTCUTS if each.scope != "vulkan"}
    monkeypatch.setattr(shortcuts, "SHORTCUTS", list(map(watched, shortcuts.SHORTCUTS)))
    with_shortcuts = program()
    assert taken == for_xnnpack
    monkeypatch.setenv("ETPROF_SHORTCUTS", "0")
    assert program() == with_shortcuts
    assert not taken


def test_a_shortcut_whose_name_has_moved_is_skipped_and_doctor_names_it(monkeypatch):
    def shortcuts_check():
        return next(check for check in etprof.doctor() if check.name == "shortcuts")

    model, x = nn.Linear(4, 4), randn(1, 4)
    moved = "LegalizePortableDimOrderPass"
    stock = stock_program(model, (x,)).buffer
    assert shortcuts_check().status == "ok"
    # ExecuTorch has imported the class by now, so it goes on working as it would after a move.
    monkeypatch.delattr(f"executorch.exir.passes.legalize_portable_dim_order_pass.{moved}")
    profile = etprof.profile(model, x, runs=1)
    assert profile.artifacts.pte.read_bytes() == stock
    check = shortcuts_check()
    assert check.status == "absent"
    assert "skip_idle_passes" in check.detail and moved in check.detail
    assert "skip_idle_retraces" not in check.detail


def test_the_stock_passes_that_can_match_still_run():
    def forward(m, x):
        y = nn.functional.interpolate(m.conv(x), scale_factor=2, mode="bilinear")
        y = m.prelu(torch.cat([y + step for step in range(6)], dim=1))
        return nn.functional.scaled_dot_product_attention(y, y, y).clone(), m.linear(y)

    model, x = (
        Lambda(forward, conv=nn.Conv2d(3, 4, 1), prelu=nn.PReLU(24), linear=nn.Linear(8, 2)),
        randn(1, 3, 4, 4),
    )
    artifacts = etprof.generate_etrecord(model, x)
    assert artifacts.pte.read_bytes() == stock_program(model, (x,)).buffer


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: m.linear(x) * 2.5,
        lambda m, x: m.linear(x) + x.argmax(1, keepdim=True),
        lambda m, x: x.argmax(1) / x.argmin(1),
        lambda m, x: torch.cat([m.linear(x), x.half()]),
        lambda m, x: m.linear(x.half().float()),
        lambda m, x: m.linear(x).cumsum(1).clone(),
        lambda m, x: m.linear(x) + torch.full((2, 4), 3.0),
    ],
    ids=["number", "mixed", "promoted", "mixed-cat", "cast", "clone", "constant"],
)
def test_numbers_mixed_types_and_copies_still_get_their_passes(forward):
    model, x = Lambda(forward, linear=nn.Linear(4, 4)), randn(2, 4)
    assert etprof.generate_etrecord(model, x).pte.read_bytes() == stock_program(model, (x,)).buffer


def test_a_users_subclass_of_an_idle_pass_still_runs():
    from executorch.exir.passes import ScalarToTensorPass

    class Listing(ScalarToTensorPass):
        def call_operator(self, op, *others):
            seen.append(op)
            return super().call_operator(op, *others)

    seen = []
    etprof.generate_etrecord(nn.ReLU(), randn(1, 2), recipe=etprof.Recipe(passes=[Listing()]))
    assert len(seen) == 1


def test_a_weight_that_is_part_of_a_larger_tensor_is_stored_alone():
    model, x = nn.Sequential(nn.Conv1d(4, 4, 1), nn.Linear(4, 4)), randn(1, 4, 4)
    model[1].weight = nn.Parameter(randn(12, 4)[4:8])
    assert etprof.generate_etrecord(model, x).pte.read_bytes() == stock_program(model, (x,)).buffer


def test_the_etrecord_holds_the_weights_that_the_stock_writer_puts_there(monkeypatch):
    def weights():
        artifacts = etprof.generate_etrecord(model, x)
        with zipfile.ZipFile(artifacts.etrecord) as archive:
            assert archive.testzip() is None
            names = [name for name in archive.namelist() if name.endswith("_state_dict")]
            return {name: torch.load(io.BytesIO(archive.read(name))) for name in names}

    model, x = convnet()
    streamed = weights()
    monkeypatch.setenv("ETPROF_SHORTCUTS", "0")
    assert len(streamed) == 2 and all(streamed.values())
    torch.testing.assert_close(streamed, weights(), rtol=0, atol=0)


def test_a_portable_operator_still_gets_the_layout_that_it_needs():
    model = Lambda(lambda m, x: x.sum(dim=1))
    x = randn(2, 3, 4, 4).contiguous(memory_format=torch.channels_last)
    recipe = etprof.Recipe(options={"channels_last": True})
    stock = stock_program(model, (x,)).buffer
    assert b"_to_dim_order_copy" in stock
    assert etprof.generate_etrecord(model, x, recipe=recipe).pte.read_bytes() == stock


def test_a_size_that_is_used_as_a_tensor_is_still_made_one(monkeypatch):
    def program():
        shapes = ({0: torch.export.Dim("rows", max=8)},)
        return etprof.generate_etrecord(model, x, dynamic_shapes=shapes)

    class Scaled(nn.Module):
        def forward(self, x):
            return x.relu() * x.shape[0]

    model, x = Scaled(), randn(4, 2)
    lean = program()
    monkeypatch.setenv("ETPROF_SHORTCUTS", "0")
    stock = program()
    assert b"scalar_tensor" in stock.pte.read_bytes()
    assert lean.pte.read_bytes() == stock.pte.read_bytes()


def test_an_operator_that_the_partitioner_gives_back_is_still_decomposed():
    model, x = (
        Lambda(lambda m, x: m.linear(x.double()).float().relu(), linear=nn.Linear(4, 4).double()),
        randn(1, 4),
    )
    assert etprof.generate_etrecord(model, x).pte.read_bytes() == stock_program(model, (x,)).buffer


@pytest.mark.parametrize("recipe", ["fp32", "int8-per-tensor"])
def test_the_probe_is_the_same_without_the_shortcuts(recipe, monkeypatch):
    def recorded(edges, *others):
        marks = {key for node in edges["forward"].graph.nodes for key in node.meta}
        manager, simulator = lower_probe(edges, *others)
        probes.append((marks, manager.buffer))
        return manager, simulator

    model, x = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 4)), randn(2, 8)
    lower_probe, probes = to_executorch.lower_probe, []
    monkeypatch.setattr(to_executorch, "lower_probe", recorded)
    etprof.profile(model, x, recipe=recipe, runs=1)
    monkeypatch.setenv("ETPROF_SHORTCUTS", "0")
    etprof.profile(model, x, recipe=recipe, runs=1)
    (marks, lean), (stock_marks, stock) = probes
    assert marks <= stock_marks and lean == stock


def test_a_users_own_partitioner_meets_no_shortcut():
    from executorch.backends.xnnpack._passes import ConvertToSDPAPass
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner

    def toolchain():
        return torch.export.ExportedProgram.run_decompositions, ConvertToSDPAPass.call

    class Watching(XnnpackPartitioner):
        def partition(self, program):
            seen.append(toolchain())
            return super().partition(program)

    seen = []
    etprof.profile(nn.Linear(2, 2), randn(1, 2), backend=[Watching()], runs=1)
    assert seen == [toolchain()] * 2  # the program, and the probe


def test_a_remembered_lookup_follows_every_change_to_its_signature():
    signature = torch.export.export(nn.Linear(2, 2), (randn(1, 2),)).graph_signature
    extra = InputSpec(InputKind.PARAMETER, TensorArgument("p_extra"), "extra")
    with export.remember_lookups():
        assert signature.inputs_to_parameters is signature.inputs_to_parameters
        signature.replace_all_uses("p_bias", "renamed")
        assert signature.inputs_to_parameters == {"p_weight": "weight", "renamed": "bias"}
        signature.input_specs[0] = extra
        assert signature.inputs_to_parameters == {"p_extra": "extra", "renamed": "bias"}
        assert not signature.inputs_to_buffers
        extra.kind = InputKind.BUFFER
        assert signature.inputs_to_buffers == {"p_extra": "extra"}
        del signature.input_specs[1]
        assert not signature.inputs_to_parameters
    assert "__setattr__" not in vars(InputSpec) | vars(TensorArgument)


def test_a_postponed_graph_runs_and_prints_as_it_was_last_changed():
    with retracing.compile_on_use():
        module = torch.fx.symbolic_trace(lambda x: torch.relu(x))
        assert module(torch.tensor(-2.0)) == 0
        (node,) = module.graph.find_nodes(op="call_function", target=torch.relu)
        node.target = torch.abs
        module.recompile()
        assert "_code" not in vars(module)
        twin = copy.deepcopy(module)
    assert module(torch.tensor(-2.0)) == 2
    assert "torch.abs" in twin.code
    assert list(inspect.signature(twin.forward).parameters) == ["x"]


@pytest.mark.parametrize("rows", [None, torch.export.Dim("rows", max=8)])
def test_delegates_around_a_portable_operator_keep_their_shapes(rows, monkeypatch):
    class Split(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Linear(4, 6), nn.Linear(6, 2)

        def forward(self, x):
            y = self.first(x)
            return self.second(y.cumsum(1)), y.t()

    model, x, shapes = Split(), randn(3, 4), ({0: rows},)
    lean = etprof.generate_etrecord(model, x, dynamic_shapes=shapes)
    monkeypatch.setenv("ETPROF_SHORTCUTS", "0")
    stock = etprof.generate_etrecord(model, x, dynamic_shapes=shapes)
    assert lean.pte.read_bytes() == stock.pte.read_bytes()


def test_a_users_own_pass_gets_compiled_graphs():
    def keep_code(module):
        sources.append(module.recompile().src)
        return PassResult(module, False)

    sources = []
    etprof.generate_etrecord(nn.Linear(2, 2), randn(1, 2), recipe=etprof.Recipe(passes=[keep_code]))
    assert "def forward" in sources[0]


LOWER_IN_NEW_PROCESS = """
import sys, torch, etprof

INDUCTOR = "torch._inductor.fx_passes.post_grad"
library = torch.library.Library("mine", "DEF")
library.define("count(Tensor x, Tensor(a!) total) -> Tensor")
library.define("count.out(Tensor x, Tensor(a!) total, *, Tensor(b!) out) -> Tensor(b!)")
library.impl("count", lambda x, total: total.add_(x).clone(), "CPU")
library.impl("count", lambda x, total: torch.empty_like(x), "Meta")

class Counter(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(2))

    def forward(self, x):
        return torch.ops.mine.count(x, self.total)

plain = etprof.generate_etrecord(torch.nn.Linear(2, 2), torch.ones(2))
assert INDUCTOR not in sys.modules
writing = etprof.generate_etrecord(Counter(), torch.ones(2))
assert hasattr(sys.modules[INDUCTOR], "post_grad_passes")
assert b"mine::count" in writing.pte.read_bytes()
"""


def test_inductor_is_imported_only_for_an_operator_that_writes_to_its_input():
    subprocess.run([sys.executable, "-c", LOWER_IN_NEW_PROCESS], check=True)
