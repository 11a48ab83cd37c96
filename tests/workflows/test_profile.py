"""The layer table of a live model, against the real runtime."""

import math
import subprocess
import sys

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
    spiked,
    uneven_branches,
)
from torch import nn

import etprof

RECIPES = ["fp32", "int8"]


@pytest.mark.parametrize("recipe", RECIPES)
def test_layers_have_the_users_names_and_fused_groups(recipe):
    assert computed(convnet_profile(recipe))["fused"].to_dict() == {
        "stem.0:conv2d#0": ("stem.1:batch_norm#0", "stem.2:hardtanh#0"),
        "block.conv1:conv2d#0": ("block.bn1:batch_norm#0", "block.relu:relu#0"),
        "block.conv2:conv2d#0": ("block.bn2:batch_norm#0",),
        "block:add#0": ("block.relu:relu#1",),
        "pool:adaptive_avg_pool2d#0": (),
        ":flatten#0": (),
        "head:linear#0": (),
    }


@pytest.mark.parametrize("recipe", RECIPES)
def test_every_layer_has_both_times_and_the_table_adds_up(recipe):
    profile = convnet_profile(recipe)
    assert computed(profile)[["et_ms", "torch_ms", "sqnr_db", "local_sqnr_db"]].notna().all().all()
    assert profile.summary["attributed_pct"] == 100
    blocks = profile.inspector.event_blocks
    stock = {each.name: np.median(each.perf_data.raw) for block in blocks for each in block.events}
    in_kernels = profile.layers.query("layer != '(unaccounted)'")["et_ms"].sum()
    assert in_kernels == pytest.approx(
        sum(ms for name, ms in stock.items() if " #" in name or "native_call" in name)
    )
    whole = max(stock["Method::execute"], in_kernels)
    assert profile.summary["traced_ms"] == pytest.approx(whole)
    assert profile.by_module(1)["et_ms"].sum() == pytest.approx(profile.summary["traced_ms"])
    assert profile.by_category()["torch_ms"].sum() == pytest.approx(
        profile.torch_ops["torch_ms"].sum()
    )
    assert len(profile.measurement.trace.totals) == profile.summary["runs"] == 10


def test_what_the_lowering_added_or_dropped_is_shown_as_such():
    layers = convnet_profile("int8").layers.set_index("layer")
    assert set(layers.loc[layers["kind"] == "overhead", "op"]) == {
        "quantize",
        "dequantize",
        "transpose",
        "unaccounted",
    }
    dropout = layers.loc["drop:dropout#0"]
    assert dropout["kind"] == "removed" and math.isnan(dropout["et_ms"]) and dropout["torch_ms"] > 0


def test_macs_weights_shape_and_source_are_those_worked_by_hand():
    conv = computed(convnet_profile()).loc["block.conv1:conv2d#0"]
    assert conv["macs"] == 16 * 32 * 32 * 16 * 3 * 3
    assert conv["weight_bytes"] == 4 * (16 * 16 * 9 + 16 + 4 * 16)
    assert conv["shape"] == (1, 16, 32, 32)
    assert conv["source"].startswith("models.py:")


def test_float_layers_agree_and_quantized_ones_are_compared_after_their_batch_norm():
    assert computed(convnet_profile())["sqnr_db"].min() > 100
    assert computed(convnet_profile("int8"))["sqnr_db"].between(15, 60).all()
    assert computed(convnet_profile("int8"))["backend_sqnr_db"].min() > 40
    assert convnet_profile("int8").summary["probe_identical"]


def test_tensors_are_the_float_models_own_though_later_calls_overwrite_them():
    model, x = convnet()
    with torch.no_grad():
        block = model.block
        expected = block.bn2(block.conv2(block.bn1(block.conv1(model.stem(batches(x)[0]))).relu()))
    reference, actual = convnet_profile("int8").tensors("block.conv2:conv2d#0")
    np.testing.assert_allclose(reference, expected, atol=1e-4)
    assert (
        0
        < np.abs(actual - reference).max()
        <= computed(convnet_profile("int8")).loc["block.conv2:conv2d#0", "max_abs_error"]
    )


@pytest.mark.parametrize("wide", range(3))
def test_the_widest_branch_is_slowest_on_both_sides(wide):
    layers = computed(etprof.profile(*uneven_branches(wide), runs=15))
    assert layers["et_ms"].idxmax() == layers["torch_ms"].idxmax() == f"paths.{wide}:conv2d#0"


def test_alignment_agrees_with_a_build_that_has_one_delegate_per_operator():
    """There each kernel's layer is known from its instruction alone, by the ETRecord's own map."""
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner

    model, x = convnet()
    apart = etprof.profile(model, x, backend=[XnnpackPartitioner(per_op_mode=True)], runs=1)
    links, together = apart.measurement.links, convnet_profile()
    truth = {}
    for kernel in apart.kernels[
        ~apart.kernels["name"].str.match("Transpose|Clamp|native")
    ].itertuples():
        owner = links.calls[links.instructions[kernel.instruction][0]]
        truth.setdefault(together.layer_of(owner), kernel.name.split(" (")[0])
    found = (
        together.kernels.drop_duplicates("layer")
        .set_index("layer")["name"]
        .str.split(" (", regex=False)
        .str[0]
    )
    assert len(truth) >= 6
    assert truth == found[list(truth)].to_dict()


@pytest.mark.parametrize("block", [0, 3])
def test_the_largest_drop_is_in_the_block_with_the_outlier(block):
    model, x = spiked(block)
    layers = computed(etprof.profile(model, x, recipe="int8", calibration=batches(x), runs=1))
    assert layers["sqnr_drop_db"].idxmax() == f"{block}.narrow:linear#0"
    assert math.isnan(layers["sqnr_drop_db"].iloc[0])


def test_keywords_nested_outputs_and_a_module_called_twice():
    class Twice(nn.Module):
        def __init__(self):
            super().__init__()
            self.step = nn.Linear(4, 4)

        def forward(self, x, minus, times):
            y = self.step(self.step(x).T)
            return {"main": (y - minus) * times, "rest": [y.argmax(0), y > 0, None]}

    keywords = {"times": randn(4, 4, seed=2), "minus": randn(4, 4, seed=3)}
    profile = etprof.profile(Twice().eval(), randn(4, 4), keywords, runs=1)
    layers = computed(profile)
    assert {"step:linear#0", "step:linear#1", ":numpy_T#0"} <= set(layers.index)
    assert layers["sqnr_db"].min() > 100
    assert layers.loc[[":argmax#0", ":gt#0"], "max_abs_error"].eq(0).all()
    assert profile.outputs["output"].tolist() == ["main", "rest.0", "rest.1"]
    assert profile.summary["sqnr_db"] > 100


def test_portable_kernels_are_all_fallback():
    profile = etprof.profile(*convnet(), backend="portable", runs=1)
    layers = computed(profile)
    assert set(layers["backend"]) == {"portable"} and profile.summary["delegated_pct"] == 0
    assert layers["fallback_ms"].equals(layers["et_ms"]) and "stem.1:batch_norm#0" in layers.index
    assert layers["sqnr_db"].min() > 100


def test_pytorchs_fused_attention_is_known_for_the_module_and_not_its_parts():
    model = nn.Sequential(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)).eval()
    profile = etprof.profile(model, randn(1, 6, 16), runs=3)
    assert profile.torch_ops["name"].tolist() == ["aten::_transformer_encoder_layer_fwd"]
    assert profile.layers["torch_ms"].isna().all() and any(
        "fused operator" in note for note in profile.notes
    )
    assert profile.by_module(1).set_index("module").loc["0", "torch_ms"] > 0
    assert computed(profile)["sqnr_db"].min() > 100


@pytest.mark.parametrize(
    ("recipe", "low", "high"),
    [("fp16", 45, 90), ("int8-per-tensor", 20, 50), ("int8-dynamic", 30, 60), ("8da4w", 10, 30)],
)
def test_each_recipe_has_the_same_layers_and_the_error_of_its_precision(recipe, low, high):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64), nn.Linear(64, 32)).eval()
    profile = etprof.profile(model, randn(8, 64), recipe=recipe, runs=3)
    layers = computed(profile)
    assert list(layers.index) == ["0:linear#0", "1:layer_norm#0", "2:linear#0"]
    assert layers["sqnr_db"].between(low, high).all() and profile.summary["attributed_pct"] == 100
    assert "backend-mismatch" not in set(profile.findings["code"])


@pytest.mark.parametrize("recipe", ["fp16", "8da4w"])
def test_kept_modules_stay_in_float(recipe):
    model = nn.Sequential(*(nn.Linear(32, 32) for _ in range(11))).eval()
    layers = computed(
        etprof.profile(model, randn(4, 32), recipe=etprof.Recipe(recipe, keep_float=["1"]), runs=1)
    )
    assert layers.index[layers["precision"] == "float32"].tolist() == ["1:linear#0"]


def test_a_recipe_that_changes_nothing_says_so():
    profile = etprof.profile(Lambda(lambda m, x: x.sin()), randn(3), recipe="int8", runs=1)
    assert any("changed nothing" in note for note in profile.notes)


def test_a_saved_profile_loads_equal_and_without_torch(tmp_path):
    profile = convnet_profile("int8")
    path = profile.save(tmp_path / "profile.json")
    loaded = etprof.load(path)
    for table in (
        "layers",
        "kernels",
        "torch_ops",
        "outputs",
        "quantization",
        "memory",
        "findings",
    ):
        assert getattr(loaded, table).equals(getattr(profile, table)), table
    assert (loaded.notes, loaded.environment, loaded.recipe) == (
        profile.notes,
        profile.environment,
        profile.recipe,
    )
    script = (
        "import etprof, sys; p = etprof.load(sys.argv[1]); "
        "p.to_html(sys.argv[2]); p.plot.latency(); print(*sys.modules)"
    )
    run = subprocess.run(
        [sys.executable, "-c", script, path, tmp_path / "r.html"],
        capture_output=True,
        text=True,
        check=True,
    )
    assert not {"torch", "executorch"} & set(run.stdout.split())


def test_a_run_prints_only_its_progress_bar(monkeypatch):
    monkeypatch.delenv("TQDM_DISABLE", raising=False)
    script = (
        "import etprof, torch; "
        "etprof.profile(torch.nn.Linear(2, 2), torch.ones(1, 2), recipe='int8', runs=1)"
    )
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    steps = {line.split()[0] for line in run.stderr.splitlines() if line.strip()}
    assert run.stdout == "" and steps == {
        "Starting",
        "Exporting",
        "Lowering",
        "Timing",
        "Measuring",
    }
