"""`Profile.package` and `Generation.package`: the folder that an app team needs."""

import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from etprof import background
from etprof.analysis.generation.tables import GenerationTables
from etprof.analysis.package import contract as contracts
from etprof.analysis.tables import Tables
from etprof.devices.session import Runnable
from etprof.errors import EtprofError, Kind
from etprof.formats import files, package
from etprof.formats.folder import Artifacts
from etprof.formats.package import BUNDLE, CONTRACT, OPERATORS, PROGRAM, README, SCRIPT, WEIGHTS
from etprof.records.program import Program
from etprof.views.package import readme
from etprof.views.wording import pathless
from etprof.workflows.setup.isolation import isolate

if TYPE_CHECKING:
    from etprof.lowering.package.cases import Cases

Result = TypeVar("Result")

_DECODE_STEPS = 2  # how many follow the prompt in a language model's test cases


def write(
    tables: Tables,
    artifacts: Artifacts,
    folder: files.FilePath,
    run: GenerationTables | None = None,
) -> Path:
    """For a language model, `tables` is the decode phase of `run`."""
    pte = artifacts.need("pte", package.STAGE, "profile the model or its .pte")
    program, ptd = tables.program, None
    assert program
    if program.needs_ptd:
        ptd = artifacts.need("ptd", package.STAGE, "profile it with its weights as ptd=")
    etrecord = artifacts.etrecord if artifacts.etrecord and artifacts.etrecord.is_file() else None
    names = [PROGRAM, CONTRACT, README, OPERATORS, BUNDLE, SCRIPT, WEIGHTS]
    graphs = list(contracts.graph_files(program).values())
    path = package.check_folder(folder, [*names, *graphs])

    with isolate(steps=2) as progress, package.draft_for(path) as draft:
        from etprof.lowering.package import bundle, export_script, operator_list

        runnable = Runnable(
            shutil.copyfile(pte, draft / PROGRAM),
            program,
            shutil.copyfile(ptd, draft / WEIGHTS) if ptd else None,
        )
        contract = contracts.of(tables, run)
        if contract["recipe"]:
            contract["recipe"] = pathless(contract["recipe"])
        contract |= {"program": PROGRAM, "weights": WEIGHTS if ptd else None}

        progress("Making the test cases")
        cases = _attempt(partial(_make_cases, runnable, etrecord, run))
        usable = None if isinstance(cases, EtprofError) else cases

        def write_operators() -> str:
            operator_list.write(runnable.pte, draft / OPERATORS)
            return OPERATORS

        def write_bundle() -> dict[str, Any]:
            if isinstance(cases, EtprofError):
                raise cases
            return bundle.write(runnable, cases, etrecord, draft / BUNDLE)

        write_script = partial(export_script.write, tables.measurement, runnable, etrecord, usable)
        progress("Checking export.py and the test cases")
        tasks = [partial(_attempt, each) for each in (write_script, write_bundle, write_operators)]
        script, test, operators = background.run_all(tasks, background.count_helpers(program.bytes))

        contract |= {"operators": None, "test": None, "export": None, "left_out": {}}
        _add_part(contract, "operators", operators, [draft / OPERATORS])
        _add_part(contract, "test", test, [draft / BUNDLE])
        _add_part(contract, "export", script, [draft / name for name in (SCRIPT, *graphs)])
        (draft / README).write_text(readme.render(contract), "utf-8")
        package.write_contract(draft, contract)
    return path


def _attempt(step: Callable[[], Result]) -> Result | EtprofError:
    """A package can do without any of these steps, unless the disk is full."""
    try:
        return step()
    except EtprofError as error:
        if error.kind == Kind.NO_SPACE:
            raise
        return error


def _add_part(contract: dict[str, Any], key: str, entry: Any, paths: list[Path]) -> None:
    """If the part failed, remove its files, and record why the first of them is left out."""
    if not isinstance(entry, EtprofError):
        contract[key] = entry
        return
    for path in paths:
        path.unlink(missing_ok=True)
    contract["left_out"][paths[0].name] = pathless(" ".join(entry.cause.split()))


def _make_cases(runnable: Runnable, etrecord: Path | None, run: GenerationTables | None) -> "Cases":
    from etprof.lowering.package import cases

    if len(contracts.callable_methods(runnable.program)) > 1:
        cause = "the program has several methods, and a .bpte tests each by itself"
        raise EtprofError(package.STAGE, cause)
    return cases.make(runnable, etrecord, _calls_of(run, runnable.program) if run else ())


def _calls_of(run: GenerationTables, program: Program) -> list[list[Any]]:
    """The first prompt, and then the first tokens of its answer, one at a time."""
    import torch

    from etprof.scenarios.generation import convention

    answer, called = run.transcript.answers[0], convention.read(program)
    fed = answer.et_tokens[:-1][:_DECODE_STEPS]
    steps = called.steps(answer.prompt, 0) + called.steps(fed, len(answer.prompt), 1)
    return [list(map(torch.from_numpy, inputs)) for _method, inputs in steps]
