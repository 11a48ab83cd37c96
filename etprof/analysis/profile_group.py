"""What the results that sum up several named profiles share: a `Generation` and a `Pipeline`."""

import re
from collections.abc import Mapping

from etprof.analysis.evidence import Evidence

_METHOD_OF_PROFILE = re.compile(r"(?<![\w.])profile\.(?=\w+\()")
# The calls and arguments that only a plain profile has.
_UNAVAILABLE = re.compile(
    r"etprof\.(profile|tune|optimize|compare|sensitivity)\b"
    r"|\b(args|samples|calibration|dynamic_shapes)=|(^| )backend='[^']+' "
)
_SENTENCE_END = re.compile(r"(?<=\.) ")


def merged_notes(profiles: Mapping[str, Evidence]) -> list[str]:
    """The notes that all profiles have, and then the others, each after its profile's name."""
    lists = {name: profile.notes for name, profile in profiles.items()}
    everywhere = set.intersection(*map(set, lists.values()))
    notes = [note for own in lists.values() for note in own if note in everywhere]
    for name, own in lists.items():
        notes += [f"{name}: {note}" for note in own if note not in everywhere]
    return list(dict.fromkeys(notes))


def fix_for_member(fix: str, member: str) -> str:
    """Reword a finding's fix for a profile that users reach as `member`, such as "run.decode"."""
    fix = _METHOD_OF_PROFILE.sub(lambda _: f"{member}.", fix)
    return " ".join(each for each in _SENTENCE_END.split(fix) if not _UNAVAILABLE.search(each))
