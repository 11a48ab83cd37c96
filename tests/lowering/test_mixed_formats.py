"""A format for each layer. XNNPACK's kernel names say which format each layer really ran in."""

import json
import math

import pytest
import torch
from torch import nn

import etprof
from etprof import Recipe
from etprof.records.places import shorten

KERNELS = {
    "fp32": "(NC, F32)",
    "fp16": "(NC, F16)",
    "int8": "QS8, QC8W",
    "int8-dynamic": "F32, QC8W",
    "8da4w": "F32, QB4W",
}
MIX = {
    "blocks.*.a": "int8",
    "blocks.*.b": "8da4w",
    "blocks.*.c": "int8-dynamic",
    "blocks.1.c:linear#1": "8da4w",
    "blocks.0.d": "fp32",
}


class Blocks(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(
            nn.ModuleDict({name: nn.Linear(64, 64) for name in "abcd"}) for _ in range(2)
        )

    def forward(self, x):
        for block in self.blocks:
            x = block.d(block.a(x).relu() + block.c(block.b(x)) + block.c(x))
        return x


class Tables(nn.Module):
    """Two embeddings. The head is tied to the first."""

    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(2048, 64), nn.Embedding(2048, 64)
        self.head = nn.Linear(64, 2048, bias=False)
        self.head.weight = self.words.weight

    def forward(self, tokens):
        return self.head(self.words(tokens) + self.places(tokens))


def blocks():
    torch.manual_seed(0)
    return Blocks().eval(), torch.randn(1, 16, 64)


@pytest.mark.parametrize(
    "base",
    [
        "fp32",
        "8da4w",
        *(pytest.param(base, marks=pytest.mark.slow) for base in ("int8", "int8-dynamic", "fp16")),
    ],
)
def test_each_layer_runs_in_the_format_that_was_asked_for(base, tmp_path):
    profile = etprof.profile(*blocks(), recipe=Recipe(base, formats=MIX), runs=2, errors=True)
    expected = {
        "blocks.0.a:linear#0": "int8",
        "blocks.1.a:linear#0": "int8",
        "blocks.0.b:linear#0": "8da4w",
        "blocks.1.b:linear#0": "8da4w",
        "blocks.0.c:linear#0": "int8-dynamic",
        "blocks.0.c:linear#1": "int8-dynamic",
        "blocks.1.c:linear#0": "int8-dynamic",
        "blocks.1.c:linear#1": "8da4w",
        "blocks.0.d:linear#0": "fp32",
        "blocks.1.d:linear#0": base,
    }
    kernels = profile.kernels[profile.kernels["name"].str.startswith("Fully Connected")]
    ran = dict(zip(kernels["layer"], kernels["name"]))
    assert set(ran) == set(expected)
    for layer, name in expected.items():
        assert KERNELS[name] in ran[layer], layer
    assert 15 < profile.summary["sqnr_db"] < 40
    assert (profile.recipe.base, profile.recipe.formats) == (base, MIX)
    profile.save(tmp_path / "mixed.json")
    assert etprof.load(tmp_path / "mixed.json").recipe == profile.recipe


def test_each_embedding_takes_its_own_bits_and_a_tied_table_leaves_no_float_copy():
    recipe = Recipe("int8-dynamic", formats={"words": "8da4w"}, options={"embedding_bits": 8})
    tokens = torch.arange(8)[None]
    profile = etprof.profile(Tables().eval(), tokens, recipe=recipe, runs=2, errors=False)
    ran = dict(zip(profile.kernels["module"], profile.kernels["name"]))
    assert "embedding_4bit" in ran["words"] and "embedding_byte" in ran["places"]
    weights = 2048 * 64
    assert 2.5 * weights < profile.summary["pte_bytes"] < 3 * weights


@pytest.mark.parametrize(
    ("module", "layer", "expected"),
    [
        ("model.norm", "", "8da4w"),
        ("model.layers.3.attention", "", "int8"),
        ("model.layers.30.attention", "", "8da4w"),
        ("model.layers.3.mlp.down_proj", "", "int8-dynamic"),
        ("model.layers.11.mlp.down_proj", "", "fp32"),
        ("model.layers.1.mlp.down_proj", "", "int8-per-tensor"),
        ("model.layers.1.mlp.down_proj", "model.layers.1.mlp.down_proj:linear#1", "fp32"),
    ],
)
def test_the_most_specific_key_wins_in_any_order(module, layer, expected):
    formats = {
        "model.layers.3": "int8",
        "layers.*.mlp.down_proj": "int8-dynamic",
        "layers.[0-2,11].mlp.down_proj": "fp32",
        "model.layers.1.mlp.down_proj": "int8-per-tensor",
        "model.layers.1.mlp.down_proj:linear#1": "fp32",
    }
    for ordered in (formats, dict(reversed(formats.items()))):
        assert Recipe("8da4w", formats=ordered).format_of(module, layer).name == expected


def test_keep_float_and_dynamic_are_short_forms():
    recipe = Recipe("int8", keep_float=["a"], dynamic=["a.0", "b"], formats={"a.1": "8da4w"})
    names = [recipe.format_of(module).name for module in ("a.0", "a.1", "b", "c")]
    assert names == ["fp32", "8da4w", "int8-dynamic", "int8"]
    assert recipe.embedding_bits_of("b") is None and recipe.embedding_bits_of("a.1") == 4
    assert recipe.adding(formats={"a": "8da4w"}).format_of("a.2").name == "8da4w"
    assert recipe.adding(dynamic=["a.1"]).formats == {}


def test_a_recipe_is_made_again_from_its_code_and_its_json():
    recipe = Recipe("8da4w", formats={"lm_head": "int8-dynamic"}, corrections=["rotate", "gptq"])
    assert eval(recipe.code) == recipe == Recipe(**json.loads(recipe.to_json()))
    assert recipe.label == "8da4w, 1 module in int8-dynamic, rotate, gptq"


def test_a_format_for_each_module_shortens_to_patterns_with_the_same_meaning():
    formats = {"head": "fp32", "head.inner": "8da4w"}
    for block in range(12):
        formats[f"layers.{block}.up"] = "int8" if block in (0, 1, 2, 7) else "8da4w"
        formats[f"layers.{block}.down"] = "int8"
        formats[f"other.layers.{block}.down"] = "8da4w"
    short = shorten(formats, "8da4w")
    assert short["layers.[0-2,7].up"] == short["layers.*.down"] == "int8"
    recipe = Recipe("8da4w", formats=short)
    assert {module: recipe.format_of(module).name for module in formats} == formats


class NeverExported(nn.Module):
    def forward(self, x):
        raise AssertionError("the recipe should have been refused first")


@pytest.mark.parametrize(
    ("recipe", "words"),
    [
        (Recipe("int8", formats={"a": "int3"}), "gives 'a' the format 'int3'"),
        (Recipe("int8", formats={"a": "fp16"}), "only the base can take it"),
        (Recipe("16a8w"), "only an Ethos-U"),
        (Recipe("int8", formats={"a": "16a8w"}), "only an Ethos-U"),
        (Recipe("int8", "portable", formats={"a": "8da4w"}), "no kernels for 8da4w"),
        (Recipe("int8", formats={"a": "8da4w"}, options={"group_size": 16}), "multiple of 32"),
        (Recipe("int8", formats={3: "fp32"}), "formats has a int"),
    ],
)
def test_a_mix_that_cannot_be_built_is_refused_before_the_model_runs(recipe, words):
    with pytest.raises(etprof.EtprofError, match=words):
        etprof.profile(NeverExported(), torch.ones(1), recipe=recipe)


def test_a_pattern_that_matches_nothing_is_refused():
    with pytest.raises(etprof.EtprofError, match=r"formats names 'blocks\.\*\.e'"):
        etprof.profile(*blocks(), recipe=Recipe("int8", formats={"blocks.*.e": "fp32"}))


@pytest.mark.slow
def test_16_bit_activations_on_an_ethos_u_help_the_layers_that_take_them():
    pytest.importorskip("ethosu.vela")
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Conv2d(8, 8, 1), nn.Conv2d(8, 8, 1)).eval()
    # One channel between the first two layers is 200 times as wide, with the same function.
    with torch.no_grad():
        model[0].weight[0] *= 200
        model[0].bias[0] *= 200
        model[1].weight[:, 0] /= 200
    x = torch.randn(1, 3, 12, 12)

    def sqnr_db(recipe):
        profile = etprof.profile(model, x, recipe=recipe, backend="ethos-u55-128")
        assert profile.summary["quantized_macs_pct"] == 100
        assert "portable" not in set(profile.layers.query("macs > 0")["backend"])
        assert not math.isnan(profile.summary["sqnr_db"])
        return profile.summary["sqnr_db"]

    in_int8 = sqnr_db("int8")
    assert sqnr_db("16a8w") > in_int8 + 3
    assert sqnr_db(Recipe("int8", formats={"[0-1]": "16a8w"})) > in_int8 + 3
    assert sqnr_db(Recipe("int8", formats={"2": "16a8w"})) < in_int8 + 1
    with pytest.raises(etprof.EtprofError, match="no dynamic scales"):
        sqnr_db(Recipe("int8", formats={"2": "8da4w"}))
