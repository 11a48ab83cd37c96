"""Notes when constant folding, a side effect of static quantization, could pass for int8's gain."""

from collections.abc import Iterator, Mapping

from etprof.analysis.findings.finding import WORTH_PCT, share_of_run
from etprof.analysis.tables import Tables
from etprof.analysis.words import listed
from etprof.records.recipe import FOLD_CONSTANTS


def folding_notes(good: Mapping[str, Tables]) -> Iterator[str]:
    for name, tables in good.items():
        constants = tables.constant_layers
        times = constants[f"et_{tables.unit}"]
        shares = {}  # the share of the run that each other variant folds away
        for other, each in good.items():
            removed = each.layers.loc[each.layers["kind"] == "removed", "layer"]
            share = share_of_run(tables, times[constants["layer"].isin(removed)])
            if share >= WORTH_PCT:
                shares[repr(other)] = share
        if shares:
            yield (
                f"The variants differ in folding: {name!r} spends {min(shares.values()):.0f}% of "
                f"its run on constants that are computed once in {listed(list(shares))}. That gain "
                f"does not come from the number format: "
                f"rewrites=[{FOLD_CONSTANTS!r}] gives it to any recipe."
            )
