"""An ETRecord of the user's own making: alone, of a strict export, and with dynamic shapes."""

import zipfile

import pytest
import torch
from models import Lambda, randn
from torch import nn

import etprof
from etprof.analysis.attribution import sizes
from etprof.records.graph import GraphNode, Provenance

RUN = (randn(3, 8, 33, 16),)
# The conv has stride 2, so 33 by 16 becomes 16 by 7.
SHAPES = [(3, 4, 16, 7), (3, 4, 16, 5)]
MACS = [3 * 4 * 16 * 7 * 8 * 9, 3 * 4 * 16 * 5 * 7]


@pytest.fixture(scope="module")
def model():
    block = Lambda(
        lambda m, x: m.output(m.conv(x)), conv=nn.Conv2d(8, 4, 3, 2), output=nn.Linear(7, 5)
    )
    return nn.Sequential(block).eval()


@pytest.fixture(scope="module")
def exported(model):
    dims = {0: torch.export.Dim("batch", max=8), 2: torch.export.Dim("height", min=9, max=65)}
    return torch.export.export(model, (randn(2, 8, 17, 16),), dynamic_shapes=(dims,), strict=True)


@pytest.fixture(scope="module")
def files(exported, tmp_path_factory):
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.exir import to_edge_transform_and_lower

    folder = tmp_path_factory.mktemp("dynamic")
    program = to_edge_transform_and_lower(
        exported, partitioner=[XnnpackPartitioner()], generate_etrecord=True
    ).to_executorch()
    (folder / "m.pte").write_bytes(program.buffer)
    program.get_etrecord().save(folder / "m.etrecord")
    dump = etprof.generate_etdump(folder / "m.pte", RUN, runs=1)
    return {"etdump": dump, "etrecord": folder / "m.etrecord", "pte": folder / "m.pte"}


def layers(profile):
    return profile.layers[profile.layers["kind"] == "layer"]


def sized(profile):
    return layers(profile)["shape"].tolist(), layers(profile)["macs"].tolist()


def test_a_strict_exports_layers_have_plain_ids(files):
    assert layers(etprof.inspect(**files))["layer"].tolist() == [
        "0.conv:conv2d#0",
        "0.output:linear#0",
    ]


def test_an_etrecord_alone_has_layers_and_their_backends(files):
    found = etprof.inspect(etrecord=files["etrecord"]).layers
    assert found[["op", "kind", "backend"]].to_numpy().tolist() == [
        ["conv2d", "layer", "xnnpack"],
        ["linear", "layer", "xnnpack"],
    ]


@pytest.mark.parametrize("saved", [False, True], ids=["ExportedProgram", ".pt2"])
def test_an_exported_program_has_the_sizes_of_its_run(exported, saved, tmp_path):
    if saved:
        torch.export.save(exported, tmp_path / "m.pt2")
    profile = etprof.profile(tmp_path / "m.pt2" if saved else exported, RUN, runs=1)
    assert sized(profile) == (SHAPES, MACS)


@pytest.mark.parametrize("reference", [None, "model", "exported"])
def test_a_pte_has_the_sizes_of_its_run(files, reference, request):
    reference = reference and request.getfixturevalue(reference)
    profile = etprof.profile(
        files["pte"], RUN, etrecord=files["etrecord"], reference=reference, runs=1
    )
    assert sized(profile) == (SHAPES, MACS) and sizes.UNKNOWN not in profile.notes


def test_a_dump_has_no_sizes_unless_its_inputs_are_given(files, model):
    for blind in (etprof.inspect(**files), etprof.inspect(**files, reference=model, runs=1)):
        assert layers(blind)[["shape", "macs"]].isna().all(axis=None)
        assert "at what size it ran" in " ".join(blind.notes) and blind._repr_html_()
    assert sized(etprof.inspect(**files, reference=model, args=RUN, runs=1)) == (SHAPES, MACS)


def test_a_formula_in_a_file_is_not_executed(files, tmp_path):
    mark, record = tmp_path / "mark", tmp_path / "changed.etrecord"
    code = f"open('{mark.as_posix()}', 'w') and "
    with zipfile.ZipFile(files["etrecord"]) as source, zipfile.ZipFile(record, "w") as changed:
        for name in source.namelist():
            content = source.read(name).replace(b'"expr_str": "', f'"expr_str": "{code}'.encode())
            changed.writestr(name, content)
    profile = etprof.profile(files["pte"], RUN, etrecord=record, runs=1)
    assert layers(profile)["macs"].isna().all() and not mark.exists()


@pytest.mark.parametrize(
    ("formula", "at_4", "at_9"),
    [
        ("s0**2", 16, 81),
        ("Max(5, s0)", 5, 9),
        ("TruncToInt(1.5*ToFloat(s0))", 6, 13),
        ("-s0 + 10", 6, 1),
        ("u0", 0, None),
        ("s0", 5, None),  # it does not give the example's size, so it is misread
        ("9**9**9**s0", 1, None),
        ("s0 +", 4, None),
    ],
)
def test_a_formula_is_followed_or_its_shape_is_unknown(formula, at_4, at_9):
    origin = Provenance(0, "", "")
    graph = [
        GraphNode("x", "input", origin, shape=(4,), formulas=("s0",)),
        GraphNode("y", "aten.op.default", origin, shape=(at_4,), formulas=(formula,)),
    ]
    assert sizes.resize(graph, [(9,)])[1].shape == (at_9 and (at_9,))


def test_an_input_whose_size_is_derived_gives_its_symbol_or_does_not_fit():
    origin = Provenance(0, "", "")
    graph = [
        GraphNode("x", "input", origin, shape=(9,), formulas=("2*s0 + 1",)),
        GraphNode("y", "aten.op.default", origin, shape=(4,), formulas=("s0",)),
    ]
    assert [sizes.resize(graph, [(size,)])[1].shape for size in (33, 32)] == [(16,), None]
