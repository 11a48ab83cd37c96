import math
from dataclasses import replace

import handmade
import pytest

import etprof
from etprof.analysis.comparison import variants
from etprof.records.recipe import Recipe

SPEEDUPS = ["speedup_vs_fp32", "speedup_vs_first"]


def variant(base="int8", factor=1.0, size=40_960, measurement=None, **environment):
    """`handmade.chain`, with the runtime `factor` times as slow."""
    m = measurement or handmade.chain()
    events = tuple(
        replace(e, durations=tuple(factor * d for d in e.durations)) for e in m.trace.events
    )
    return etprof.Profile(
        replace(
            m,
            recipe=Recipe(base, "xnnpack"),
            program=replace(m.program, bytes=size),
            trace=replace(m.trace, events=events, totals=tuple(factor * t for t in m.trace.totals)),
            timings=m.timings | {"et": tuple(factor * t for t in m.timings["et"])},
            environment=m.environment | environment,
        )
    )


def test_each_ratio_is_against_the_baseline_that_it_names():
    profiles = {
        "half": variant("fp16", 2, 200),
        "float": variant("fp32", 1, 400),
        "small": variant("int8", 0.25, 100),
    }
    row = etprof.Comparison(profiles).table.loc["small"]
    assert row[["speedup", *SPEEDUPS]].tolist() == pytest.approx([8, 4, 8])
    assert row[["size_vs_fp32", "compression_vs_fp32", "fp32_variant", "error"]].tolist() == [
        0.25,
        4,
        "float",
        "",
    ]
    assert row[["speedup_vs_compiled", "quantized_eager_speedup", "compression_ratio"]].isna().all()
    assert profiles["small"].summary.keys() <= set(row.index)


def test_pytorch_is_set_against_pytorch():
    extra = {"compiled": (20.0,), "quantized_eager": (60.0,), "quantized_compiled": (5.0,)}
    chain = handmade.chain()
    row = etprof.Comparison(
        {"a": etprof.Profile(replace(chain, timings=chain.timings | extra))}
    ).table.loc["a"]
    columns = ["speedup_vs_compiled", "quantized_eager_speedup", "quantized_compiled_speedup"]
    assert row[columns].tolist() == pytest.approx([20 / 15, 30 / 60, 20 / 5])


@pytest.mark.parametrize(
    ("other", "note"),
    [
        (lambda: etprof.Profile(handmade.estimated()), "estimates"),
        (lambda: etprof.Profile(handmade.dump()), "dump"),
        (lambda: variant(cpu="Another CPU"), "Test CPU and Another CPU"),
        (lambda: variant(threads=4), "threads: 2 and 4"),
    ],
)
def test_times_from_elsewhere_give_no_speed_up_in_either_order(other, note):
    for names in (["fp32", "other"], ["other", "fp32"]):
        comparison = etprof.Comparison(
            {name: variant("fp32") if name == "fp32" else other() for name in names}
        )
        assert math.isnan(comparison.table.loc["other", "speedup_vs_fp32"])
        assert math.isnan(comparison.table.loc[names[1], "speedup_vs_first"])
        assert comparison.layers.query("variant == @names[1]")["delta_ms"].isna().all()
    assert note in " ".join(etprof.Comparison({"fp32": variant("fp32"), "other": other()}).notes)


def test_another_models_fp32_is_no_baseline():
    other = variant("fp32", measurement=handmade.chain(("a", "b")))
    row = etprof.Comparison({"other": other, "int8": variant()}).table.loc["int8"]
    assert row[["speedup_vs_fp32", "size_vs_fp32"]].isna().all()


def test_layers_that_one_variant_fuses_are_one_row_in_both():
    apart = handmade.chain(("conv", "act", "head"))
    conv, act, head, dropout = apart.calls
    apart = replace(apart, calls=(conv, replace(act, op="relu"), head, dropout))
    fused = replace(
        apart,
        trace=replace(apart.trace, events=tuple(e for e in apart.trace.events if e.call != act.id)),
    )
    fused = etprof.Profile(fused)
    fused.attribution.groups.pop(act.id, None)
    fused.attribution.groups[conv.id] = [conv.id, act.id]

    layers = etprof.Comparison({"apart": etprof.Profile(apart), "fused": fused}).layers.set_index(
        ["variant", "layer"]
    )
    assert act.id not in layers.index.get_level_values("layer")
    assert layers.loc["apart", conv.id][["fused", "et_ms", "sqnr_db"]].tolist() == [
        (act.id,),
        3,
        37,
    ]
    assert layers.loc["fused", conv.id][["et_ms", "delta_ms", "delta_sqnr_db"]].tolist() == [
        1,
        -2,
        0,
    ]
    assert math.isnan(layers.loc["apart", conv.id]["local_sqnr_db"])
    assert layers.loc["fused", "et_ms"].sum() == fused.summary["traced_ms"]


def test_a_layer_that_comes_or_goes_counts_in_full():
    profiles = {
        "old": variant(measurement=handmade.chain(("a", "b"))),
        "new": variant(measurement=handmade.chain("ac")),
    }
    deltas = (
        etprof.Comparison(profiles).layers.query("variant == 'new'").set_index("module")["delta_ms"]
    )
    assert deltas[["a", "b", "c"]].tolist() == [0, -2, 2]


def test_a_failure_keeps_its_place_through_saving(tmp_path):
    failure = etprof.EtprofError("Lowering", "it broke", "another recipe")
    given = {
        "bad": failure,
        "path": variant("fp32").save(tmp_path / "one.json"),
        "int8": variant(factor=0.5),
    }
    made = etprof.Comparison(given)
    loaded = etprof.load(made.save(tmp_path / "all.json"))
    assert loaded.table.equals(made.table) and loaded.layers.equals(made.layers)
    assert list(loaded) == list(given) and loaded.table.loc["bad", "error"] == str(failure)
    assert loaded["int8"].summary["et_ms"] == 7.5
    with pytest.raises(etprof.EtprofError, match="it broke"):
        loaded["bad"]
    with pytest.raises(etprof.EtprofError, match="does not hold one profile"):
        etprof.Comparison({"nested": tmp_path / "all.json"})


@pytest.mark.parametrize("given", [{}, [1], {1: "a.json"}, {"a": 3}, {"a": "missing.json"}])
def test_bad_variants_are_refused(given):
    with pytest.raises(etprof.EtprofError):
        etprof.Comparison(given)


def test_names_tell_recipes_apart():
    recipes = ["int8", "int8", Recipe("int8", "ethos-u55-128"), Recipe("int8", keep_float="head")]
    recipes += [Recipe("8da4w", options={"group_size": 64}), Recipe(backend="portable")]
    assert list(variants.named(recipes)) == [
        *(
            "int8",
            "int8 (2)",
            "int8 on ethos-u55-128",
            "int8, head in float",
            "8da4w, group_size=64",
            "portable",
        )
    ]
