"""Opening a saved result."""

from etprof.formats import files, saved
from etprof.results.profile import Profile


def load(path: files.FilePath) -> Profile:
    """The `Profile` that `save` wrote. Needs neither torch nor executorch."""
    document = saved.read(path)
    with files.reading(path, "save the result again"):
        return Profile.restored(document.profiles[""], path)
