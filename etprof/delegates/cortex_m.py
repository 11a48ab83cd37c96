"""Cortex-M. It is no delegate: its CMSIS-NN kernels are operators, which the runtime times."""

from etprof.delegates.reader import DelegateReader


class CortexMReader(DelegateReader):
    backend = "cortex-m"
    title = "Cortex-M"
    namespace = "cortex_m"
    is_built = fixed_scales = needs_simulator = True
    time_unit = "cycles"
