"""Opening a saved result."""

from etprof.formats import files, saved
from etprof.results.comparison import Comparison
from etprof.results.generation import Generation, restore
from etprof.results.profile import Profile


def load(path: files.FilePath) -> Profile | Generation | Comparison:
    """Open a saved `Profile`, `Generation` or `Comparison`, without torch or executorch.

    Args:
        path: A file that `save` wrote.

    Example:
        >>> etprof.load("main.json").plot.latency()
    """
    document = saved.read(path)
    if document.kind == "comparison":
        return Comparison.restored(document, path)
    with files.reading(path, "save the result again"):
        return restore(document.profiles[""], path)
