"""The reader for Cortex-M, which is not a delegate: CMSIS-NN kernels run as ordinary operators."""

from etprof.delegates.reader import DelegateReader
from etprof.records.program import Library


class CortexMReader(DelegateReader):
    backend = "cortex-m"
    library = Library("cortex_m_ops_lib")
    title = "Cortex-M"
    namespace = "cortex_m"
    is_built = fixed_scales = needs_simulator = True
    time_unit = "cycles"
