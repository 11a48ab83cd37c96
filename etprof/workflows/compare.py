"""`etprof.compare`: several recipes of one model, timed in turns against one float baseline."""

from typing import Any

from etprof.analysis.comparison import variants
from etprof.formats.files import FilePath
from etprof.results.comparison import Comparison
from etprof.workflows.session import started


def compare(
    model: Any,
    args: Any = None,
    kwargs: Any = None,
    *,
    recipes: Any = variants.DEFAULT,
    backend: Any = None,
    calibration: Any = None,
    samples: Any = None,
    dynamic_shapes: Any = None,
    threads: int | None = None,
    runs: int | None = None,
    out: FilePath | None = None,
    metrics: Any = None,
    clock_hz: float | None = None,
    sram_budget: int | None = None,
    torch_compile: bool = False,
) -> Comparison:
    """Profile a float model with each of `recipes`: a list, or a mapping from a variant's name to its recipe.

    A variant that fails keeps its row, with the cause. `backend` is for the recipes that name none. With
    `torch_compile=True` the compiled model is timed too. The other arguments are those of `etprof.profile`.
    """
    named = variants.named(recipes)
    with started(
        2 * len(named) + 3,
        args,
        kwargs,
        backend=backend,
        calibration=calibration,
        samples=samples,
        dynamic_shapes=dynamic_shapes,
        threads=threads,
        runs=runs,
        out=out,
        metrics=metrics,
        clock_hz=clock_hz,
        sram_budget=sram_budget,
    ) as request:
        from etprof.workflows import compare_variants

        return Comparison(compare_variants.measured(model, named, request, torch_compile))
