"""Says how many of the model's layers run on each backend. This works without timings."""

from etprof import delegates
from etprof.analysis.tables import Tables
from etprof.analysis.words import count, listed
from etprof.records.program import PORTABLE
from etprof.records.recipe import DEFAULT_BACKEND
from etprof.views.wording import show


def sentence(tables: Tables) -> str:
    """Return the sentence, or "" for the default backend, where the times are more informative."""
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
