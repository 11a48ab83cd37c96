"""Rebuilds whichever kind of result a saved entry holds."""

from etprof.formats import files, saved
from etprof.results.generation import Generation
from etprof.results.pipeline import Pipeline
from etprof.results.profile import Profile

Result = Profile | Generation | Pipeline


def restore(entry: saved.SavedProfile, path: files.FilePath) -> Result:
    if entry.prefill or entry.transcript:
        return Generation.restored(entry, path)
    if entry.parts or entry.breakdown:
        return Pipeline.restored(entry, path)
    return Profile.restored(entry, path)
