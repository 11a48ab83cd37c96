"""What each delegate's blob and events mean. A new reader is one file, and one entry here."""

from etprof.delegates.ethos_u import EthosUReader
from etprof.delegates.reader import DelegateReader
from etprof.delegates.xnnpack import XnnpackReader

# By the delegate's id, as a .pte and an ETRecord spell it.
READERS: dict[str, DelegateReader] = {
    "XnnpackBackend": XnnpackReader(),
    "EthosUBackend": EthosUReader(),
}


def reader_for(name: str) -> DelegateReader:
    """The reader for a backend's name or a delegate's id. If unknown, the generic reader."""
    for delegate_id, reader in READERS.items():
        if name in (delegate_id, reader.backend):
            return reader
    generic = DelegateReader()
    generic.backend = generic.title = name
    return generic
