"""`etprof.inspect`: builds a profile from existing files. It runs nothing without `reference`."""

from etprof.analysis.attribution.run_selection import RunChoice
from etprof.errors import EtprofError
from etprof.formats.etdump import Dump
from etprof.formats.files import FilePath
from etprof.lowering.given import program_files
from etprof.records.device import Device
from etprof.records.values import takes_numpy_numbers
from etprof.results.profile import Profile
from etprof.workflows.setup import arguments


@takes_numpy_numbers
def inspect(
    etdump: FilePath | None = None,
    etrecord: FilePath | None = None,
    pte: FilePath | None = None,
    *,
    reference: arguments.Reference = None,
    args: arguments.Inputs = None,
    kwargs: arguments.Keywords = None,
    debug_buffer: FilePath | None = None,
    time_unit: str = "ns",
    clock_hz: float | None = None,
    method: str | None = None,
    dump_runs: RunChoice = None,
    ptd: FilePath | None = None,
    recipe: arguments.RecipeChoice = None,
    samples: arguments.Batches = None,
    metrics: arguments.Metrics = None,
    class_scores: arguments.ClassScores = None,
    threads: int | None = None,
    runs: int | None = None,
    out: FilePath | None = None,
    device: Device | str | None = None,
) -> Profile:
    """Make a profile from any of a dump, an ETRecord and a .pte. Each adds its columns.

    Args:
        etdump: A dump from any machine, or a board's console log with one. It gives the times.
        etrecord: The program's ETRecord. It names the layers.
        pte: The program, or a .bpte. It gives the memory, and ties a delegate's kernels to layers.
        reference: The float model. It adds PyTorch's times and the errors: from `debug_buffer`, or
            else from running the .pte here. `recipe` and all later arguments need it.
        args: The example input for `reference`: one tensor, or a tuple.
        kwargs: The example's keyword inputs.
        debug_buffer: The raw tensors that were written with the dump.
        time_unit: What the dump counts: "ns", "us", "ms", "s" or "cycles".
        clock_hz: Turns cycles into milliseconds.
        method: Which method of the program. The default is the one that matches the dump.
        dump_runs: Which of the dump's runs, counted from 0: a number, several, or a slice. It
            separates runs with the same events, such as a language model's prefill and decode.
        ptd: The weights of a program that stores them separately.
        recipe: How the program was built, if that was with a quantizer of your own.
        samples: Batches that errors are measured on. The default is the example.
        metrics: Functions of (reference, actual) numpy arrays, by name, to add to `outputs`.
        class_scores: Which outputs are class scores, and so get top-1 figures: True for all, False
            for none, or their names. By default, this is inferred from the labels, the
            outputs' names and the last layer.
        threads: How many threads to run with. The default is 1, or the number that
            `generate_etdump` used for the dump.
        runs: How many runs to time here.
        out: A folder that keeps the files that this call makes.
        device: Where the .pte runs for the errors: an address such as "ssh://pi@board", or an
            `etprof.Device`. The default is this machine.

    Example:
        >>> etprof.inspect("phone.etdp", "model.etrecord", "model.pte").layers
    """
    artifacts = program_files.gather(
        out, debug_buffer, pte=pte, etrecord=etrecord, etdump=etdump, ptd=ptd
    )
    dump = Dump(artifacts.etdump, time_unit, clock_hz) if artifacts.etdump else None
    given = program_files.read(artifacts, method, dump, dump_runs)
    if reference is None and device is not None:
        cause = "without reference=, nothing is run, so device= would do nothing"
        raise EtprofError("Reading the arguments", cause, "etprof.profile, to time the .pte there")
    if reference is None:
        return Profile(given.described(), artifacts)

    from etprof.workflows import profile
    from etprof.workflows.setup.request import Request

    request = Request(
        args,
        kwargs,
        reference=reference,
        recipe=recipe,
        samples=samples,
        metrics=metrics,
        class_scores=class_scores,
        threads=program_files.recorded_threads(artifacts) if threads is None else threads,
        runs=runs,
        out=out,
        device=device,
    )
    return profile.run(given, request)
