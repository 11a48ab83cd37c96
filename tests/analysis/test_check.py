import math
from dataclasses import replace

import handmade
import pytest
from check_runs import changed, run

import etprof
from etprof.records.measurement import FixedWorkload, Output


@pytest.mark.parametrize(
    "new",
    [
        {},
        {"et": 1.08},
        {"et": 1.4, "machine": 1.4},
        {"et": 1.3, "machine": 1.6},
        {"torch": 0.5},
        {"et": 0.5, "machine": 0.5},
        {"spikes": True},
        {"layers": {"c": 0.4, "d": 0.4}},
    ],
    ids=str,
)
def test_the_machines_drift_and_real_gains_pass(new):
    assert etprof.check(run(**new), run(), max_slowdown=10).passed


@pytest.mark.parametrize("machine", [0.7, 1, 1.5])
@pytest.mark.parametrize("grown", [True, False])
def test_a_slower_layer_fails_and_is_named_whatever_the_machine_does(machine, grown):
    verdict = etprof.check(run(machine, machine, {"b": 2.25}, grown), run(), max_slowdown=10)
    assert not verdict
    assert verdict.table.loc["et_ms", "change"] == pytest.approx(25)
    assert verdict.layers.to_numpy().tolist() == [["b:conv2d#0", "et_ms", pytest.approx(25)]]
    with pytest.raises(AssertionError, match=r"b:conv2d#0: adds 25\.0%"):
        verdict.raise_if_failed()


def test_the_layer_with_most_of_the_time_cannot_pose_as_the_machine():
    verdict = etprof.check(run(layers={"d": 9}), run(layers={"d": 6}), max_slowdown=10)
    assert not verdict and verdict.layers["layer"].tolist() == ["d:conv2d#0"]


def test_a_runtime_that_is_slower_throughout_fails():
    assert etprof.check(run(et=1.2), run(), max_slowdown=10).table.loc[
        "et_ms", "change"
    ] == pytest.approx(20)
    assert not etprof.check(run(et=1.2), run(), max_slowdown=10)
    assert not etprof.check(run(et=1.8, machine=1.4), run(), max_slowdown=10)


def test_a_model_that_grew_everywhere_is_not_excused_by_pytorch():
    verdict = etprof.check(
        run(layers=dict.fromkeys("abcd", 1.5), grown=True), run(), max_slowdown=10
    )
    assert not verdict and verdict.table.loc["et_ms", "change"] == pytest.approx(50)


def test_an_edit_that_slows_pytorch_as_much_fails_though_no_shape_changed():
    verdict = etprof.check(run(et=2, torch=2), run(), max_slowdown=10)
    assert not verdict and verdict.table.loc["et_ms", "change"] == pytest.approx(100)


def test_a_slowdown_that_a_quieter_machine_may_hide_is_no_pass_and_no_failure():
    verdict = etprof.check(run(et=1, machine=0.7), run(), max_slowdown=10)
    assert not verdict and verdict.undecided


@pytest.mark.parametrize("workload", [None, FixedWorkload("of another numpy", (0.1,) * 9)])
def test_a_baseline_without_the_same_fixed_workload_gates_with_no_allowance(workload):
    old = changed(run(), fixed_workload=workload)
    assert etprof.check(run(), old, max_slowdown=10)
    verdict = etprof.check(run(1.4, 1.4), old, max_slowdown=10)
    assert not verdict and not verdict.undecided and "Profile the baseline again" in str(verdict)


def test_a_slowdown_within_the_noise_passes_and_says_so():
    verdict = etprof.check(run(et=1.11), run(), max_slowdown=10)
    assert verdict and "within the noise" in str(verdict)


def test_it_says_when_machines_differ():
    assert "different machines" in str(etprof.check(run(cpu="Other"), run(), max_slowdown=10))
    assert "different machines" not in str(etprof.check(run(), run(), max_slowdown=10))


def with_sqnr(*values):
    return changed(
        run(), outputs=tuple(Output(str(n), (), "", {"sqnr_db": v}) for n, v in enumerate(values))
    )


@pytest.mark.parametrize(
    ("old", "new", "drop"),
    [
        ([30], [28], 2),
        ([20, 60], [20, 35], 25),
        ([math.inf], [130], 0),
        ([30], [-math.inf], math.inf),
        ([9], [12], -3),
    ],
)
def test_the_output_that_fell_most_is_judged(old, new, drop):
    verdict = etprof.check(with_sqnr(*new), with_sqnr(*old), max_sqnr_drop=1)
    assert (verdict.table.loc["sqnr_db", "change"], verdict.passed) == (drop, drop <= 1)


def test_one_ruined_sample_fails_though_the_whole_barely_moves():
    def with_samples(*by_sample):
        output = Output("out", (), "", {"sqnr_db": 40.0}, by_sample=by_sample)
        return changed(run(), outputs=(output,))

    old = with_samples(41, 39, 35)
    verdict = etprof.check(with_samples(41, 39, 2), old, max_sqnr_drop=3)
    assert not verdict and verdict.table.loc["sqnr_db", "change"] == 33
    assert etprof.check(with_samples(41, 39, 33), old, max_sqnr_drop=3)


def test_the_layer_that_lost_accuracy_is_named():
    errors = tuple(
        replace(e, local_sqnr_db=5.0) if e.call[0] == "c" else e for e in run().measurement.errors
    )
    verdict = etprof.check(changed(with_sqnr(5), errors=errors), with_sqnr(30), max_sqnr_drop=1)
    assert verdict.layers.to_numpy().tolist() == [["c:conv2d#0", "sqnr_db", 38]]


def test_sizes_are_judged_exactly():
    program = run().program
    larger = replace(
        program,
        bytes=program.bytes * 11 // 10,
        methods=(replace(program.methods[0], arena_bytes=3072),),
    )
    verdict = etprof.check(
        changed(run(), program=larger), run(), max_size_growth=10, max_memory_growth=49
    )
    assert verdict.table[["change", "passed"]].to_dict("index") == {
        "arena_bytes": {"change": 50, "passed": False},
        "pte_bytes": {"change": 10, "passed": True},
    }


def estimate(head=5000.0, total=12_500.0, sram=1000):
    m = handmade.estimated()
    events = (*m.trace.events[:-1], replace(m.trace.events[-1], durations=(head,)))
    trace = replace(m.trace, events=events, totals=(total,))
    return etprof.Profile(replace(m, trace=trace, facts={"sram_peak_bytes": sram}))


def test_estimates_have_no_noise():
    verdict = etprof.check(
        estimate(5250, 12_750, 1010), estimate(), max_cycles_growth=1, max_sram_growth=1
    )
    assert verdict.table[["change", "passed"]].to_numpy().tolist() == [[2, False], [1, True]]
    assert verdict.layers.query("figure == 'et_cycles'")["layer"].tolist() == ["head:conv2d#0"]


def test_a_layer_that_leaves_the_npu_is_no_saving():
    verdict = etprof.check(estimate(math.nan, 7500), estimate(), max_cycles_growth=50)
    assert not verdict and "head:conv2d#0: not counted" in str(verdict)


@pytest.mark.parametrize(
    ("new", "old", "limits", "cause"),
    [
        (run, run, {}, "no limit"),
        (run, run, {"max_slowdown": math.nan}, "max_slowdown is nan"),
        (run, run, {"max_slowdown": "10"}, "max_slowdown is '10'"),
        (run, run, {"max_cycles_growth": 1}, "no et_cycles"),
        (run, estimate, {"max_sram_growth": 1}, "the new profile has no sram_peak_bytes"),
        (run, estimate, {"max_slowdown": 1}, "from an estimate"),
        (estimate, estimate, {"max_slowdown": 1}, "estimates"),
        (
            run,
            lambda: etprof.Profile(handmade.never_run()),
            {"max_slowdown": 1},
            "the baseline has no et_ms",
        ),
        (lambda: changed(run(), outputs=()), run, {"max_sqnr_drop": 1}, "no sqnr_db"),
    ],
)
def test_a_question_that_cannot_be_answered_is_never_a_pass(new, old, limits, cause):
    with pytest.raises(etprof.EtprofError, match=cause):
        etprof.check(new(), old(), **limits)


@pytest.mark.parametrize("unit", ["ms", "cycles"])
def test_two_dumps_are_judged_by_their_totals(unit):
    old = handmade.dump(unit)
    new = replace(old, trace=replace(old.trace, totals=handmade.runs(900)))
    assert not etprof.check(etprof.Profile(new), etprof.Profile(old), max_slowdown=10)
    assert etprof.check(etprof.Profile(old), etprof.Profile(old), max_slowdown=10)


def test_the_verdict_claims_only_what_it_knows_of_the_machine_and_the_backend():
    assert "after allowing for the machine" in str(etprof.check(run(), run(), max_slowdown=10))
    dump = etprof.Profile(handmade.dump())
    said = str(etprof.check(changed(dump, title="new.etdp"), dump, max_slowdown=10))
    assert "a slower machine looks like a slowdown" in said and "after allowing" not in said
    assert "the new profile is new.etdp" in said and "None" not in said
