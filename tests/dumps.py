"""Dumps with chosen events and ticks, written by ExecuTorch's own serializer."""


def run_of(*events, start=1000):
    """One run. Each event is (instruction, name, ticks), and they follow one another."""
    spans, now = [], start
    for instruction, name, ticks in events:
        spans.append((instruction, name, now, now + ticks))
        now += ticks
    return [*spans, (-1, "Method::execute", start, now)]


def dump_bytes(runs):
    """A dump as the runtime writes it. A run is a list of (instruction, name, start, end)."""
    from executorch.devtools.etdump import schema_flatcc as flatcc
    from executorch.devtools.etdump.serialize import serialize_to_etdump_flatcc

    def event(instruction, name, start, end):
        profile = flatcc.ProfileEvent(name, 0, instruction, -1, None, None, start, end)
        return flatcc.Event(profile, None, None)

    blocks = [flatcc.RunData("Execute", -1, [], [event(*each) for each in run]) for run in runs]
    body = serialize_to_etdump_flatcc(flatcc.ETDumpFlatCC(0, blocks))
    return len(body).to_bytes(4, "little") + body
