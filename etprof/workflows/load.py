"""Opening a saved result."""

from etprof.formats import files, saved
from etprof.results.comparison import Comparison
from etprof.results.generation import Generation
from etprof.results.pipeline import Pipeline
from etprof.results.profile import Profile
from etprof.results.restore import restore


def load(path: files.FilePath) -> Profile | Generation | Pipeline | Comparison:
    """Open a saved `Profile`, `Generation`, `Pipeline` or `Comparison`. It needs no torch.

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
