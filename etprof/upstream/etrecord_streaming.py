"""The shortcuts for saving an ETRecord."""

from functools import partial

from etprof.upstream import shortcuts

weights_to_file = partial(shortcuts.take, "saving")
