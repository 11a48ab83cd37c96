"""Ethos-U. A board's dump times the driver's phases, and nothing inside the NPU."""

from etprof.delegates.reader import DelegateReader


class EthosUReader(DelegateReader):
    backend = "ethos-u"
    title = "Ethos-U"
    npu_event = "EthosUBackend::execute()NPU"
