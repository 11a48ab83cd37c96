"""A whole reader for a delegate of one's own.

Its blob is ASCII debug handles with spaces between, and its events are "toy kernel <index>".
"""

from etprof.delegates.reader import DelegateReader, Kernel
from etprof.records.program import Blob, DelegateNode

DELEGATE_ID = "ToyBackend"


class ToyReader(DelegateReader):
    backend = "toy"
    title = "Toy"

    def read_blob(self, blob):
        handles = map(int, bytes(blob).split())
        return Blob(nodes=tuple(DelegateNode("Toy", handle) for handle in handles))

    def kernels(self, partition):
        kernels = []
        for event in partition.events:
            node = partition.instruction.nodes[int(event.name.removeprefix("toy kernel "))]
            calls = partition.links.calls_of([node.handle])
            kernels.append(Kernel(event, event.name, "toy", self.backend, calls))
        return kernels
