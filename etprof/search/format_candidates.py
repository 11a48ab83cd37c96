"""Tries the number formats that trade accuracy for speed, on as much of the model as fits."""

import math
import time
from collections.abc import Callable
from dataclasses import replace

from etprof.analysis import words
from etprof.analysis.attribution import calls
from etprof.errors import EtprofError, stage
from etprof.records.measurement import Trial
from etprof.records.recipe import Recipe
from etprof.search import data, float_selection
from etprof.search.candidates import Contest

_SIMULATED_BATCHES = 2
_MARGIN_DB = 1  # between the simulation on some samples and the runtime on all
_FEWEST_TRIES = 6
_LEAST_PCT = 10  # of the MACs, for a format or a kind of layer to matter
_HOPELESS_PCT = 25  # with this much more of the MACs in float than the best, a format cannot win


def try_formats(contest: Contest, patience_s: float) -> None:
    """`patience_s` is how long the search for one format's mix may take."""
    found = calls.calls_of(contest.blueprint.subject.nodes)
    places = float_selection.places(found)
    whole = sum(call.macs for call in found if call.macs > 0)
    linears = [call for call in found if call.op == "linear" and call.macs > 0]
    linear_pct = 100 * sum(call.macs for call in linears) / (whole or 1)
    plain = replace(contest.recipe, dynamic=(), keep_float=contest.blueprint.recipe.keep_float)

    if linear_pct >= _LEAST_PCT:
        _try_quantized(contest, "dynamic int8", replace(plain, base="int8-dynamic"), patience_s)
    is_whole = _try_quantized(contest, "static int8", replace(plain, base="int8"), patience_s)
    convolutions = [call for call in found if call.op.startswith("conv") and call.macs > 0]
    convolution_pct = 100 * sum(call.macs for call in convolutions) / (whole or 1)
    # Over dynamic int8, the mix gains only in the convolutions.
    if not is_whole and min(linear_pct, convolution_pct) >= _LEAST_PCT:
        mixed = replace(plain, base="int8").adding(dynamic=[places[call.id] for call in linears])
        _try_quantized(contest, "static int8 with dynamic Linears", mixed, patience_s)
    halved = replace(plain, base="fp16")
    if contest.blueprint.recipe.base != "fp16" and _has_data_for(contest, "fp16", halved):
        contest.enter("fp16", halved)


def _has_data_for(contest: Contest, name: str, recipe: Recipe) -> bool:
    """If the data is only a placeholder, this records why the format was not tried."""
    if not data.lacks_real_data(recipe, contest.workload):
        return True
    reason = f"Not tried: {data.BLANK_DATA}. Pass real data as calibration=."
    contest.skip(Trial((), math.nan, math.nan, change=name, reason=reason))
    return False


def _try_quantized(contest: Contest, name: str, recipe: Recipe, patience_s: float) -> bool:
    """Whether all that the recipe quantizes could be, within the target."""
    if not _has_data_for(contest, name, recipe):
        return False
    contest.plan.progress(f"Simulating: {name}")
    blueprint = replace(contest.blueprint, recipe=recipe)
    try:
        with stage("Simulating", ""):
            searching = data.start_search(blueprint, contest.searched[:_SIMULATED_BATCHES])
            searching.everything()
    except EtprofError as error:
        reason = f"{error.stage} failed: {error.cause.splitlines()[0]}"
        contest.skip(Trial((), math.nan, math.nan, change=name, reason=reason))
        return False

    aim, tried = contest.target_db + _MARGIN_DB, None
    for _ in range(2):  # if the runtime falls short of the simulation, once more and higher
        simulated = searching.quickly(aim, _allowance(patience_s))
        kept = simulated.keep_float
        change = f"{name}, with {words.places(kept)} in float" if kept else name
        if kept == tried or recipe.adding(keep_float=kept) == contest.recipe:
            break
        if reason := _why_hopeless(simulated, contest):
            contest.skip(replace(simulated, change=change, reason=reason))
            break
        tried = kept
        trial = contest.enter(change, recipe.adding(keep_float=kept), simulated.simulated_sqnr_db)
        if not trial.sqnr_db < contest.target_db:
            break
        aim = simulated.simulated_sqnr_db + contest.target_db - trial.sqnr_db + _MARGIN_DB
    return not kept


def _allowance(seconds: float) -> Callable[[], bool]:
    """Says yes for that long, and a few times however slow the model is."""
    end, tries = time.monotonic() + seconds, 0

    def may_go_on() -> bool:
        nonlocal tries
        tries += 1
        return tries < _FEWEST_TRIES or time.monotonic() < end

    return may_go_on


def _why_hopeless(simulated: Trial, contest: Contest) -> str:
    best_pct = next((each.float_macs_pct for each in reversed(contest.trials) if each.kept), 100)
    in_float = simulated.float_macs_pct
    if in_float > 100 - _LEAST_PCT or "" in simulated.keep_float:
        return "Not built: within the target, almost nothing could be quantized."
    if contest.best_db >= contest.target_db and in_float > best_pct + _HOPELESS_PCT:
        return f"Not built: within the target, {in_float:.0f}% of the MACs would stay in float."
    return ""
