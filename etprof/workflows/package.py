"""`Profile.package` and `Generation.package`: the folder that an app team needs."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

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
    path = package.check_folder(folder, [*names, *contracts.graph_files(program).values()])

    with isolate(steps=3) as progress, package.draft_for(path) as draft:
        from etprof.lowering.package import bundle, export_script, operator_list
        from etprof.lowering.package import cases as test_cases

        runnable = Runnable(
            shutil.copyfile(pte, draft / PROGRAM),
            program,
            shutil.copyfile(ptd, draft / WEIGHTS) if ptd else None,
        )
        contract = contracts.of(tables, run)
        if contract["recipe"]:
            contract["recipe"] = pathless(contract["recipe"])
        contract |= {"program": PROGRAM, "weights": WEIGHTS if ptd else None}
        contract |= {"operators": None, "test": None, "export": None, "left_out": {}}

        progress("Listing the operators")
        with _optional(OPERATORS, draft, contract):
            operator_list.write(runnable.pte, draft / OPERATORS)
            contract["operators"] = OPERATORS

        progress("Checking the test cases")
        cases = None
        with _optional(BUNDLE, draft, contract):
            if len(contracts.callable_methods(program)) > 1:
                cause = "the program has several methods, and a .bpte tests each by itself"
                raise EtprofError(package.STAGE, cause)
            cases = test_cases.make(runnable, etrecord, _calls_of(run, program) if run else ())
            contract["test"] = bundle.write(runnable, cases, etrecord, draft / BUNDLE)

        progress("Checking export.py")
        with _optional(SCRIPT, draft, contract):
            contract["export"] = export_script.write(tables.measurement, runnable, etrecord, cases)

        (draft / README).write_text(readme.render(contract), "utf-8")
        package.write_contract(draft, contract)
    return path


@contextmanager
def _optional(name: str, draft: Path, contract: dict[str, Any]) -> Iterator[None]:
    """If the block fails, remove the files that it wrote, and record why `name` is left out."""
    before = set(draft.iterdir())
    try:
        yield
    except EtprofError as error:
        if error.kind == Kind.NO_SPACE:
            raise
        for file in set(draft.iterdir()) - before:
            file.unlink()
        contract["left_out"][name] = pathless(" ".join(error.cause.split()))


def _calls_of(run: GenerationTables, program: Program) -> list[list[Any]]:
    """The first prompt, and then the first tokens of its answer, one at a time."""
    import torch

    from etprof.scenarios.generation import convention

    answer, called = run.transcript.answers[0], convention.read(program)
    fed = answer.et_tokens[:-1][:_DECODE_STEPS]
    steps = called.steps(answer.prompt, 0) + called.steps(fed, len(answer.prompt), 1)
    return [list(map(torch.from_numpy, inputs)) for _method, inputs in steps]
