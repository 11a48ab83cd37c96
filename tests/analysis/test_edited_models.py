"""A model that is edited between two profiles, in a check, a comparison and a history."""

import random
from dataclasses import replace

import handmade
import pytest
import torch
from check_runs import changed, run

import etprof


def model(layers, title="Sequential", recipe=None, **environment):
    """`layers` maps each module to its size. It takes that many ms, and has that many KiB."""
    m = handmade.chain(tuple(layers), title)
    sizes = {handmade.layer_id(module): size for module, size in layers.items()}
    calls = [
        replace(call, macs=1e3 * sizes[call.id], weight_bytes=1024 * sizes[call.id])
        for call in m.calls[:-1]
    ]
    events = [replace(e, durations=(float(sizes[e.call]),) * 9) for e in m.trace.events[1:]]
    totals = (float(sum(sizes.values())),) * 9
    m = replace(
        m,
        recipe=recipe or m.recipe,
        program=replace(m.program, bytes=1024 * sum(sizes.values())),
        calls=tuple(calls),
        trace=replace(m.trace, events=tuple(events), totals=totals),
        eager=(),
        timings={"et": totals},
        environment=m.environment | environment,
    )
    return etprof.Profile(m)


def sequential(*sizes, prefix="", **options):
    return model({f"{prefix}{place}": size for place, size in enumerate(sizes)}, **options)


def blamed(new, old):
    layers = etprof.check(new, old, max_slowdown=5).layers
    return {layer.removesuffix(":conv2d#0"): round(part) for layer, _, part in layers.to_numpy()}


def history_of(folder, *profiles):
    for number, profile in enumerate(profiles):
        profile.save(folder / f"{number:02}.json")
    return etprof.history(folder)


@pytest.mark.parametrize("prefix", ["", "features.", "stages.2.blocks."])
def test_an_inserted_layer_is_blamed_and_no_renumbered_one(prefix):
    old, new = sequential(1, 2, 7, prefix=prefix), sequential(1, 3, 2, 7, prefix=prefix)
    assert blamed(new, old) == {f"{prefix}1": 30}
    sizes = etprof.check(new, old, max_size_growth=1).layers
    assert sizes.to_numpy().tolist() == [[f"{prefix}1:conv2d#0", "pte_bytes", 3072]]


def test_a_removed_layer_is_not_mistaken_for_the_one_that_took_its_number():
    assert blamed(sequential(1, 7), sequential(1, 2, 7)) == {"1:conv2d#0 (earlier)": -20}


def test_a_block_inserted_in_an_outer_container_renumbers_the_inner_ones():
    old = model({"0.0": 1, "0.1": 2, "1.0": 3, "1.1": 4})
    new = model({"0.0": 5, "1.0": 1, "1.1": 2, "2.0": 3, "2.1": 4})
    assert blamed(new, old) == {"0.0": 50}


def test_a_model_whose_layers_all_grew_keeps_its_ids():
    assert blamed(sequential(2, 4, 8), sequential(1, 2, 4)) == {"2": 57, "1": 29, "0": 14}


@pytest.mark.parametrize("seed", range(10))
def test_layers_planted_among_repeated_blocks_are_the_only_ones_blamed(seed):
    rng = random.Random(seed)
    sizes = [1, 2] * 6
    grown = list(sizes)
    for size in (5, 9):
        grown.insert(rng.randint(0, len(grown)), size)
    planted = {str(grown.index(5)), str(grown.index(9))}
    assert set(blamed(sequential(*grown), sequential(*sizes))) == planted


def test_it_says_when_any_of_several_equal_layers_could_be_the_new_one():
    old = sequential(1, 2, 2)
    assert "any of them" in str(etprof.check(sequential(1, 2, 2, 2), old, max_slowdown=5))
    assert "any of them" not in str(etprof.check(sequential(1, 2, 3, 2), old, max_slowdown=5))


def test_weights_tell_a_new_layer_from_neighbours_of_its_own_shape():
    first, new, last = (torch.nn.Linear(8, 8) for _ in range(3))
    before, after = (
        etprof.profile(torch.nn.Sequential(*layers), torch.ones(1, 8), runs=1)
        for layers in ([first, last], [first, new, last])
    )
    verdict = etprof.check(after, before, max_size_growth=0)
    assert verdict.layers["layer"].tolist() == ["1:linear#0"]
    assert "any of them" not in str(verdict)


def test_a_comparison_and_a_history_follow_renumbered_layers(tmp_path):
    old, new = sequential(1, 2, 7), sequential(1, 3, 2, 7)
    layers = etprof.Comparison({"old": old, "new": new}).layers.query("variant == 'new'")
    assert layers["delta_ms"].tolist() == [0, 3, 0, 0, 0]  # the last is the overhead
    assert layers["layer"].tolist()[:4] == [f"{place}:conv2d#0" for place in range(4)]
    table = history_of(tmp_path, old, new).table
    assert table["series"].nunique() == 1
    assert table["layers"].tolist() == [(), ("1:conv2d#0",)]


def series_of(folder, *profiles):
    return history_of(folder, *profiles).table["series"].factorize()[0].tolist()


def test_models_that_share_a_class_name_have_a_series_each(tmp_path):
    small, wide, deep = (1, 2, 3), (16, 32, 48), (1, 2, 3) * 4
    versions = [small, wide, deep, (1, 2, 4), deep, (16, 36, 48), (1, 9, 4)]
    assert series_of(tmp_path, *(sequential(*each) for each in versions)) == [0, 1, 2, 0, 2, 1, 0]


def test_similar_models_under_one_label_are_two_models(tmp_path):
    versions = [("v1", 4), ("v1", 5), ("v2", 5), ("v2", 4)]
    profiles = [sequential(size, size, label=label) for label, size in versions]
    assert series_of(tmp_path, *profiles) == [0, 1, 1, 0]


def test_a_series_is_one_build_whatever_its_budget(tmp_path):
    builds = [
        (["0", "1"], {}),
        (["1", "2"], {}),
        (["1", "0"], {"sram_budget": 9}),
        (["0", "1"], {"channels_last": True}),
        (["0", "1"], {}, ["MyPass"]),
    ]
    profiles = [sequential(1, 2, 3, recipe=etprof.Recipe("int8", None, *each)) for each in builds]
    assert series_of(tmp_path, *profiles) == [0, 1, 0, 2, 3]


def test_a_history_tracks_sram(tmp_path):
    npu = etprof.Profile(handmade.estimated())
    history = history_of(tmp_path, *(changed(npu, facts={"sram_peak_bytes": n}) for n in (50, 60)))
    assert history.table["sram_peak_bytes"].tolist() == [50, 60]
    assert history.table["worse"].tolist() == [(), ("sram_peak_bytes",)]
    assert "worse: SRAM" in repr(history)
    assert history.plot().axes[-1].get_ylabel() == "SRAM (KiB)"


@pytest.mark.parametrize("cpu", ["", "aarch64", "arm", "ARMv7 Processor rev 4 (v7l)", None])
def test_machines_that_do_not_name_their_processor_are_not_one_machine(cpu, tmp_path):
    one, other = run(cpu=cpu), run(3, 3, cpu=cpu)
    comparison = etprof.Comparison({"one": one, "other": other})
    assert comparison.table["speedup_vs_first"].isna().tolist() == [False, True]
    assert "different machines" in " ".join(comparison.notes)
    assert "different machines" in str(etprof.check(other, one, max_slowdown=10))
    assert history_of(tmp_path, one, other).table["other_machine"].tolist() == [False, True]

    in_turns = etprof.Comparison({"one": one, "other": run(et=2, cpu=cpu)})
    assert in_turns.table["speedup_vs_first"].tolist() == pytest.approx([1, 0.5])


@pytest.mark.parametrize(
    ("old", "new", "layer"),
    [
        ((10,), (23,), "0"),
        ((1, 100, 10), (1, 230, 23), "1"),  # a wider layer, and the one that reads it
        ((100, 1, 10), (230, 2, 23), "0"),  # with a norm between them
        ((100, 10), (800, 80), "0"),
    ],
)
def test_a_layer_that_grew_severalfold_is_flagged_in_one_series(old, new, layer, tmp_path):
    table = history_of(tmp_path, sequential(*old), sequential(*new)).table
    assert table["series"].nunique() == 1
    assert table["worse"][1] == ("et_ms", "pte_bytes")
    assert table["layers"][1] == (f"{layer}:conv2d#0",)
