"""What each delegate's blob and events mean. A new reader is one file, and one entry here."""

from etprof.delegates.coreml import CoreMlReader
from etprof.delegates.cortex_m import CortexMReader
from etprof.delegates.ethos_u import EthosUReader
from etprof.delegates.qnn import QnnReader
from etprof.delegates.reader import DelegateReader
from etprof.delegates.vulkan import VulkanReader
from etprof.delegates.xnnpack import XnnpackReader
from etprof.records.program import PORTABLE, Method

# By the delegate's id, as a .pte and an ETRecord spell it.
READERS: dict[str, DelegateReader] = {
    "XnnpackBackend": XnnpackReader(),
    "EthosUBackend": EthosUReader(),
    "VulkanBackend": VulkanReader(),
    "CoreMLBackend": CoreMlReader(),
    "QnnBackend": QnnReader(),
    "cortex_m": CortexMReader(),  # a namespace of operators
}


def reader_for(name: str) -> DelegateReader:
    """The reader for a backend's name or a delegate's id. If unknown, the generic reader."""
    for delegate_id, reader in READERS.items():
        if name in (delegate_id, reader.backend):
            return reader
    generic = DelegateReader()
    generic.backend = generic.title = name
    return generic


def readers_of(method: Method) -> list[DelegateReader]:
    """Of the method's delegates and libraries of kernels, in the order that they first run."""
    steps = method.instructions
    names = [each.backend if each.delegated else backend_of_operator(each.name) for each in steps]
    return [reader_for(name) for name in dict.fromkeys(names) if name != PORTABLE]


def usual_time_unit(method: Method | None) -> str:
    """What a dump of the method most likely counts. A microcontroller's runner counts cycles."""
    units = [reader.time_unit for reader in readers_of(method)] if method else []
    return "cycles" if "cycles" in units else "ns"


def backend_of_operator(name: str) -> str:
    """The backend whose kernel runs an operator, as in "aten::add.out" or "aten.add.Tensor"."""
    namespace = name.replace("::", ".").partition(".")[0]
    libraries = (each.backend for each in READERS.values() if each.namespace == namespace)
    return next(libraries, PORTABLE) if namespace else PORTABLE
