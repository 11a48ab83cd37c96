"""A built program, and the settings for measuring it. Neither record needs torch."""

import shutil
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Self

from etprof.analysis.accuracy.metrics import Metric
from etprof.devices.session import Connection, Runnable, Runner
from etprof.formats.bundled import Case
from etprof.formats.folder import Artifacts, Folder
from etprof.records.graph import Lowering
from etprof.records.measurement import Measurement

if TYPE_CHECKING:
    from etprof.lowering.to_executorch import Graphs


@dataclass(frozen=True)
class Plan:
    """How the programs of one call are measured."""

    connection: Connection
    threads: int
    runs: int | None
    metrics: Mapping[str, Metric]
    progress: Callable[[str], None]  # takes the name of each step as it starts
    errors: bool = True
    class_scores: bool | tuple[str, ...] | None = None  # what the user said of the outputs


@dataclass(frozen=True)
class Built:
    """One program, built here or elsewhere. Each stage returns it with more in `measurement`."""

    measurement: Measurement
    artifacts: Artifacts
    folder: Folder  # for the files that later stages write
    graphs: "Graphs | None" = None  # of a program that was built here
    lowering: Lowering | None = None  # of one built elsewhere, if its layers are the reference's
    recorded: Lowering | None = None  # of one built elsewhere, whether they are or not
    cases: tuple[Case, ...] = ()  # the tests that were bundled with it
    probed: bool = True  # False where only the outputs' errors are wanted
    can_run: bool = True  # False where this machine lacks its delegate, and no device was named
    needs_etrecord: bool = False  # True until `etrecord_file` has tried to write it
    # `measurement` and `graphs` are of one method. These describe the program's other methods.
    other_methods: Mapping[str, "Built"] = field(default_factory=dict)

    def for_method(self, name: str) -> "Built":
        """The same program, described for the method `name`. "" stands for this method."""
        own = self.measurement.method
        if not name or (own and own.name == name):
            return self
        return self.other_methods[name]

    @property
    def is_simulated(self) -> bool:
        return bool(self.graphs and self.graphs.simulator)

    @property
    def runnable(self) -> Runnable:
        assert self.artifacts.pte and self.measurement.program
        others = tuple(self.other_methods)
        return Runnable(self.artifacts.pte, self.measurement.program, self.artifacts.ptd, others)

    def open_runner(self, plan: Plan) -> AbstractContextManager[Runner]:
        if self.graphs and self.graphs.simulator:
            return self.graphs.simulator.open(self.runnable, plan.threads)
        return plan.connection.open(self.runnable, plan.threads)

    def copied_to(self, folder: Folder) -> Self:
        copies = {}
        for name, path in self.artifacts.paths().items():
            suffix = "".join(path.suffixes)
            with folder.create(suffix) as draft:
                shutil.copyfile(path, draft)
            copies[name] = folder.file(suffix)
        return replace(self, folder=folder).with_files(**copies)

    def with_fields(self, **fields: Any) -> Self:
        """A copy with these fields of the measurement set."""
        return replace(self, measurement=replace(self.measurement, **fields))

    def with_notes(self, *notes: str) -> Self:
        return self.with_fields(notes=(*self.measurement.notes, *notes))

    def with_facts(self, **facts: Any) -> Self:
        return self.with_fields(facts=self.measurement.facts | facts)

    def with_files(self, **files: Any) -> Self:
        return replace(self, artifacts=replace(self.artifacts, **files))
