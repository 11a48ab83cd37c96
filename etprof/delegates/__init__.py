"""Readers that interpret each delegate's blob (its compiled data in a .pte) and profiling events.

To support another delegate, write its reader in a new file and add it to `READERS`.
"""

from etprof.delegates.coreml import CoreMlReader
from etprof.delegates.cortex_m import CortexMReader
from etprof.delegates.ethos_u import EthosUReader
from etprof.delegates.qnn import QnnReader
from etprof.delegates.reader import DelegateReader
from etprof.delegates.vulkan import VulkanReader
from etprof.delegates.xnnpack import XnnpackReader
from etprof.records.program import PORTABLE, Method

# The keys are delegate ids, spelled as in a .pte and an ETRecord.
READERS: dict[str, DelegateReader] = {
    "XnnpackBackend": XnnpackReader(),
    "EthosUBackend": EthosUReader(),
    "VulkanBackend": VulkanReader(),
    "CoreMLBackend": CoreMlReader(),
    "QnnBackend": QnnReader(),
    "cortex_m": CortexMReader(),  # an operator namespace, not a delegate id
}


def reader_for(name: str) -> DelegateReader:
    """Return the reader for a backend name or delegate id, or a generic one if it is unknown."""
    for delegate_id, reader in READERS.items():
        if name in (delegate_id, reader.backend):
            return reader
    generic = DelegateReader()
    generic.backend = generic.title = name
    return generic


def readers_of(method: Method) -> list[DelegateReader]:
    """Return the readers of the method's delegates and kernel libraries, in execution order."""
    steps = method.instructions
    names = [each.backend if each.delegated else backend_of_operator(each.name) for each in steps]
    return [reader_for(name) for name in dict.fromkeys(names) if name != PORTABLE]


def usual_time_unit(method: Method | None) -> str:
    """Guess the time unit of the method's ETDump. Microcontroller runners count cycles."""
    units = [reader.time_unit for reader in readers_of(method)] if method else []
    return "cycles" if "cycles" in units else "ns"


def backend_of_operator(name: str) -> str:
    """Return the backend that runs an operator such as "aten::add.out" or "aten.add.Tensor"."""
    namespace = name.replace("::", ".").partition(".")[0]
    libraries = (each.backend for each in READERS.values() if each.namespace == namespace)
    return next(libraries, PORTABLE) if namespace else PORTABLE
