"""The steps of `profile_pipeline`: build the parts, run the user's code on them, and time it."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import NamedTuple

from etprof.analysis.pipeline.whole import whole_measurement
from etprof.analysis.words import count
from etprof.errors import EtprofError, Kind
from etprof.formats.files import FilePath
from etprof.lowering import build
from etprof.lowering.built_program import Built, Plan
from etprof.lowering.recipes import Blueprint
from etprof.measure import sequence
from etprof.model import workload
from etprof.records.measurement import CALIBRATION, Output
from etprof.records.pipeline import Breakdown, Usage
from etprof.results.pipeline import Pipeline
from etprof.results.profile import Profile
from etprof.scenarios.pipeline import choosing, result_errors, stand_in, timing
from etprof.scenarios.pipeline.application import Application, Site
from etprof.scenarios.pipeline.choosing import Part
from etprof.scenarios.pipeline.exporting import Exported
from etprof.scenarios.pipeline.part_recipes import PartRecipes
from etprof.scenarios.pipeline.recording import Call
from etprof.scenarios.pipeline.result_errors import Result
from etprof.search import advice

_MOST_SAMPLES = 32  # of a part's calls, for its own errors
_MOST_REBUILDS = 2
_NOT_THE_PARTS_FAULT = (Kind.CONNECTION, Kind.NO_SPACE)


class _Program(NamedTuple):
    built: Built  # with its measurement
    usage: Usage


class PartsOnRuntime:
    def __init__(
        self,
        application: Application,
        named: list[Site] | None,
        recipes: PartRecipes,
        plan: Plan,
        out: FilePath | None,
        stack: ExitStack,
    ) -> None:
        self._application, self._named, self._recipes = application, named, recipes
        self._plan, self._out, self._stack = plan, out, stack
        self._notes = list(application.notes)
        self._parts: dict[Site, Part] = {}
        self._programs: dict[Site, list[_Program]] = {}
        self._left_out: dict[str, str] = {}
        self._passed_over: dict[str, str] = {}

    def profile(self) -> Pipeline:
        application, plan = self._application, self._plan
        too_large = self._recipes.too_large(application.model)
        choice = choosing.choose(application, self._named, self._stack, plan.progress, too_large)
        if self._named:
            self._left_out = choice.left_out
        else:
            self._passed_over = choice.left_out
        if choice.parts and not self._named:
            self._recipes.check_parts(list(choice.parts))
        plan.progress("Profiling the parts")
        for part in choice.parts.values():
            self._add(part)
        self._require_a_part()
        outputs = self._compare_results() if plan.errors else ()
        self._require_a_part()
        plan.progress("Timing your code in PyTorch")
        torch_times = timing.time_in_pytorch(application, self._parts, plan)

        profiles, usage = {}, {}
        for site, programs in self._programs.items():
            self._note_limits(self._parts[site])
            for number, (built, used) in enumerate(programs, 1):
                name = site.name if number == 1 else f"{site.name}#{number}"
                profiles[name], usage[name] = Profile(built.measurement, built.artifacts), used
        inputs, metrics = len(application.batches), tuple(plan.metrics)
        breakdown = Breakdown(
            usage, torch_times, inputs, self._left_out, self._passed_over, metrics
        )
        title = type(application.model).__name__
        whole = whole_measurement(title, profiles, breakdown, outputs, self._notes)
        return Pipeline(Profile(whole), profiles, breakdown)

    def _show_step(self, part: str) -> Callable[[str], None]:
        return lambda step: self._plan.progress(f"{part}: {step}")

    def _require_a_part(self) -> None:
        if not self._parts:
            failures = self._left_out or self._passed_over
            causes = [f"{name}: {cause}" for name, cause in failures.items()]
            cause = "\n".join(["no part of the model can run on ExecuTorch.", *causes[-5:]])
            advice = "put the tensor code in a submodule of its own, and name that in parts="
            raise EtprofError("Export", cause, advice)

    def _add(self, part: Part) -> None:
        """Build and measure the part's programs. If that fails, the part stays in PyTorch."""
        site, first_failure = part.recorder.site, None
        exported: list[Exported] | None = part.exported
        while exported:
            try:
                self._programs[site] = [self._measure(site, each) for each in exported]
            except EtprofError as error:
                if error.kind in _NOT_THE_PARTS_FAULT or error.stage.startswith("Choosing"):
                    raise
                first_failure = first_failure or error
                exported = next(part.other_ways, None)
            else:
                self._parts[site] = replace(part, exported=exported)
                return
        assert first_failure
        self._left_out[site.name] = f"{first_failure.stage} failed: {first_failure.cause}"

    def _measure(self, site: Site, exported: Exported) -> _Program:
        # The user's metrics are for the final result, and not for each part's outputs.
        plan = replace(self._plan, metrics={}, progress=self._show_step(site.name))
        subject, calls = exported.subject, exported.signature.calls
        if subject.stateful:
            sequence.check_device(plan)
        batches = exported.batches(calls)
        calibration = workload.read_data(subject, CALIBRATION, [each.args for each in batches])
        calibration.continuing = {n for n, batch in enumerate(batches) if batch.continues}
        step = 1 if subject.stateful else -(-len(batches) // _MOST_SAMPLES)
        samples = batches[::step][:_MOST_SAMPLES]
        data = workload.Workload(subject.example, subject, calibration, samples, (), CALIBRATION)

        blueprint = Blueprint(subject, *self._recipes.of(site), calibration)
        with ExitStack() as attempt:
            folder = build.make_folder(blueprint, self._out)
            attempt.enter_context(folder.discarded_on_failure())
            plan.progress("Lowering")
            plan.connection.expect_program(plan.threads)
            built = build.build_program(blueprint, folder)
            measured = advice.measure_one(data, built, plan)
            times = timing.time_calls_of_other_sizes(
                exported, replace(built, can_run=measured.can_run), plan
            )
            self._stack.enter_context(attempt.pop_all())
        usage = Usage(site.name, sum(call.batch == 0 for call in calls), times)
        return _Program(measured.with_facts(part=site.name), usage)

    def _compare_results(self) -> tuple[Output, ...]:
        application = self._application
        self._plan.progress("Running your code on ExecuTorch")
        if not all(each.built.can_run for own in self._programs.values() for each in own):
            self._notes.append("The result has no error figures, since a part cannot run here.")
            return ()
        expected = self._run_in_pytorch(len(application.batches))
        if not result_errors.are_equal(expected[0], self._run_in_pytorch(1)[0]):
            self._notes.append(
                "The result has no error figures, since your code gives another result each time "
                "it runs in PyTorch. Seed any random generator of its own inside call=."
            )
            return ()
        outputs, notes = result_errors.compare(expected, self._run_on_runtime(), self._plan.metrics)
        if not outputs:
            notes.append(
                "The result has no error figures, since it holds no tensor, number or text."
            )
        self._notes += notes
        return outputs

    def _run_in_pytorch(self, batches: int) -> list[Result]:
        application = self._application
        application.reset()
        return [
            result_errors.read_result(application.run({}, batch))
            for batch in application.batches[:batches]
        ]

    def _run_on_runtime(self) -> list[Result]:
        """If a part gets a call that its programs cannot take, build it again to take that too."""
        rebuilds = 0
        while True:
            builds = {site: [each.built for each in own] for site, own in self._programs.items()}
            results, unforeseen = stand_in.run_on_runtime(
                self._application, self._parts, builds, self._plan
            )
            if not unforeseen or rebuilds == _MOST_REBUILDS:
                break
            rebuilds += 1
            for site, calls in unforeseen.items():
                self._widen(self._parts[site], calls)
        for site, calls in unforeseen.items():
            self._notes.append(
                f"{count(len(calls), 'call')} of {site.name} ran in PyTorch, so the result lacks "
                "their error. The runtime's results led to arguments that its programs do not take."
            )
        return results

    def _widen(self, part: Part, calls: list[Call]) -> None:
        """If the part cannot be built for these calls too, its earlier programs stay."""
        site, earlier = part.recorder.site, self._programs[part.recorder.site]
        part.recorder.calls += calls
        try:
            self._add(Part.export(part.recorder, self._stack))
        except EtprofError as error:
            if error.stage != "Export":
                raise
        self._left_out.pop(site.name, None)
        if self._programs[site] is not earlier:
            for program in earlier:
                program.built.folder.discard()

    def _note_limits(self, part: Part) -> None:
        site = part.recorder.site
        if hooked := choosing.hooked_inside(site):
            self._notes.append(
                f"The hook on {hooked} was traced once, at export. It is not called while "
                f"{site.name} runs on ExecuTorch."
            )
        if empty := sum(call.is_empty for call in part.recorder.calls):
            self._notes.append(
                f"{site.name} got an empty tensor in {count(empty, 'call')}, which ran in PyTorch."
            )
        if any(each.subject.stateful for each in part.exported):
            self._notes.append(
                f"{site.name} keeps its state inside its program, where your code cannot read it."
            )
