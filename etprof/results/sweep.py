"""The result of `etprof.sweep`."""

import pandas as pd

from etprof.results.comparison import Comparison


class Sweep(dict[str, Comparison]):
    """A comparison for each model, by its name: `sweep["resnet"]["int8"]` is a profile."""

    @property
    def table(self) -> pd.DataFrame:
        """Every comparison's table, indexed by model and variant."""
        return pd.concat({model: each.table for model, each in self.items()}, names=["model"])

    def __repr__(self) -> str:
        return "\n\n".join(map(repr, self.values()))
