"""What the verdict and the findings conclude from measurements that are built by hand."""

import math
from dataclasses import replace

import handmade
import pytest

import etprof
from etprof.records.measurement import Event, Output
from etprof.records.program import Instruction


def profile(sqnr_db=40.0, parts=None, **fields):
    output = Output("output", (4,), "float32", {"sqnr_db": sqnr_db})
    if parts:
        output = replace(output, parts=parts)
    return etprof.Profile(replace(handmade.chain(), outputs=(output,), **fields))


def text(result):
    return " ".join(repr(result).split())


def severities(result, code):
    return result.findings.loc[result.findings["code"] == code, "severity"].tolist()


@pytest.mark.parametrize(
    ("sqnr_db", "expected"),
    [(-math.inf, ["error"]), (-104, ["error"]), (7, ["error"]), (18, ["warning"]), (21, [])],
)
def test_a_poor_output_is_a_finding_though_no_rule_knows_why(sqnr_db, expected):
    assert severities(profile(sqnr_db), "low-accuracy") == expected


def test_a_ruined_output_leads_the_verdict_and_a_healthy_one_does_not():
    for render in (text, lambda result: result._repr_html_().rpartition("</style>")[2]):
        ruined, healthy = render(profile(7)), render(profile(40))
        assert ruined.index("The output is ruined") < ruined.index("faster")
        assert "ruined" not in healthy and healthy.index("faster") < healthy.index("SQNR")


def test_a_ruined_variant_leads_a_comparison():
    comparison = etprof.Comparison({"good": profile(40), "bad": profile(7)})
    for page in (repr(comparison), comparison.to_markdown(), comparison._repr_html_()):
        assert page.count("The output is ruined") == 1
        assert page.index("bad") < page.index("The output is ruined") < page.index("Speed-up")


def test_a_check_holds_each_part_of_an_output_against_its_baseline():
    def passes(new, old):
        return etprof.check(profile(50, new), profile(50, old), max_sqnr_drop=1).passed

    healthy = {"boxes": 55.0, "scores": 30.0}
    assert passes(healthy, healthy)
    assert not passes({"boxes": 55.0, "scores": 0.0}, healthy)
    assert not passes({"boxes": 40.0, "scores": 30.0}, healthy)
    assert not passes({"boxes": 55.0, "renamed": 0.0}, healthy)
    assert passes(healthy, None)  # a baseline that was saved without its parts


def test_all_above_rounding_is_equal():
    values = (800.0, 140.0, 90.0, 50.0, 40.0)
    errors = [replace(e, sqnr_db=v) for e, v in zip(handmade.chain().errors, values)]
    result = profile(errors=tuple(errors))
    assert result.layers["sqnr_drop_db"].dropna().tolist() == [0, 0, 30, 10]
    assert "SQNR falls most at head:conv2d#0 (by 10.0 dB)" in text(result)


def test_tensors_that_share_one_observer_make_one_finding_that_blames_no_join():
    peaks = {"a:cat#0": 10, "b:cat#0": 0.3, "c:conv2d#0": 0.2, "d:conv2d#0": 0.1, "e:conv2d#0": 10}
    tensors = [
        replace(
            handmade.quantized(call, 0),
            seen_low=-peak,
            seen_high=peak,
            sqnr_db=40 if peak == 10 else 5,
            joins=("a:cat#0",),
        )
        for call, peak in peaks.items()
    ]
    findings = profile(quantization=tuple(tensors)).findings
    (message,) = findings.loc[findings["code"] == "shared-observer", "message"]
    assert message.startswith("d:conv2d#0") and "with e:conv2d#0, whose range is 100" in message
    assert message.endswith("The same happens to 1 more tensor.")


def test_a_program_of_unknown_recipe_is_not_blamed_on_its_delegate():
    (fix,) = profile(7, recipe=etprof.Recipe()).findings.query("code == 'low-accuracy'")["fix"]
    assert "etrecord=" in fix and "delegate" not in fix


def test_a_refusal_is_stated_only_where_the_partitioner_gave_one():
    norm, links = handmade.layer_id("block.0.norm"), handmade.chain().links
    (unseen,) = profile().findings.query("code == 'fallback'").itertuples()
    assert unseen.layer == norm and "partitioner" not in unseen.message + unseen.fix
    seen = profile(links=replace(links, refusals={norm: "too wide"})).findings
    assert "The partitioner's reason: too wide." in seen["message"].iloc[0]


def outside(*names):
    """A dump of one call of a delegate, and of these operators."""
    dump = handmade.dump()
    names = ["DELEGATE_CALL", *(f"native_call_{name}.out" for name in names)]
    events = [Event(at, name, handmade.runs(100), 100 * at) for at, name in enumerate(names)]
    return etprof.Profile(replace(dump, trace=replace(dump.trace, events=tuple(events))))


def test_executorchs_fast_kernels_for_language_models_are_no_fallback():
    findings = outside("custom_sdpa", "update_cache", "erf").findings
    (message,) = findings.loc[findings["code"] == "fallback", "message"]
    assert message.startswith("erf spent")


def test_a_program_without_a_delegate_is_told_so_before_it_has_run():
    program = handmade.chain().program
    method = replace(program.methods[0], instructions=(Instruction("aten::addmm.out"),), tensors=())
    never_run = replace(handmade.never_run(), program=replace(program, methods=(method,)))
    (found,) = etprof.Profile(never_run).findings.itertuples()
    assert found.message.startswith("Nothing is delegated") and "XnnpackPartitioner" in found.fix


def test_advice_on_a_dumps_noise_names_no_argument_that_cannot_change_it():
    (fix,) = etprof.Profile(handmade.dump()).findings.query("code == 'noisy-timing'")["fix"]
    assert "more runs in the dump" in fix and "=" not in fix
