"""The sentence on which backend takes how much of the model. It needs no times."""

from etprof import delegates
from etprof.analysis.tables import Tables
from etprof.analysis.words import count, listed
from etprof.records.program import PORTABLE
from etprof.records.recipe import DEFAULT_BACKEND
from etprof.views.wording import show


def sentence(tables: Tables) -> str:
    """Empty for the default backend, whose times say more."""
    backends = tables.layers.query("kind == 'layer' and backend != ''")["backend"]
    layers = backends.value_counts().to_dict()
    portable, mixed = layers.pop(PORTABLE, 0), layers.pop("mixed", 0)
    if not layers.keys() - {DEFAULT_BACKEND}:
        return ""
    shares = [f"{delegates.reader_for(name).title} takes {n:,}" for name, n in layers.items()]
    if portable:
        shares.append(f"portable kernels take {portable:,}")
    if mixed:
        shares.append(f"{mixed:,} {'is' if mixed == 1 else 'are'} split between backends")
    text = f"Of {count(len(backends), 'layer')}, {listed(shares)}."

    partitions, crossing = tables.summary.get("partitions"), tables.summary.get("crossing_bytes")
    if partitions:
        text += f" The program has {count(partitions, 'partition')}"
        if crossing:
            text += f", and {show('bytes', crossing)} of its own tensors cross a partition's edge"
        text += "."
    return text
