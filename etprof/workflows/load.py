"""Opening a saved result."""

from etprof.formats import files, saved
from etprof.results.comparison import Comparison
from etprof.results.profile import Profile


def load(path: files.FilePath) -> Profile | Comparison:
    """The `Profile` or `Comparison` that `save` wrote. Needs neither torch nor executorch."""
    document = saved.read(path)
    if document.kind == "comparison":
        return Comparison.restored(document, path)
    with files.reading(path, "save the result again"):
        return Profile.restored(document.profiles[""], path)
