"""The readers know fields by position, so they are held against the installed schemas."""

import json
import re
import shutil
from importlib import resources
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from etprof.delegates import programs
from etprof.delegates.xnnpack import blob as xnnpack
from etprof.delegates.xnnpack import names
from etprof.formats import bundled, etdump, etrecord
from etprof.formats.flatbuffer import SCALAR_TYPES
from etprof.formats.folder import Folder
from etprof.lowering.backends.ethos_u import tosa
from etprof.records.program import Blob, DelegateNode, PlannedTensor, Value

ROOT = Path(str(resources.files("executorch.exir"))).parent
PROGRAM, XNNPACK = "exir/_serialize/program.fbs", "backends/xnnpack/serialization/schema.fbs"


@pytest.fixture
def build(tmp_path):
    """Has flatc write a file from named fields, so that the schema gives their positions."""
    from executorch.exir._serialize._flatbuffer import _flatc_compile

    def run(schema, **fields):
        folder = tmp_path / str(len(list(tmp_path.iterdir())))
        folder.mkdir()
        shutil.copy(ROOT / "exir/_serialize/scalar_type.fbs", folder)
        (folder / "data.json").write_text(json.dumps(fields))
        _flatc_compile(str(folder), shutil.copy(ROOT / schema, folder), str(folder / "data.json"))
        return next(path for path in folder.glob("data.*") if path.suffix != ".json")

    return run


def union(field, kind, **body):
    return {f"{field}_type": kind, field: body}


def schema(package, name):
    return re.sub(r"//.*", "", resources.files(package).joinpath(name).read_text())


def members(text, name):
    body = re.search(rf"(?:table|union|enum) {name}\b[^{{]*{{([^}}]*)}}", text)[1]
    return [
        each.strip()
        for each in re.split(r"[;,]" if f"table {name}" not in text else ";", body)
        if each.strip()
    ]


def test_xnnpack_node_kinds_and_their_fields():
    text = schema("executorch.backends.xnnpack.serialization", "schema.fbs")
    union = members(text, "XNodeUnion")
    assert len(union) <= len(xnnpack.KINDS)
    for member, (kind, (inputs, output)) in zip(union, xnnpack._FIELDS.items()):
        fields = [
            field.split(":")[0].strip() for field in members(text, member.split(":")[-1].strip())
        ]
        assert member.split(":")[0] == f"XNN{kind}"
        assert fields[output] in ("output_id", "output_value_id")
        assert all(
            re.fullmatch(r"(input\d?|filter|query|key|value)_id", fields[index]) for index in inputs
        )


def test_scalar_types():
    from executorch.exir.serde.export_serialize import _TORCH_TO_SERIALIZE_DTYPE
    from executorch.exir.tensor import scalar_type_table

    codes = re.findall(r"= (\d+)", schema("executorch.exir._serialize", "scalar_type.fbs"))
    assert set(map(int, codes)) <= set(SCALAR_TYPES)
    for dtype, code in scalar_type_table.items():
        assert SCALAR_TYPES[code] == (str(dtype).removeprefix("torch."), dtype.itemsize)
    for dtype, code in _TORCH_TO_SERIALIZE_DTYPE.items():
        assert etrecord._DTYPES[code] == str(dtype).removeprefix("torch.")


def test_xnnpack_kernel_names():
    library = ROOT / "lib/libexecutorch_backend_xnnpack.so"
    if not library.exists():
        pytest.skip("this wheel has no XNNPACK library of its own")
    text = library.read_bytes().lower()
    retired = {"ScaledDotProductAttention"}  # XNNPACK no longer has it
    for kind in set(names.KERNELS) - retired:
        usual = [name for name in names.KERNELS[kind] if "unary" not in name]
        assert any(f"{name} (n".encode() in text for name in usual), kind
    assert names.TABLE.encode() in text and names.PACK.encode() in text


def test_an_xnnpack_blob(build):
    from executorch.backends.xnnpack.serialization.xnnpack_graph_serialize import XNNHeader
    from executorch.backends.xnnpack.xnnpack_preprocess import DEFAULT_DEBUG_HANDLE

    def value(number, datatype, **more):
        tensor = {
            "id_out": number,
            "datatype": f"xnn_datatype_{datatype}",
            "dims": [2, number],
            **more,
        }
        if datatype.startswith("q"):
            return union("xvalue_union", "XNNQuantizedTensorValue", tensor_value=tensor)
        return union("xvalue_union", "XNNTensorValue", **tensor)

    def node(kind, handle, **body):
        return union("xnode_union", f"XNN{kind}", **body) | {"debug_handle": handle}

    for activation in ("qint8", "quint8", "qdint8", "qpint8"):
        values = [
            value(1, "fp32"),
            value(2, activation),
            value(3, "qcint8"),
            value(4, "fp16"),
            value(5, "bf16"),
        ]
        nodes = [
            node("Convert", DEFAULT_DEBUG_HANDLE, input_id=1, output_id=2),
            node("FullyConnected", 7, input1_id=2, filter_id=3, output_id=4)
            | {"output_min_max": {"output_max": 6}},
            node("BatchMatrixMultiply", 8, input1_id=4, input2_id=5, output_id=6),
        ]
        values.append(value(6, "fp32", external_id=9, flags=2))
        graph = build(
            XNNPACK, xnodes=nodes, xvalues=values, constant_data=[{}, {"named_key": "w"}]
        ).read_bytes()
        blob = (
            XNNHeader(32, len(graph), 32 + len(graph), 11).to_bytes().ljust(32, b"\0")
            + graph
            + bytes(11)
        )
        expected = (
            DelegateNode("Convert", None, (), "quantize", elements=4),
            DelegateNode(
                "FullyConnected", 7, (0,), clamps=True, elements=8, integer=True, half_output=4
            ),
            DelegateNode(
                "BatchMatrixMultiply", 8, (1,), argument=9, elements=12, half_inputs=(4, 5)
            ),
        )
        assert xnnpack.read_blob(memoryview(blob)) == Blob(11, expected, keys={"w"})


def tensor(offset, **more):
    place = {"memory_id": 2, "memory_offset_low": offset, "memory_offset_high": 1}
    fields = {
        "scalar_type": "SHORT",
        "sizes": [2, 3],
        "dim_order": [1, 0],
        "allocation_info": place,
    }
    return union("val", "Tensor", **fields | more)


def step(kind, **body):
    return union("instr_args", kind, **body)


def program(build, steps, values=(), blob=bytes(5), backend="Other", plan=None, **fields):
    delegates = [{"id": backend, "processed": {"location": "INLINE", "index": 1}}]
    method = {
        "name": "run",
        "values": values,
        "chains": [{"instructions": steps}],
        "delegates": delegates,
    }
    inline = [{"data": []}, {"data": list(blob)}]
    return programs.read(
        build(
            PROGRAM, execution_plan=[method | (plan or {})], backend_delegate_data=inline, **fields
        )
    )


def test_a_program(build):
    scalars = {"Int": -3, "Bool": True, "Double": 0.5, "String": "s"}
    values = [
        tensor(0, shape_dynamism="DYNAMIC_BOUND"),
        tensor(16, data_buffer_idx=1),
        tensor(32, extra_tensor_info={"fully_qualified_name": "cache", "location": "EXTERNAL"}),
        tensor(48),
        tensor(64),
        union("val", "TensorList", items=[1]),
        union("val", "OptionalTensorList", items=[2, -1]),
        *(union("val", kind, **{f"{kind.lower()}_val": each}) for kind, each in scalars.items()),
    ]
    steps = [
        step("KernelCall", op_index=1, args=[0, 5, 6, 3, 3]),
        step("DelegateCall", args=[3, 4]),
        step("JumpFalseCall", cond_value_index=0, destination_instruction=3),
        step("FreeCall", value_index=3),
        step("MoveCall", move_from=7, move_to=8),
    ]
    plan = {"inputs": [0, 7, 8, 9, 10], "outputs": [4], "non_const_buffer_sizes": [1, 20, 300]}
    plan["operators"] = [{"name": "unused"}, {"name": "aten::cat", "overload": "out"}]
    plan["container_meta_type"] = {"encoded_inp_str": "T2#1#1(T1#1($),D1#1('mask':$))"}
    read = program(
        build,
        steps,
        values,
        plan=plan,
        segments=[{"size": 100}, {"size": 20}, {"size": 300}],
        constant_segment={"segment_index": 1, "offsets": [0]},
        named_data=[{"key": "w", "segment_index": 2}],
    )
    method = read.methods[0]
    assert (read.weight_bytes, read.needs_ptd) == (5 + 20 + 300, True)
    assert (method.name, method.arena_bytes, method.keywords) == ("run", 320, ("mask",))
    assert [each.name for each in method.instructions] == [
        "aten::cat.out",
        "Other",
        "jump",
        "free",
        "move",
    ]
    assert method.inputs == (
        Value("int16", (2, 3), (1, 0), True),
        *(Value(k, frozen=v) for k, v in scalars.items()),
    )
    assert [
        (each.role, each.memory, each.offset - 2**32, each.first, each.last)
        for each in method.tensors
    ] == [
        ("input", 2, 0, 0, 2),
        ("state", 2, 16, 0, 4),
        ("state", 2, 32, 0, 4),
        ("activation", 2, 48, 0, 3),
        ("output", 2, 64, 1, 4),
    ]


def test_without_constants_the_first_segment_is_not_theirs(build):
    assert (
        program(build, [], segments=[{"size": 9}], constant_segment={"offsets": []}).weight_bytes
        == 5
    )


def test_a_tensor_on_a_gpu_is_not_state(build):
    if "device_type" not in (ROOT / PROGRAM).read_text():
        pytest.skip("this schema has no devices")
    values = [tensor(0, extra_tensor_info={"device_type": "CUDA"})]
    assert (
        program(build, [step("DelegateCall", args=[0])], values).methods[0].tensors[0].role
        == "activation"
    )


def test_a_delegates_planned_scratch(build):
    if "DelegateScratch" not in (ROOT / PROGRAM).read_text():
        pytest.skip("this schema has no planned scratch")
    call = step(
        "DelegateCall",
        scratch=[{"allocation": {"memory_id": 1, "memory_offset_low": 32}, "size": 70}],
    )
    (planned,) = program(build, [step("DelegateCall"), call]).methods[0].tensors
    assert planned == PlannedTensor(Value("uint8", (70,), (0,)), 70, 1, 32, 1, 1, "scratch")


@pytest.mark.parametrize("external", [False, True])
def test_an_ethos_u_blob(build, external):
    vela = pytest.importorskip("executorch.backends.arm.arm_vela")
    if not hasattr(vela, "_EXTERNAL_REFERENCE"):
        pytest.skip("this backend has no external blocks")
    blocks = [
        (b"weight_data", b"k" * 64, vela._EXTERNAL_REFERENCE if external else 0),
        (b"scratch_size", b"\1\1\0\0", 0),
    ]
    blob = b"".join(
        vela._BLOCK_HEADER.pack(name, len(data), flag, b"")
        + data
        + bytes(-len(data) % vela._BLOCK_ALIGNMENT)
        for name, data, flag in [(b"cmd_data", bytes(3), 0), *blocks]
    )
    read = program(build, [step("DelegateCall")], blob=blob, backend="EthosUBackend")
    assert read.methods[0].instructions[0].scratch_bytes == 257
    assert (read.weight_bytes, read.needs_ptd) == ((0, True) if external else (64, False))


def test_a_bundled_program(build):
    matrix = union(
        "val", "Tensor", scalar_type="CHAR", sizes=[2, 3], dim_order=[1, 0], data=[0, 3, 1, 4, 2, 5]
    )
    scalars = [
        union("val", "Int", int_val=-3),
        union("val", "Bool", bool_val=True),
        union("val", "Double", double_val=2),
    ]
    suite = {
        "method_name": "run",
        "test_cases": [{"inputs": scalars, "expected_outputs": [matrix]}],
    }
    path = build(
        "devtools/bundled_program/serialize/bundled_program_schema.fbs",
        method_test_suites=[suite],
        program=[7],
    )
    folder = Folder()
    file, cases = bundled.unpack(path, folder)
    assert file.read_bytes() == b"\7"
    (case,) = cases["run"]
    assert repr(case.inputs) == "[-3, True, 2.0]" and case.expected[0].tolist() == [
        [0, 1, 2],
        [3, 4, 5],
    ]


def test_logged_tensors_leave_out_those_from_inside_a_delegate(build, tmp_path):
    def logged(offset, field="tensor", output=False, **more):
        each = {"scalar_type": "CHAR", "sizes": [2, 2], "strides": [1, 2], "offset": offset}
        entry = {
            field: each if field == "tensor" else {"tensors": [each]},
            "output": {"bool_val": output},
        }
        return {"debug_event": {"instruction_id": 3, "debug_entry": entry, **more}}

    inner = [logged(0, delegate_debug_id_int=0), logged(0, delegate_debug_id_str="conv")]
    events = [*inner, logged(1), logged(2, "tensor_list"), logged(3, output=True)]
    (tmp_path / "buffer").write_bytes(bytes(range(8)))
    dump = build("devtools/etdump/etdump_schema_flatcc.fbs", run_data=[{"events": events}])
    found = etdump.read_tensors(dump, tmp_path / "buffer")
    assert {key: [each[0].tolist() for each in found[key]] for key in found} == {
        3: [[1, 3], [2, 4]],
        None: [[3, 5]],
    }


def test_a_tosa_graph(build):
    schemas = sorted(ROOT.glob("backends/arm/tosa/schemas/tosa_1.*.fbs")) or pytest.skip(
        "no TOSA schema is installed"
    )
    kinds = "CONCAT", "RESHAPE", "SLICE", "TRANSPOSE"
    block = {
        "inputs": ["x"],
        "operators": [{"op": name, "inputs": ["x", "y"], "outputs": [name]} for name in kinds],
    }
    operators = tuple(tosa.Operator(getattr(tosa, name), ("x", "y"), name) for name in kinds)
    for each in schemas:
        graph = build(each, version={}, regions=[{"blocks": [block]}]).read_bytes()
        assert tosa.blocks(graph) == [tosa.Block(("x",), operators)]


@settings(max_examples=15)
@given(st.lists(st.lists(st.integers(1, 2**40), min_size=3, max_size=3), min_size=1, max_size=4))
def test_a_dump_written_by_the_stock_serializer(tmp_path_factory, runs):
    from executorch.devtools.etdump import schema_flatcc as flatcc
    from executorch.devtools.etdump.serialize import serialize_to_etdump_flatcc

    def event(instruction, ticks, name=None, number=-1, text=None):
        profile = flatcc.ProfileEvent(
            name, 0, instruction, number, text, None, 2**60, 2**60 + ticks
        )
        return flatcc.Event(profile, None, None)

    def block(a, b, c):
        events = [event(0, a, text="gémm"), event(0, b, number=7), event(1, c, "OPERATOR_CALL")]
        return flatcc.RunData("Execute", -1, [], [*events, event(0, a + b + c, "Method::execute")])

    path = tmp_path_factory.mktemp("dump") / "a.etdp"
    body = serialize_to_etdump_flatcc(flatcc.ETDumpFlatCC(0, [block(*run) for run in runs]))
    prefix = len(body).to_bytes(4, "little") if len(runs) % 2 else b""  # the runtime's, or none
    path.write_bytes(prefix + body)
    trace = etdump.read(path, "cycles")
    assert [(each.instruction, each.name) for each in trace.events] == [
        (0, "gémm"),
        (0, "7"),
        (1, "OPERATOR_CALL"),
    ]
    assert np.array([each.durations for each in trace.events]).T.tolist() == runs
    assert trace.totals == pytest.approx([sum(run) for run in runs])
