"""What a comparison times besides its variants and eager PyTorch. A baseline that fails costs only its own column."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

from etprof.analysis.comparison import table
from etprof.capture import baselines, eager, lowering, recipes
from etprof.capture.devices.runtime import Runtime
from etprof.capture.export import Subject
from etprof.capture.inputs import to_numpy
from etprof.capture.timing import Timer
from etprof.delegates import programs
from etprof.errors import EtprofError, cause_of
from etprof.formats.folder import Folder
from etprof.records.measurement import Fact, Measurement
from etprof.workflows.target import Target

_NAMES = {
    table.ET_FP32: "ExecuTorch fp32",
    table.COMPILED: "torch.compile",
    table.QUANTIZED_EAGER: "PyTorch's dynamic int8",
    table.QUANTIZED_COMPILED: "PyTorch's compiled dynamic int8",
}


class Baselines:
    """A timer's key is a key of `timings`, then a colon and the variant that it is for, if it is not for all."""

    def __init__(
        self,
        subject: Subject,
        targets: Mapping[str, Target],
        threads: int,
        torch_compile: bool,
        stack: ExitStack,
    ) -> None:
        self.timers: dict[str, Timer] = {}
        self._subject = subject
        self._failures: dict[str, str] = {}
        self._facts: dict[str, dict[str, Fact]] = {name: {} for name in ("", *targets)}
        if not any(target.measurement.recipe.base == "fp32" for target in targets.values()):
            self._add(table.ET_FP32, partial(self._fp32, threads, stack))
        if torch_compile:
            self._add(
                table.COMPILED, lambda: eager.timer(subject, baselines.compiled(subject.model))
            )
        for name, target in targets.items():
            if target.measurement.recipe.base == "int8-dynamic":
                self._add(
                    f"{table.QUANTIZED_EAGER}:{name}",
                    partial(self._int8, name, target.measurement, False),
                )
                if torch_compile:
                    self._add(
                        f"{table.QUANTIZED_COMPILED}:{name}",
                        partial(self._int8, name, target.measurement, True),
                    )

    def _add(self, key: str, make: Callable[[], Timer]) -> None:
        made: list[Timer] = []

        def guarded(count: int) -> list[float]:
            try:
                if key not in self._failures:
                    made[:] = made or [make()]
                    return made[0](count)
            except Exception as error:
                self._failures[key] = cause_of(error).splitlines()[0].rstrip(".")
                self._subject.reset()
            return []

        guarded(1)  # builds and compiles now, and not between two timings
        self.timers[key] = guarded

    def _fp32(self, threads: int, stack: ExitStack) -> Timer:
        """No variant is fp32, so one is built on the default backend, only to be timed and weighed."""
        folder = Folder()
        stack.callback(folder.discard)
        blueprint = recipes.Blueprint(self._subject, *recipes.resolve("fp32", None), ())
        file = lowering.write_pte(lowering.build(blueprint).manager, folder)
        program = programs.read(file)
        self._facts[""][table.FP32_BYTES] = program.bytes
        runtime = stack.enter_context(Runtime(file, program, threads))
        return partial(runtime.time, [to_numpy(leaf) for leaf in self._subject.example.flat()])

    def _int8(self, name: str, measurement: Measurement, compiled: bool) -> Timer:
        model, share = baselines.dynamic_int8(
            self._subject.model, measurement.recipe, measurement.calls
        )
        self._facts[name][table.TORCH_QUANTIZED] = share
        if not share:
            raise EtprofError(
                "Quantizing", "it has kernels for nn.Linear alone, and there is none to quantize"
            )
        return eager.timer(self._subject, baselines.compiled(model) if compiled else model)

    def settled(self, variant: str, measurement: Measurement) -> Measurement:
        """`measurement` with only the baselines that are for this variant and ran to the end."""
        timings, notes = dict(measurement.timings), list(measurement.notes)
        for key in self.timers:
            side, _, owner = key.partition(":")
            samples = timings.pop(key, ())
            if owner in ("", variant):
                if key in self._failures:
                    notes.append(f"There is no time for {_NAMES[side]}: {self._failures[key]}.")
                else:
                    timings[side] = samples
        facts = measurement.facts | self._facts[""] | self._facts[variant]
        return replace(measurement, timings=timings, notes=tuple(notes), facts=facts)
