"""Finds a model's repeated blocks, so that thirty of them can be shown as one.

Numbered siblings, such as `layers.0` and `layers.1`, are blocks if they run mostly the same
operators. The children of a `Sequential` are numbered too, but usually differ, and so are not
blocks.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping

from etprof.analysis.attribution.calls import lineage
from etprof.records.graph import Call

ANY = "*"  # stands for a block's number
MANY_BLOCKS = 6  # views fold blocks by default once there are this many
Work = frozenset[tuple[str, str]]  # each operator, with its module's name inside the block


class Blocks:
    def __init__(self, calls: Iterable[Call]) -> None:
        siblings: dict[str, dict[str, set[tuple[str, str]]]] = defaultdict(dict)
        for call in calls:
            parts = call.module.split(".")
            for place, part in enumerate(parts):
                if part.isdecimal():
                    parent, path = ".".join(parts[:place]), ".".join(parts[: place + 1])
                    work = siblings[parent].setdefault(path, set())
                    work.add((".".join(parts[place + 1 :]), call.op))
        families = [
            _similar_siblings({path: frozenset(work) for path, work in family.items()})
            for family in siblings.values()
        ]
        self._paths = {path for family in families for path in family}
        self.most_repeats = max(map(len, families), default=0)

    def fold(self, name: str) -> str:
        """Replace each block's number in a module name or a layer id with `*`."""
        module, colon, rest = name.rpartition(":") if ":" in name else (name, "", "")
        parts = module.split(".")
        folded = [
            ANY if ".".join(parts[: place + 1]) in self._paths else part
            for place, part in enumerate(parts)
        ]
        return ".".join(folded) + colon + rest

    def holding(self, module: str) -> str:
        """Return the outermost block that contains a module, or ""."""
        return next((path for path in lineage(module) if path in self._paths), "")


def _similar_siblings(family: Mapping[str, Work]) -> list[str]:
    """Return the siblings that share most of their work with the commonest, if two or more."""
    usual, count = Counter(family.values()).most_common(1)[0]
    if len(usual) == 1 and count < len(family):  # single layers, such as a Linear after each ReLU
        return []
    alike = [path for path, work in family.items() if 2 * len(work & usual) > len(work | usual)]
    return alike if len(alike) > 1 else []
