"""`History.plot`: its chart as a matplotlib figure."""

import pandas as pd
from matplotlib.figure import Figure

from etprof.views.comparison import history
from etprof.views.drawing import draw


def plot(table: pd.DataFrame) -> Figure:
    return draw(history.chart(table))
