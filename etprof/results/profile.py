"""`Profile`: one program's tables, files and views. Views are imported on first use."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from etprof.analysis.attribution import file_matching, run_selection
from etprof.analysis.tables import Tables
from etprof.delegates import usual_time_unit
from etprof.errors import EtprofError, stage
from etprof.formats import etdump, files, ownership, saved, tensors
from etprof.formats.folder import Artifacts
from etprof.formats.tensors import Pair
from etprof.records.measurement import ESTIMATE, Measurement
from etprof.records.recipe import Recipe
from etprof.records.values import takes_numpy_numbers

if TYPE_CHECKING:
    from executorch.devtools import Inspector
    from ipywidgets import Widget

    from etprof.results.comparison import Comparison
    from etprof.views.plots import Plots

_TABLES_TO_CHECK = ("summary", "findings", "memory", "quantization", "outputs", "notes")


class Profile(Tables):
    """The layer table of one program, and every view of it.

    `etprof.profile`, `inspect`, `optimize`, `tune` and `load` return one. Start with `summary`,
    `findings` and `layers`; docs/reference.md defines every column. `measurement` holds the raw
    samples, and `artifacts` the paths of the .pte, the ETRecord and the dump.

    Example:
        profile = etprof.profile(model, x, recipe="int8")
        profile.layers.nlargest(5, "et_ms")
    """

    def __init__(
        self,
        measurement: Measurement,
        artifacts: Artifacts | None = None,
        candidate_files: Mapping[str, Artifacts] | None = None,
    ) -> None:
        super().__init__(measurement)
        self._candidate_files = dict(candidate_files or {})
        artifacts = artifacts or Artifacts()
        self._artifacts = artifacts.sealed(artifacts.checksums())
        self._saved_without_checksums = False

    @cached_property
    def artifacts(self) -> Artifacts:
        """The paths of this profile's files. A path is None if another run overwrote its file."""
        artifacts = self._artifacts
        if self._saved_without_checksums:
            foreign = ownership.contradicted(self.measurement, artifacts.paths())
            return artifacts.without(foreign).sealed({})
        return artifacts.without(filter(artifacts.has_changed, artifacts.paths()))

    @property
    def recipe(self) -> Recipe:
        """The recipe used.

        With the same calibration data, `etprof.profile` rebuilds the program.
        """
        return self._artifacts.recipe or self.measurement.recipe

    def with_facts(self, facts: dict[str, Any]) -> "Profile":
        """A copy with other facts. Its files are not read until they are asked for."""
        profile = Profile(replace(self.measurement, facts=facts))
        profile._artifacts = self._artifacts
        profile._saved_without_checksums = self._saved_without_checksums
        return profile

    @cached_property
    def candidates(self) -> "Comparison | None":
        """Every program that `optimize` or `tune` built, or None for any other profile.

        Its `table` also has `pareto`, `meets_goal` and `chosen`. Once the result has been saved and
        loaded, only the chosen program still has its files, but each `recipe` builds its own again.
        """
        from etprof.results.comparison import Comparison

        profiles = {}
        for name, each in self.measurement.candidates.items():
            is_chosen = each.facts.get("chosen")
            own_files = self.artifacts if is_chosen else self._candidate_files.get(name)
            profiles[name] = Profile(each, own_files)
        return Comparison(profiles) if profiles else None

    @cached_property
    def inspector(self) -> "Inspector":
        """ExecuTorch's own `Inspector` over this profile's files.

        It evaluates code from the ETRecord, so use it only on files that you trust.
        """
        purpose, artifacts = "Opening the Inspector", self.artifacts
        dump = artifacts.need("etdump", purpose, "run the program, or pass a dump to with_etdump")
        optional = {
            name: str(artifacts.need(name, purpose, ""))
            for name in ("etrecord", "debug_buffer")
            if name in artifacts.paths()
        }
        trace = self.measurement.board or self.measurement.trace
        advice = "use this profile's own tables: the stock Inspector cannot read every program"
        with stage(purpose, advice):
            from executorch.devtools.inspector import Inspector, TimeScale

            if trace and trace.unit == "cycles":
                source = target = TimeScale.CYCLES
            else:
                source, target = TimeScale(trace.tick if trace else "ns"), TimeScale.MS
            return Inspector(
                etdump_path=str(dump),
                etrecord=optional.get("etrecord"),
                debug_buffer_path=optional.get("debug_buffer"),
                source_time_scale=source,
                target_time_scale=target,
            )

    def tensors(self, layer: str) -> Pair:
        """Return a layer's float and runtime outputs on the first sample, as numpy arrays.

        `layer` is whatever `layer_of` takes, as in `reference, actual = profile.tensors("stem")`.
        """
        row, purpose = self.layer_of(layer), "Reading the layer's tensors"
        advice = "profile with the float model; `notes` says what was skipped"
        file = self.artifacts.need("tensors", purpose, advice)
        pair = tensors.read(file, self.attribution.groups.get(row, [row])[-1])
        if pair is None:
            advice = "a layer that has a value in `sqnr_db`"
            raise EtprofError(purpose, f"none were captured for {row!r}", advice)
        return pair

    def reproducer(self, layer: str, folder: files.FilePath) -> Path:
        """Write and run a script that reproduces a layer's fault with only torch and executorch.

        The script's path is returned. A .pt file beside it holds that layer's weights and inputs.
        This loads the ETRecord as `inspector` does, so use it only on files that you trust.

        Args:
            layer: Whatever `layer_of` takes; most often that of a `backend-mismatch` finding.
            folder: Where the two files go. Existing files are never overwritten.

        Example:
            script = profile.reproducer("1:softmax#0", "bug")
        """
        from etprof.workflows import reproducer

        row, purpose = self.layer_of(layer), "Writing the reproducer"
        record = self.artifacts.need("etrecord", purpose, "profile the model itself")
        return reproducer.write(self, row, record, folder)

    def package(self, folder: files.FilePath) -> Path:
        """Write what an app team needs to `folder`, and return its path.

        That is the .pte, README.md, contract.json, operators.yaml, test.bpte and export.py with its
        graph. test.bpte holds your example input. README.md says what was left out, and why.
        This loads the ETRecord with ExecuTorch, so use it only on files that you trust.

        Args:
            folder: Where the files go. Only an earlier package's unedited files are replaced.

        Example:
            profile.package("release")
        """
        from etprof.workflows import package

        return package.write(self, self.artifacts, folder)

    @takes_numpy_numbers
    def with_etdump(
        self,
        path: files.FilePath,
        *,
        time_unit: str | None = None,
        clock_hz: float | None = None,
        dump_runs: run_selection.RunChoice = None,
    ) -> "Profile":
        """A new profile with a device's times in place of the host's, or beside an estimate.

        Args:
            path: The ETDump that the device wrote for this profile's .pte, or a console log that
                holds it. Runs of the program's other methods are left out.
            time_unit: What the dump counts: "ns", "us", "ms", "s" or "cycles". By default "ns",
                and "cycles" for Cortex-M and Ethos-U, since that is what their boards count.
            clock_hz: The device's clock, to turn cycles into milliseconds. For Cortex-M the default
                is the one that the profile was made with.
            dump_runs: Which of the dump's runs, counted from 0: a number, several, or a slice. It
                separates runs with the same events, such as a language model's prefill and decode.

        Example:
            on_phone = profile.with_etdump("phone.etdp")
        """
        measurement, estimated = self.measurement, self.origin == ESTIMATE
        if estimated:
            time_unit = time_unit or "cycles"
        elif clock_hz is None:
            clock_hz = self.summary.get("clock_hz")
        dump = etdump.Dump(path, time_unit or usual_time_unit(measurement.method), clock_hz)
        check = partial(
            file_matching.check_dump, method=measurement.method, links=measurement.links
        )
        others = run_selection.checks_for(
            measurement.program.methods[1:] if measurement.program else ()
        )
        trace = run_selection.select(dump, dump_runs, check, others)
        if estimated:
            measurement = replace(measurement, board=trace)
        else:
            timings = dict(measurement.timings)
            timings.pop("et", None)
            measurement = replace(measurement, trace=trace, timings=timings)
        kept = replace(self.artifacts, etdump=None, debug_buffer=None)
        artifacts = replace(kept, etdump=dump.file.resolve())
        return Profile(measurement, artifacts.sealed(kept.checksums()))

    def entry_for(self, path: files.FilePath) -> saved.SavedProfile:
        """Return the record that represents this profile in the saved file at `path`."""
        paths = {name: saved.relative(file, path) for name, file in self.artifacts.paths().items()}
        return saved.SavedProfile(self.measurement, paths, self.artifacts.checksums())

    @classmethod
    def restored(cls, entry: saved.SavedProfile, path: files.FilePath) -> "Profile":
        """Rebuild the profile that was read from `path`. Users call `etprof.load` instead."""
        folder = files.expanded(path).resolve().parent
        with files.reading(path, "save the result again"):
            paths: dict[str, Any] = {
                name: (folder / file).resolve() for name, file in entry.files.items()
            }
            # The files are not read until they are asked for: a history loads many profiles.
            profile = cls(entry.measurement)
            profile._artifacts = Artifacts(**paths)
            profile._saved_without_checksums = not entry.checksums
            if entry.checksums:
                profile._artifacts = profile._artifacts.sealed(entry.checksums)
            for table in _TABLES_TO_CHECK:  # so that a damaged file fails here, and not later
                getattr(profile, table)
        return profile

    def save(self, path: files.FilePath, *, label: str | None = None) -> Path:
        """Write the raw samples and the environment as JSON, and return the file's path.

        Args:
            path: The file, which `etprof.load` reads without torch.
            label: What `etprof.history` calls this profile. By default, its commit.

        Example:
            profile.save("baseline.json", label="v1.2")
        """
        entry = self.entry_for(path).labelled(label)
        return saved.write(path, saved.Document("etprof", saved.VERSION, "profile", {"": entry}))

    @property
    def plot(self) -> "Plots":
        """The matplotlib plots. Each method returns a `Figure`."""
        from etprof.views.plots import Plots

        return Plots(self)

    def explore(self) -> "Widget":
        """Return a Jupyter widget for browsing the graph, and searching and inspecting layers."""
        from etprof.views import explorer

        return explorer.explore(self, self.tensors)

    def to_html(self, path: files.FilePath) -> Path:
        """Write the report to `path`, as in `to_html("report.html")`, and return that path.

        It is one file that needs neither a network nor Python.
        """
        from etprof.views import report

        return files.write_text(path, report.page(self), report.SIGNATURE)

    def to_chrome_trace(self, path: files.FilePath) -> Path:
        """Write a trace that Perfetto opens to `path`, as in `to_chrome_trace("trace.json")`."""
        from etprof.views.exports import chrome_trace

        return files.write_text(path, chrome_trace.render(self), chrome_trace.SIGNATURE)

    def to_csv(self, path: files.FilePath, table: str = "layers") -> Path:
        """Write one table as CSV, with names that stay text in a spreadsheet.

        Args:
            path: The file, which is also returned.
            table: The name of one of this profile's tables, such as "kernels" or "findings".

        Example:
            profile.to_csv("kernels.csv", "kernels")
        """
        from etprof.views.exports import spreadsheet

        return files.write_text(path, spreadsheet.render(self, table), spreadsheet.SIGNATURE)

    def __repr__(self) -> str:
        from etprof.views import text

        return text.summary(self)

    def _repr_html_(self) -> str:
        from etprof.views import report

        return report.cell(self)
