"""The reader for Vulkan. The CPU times a call's phases, and the GPU times each shader.

The shaders run during the phase that waits for them, so they are not added to it
(backends/vulkan/runtime/VulkanBackend.cpp).
"""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from etprof.delegates.partition import Kernel, Partition, fit_in, remainder, retimed, sum_of
from etprof.delegates.reader import DelegateReader
from etprof.delegates.vulkan import blob, owners, shaders
from etprof.records.measurement import Event
from etprof.records.program import Instruction, Library

_MS_PER_NS = 1e-6
_COMPUTE = "ETVK_COMPUTE_GRAPH_EXECUTE"
_BEFORE = {"ETVK_COPY_INPUTS": "copy", "ETVK_RESIZE": "resize"}
_AFTER = {"ETVK_COPY_OUTPUTS": "copy"}
_NO_SHADERS = (
    "The dump has no times for Vulkan's shaders. The GPU's driver may not give timestamps."
)
_OVERLAP = (
    "Vulkan's times by layer are estimates: the shader times add up to more than the CPU "
    "waited for them, so the wait is divided among the shaders in proportion."
)


class VulkanReader(DelegateReader):
    backend = "vulkan"
    library = Library("vulkan_backend")
    has_int8_matmul = False  # its int8 shaders need a stored weight
    title = "Vulkan"
    is_built = leaves_layers_out = needs_edge_nodes = True

    read_blob = staticmethod(blob.read_blob)
    node_calls = staticmethod(owners.node_calls)

    def recognizes(self, event: str) -> bool:
        return event.startswith("ETVK_") or shaders.is_shader(event)

    def fits(self, events: Sequence[str], instruction: Instruction) -> bool:
        chain = dict(enumerate(node.kind for node in instruction.nodes))
        found = shaders.parse(filter(shaders.is_shader, events))
        named = [each for each in found if each.operator and each.node is not None]
        return not chain or all(chain.get(each.node or 0) == each.operator for each in named)

    def fits_map(self, mapped: Collection[str], instruction: Instruction) -> bool:
        """The delegate map has one numeric key for each operator in the blob."""
        numbered = sum(name.isdecimal() for name in mapped)
        return not numbered or numbered == len(instruction.nodes)

    def kernels(self, partition: Partition) -> list[Kernel]:
        phases = {each.name: each for each in partition.events if not shaders.is_shader(each.name)}
        on_gpu = self._shaders(partition)
        if not np.any(sum_of(kernel.event for kernel in on_gpu)):
            only_phases = replace(partition, events=list(phases.values()))
            return [replace(each, note=_NO_SHADERS) for each in super().kernels(only_phases)]

        waiting = []
        if compute := phases.get(_COMPUTE):
            on_gpu = _scaled_to_fit(compute, on_gpu)
            idle = remainder(compute, [kernel.event for kernel in on_gpu])
            waiting = [Kernel(idle, f"rest of {_COMPUTE}", "wait", self.backend, overhead="wait")]
        before, after = self._phases(phases, _BEFORE), self._phases(phases, _AFTER)
        return self.fill_call(partition, [*before, *waiting, *on_gpu, *after])

    def _phases(self, phases: dict[str, Event], kinds: dict[str, str]) -> list[Kernel]:
        return [
            Kernel(phases[name], name, kind, self.backend, overhead=kind)
            for name, kind in kinds.items()
            if name in phases
        ]

    def _shaders(self, partition: Partition) -> list[Kernel]:
        events = [event for event in partition.events if shaders.is_shader(event.name)]
        aligned = dict(enumerate(self.node_calls(partition)))
        parsed = shaders.parse(event.name for event in events)
        kernels = []
        for event, shader in zip(events, shaders.place_blits(parsed, partition.instruction.nodes)):
            timed = partition.on_own_clock(event, _MS_PER_NS)
            op = blob.op_of(shader.operator) or shader.name
            calls: tuple[str, ...] = ()
            if shader.node is not None:
                calls = owners.stated_calls(partition, shader.node)
                if not calls and aligned.get(shader.node):
                    calls = (aligned[shader.node],)
            kernel = Kernel(timed, shader.name, op, self.backend, calls or partition.only_layer)
            if overhead := "copy" if shader.stages else blob.overhead_of(shader.operator):
                kernel = replace(kernel, calls=(), overhead=overhead, near=next(iter(calls), ""))
            kernels.append(kernel)
        return kernels


def _scaled_to_fit(compute: Event, kernels: list[Kernel]) -> list[Kernel]:
    """Scale the shaders' times down to fit in `compute`, as independent shaders may overlap."""
    events = [kernel.event for kernel in kernels]
    if fit_in(compute, events):
        return kernels
    share = np.fmin(np.divide(compute.durations, np.maximum(sum_of(events), 1e-12)), 1)
    return [
        replace(kernel, event=retimed(event, share * event.durations), estimate=_OVERLAP)
        for kernel, event in zip(kernels, events)
    ]
