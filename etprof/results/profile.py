"""One program's result: its tables, its files and its views. Views are imported when first used."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from etprof.analysis import belonging
from etprof.analysis.tables import Tables
from etprof.errors import EtprofError, stage
from etprof.formats import etdump, files, saved, tensors
from etprof.formats.folder import Artifacts
from etprof.records.measurement import ESTIMATE, Measurement
from etprof.records.recipe import Recipe

if TYPE_CHECKING:
    from etprof.views.plots import Plots


class Profile(Tables):
    """The layer table of one program, and every view of it. docs/reference.md lists the members."""

    def __init__(self, measurement: Measurement, artifacts: Artifacts | None = None) -> None:
        super().__init__(measurement)
        self.artifacts = artifacts or Artifacts()

    @property
    def recipe(self) -> Recipe:
        """What was built. Passed back to `profile` with the same calibration, it builds the same program."""
        return self.artifacts.recipe or self.measurement.recipe

    @cached_property
    def inspector(self) -> Any:
        """The stock `Inspector` over this profile's files. It evaluates text in an ETRecord: trust the file first."""
        purpose, artifacts = "Opening the Inspector", self.artifacts
        trace = self.measurement.board or self.measurement.trace
        dump = artifacts.need("etdump", purpose, "run the program, or pass a dump to with_etdump")
        optional = {
            name: artifacts.need(name, purpose, "")
            for name in {"etrecord", "debug_buffer"} & {*artifacts.paths()}
        }
        with stage(
            purpose, "use this profile's own tables: the stock Inspector cannot read every program"
        ):
            from executorch.devtools.inspector import Inspector, TimeScale

            cycles = trace is not None and trace.unit == "cycles"
            return Inspector(
                etdump_path=str(dump),
                etrecord=str(optional["etrecord"]) if "etrecord" in optional else None,
                debug_buffer_path=str(optional["debug_buffer"])
                if "debug_buffer" in optional
                else None,
                source_time_scale=TimeScale.CYCLES
                if cycles
                else TimeScale(trace.tick if trace else "ns"),
                target_time_scale=TimeScale.CYCLES if cycles else TimeScale.MS,
            )

    def tensors(self, layer: str) -> tensors.Pair:
        """The float model's and the runtime's output of a layer on the first sample, as numpy arrays."""
        row, purpose = self.layer_of(layer), "Reading the layer's tensors"
        file = self.artifacts.need(
            "tensors", purpose, "profile with the float model; `notes` says what was skipped"
        )
        pair = tensors.read(file, self.attribution.groups.get(row, [row])[-1])
        if pair is None:
            raise EtprofError(
                purpose, f"none were captured for {row!r}", "a layer that has a value in `sqnr_db`"
            )
        return pair

    def with_etdump(
        self, path: files.FilePath, *, time_unit: str | None = None, clock_hz: float | None = None
    ) -> "Profile":
        """This profile with a device's times in place of the host's, or beside an estimate.

        `time_unit` is "ns" by default, and "cycles" beside an estimate, since that is what an NPU's board counts.
        """
        measurement = self.measurement
        estimated = measurement.trace is not None and measurement.trace.origin == ESTIMATE
        trace = etdump.read(path, time_unit or ("cycles" if estimated else "ns"), clock_hz)
        belonging.check_dump(trace, measurement.method, measurement.links)
        if estimated:
            measurement = replace(measurement, board=trace)
        else:
            timings = {
                side: samples for side, samples in measurement.timings.items() if side != "et"
            }
            measurement = replace(measurement, trace=trace, timings=timings)
        return Profile(
            measurement,
            replace(self.artifacts, etdump=files.existing(path).resolve(), debug_buffer=None),
        )

    def entry_for(self, path: files.FilePath) -> saved.SavedProfile:
        """This profile as part of the file at `path`."""
        paths = {name: saved.relative(file, path) for name, file in self.artifacts.paths().items()}
        return saved.SavedProfile(self.measurement, paths)

    @classmethod
    def restored(cls, entry: saved.SavedProfile, path: files.FilePath) -> "Profile":
        """The inverse of `entry_for`. The tables are built now, so that a damaged file fails here and not later."""
        folder = Path(path).expanduser().resolve().parent
        with files.reading(path, "save the result again"):
            paths: dict[str, Any] = {
                name: (folder / file).resolve() for name, file in entry.files.items()
            }
            profile = cls(entry.measurement, Artifacts(**paths))
            _ = (
                profile.summary,
                profile.findings,
                profile.memory,
                profile.quantization,
                profile.outputs,
                profile.notes,
            )
        return profile

    def save(self, path: files.FilePath, *, label: str | None = None) -> Path:
        """Write the raw samples and the environment as JSON, which `etprof.load` reads. `label` is for a history."""
        entry = self.entry_for(path)
        if label is not None:
            labelled = replace(
                self.measurement, environment=self.environment | {"label": str(label)}
            )
            entry = replace(entry, measurement=labelled)
        return saved.write(path, saved.Document("etprof", saved.VERSION, "profile", {"": entry}))

    @property
    def plot(self) -> "Plots":
        from etprof.views.plots import Plots

        return Plots(self)

    def explore(self) -> Any:
        """The ipywidgets explorer."""
        from etprof.views import explorer

        return explorer.explore(self, self.tensors)

    def to_html(self, path: files.FilePath) -> Path:
        """Write the report: one file that needs neither a network nor Python."""
        from etprof.views import report

        return files.write_text(path, report.page(self), report.SIGNATURE)

    def to_chrome_trace(self, path: files.FilePath) -> Path:
        """Write a trace that Perfetto opens."""
        from etprof.views import chrome_trace

        return files.write_text(path, chrome_trace.render(self), chrome_trace.SIGNATURE)

    def to_csv(self, path: files.FilePath, table: str = "layers") -> Path:
        """Write one table, with names that stay text in a spreadsheet."""
        from etprof.views import spreadsheet

        return files.write_text(path, spreadsheet.render(self, table), spreadsheet.SIGNATURE)

    def __repr__(self) -> str:
        from etprof.views import text

        return text.summary(self)

    def _repr_html_(self) -> str:
        from etprof.views import report

        return report.cell(self)
