import math
from dataclasses import replace

import handmade

import etprof
from etprof.analysis.pipeline.whole import whole_measurement
from etprof.records.pipeline import REST, Breakdown, Usage
from etprof.views.pipeline import verdict
from etprof.views.sources import is_lower_bound


def test_a_pipeline_whose_part_has_untimed_kernels_is_only_a_lower_bound():
    estimate = handmade.estimated()
    on_cpu = replace(estimate.trace.events[-1], durations=(math.nan,))
    trace = replace(estimate.trace, events=(*estimate.trace.events[:-1], on_cpu))
    parts = {"part": etprof.Profile(replace(estimate, trace=trace))}
    breakdown = Breakdown({"part": Usage("part", 2)}, {"part": (1.0,), REST: (1.0,)}, inputs=1)
    whole = etprof.Profile(whole_measurement("model", parts, breakdown, (), ()))
    assert is_lower_bound(whole)
    run = etprof.Pipeline(whole, parts, breakdown)
    assert verdict.sentences(run)["Speed"].startswith("One input takes at least ")
    assert verdict.headline(run)[0].remark == "the parts alone, at least"
