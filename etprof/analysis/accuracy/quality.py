"""How good a program's outputs are, and which layers are to blame.

The verdict, the findings, `tune` and `check` all use the output, or part, with the lowest SQNR.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from etprof.records.measurement import Measurement, Output

# Above this, the only difference is float32 rounding from a different order of sums.
ROUNDING_DB = 80
GOOD_DB = 30  # the error is 3% of the signal
POOR_DB = 20  # the error is a tenth of the signal
RUINED_DB = 15
_NAMED_DROP_DB = 3  # a drop worth naming: the error's power doubles


@dataclass(frozen=True)
class Reading:
    """The SQNR of an output, or of one of the parts that it was concatenated from."""

    output: str = ""
    part: str = ""  # the call that made the part; "" for the whole output
    sqnr_db: float = math.nan

    @property
    def subject(self) -> str:
        """The name of the output or part, capitalized to start a sentence."""
        output = "output" if self.output == "output" else f"output {self.output!r}"
        if self.part:
            return f"The part of the {output} that comes from {self.part}"
        return f"The {output}"


def readings(outputs: Iterable[Output]) -> list[Reading]:
    """Return a reading for every output and part whose SQNR was measured."""
    found = []
    for output in outputs:
        for part, sqnr_db in {"": output.metrics["sqnr_db"], **output.parts}.items():
            if not math.isnan(sqnr_db):
                found.append(Reading(output.name, part, sqnr_db))
    return found


def weakest(outputs: Iterable[Output]) -> Reading:
    """Return the reading with the lowest SQNR. Its SQNR is NaN if nothing was measured."""
    return _lowest(readings(outputs))


def paired(old: Sequence[Output], new: Sequence[Output]) -> list[tuple[Reading, Reading]]:
    """Return pairs of comparable readings from two programs.

    Outputs and parts are paired by name. Because names can change, the weakest outputs of the two
    programs are also paired, as are their weakest parts.
    """
    pairs = []
    for of_parts in (False, True):
        olds, news = (
            {
                (each.output, each.part): each
                for each in readings(side)
                if bool(each.part) == of_parts
            }
            for side in (old, new)
        )
        if olds and news:
            pairs.append((_lowest(olds.values()), _lowest(news.values())))
        pairs += [(olds[name], news[name]) for name in olds if name in news]
    return pairs


def _lowest(found: Iterable[Reading]) -> Reading:
    return min(found, key=lambda reading: reading.sqnr_db, default=Reading())


def non_finite(outputs: Iterable[Output]) -> dict[str, int]:
    """Count each output's values that are NaN in either model, or infinite in only one.

    An output with none is left out. An infinity that both sides share is a legitimate mask.
    """
    counts = {
        output.name: int(output.metrics.get("non_finite", 0) + output.metrics.get("shared_nan", 0))
        for output in outputs
    }
    return {name: count for name, count in counts.items() if count}


def is_quantized(measurement: Measurement) -> bool:
    """Whether the program has any quantized weight or activation."""
    weights = any(call.precision == "quantized" for call in measurement.calls)
    return weights or bool(measurement.quantization)


def fall(before_db: float, after_db: float) -> float:
    """Return how many dB an SQNR fell. All values above `ROUNDING_DB` count as equal."""
    before_db, after_db = min(before_db, ROUNDING_DB), min(after_db, ROUNDING_DB)  # keeps NaN
    return 0.0 if before_db == after_db else before_db - after_db


def noisiest(layers: pd.DataFrame) -> Any:
    """Return the row of the layer that adds the most error itself, or None if none adds any."""
    lossy = layers[layers["local_sqnr_db"] < ROUNDING_DB]
    return min(lossy.itertuples(), key=lambda row: row.local_sqnr_db, default=None)


def later_drops(layers: pd.DataFrame) -> pd.Series:
    """Return `sqnr_drop_db` for the layers whose input already had some error.

    The first lossy layer drops from a near-exact SQNR, so its drop is always large and says little.
    """
    drops = layers["sqnr_drop_db"]
    return drops.mask(np.isclose(layers["sqnr_db"] + drops, ROUNDING_DB))


def steepest(layers: pd.DataFrame) -> Any:
    """Return the row of the layer with the largest SQNR drop, or None if all drops are small."""
    own_errors_known = layers["local_sqnr_db"].notna().any()
    drops = later_drops(layers) if own_errors_known else layers["sqnr_drop_db"]
    falling = layers[drops >= _NAMED_DROP_DB]
    return max(falling.itertuples(), key=lambda row: row.sqnr_drop_db, default=None)


def _broken(layers: pd.DataFrame) -> list[str]:
    return layers.loc[layers["sqnr_db"] == -math.inf, "layer"].tolist()


def culprits(layers: pd.DataFrame) -> list[str]:
    """Return the layers that `blame` names as the sources of the error."""
    if broken := _broken(layers):
        return broken[:1]
    return list(dict.fromkeys(row.layer for row in (noisiest(layers), steepest(layers)) if row))


def blame(layers: pd.DataFrame) -> str:
    """Return sentences that say where the error comes from, each with a leading space."""
    if broken := _broken(layers):
        return f" The first layer at −∞ dB is {broken[0]}."
    text, source, cliff = "", noisiest(layers), steepest(layers)
    if cliff and cliff.local_sqnr_db >= ROUNDING_DB:
        text = f" {cliff.layer} magnifies the error that reaches it by {cliff.sqnr_drop_db:.1f} dB."
    elif cliff:
        text = f" SQNR falls most at {cliff.layer} (by {cliff.sqnr_drop_db:.1f} dB)."
    if not source:
        return text
    own = f"adds the most error of its own (local SQNR {source.local_sqnr_db:z.1f} dB)."
    if cliff and cliff.layer == source.layer:
        return f"{text} That layer also {own}"
    return f" {source.layer} {own}{text}"
