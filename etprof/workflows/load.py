"""Opening a saved result."""

from etprof.formats import files, saved
from etprof.results.comparison import Comparison
from etprof.results.profile import Profile


def load(path: files.FilePath) -> Profile | Comparison:
    """Open a saved `Profile` or `Comparison`. That needs neither torch nor executorch.

    Args:
        path: A file that `save` wrote.

    Example:
        >>> etprof.load("main.json").plot.latency()
    """
    document = saved.read(path)
    if document.kind == "comparison":
        return Comparison.restored(document, path)
    with files.reading(path, "save the result again"):
        return Profile.restored(document.profiles[""], path)
